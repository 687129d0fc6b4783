/* Serves one folder to a VM, whose requests come on stdin.
 *
 * The VM is hostile, and checks permissions itself. So this server only makes sure that no request
 * leaves the folder, follows a symlink, or opens anything but a file or a folder. The jail's mounts
 * decide what is writable. No request reads or sets an extended attribute. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/fs.h>
#include <linux/openat2.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include "share.h"

enum { MAX_HANDLES = 1 << 16 };
static struct share_request request;
static struct share_response response;
static char *data; /* of the request. A NUL follows it. */
static int root;
/* Random, so that this server's handles and inode numbers differ from those that a restored VM remembers. */
static uint64_t salt;
static bool is_held[MAX_HANDLES]; /* by descriptor */
static int opened[4], opened_count;

static int fail(int error) {
    errno = error;
    return -1;
}

/* Has a descriptor closed at the end of the request. */
static int for_this_request(long fd) { return fd < 0 ? -1 : (opened[opened_count++] = (int)fd); }

static int resolve(const char *path) {
    struct open_how how = {.flags = O_PATH | O_NOFOLLOW, .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, root, path, &how, sizeof how);
}

/* Opens the folder that holds `path`, and points `name` at the last part. */
static int resolve_parent(char *path, const char **name) {
    char *slash = strrchr(path, '/');
    if (!slash) return fail(EINVAL);
    *name = slash + 1;
    *slash = 0;
    int folder = for_this_request(resolve(slash == path ? "/" : path));
    *slash = '/';
    return folder;
}

static int subject(void) {
    uint64_t fd = request.handle ^ salt;
    if (!request.handle) return for_this_request(resolve(request.bytes));
    return fd < MAX_HANDLES && is_held[fd] ? (int)fd : fail(ESTALE);
}

/* Names exactly the file of a descriptor, even if that is a symlink. */
static const char *proc_path(int fd) {
    static char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}

static int reopen(int fd, int flags) {
    struct stat info;
    if (fstat(fd, &info)) return -1;
    if (!S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode)) return fail(EINVAL);
    return for_this_request(open(proc_path(fd), flags));
}

/* Each operation fills in the response's data, and returns its size or -1. */
static ssize_t respond(const void *bytes, size_t size) {
    memcpy(response.data, bytes, size);
    return (ssize_t)size;
}

static ssize_t get_attributes(int fd) {
    struct stat info;
    if (fd < 0 || fstat(fd, &info)) return -1;
    /* The VM sees several file systems as one. Its overlay needs the top bits of the number. */
    uint64_t device = (info.st_dev + salt) * 0x9E3779B97F4A7C15 >> 8;
    struct fuse_attr attributes = {
        .ino = info.st_ino ^ device, .size = (uint64_t)info.st_size, .blocks = (uint64_t)info.st_blocks,
        .atime = (uint64_t)info.st_atime, .atimensec = (uint32_t)info.st_atim.tv_nsec,
        .mtime = (uint64_t)info.st_mtime, .mtimensec = (uint32_t)info.st_mtim.tv_nsec,
        .ctime = (uint64_t)info.st_ctime, .ctimensec = (uint32_t)info.st_ctim.tv_nsec,
        .mode = info.st_mode, .nlink = (uint32_t)info.st_nlink, .uid = info.st_uid, .gid = info.st_gid,
    };
    return respond(&attributes, sizeof attributes);
}

static ssize_t set_attributes(int fd) {
    uid_t uid = request.flags & FATTR_UID ? request.uid : (uid_t)-1;
    gid_t gid = request.flags & FATTR_GID ? request.gid : (gid_t)-1;
    if (request.flags & (FATTR_UID | FATTR_GID) && fchownat(fd, "", uid, gid, AT_EMPTY_PATH)) return -1;
    if (request.flags & FATTR_MODE && chmod(proc_path(fd), request.mode & 07777)) return -1;
    if (request.flags & FATTR_SIZE) {
        int file = reopen(fd, O_WRONLY);
        if (file < 0 || ftruncate(file, (off_t)request.size)) return -1;
    }
    if (request.flags & (FATTR_ATIME | FATTR_MTIME) && utimensat(AT_FDCWD, proc_path(fd), request.times, 0)) return -1;
    return get_attributes(fd);
}

