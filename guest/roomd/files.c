/* File calls. They run inside the room, so no path or symlink can lead to the host. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cargo.h"
#include "roomd.h"

static int result(long returned) { return returned < 0 ? errno : 0; }

static int copy(int from, int to, unsigned long long limit) {
    static char chunk[MAX_CHUNK];
    while (limit) {
        ssize_t size = read(from, chunk, limit < sizeof chunk ? limit : sizeof chunk);
        if (size <= 0) return result(size);
        limit -= (size_t)size;
        for (ssize_t done = 0, written; done < size; done += written)
            if ((written = write(to, chunk + done, (size_t)(size - done))) < 0) return errno;
    }
    return 0;
}

/* Non-blocking, and regular files only: a FIFO or a device would never end. */
static int open_regular(const char *path, int flags) {
    struct stat info;
    int fd = open(path, flags | O_NONBLOCK | O_NOCTTY, 0666);
    if (fd < 0 || fstat(fd, &info)) return -1;
    errno = S_ISDIR(info.st_mode) ? EISDIR : ENXIO;
    return S_ISREG(info.st_mode) ? fd : -1;
}

static int make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        int error = result(mkdir(path, 0777));
        *slash = '/';
        if (error && error != EEXIST) return error;
    }
    return 0;
}

static int read_file(const char *path, const char *offset, const char *length) {
    int fd = open_regular(path, O_RDONLY);
    if (fd < 0 || lseek(fd, atoll(offset), SEEK_SET) < 0) return errno;
    return copy(fd, 1, strtoull(length, NULL, 10));
}

static int write_file(char *path, bool append, const char *mode) {
    int error = make_parents(path);
    if (error) return error;
    int fd = open_regular(path, O_WRONLY | O_CREAT | (append ? O_APPEND : O_TRUNC));
    if (fd < 0 || (*mode && fchmod(fd, (mode_t)atoi(mode)))) return errno;
    return copy(0, fd, ULLONG_MAX);
}

static int make_folder(char *path) {
    struct stat info;
    int error = make_parents(path);
    if (error || (error = result(mkdir(path, 0777))) != EEXIST) return error;
    return !stat(path, &info) && S_ISDIR(info.st_mode) ? 0 : EEXIST;
}

/* Prints "mode size mtime uid gid", the name and the link's target, each ended by NUL. */
static int describe(const char *path, const char *name, struct stat *info) {
    static char target[PATH_MAX];
    if (lstat(path, info)) return errno;
    ssize_t size = S_ISLNK(info->st_mode) ? readlink(path, target, sizeof target) : 0;
    printf("%u %lld %lld.%09ld %u %u%c%s%c%.*s%c", info->st_mode, (long long)info->st_size,
           (long long)info->st_mtim.tv_sec, info->st_mtim.tv_nsec, info->st_uid, info->st_gid, 0, name, 0,
           size > 0 ? (int)size : 0, target, 0);
    return 0;
}

/* `path` is a PATH_MAX buffer that holds "./a/b"; names are printed without the "./". */
static int list_folder(char *path, bool recursive) {
    size_t end = strlen(path);
    int error = 0;
    DIR *folder = opendir(path);
    if (!folder) return errno;
    for (struct dirent *entry; !error && (entry = readdir(folder));) {
        struct stat info;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (end + strlen(entry->d_name) + 2 > PATH_MAX) return ENAMETOOLONG;
        sprintf(path + end, "/%s", entry->d_name);
        error = describe(path, path + 2, &info);
        if (!error && recursive && S_ISDIR(info.st_mode)) error = list_folder(path, true);
        if (error == ENOENT || error == EACCES) error = 0; /* gone, or closed as its mode shows */
    }
    closedir(folder);
    return error;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)type, (void)walk;
    return remove(path);
}

static int remove_tree(const char *path) {
    return result(nftw(path, remove_entry, PATH_MAX / 2, FTW_DEPTH | FTW_PHYS));
}

/* Out of a layer or across mounts, a move is a copy. The host has mv make it, if there is one. */
static int move(const char *from, const char *to) {
    char root[] = "/", owner[40] = "-1 -1 -1";
    struct stat info;
    int ends[2], status, error = result(rename(from, to));
    if (error != EXDEV || !access("/bin/mv", X_OK)) return error;
    if (lstat(from, &info) || (S_ISDIR(info.st_mode) && rmdir(to) && errno != ENOENT) || pipe(ends)) return errno;
    pid_t child = fork();
    if (child < 0 || dup2(ends[!child], !child) < 0) return errno;
    close(ends[0]), close(ends[1]);
    if (!child) _exit((error = dump(from, to, false)) ? error : result(fflush(stdout)));
    if (getuid()) sprintf(owner, "%u %u -1", getuid(), getgid());
    if ((error = fill(root, owner))) return error;
    if (waitpid(child, &status, 0) < 0) return errno;
    return !WIFEXITED(status) ? EINTR : WEXITSTATUS(status) ? WEXITSTATUS(status) : remove_tree(from);
}

static int dispatch(const char *name, char *path, char *first, char *second) {
    static char relative[PATH_MAX] = ".";
    struct stat info;
    bool flag = *first == '1';
    if (!strcmp(name, "read")) return read_file(path, first, second);
    if (!strcmp(name, "write")) return write_file(path, flag, second);
    if (!strcmp(name, "stat")) return describe(path, "", &info);
    if (!strcmp(name, "list")) return chdir(path) ? errno : list_folder(relative, flag);
    if (!strcmp(name, "mkdir")) return make_folder(path);
    if (!strcmp(name, "move")) return move(path, first);
    if (!strcmp(name, "link")) return result(symlink(first, path));
    if (!strcmp(name, "dump")) return dump(path, first, *second == '1');
    if (!strcmp(name, "fill")) return fill(path, first);
    if (!strcmp(name, "remove")) return flag ? remove_tree(path) : result(remove(path));
    if (!strcmp(name, "layer")) return dump_layer(path, first);
    if (!strcmp(name, "watch")) return watch(path, flag);
    return ENOSYS;
}

/* argv is always NAME PATH FIRST SECOND. */
int run_builtin(char **argv) {
    if (!argv[1] || !*argv[1] || !argv[2] || !argv[3]) return EINVAL;
    int error = dispatch(argv[0], argv[1], argv[2], argv[3]);
    return error ? error : result(fflush(stdout));
}
