/* The file calls that are built into roomd. They run inside the room, so no path or symlink can lead to the host. */
#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "archive.h"
#include "files.h"
#include "layer.h"
#include "roomd.h"

int write_all(int fd, const char *bytes, size_t size) {
    for (ssize_t written; size; bytes += written, size -= (size_t)written)
        if ((written = write(fd, bytes, size)) < 0) return errno;
    return 0;
}

int make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        int error = result(mkdir(path, 0777));
        *slash = '/';
        if (error && error != EEXIST) return error;
    }
    return 0;
}

int make_folder(char *path) {
    struct stat info;
    int error = make_parents(path);
    if (error || (error = result(mkdir(path, 0777))) != EEXIST) return error;
    return !stat(path, &info) && S_ISDIR(info.st_mode) ? 0 : EEXIST;
}

/* Prints "mode size mtime uid gid", the name and the link's target, each ended by NUL. */
int print_info(const char *path, const char *name, struct stat *info) {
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
        bool is_in_use;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (parse_temporary(entry->d_name, &is_in_use) && is_in_use) continue;
        if (end + strlen(entry->d_name) + 2 > PATH_MAX) return ENAMETOOLONG;
        sprintf(path + end, "/%s", entry->d_name);
        error = print_info(path, path + 2, &info);
        if (!error && recursive && S_ISDIR(info.st_mode)) error = list_folder(path, true);
        if (error == ENOENT || error == EACCES) error = 0; /* it has been removed, or may not be listed */
    }
    closedir(folder);
    return error;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)type, (void)walk;
    return remove(path);
}

int remove_tree(const char *path) {
    return result(nftw(path, remove_entry, PATH_MAX / 2, FTW_DEPTH | FTW_PHYS));
}

static int unlock_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)walk;
    mode_t needed = S_ISDIR(info->st_mode) ? S_IRWXU : S_ISREG(info->st_mode) ? S_IRUSR : 0;
    if (type == FTW_NS || !(needed & ~info->st_mode)) return 0;
    if (chmod(path, info->st_mode | needed)) return -1;
    return type == FTW_DNR ? nftw(path, unlock_entry, PATH_MAX / 2, FTW_PHYS) : 0;
}

/* Lets the owner read and remove all of a tree, as root can anyway. Go's module cache has read-only folders. */
static int unlock_tree(const char *path) { return getuid() ? result(nftw(path, unlock_entry, PATH_MAX / 2, FTW_PHYS)) : 0; }

static int write_one(char *path, const char *flags, const char *mode, char **more) {
    struct attributes attributes = {more[0], more[0] ? more[1] : NULL};
    return write_file(path, atoi(flags), *mode ? atoi(mode) : -1, attributes.lines ? &attributes : NULL);
}

static int dispatch(const char *name, char *path, char *first, char *second, char **more) {
    static char relative[PATH_MAX] = ".";
    struct stat info;
    bool flag = *first == '1';
    if (!strcmp(name, "read")) return read_file(path, atoll(first), strtoull(second, NULL, 10));
    if (!strcmp(name, "write")) return write_one(path, first, second, more);
    if (!strcmp(name, "write-batch")) return write_batch((unsigned)atoi(first));
    if (!strcmp(name, "read-batch")) return read_batch((unsigned)atoi(first), strtoull(second, NULL, 10));
    if (!strcmp(name, "stat")) return print_info(path, "", &info);
    if (!strcmp(name, "describe")) return describe_files(first);
    if (!strcmp(name, "list")) return chdir(path) ? errno : list_folder(relative, flag);
    if (!strcmp(name, "mkdir")) return make_folder(path);
    if (!strcmp(name, "move")) return move(path, first);
    if (!strcmp(name, "link")) return *second == '1' ? replace_with_link(path, first) : result(symlink(first, path));
    if (!strcmp(name, "dump")) return write_archive(path, first, *second == '1');
    if (!strcmp(name, "fill")) return extract_archive(path, first);
    if (!strcmp(name, "unlock")) return unlock_tree(path);
    if (!strcmp(name, "remove")) return flag ? remove_tree(path) : result(remove(path));
    if (!strcmp(name, "store-layer")) return store_layer(path, first, *second == '1');
    if (!strcmp(name, "watch")) return watch(path, flag, *second == '1');
    if (!strcmp(name, "settle")) return settle(atoi(first));
    return ENOSYS;
}

/* argv is NAME PATH FIRST SECOND, except that `layer` and `write` take three words or more. */
int run_builtin(char **argv) {
    if (!argv[1] || !*argv[1] || !argv[2] || !argv[3]) return EINVAL;
    if (!strcmp(argv[0], "layer")) wait_for_copy_up();
    int error =
        !strcmp(argv[0], "layer") ? list_layer(argv + 1) : dispatch(argv[0], argv[1], argv[2], argv[3], argv + 4);
    return error ? error : result(fflush(stdout));
}