static ssize_t get_space(int fd) {
    struct statfs space;
    if (fstatfs(fd, &space)) return -1;
    struct fuse_kstatfs found = {
        .blocks = space.f_blocks, .bfree = space.f_bfree, .bavail = space.f_bavail, .files = space.f_files,
        .ffree = space.f_ffree, .bsize = (uint32_t)space.f_bsize, .frsize = (uint32_t)space.f_frsize,
        .namelen = NAME_MAX,
    };
    return respond(&found, sizeof found);
}

static ssize_t list_folder(int folder, size_t limit) {
    static _Alignas(struct dirent) char entries[MAX_DATA];
    size_t used = 0;
    if (lseek(folder, (off_t)request.offset, SEEK_SET) < 0) return -1;
    ssize_t size = getdents(folder, (void *)entries, limit);
    for (ssize_t at = 0; at < size;) {
        struct dirent *entry = (void *)(entries + at);
        at += entry->d_reclen;
        struct fuse_dirent head = {1, (uint64_t)entry->d_off, (uint32_t)strlen(entry->d_name), entry->d_type};
        if (used + FUSE_DIRENT_SIZE(&head) > limit) break;
        memset(response.data + used, 0, FUSE_DIRENT_SIZE(&head));
        memcpy(mempcpy(response.data + used, &head, FUSE_NAME_OFFSET), entry->d_name, head.namelen);
        used += FUSE_DIRENT_SIZE(&head);
    }
    return size < 0 ? -1 : (ssize_t)used;
}

static ssize_t read_contents(int file) {
    size_t limit = request.size < MAX_DATA ? request.size : MAX_DATA;
    if (file < 0) return -1;
    if (request.operation == FUSE_FSYNC) return fsync(file);
    if (request.operation == FUSE_READDIR) return list_folder(file, limit);
    if (request.operation == FUSE_READ) return pread(file, response.data, limit, (off_t)request.offset);
    off_t found = lseek(file, (off_t)request.offset, (int)request.flags);
    return found < 0 ? -1 : respond(&(struct fuse_lseek_out){(uint64_t)found}, sizeof(struct fuse_lseek_out));
}

static ssize_t write_contents(int file) {
    if (file < 0) return -1;
    ssize_t size = pwrite(file, data, request.data_size, (off_t)request.offset);
    return size < 0 ? -1 : respond(&(struct fuse_write_out){.size = (uint32_t)size}, sizeof(struct fuse_write_out));
}

/* Makes new files belong to these ids from their first moment, and keeps the right to make them anywhere. */
static int create_as(uid_t uid, gid_t gid) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    if (syscall(SYS_capget, &header, sets)) return -1;
    setfsgid(gid);
    setfsuid(uid);
    if (syscall(SYS_capset, &header, sets)) return -1;
    return (uid_t)setfsuid((uid_t)-1) == uid && (gid_t)setfsgid((gid_t)-1) == gid ? 0 : fail(EPERM);
}

static int make_entry(int folder, const char *name, mode_t mode) {
    if (S_ISDIR(mode)) return mkdirat(folder, name, mode & 07777);
    if (S_ISLNK(mode)) return symlinkat(data, folder, name);
    return S_ISREG(mode) || S_ISFIFO(mode) || S_ISSOCK(mode) ? mknodat(folder, name, mode, 0) : fail(EPERM);
}

static ssize_t create(void) {
    const char *name;
    int folder = resolve_parent(request.bytes, &name);
    if (folder < 0) return -1;
    int error = create_as(request.uid, request.gid) || make_entry(folder, name, request.mode) ? errno : 0;
    if (create_as(0, 0)) _exit(1);
    return error ? fail(error) : get_attributes(for_this_request(resolve(request.bytes)));
}

static ssize_t add_link(int fd) {
    const char *name;
    int folder = resolve_parent(data, &name);
    if (folder < 0 || linkat(AT_FDCWD, proc_path(fd), folder, name, AT_SYMLINK_FOLLOW)) return -1;
    return get_attributes(for_this_request(resolve(data)));
}

