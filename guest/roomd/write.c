/* Writes stdin to a file, whole or not at all.
 *
 * The data is staged in a file with no name, which nothing can see and which vanishes however this
 * process ends. Once all of it is there, it is renamed over the old file. Where a new file cannot
 * stand in for the old one, the old one is overwritten in place, after the space has been secured. */
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "buffers.h"
#include "files.h"
#include "wire.h"

enum { MAX_LINKS = 40, READER_TIMEOUT_MS = 3000, COPY_STEP = 1 << 20 };
static char chunk[MAX_CHUNK];
static const struct attributes *new_attributes; /* of the file that is being written */

/* Copies exactly `size` bytes of stdin, or all of it if `size` is UINT64_MAX. */
static int copy_input(int to, uint64_t size) {
    for (uint64_t left = size; left;) {
        ssize_t got = read(0, chunk, left < sizeof chunk ? left : sizeof chunk);
        if (got < 0) return errno;
        if (got == 0) return size == UINT64_MAX ? 0 : ECANCELED;
        int error = write_all(to, chunk, (size_t)got);
        if (error) return error;
        left -= (uint64_t)got;
    }
    return 0;
}

int receive_exactly(void *buffer, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got = read(0, (char *)buffer + done, size - done);
        if (got <= 0) return ECANCELED;
        done += (size_t)got;
    }
    return 0;
}

/* Stdin also ends when the room dies, so its end alone does not show that all the data came. */
static int receive(int to, int flags) {
    if (!(flags & FRAMED)) return copy_input(to, UINT64_MAX);
    for (;;) {
        uint32_t size;
        int error = receive_exactly(&size, sizeof size);
        if (!error) error = copy_input(to, size);
        if (error || !size) return error;
    }
}

/* Copies the bytes from `start` up to `end`, to the current offset of `to`. */
static int copy_range(int from, off_t start, off_t end, int to) {
    for (ssize_t got; start < end; start += got) {
        got = pread(from, chunk, end - start < MAX_CHUNK ? (size_t)(end - start) : MAX_CHUNK, start);
        if (got <= 0) return got ? errno : EIO;
        int error = write_all(to, chunk, (size_t)got);
        if (error) return error;
    }
    return 0;
}

/* A device or a FIFO has no contents to keep, so it gets the data as it comes. */
static int write_stream(const char *path, const struct stat *info, int flags) {
    int fd SCOPED = -1, retries = S_ISFIFO(info->st_mode) ? READER_TIMEOUT_MS / 10 : 0;
    while ((fd = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY)) < 0 && errno == ENXIO && retries--) usleep(10000);
    return fd < 0 || fcntl(fd, F_SETFL, 0) ? errno : receive(fd, flags);
}

/* Unlike realpath, this also finds where a dangling symlink leads. */
static int follow_links(char path[PATH_MAX], int *count) {
    static char target[PATH_MAX];
    for (ssize_t size; (size = readlink(path, target, sizeof target)) > 0;) {
        char *slash = strrchr(path, '/'), *place = *target == '/' || !slash ? path : slash + 1;
        if (++*count > MAX_LINKS) return ELOOP;
        if (place + size >= path + PATH_MAX) return ENAMETOOLONG;
        *(char *)mempcpy(place, target, (size_t)size) = 0;
    }
    return 0;
}

/* Returns a descriptor of a file with no name in the folder of `path`, or -1. */
static int open_unnamed(const char *path) {
    static char name[PATH_MAX];
    int fd = open(dirname(strcpy(name, path)), O_TMPFILE | O_RDWR, 0666);
    if (fd >= 0 || (errno != EOPNOTSUPP && errno != EISDIR)) return fd;
    if ((errno = name_temporary(name, path, CREATES))) return -1;
    fd = open(name, O_RDWR | O_CREAT | O_EXCL, 0666); /* gVisor and NFS have no O_TMPFILE */
    return fd < 0 || unlink(name) ? -1 : fd;
}

/* Missing folders are made only by a write that succeeds, so it is staged above them. */
static int open_unnamed_above(const char *path) {
    static char nearest[PATH_MAX];
    int fd;
    strcpy(nearest, path);
    while ((fd = open_unnamed(nearest)) < 0 && errno == ENOENT && strrchr(nearest, '/') > nearest)
        *strrchr(nearest, '/') = 0;
    return fd;
}

/* Gives the staged data a name. A kernel that cannot link it gets a copy, made from the end so that
 * the original can shrink meanwhile. `staged` then stands for the copy. */
static int give_name(int *staged, const char *name) {
    char proc_path[32];
    sprintf(proc_path, "/proc/self/fd/%d", *staged);
    if (!linkat(AT_FDCWD, proc_path, AT_FDCWD, name, AT_SYMLINK_FOLLOW)) return 0;
    int error = 0, copy = open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    struct stat info;
    if (copy < 0 || fstat(*staged, &info)) return errno;
    for (off_t end = info.st_size, start; end && !error; end = start) {
        start = (end - 1) / COPY_STEP * COPY_STEP;
        error = lseek(copy, start, SEEK_SET) < 0 ? errno : copy_range(*staged, start, end, copy);
        if (!error) error = result(ftruncate(*staged, start));
    }
    close(*staged);
    *staged = copy;
    return error ? error : result(fchmod(copy, info.st_mode & 0777));
}