static int unlink_or_rename(void) {
    const char *name, *new_name;
    int folder = resolve_parent(request.bytes, &name);
    if (folder < 0) return -1;
    if (request.operation != FUSE_RENAME2)
        return unlinkat(folder, name, request.operation == FUSE_RMDIR ? AT_REMOVEDIR : 0);
    if (request.flags & ~(uint32_t)(RENAME_NOREPLACE | RENAME_EXCHANGE)) return fail(EINVAL);
    int new_folder = resolve_parent(data, &new_name);
    return new_folder < 0 ? -1 : (int)syscall(SYS_renameat2, folder, name, new_folder, new_name, request.flags);
}

/* The file at `doomed` loses its name. The VM may have it open, so it is held until FUSE_FORGET. */
static ssize_t remove_name(const char *doomed) {
    int fd = doomed ? resolve(doomed) : fail(ENOENT);
    if (fd < 0) return errno == ENOENT ? unlink_or_rename() : -1;
    if (fd >= MAX_HANDLES ? fail(ENFILE) : unlink_or_rename()) {
        for_this_request(fd);
        return -1;
    }
    is_held[fd] = true;
    response.handle = (uint64_t)fd ^ salt;
    return 0;
}

static ssize_t perform(void) {
    switch (request.operation) {
    case FUSE_MKNOD: return create();
    case FUSE_UNLINK:
    case FUSE_RMDIR: return remove_name(request.bytes);
    case FUSE_RENAME2: return remove_name(request.flags ? NULL : data);
    }
    int fd = subject();
    if (fd < 0) return -1;
    switch (request.operation) {
    case FUSE_GETATTR: return get_attributes(fd);
    case FUSE_SETATTR: return set_attributes(fd);
    case FUSE_STATFS: return get_space(fd);
    case FUSE_READLINK: return readlinkat(fd, "", response.data, PATH_MAX - 1);
    case FUSE_READ:
    case FUSE_READDIR:
    case FUSE_LSEEK:
    case FUSE_FSYNC: return read_contents(reopen(fd, O_RDONLY));
    case FUSE_OPEN: return reopen(fd, O_WRONLY | (request.flags & O_TRUNC)) < 0 ? -1 : 0;
    case FUSE_WRITE: return write_contents(reopen(fd, O_WRONLY | (request.flags & O_APPEND)));
    case FUSE_FALLOCATE:
        fd = reopen(fd, O_WRONLY);
        return fd < 0 ? -1 : fallocate(fd, (int)request.flags, (off_t)request.offset, (off_t)request.size);
    case FUSE_LINK: return add_link(fd);
    case FUSE_FORGET:
        if (!request.handle) break;
        is_held[fd] = false;
        return close(fd);
    }
    return fail(EINVAL);
}

static bool receive_request(void) {
    if (!transfer(0, &request, REQUEST_HEAD, false)) return false;
    if (!request.path_size || request.path_size >= PATH_MAX || request.data_size > MAX_DATA) return false;
    data = request.bytes + request.path_size;
    if (!transfer(0, request.bytes, request.path_size + request.data_size, false)) return false;
    data[-1] = data[request.data_size] = 0;
    return true;
}

/* A soft quota stops a full room by lowering this process's limit on the size of files to 0. */
static int error_for_vm(int error) {
    struct rlimit limit;
    return error == EFBIG && !getrlimit(RLIMIT_FSIZE, &limit) && !limit.rlim_cur ? ENOSPC : error;
}

/* serve-share FOLDER */
int serve_share(char **args) {
    if ((root = open(args[0], O_PATH | O_DIRECTORY)) < 0 || getrandom(&salt, sizeof salt, 0) < 0) return -1;
    salt |= 1ULL << 63; /* so that no handle is 0 */
    signal(SIGXFSZ, SIG_IGN);
    while (receive_request()) {
        response.handle = 0;
        ssize_t size = perform();
        response.error = size < 0 ? error_for_vm(errno) : 0;
        response.size = size < 0 ? 0 : (uint32_t)size;
        clock_gettime(CLOCK_REALTIME, &response.now);
        while (opened_count) close(opened[--opened_count]);
        if (!transfer(0, &response, RESPONSE_HEAD + response.size, true)) break;
    }
    return -1;
}