/* This includes access lists. The kernel sets or clears those under "security." by itself. */
static int copy_extended_attributes(const char *path, int to) {
    char *names = BUFFER(MAX_CHUNK);
    fremovexattr(to, "system.posix_acl_access"); /* it may have been inherited from the folder */
    ssize_t total = listxattr(path, names, MAX_CHUNK);
    for (char *name = names; name < names + total; name += strlen(name) + 1) {
        if (!strncmp(name, "security.", 9)) continue;
        ssize_t size = getxattr(path, name, chunk, sizeof chunk);
        if (size < 0 || fsetxattr(to, name, chunk, (size_t)size, 0)) return errno;
    }
    return 0;
}

/* Returns whether the staged file could be given the old one's owner, mode and extended attributes. */
static bool copy_metadata(int staged, const char *path, const struct stat *old, int mode) {
    struct stat new;
    if (fstat(staged, &new) || copy_extended_attributes(path, staged)) return false;
    bool has_owner = new.st_uid == old->st_uid && new.st_gid == old->st_gid;
    if (!has_owner && fchown(staged, old->st_uid, old->st_gid)) return false;
    return !fchmod(staged, mode < 0 ? old->st_mode & 07777 : (mode_t)mode);
}

/* Returns EBUSY, with the data still staged, if a new file would lose the links or metadata of `old`. */
static int rename_over(int *staged, const char *path, const struct stat *old, int mode) {
    static char name[PATH_MAX];
    /* Others must not get a look at the data before it has its final mode. */
    if (old && (old->st_nlink > 1 || !copy_metadata(*staged, path, old, mode))) return EBUSY;
    if (!old && mode >= 0 && fchmod(*staged, (mode_t)mode)) return errno;
    int linkable = *staged, error = name_temporary(name, path, old ? MODIFIES : CREATES);
    if (error) return error;
    error = give_name(staged, name);
    if (!error && old && *staged != linkable && !copy_metadata(*staged, path, old, mode)) error = EBUSY;
    if (!error) error = replace_attributes(*staged, new_attributes);
    if (!error) error = result(rename(name, path));
    if (error) unlink(name);
    return error;
}

/* What needs more space is written first, so that a full disk leaves the old contents. */
static int write_in_place(int staged, const char *path, bool append, int mode) {
    struct stat old, new;
    int error, fd SCOPED = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY | (append ? O_APPEND : 0));
    if (fd < 0 || fstat(fd, &old) || fstat(staged, &new)) return errno;
    off_t overlap = old.st_size < new.st_size ? old.st_size : new.st_size;
    if (append) overlap = 0;
    bool is_sparse = old.st_blocks * 512 < old.st_size;
    if (overlap && is_sparse && fallocate(fd, 0, 0, overlap) && errno == ENOSPC) return errno;
    if ((error = replace_attributes(fd, new_attributes))) return error;
    if (lseek(fd, overlap, SEEK_SET) < 0 || (mode >= 0 && fchmod(fd, (mode_t)mode))) return errno;
    if ((error = copy_range(staged, overlap, new.st_size, fd))) {
        if (mode >= 0) fchmod(fd, old.st_mode & 07777);
        return ftruncate(fd, old.st_size) ? errno : error;
    }
    if (append) return 0;
    if ((error = lseek(fd, 0, SEEK_SET) < 0 ? errno : copy_range(staged, 0, overlap, fd))) return error;
    return new.st_size < old.st_size ? result(ftruncate(fd, new.st_size)) : 0;
}

/* `is_beside` says that the staged file is on the target's file system, so that it can be renamed. */
static int commit(int *staged, bool is_beside, char *path, int flags, int mode) {
    struct stat old;
    if (flags & APPEND) lock_contents(LOCK_EX); /* or two could each find the file missing, and make it */
    if (lstat(path, &old) || !S_ISREG(old.st_mode)) {
        int error = is_beside ? make_parents(path) : ENOENT;
        return error ? error : rename_over(staged, path, NULL, mode);
    }
    if (flags & KEEP_MODE && mode >= 0) {
        bool becomes_executable = mode & S_IXUSR && !(old.st_mode & S_IXUSR);
        mode = becomes_executable ? (int)((old.st_mode & 0777) | (old.st_mode >> 2 & 0111)) : -1;
    }
    int error = is_beside && !(flags & APPEND) ? rename_over(staged, path, &old, mode) : EBUSY;
    if (error != EBUSY) return error; /* which is also what rename says of a mount point */
    lock_contents(LOCK_EX);
    return write_in_place(*staged, path, flags & APPEND, mode);
}

int write_file(char *given, int flags, int mode, const struct attributes *attributes) {
    static char path[PATH_MAX];
    struct stat old;
    int links = 0, error = result(stat(given, &old));
    if (error && error != ENOENT) return error;
    bool exists = !error;
    new_attributes = attributes;
    if (given[strlen(given) - 1] == '/' || (exists && S_ISDIR(old.st_mode))) return EISDIR;
    if (exists && !S_ISREG(old.st_mode))
        return attributes && *attributes->lines ? EOPNOTSUPP : write_stream(given, &old, flags);
    if (exists && access(given, W_OK)) return errno;
    if (snprintf(path, sizeof path, "%s", given) >= PATH_MAX) return ENAMETOOLONG;
    if ((error = follow_links(path, &links))) return error;

    int staged SCOPED = links ? open_unnamed(path) : open_unnamed_above(path);
    bool is_beside = staged >= 0;
    /* A file can be writable in a folder that is not. */
    if (staged < 0 && exists && errno != ENOSPC) {
        staged = open_unnamed("/tmp/-");
        if (staged < 0) staged = open_unnamed("/dev/shm/-");
    }
    if (staged < 0) return errno;
    error = receive(staged, flags);
    return error ? error : commit(&staged, is_beside, path, flags, mode);
}
