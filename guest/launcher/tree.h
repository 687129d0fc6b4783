/* The step that puts a room's mounts together, under the folder that will be its root.
 *
 * bubblewrap reads the whole mount table for each bind, so it is quicker to hand it one finished tree. */
#pragma once
#include <fcntl.h>
#include <linux/openat2.h>
#include <stdint.h>
#include <sys/syscall.h>

#include "mounts.h"
#include "steps.h"

/* The kernel's header for these clashes with the C library's sys/mount.h. */
enum { TREE_CLONE = 1, WHOLE_TREE = 0x8000, MOVE_FROM_FD = 0x4, MOVE_TO_FD = 0x40 };
enum { READ_ONLY = 1, NO_SETUID = 2, NO_DEVICES = 4 };
struct mount_change {
    uint64_t set, clear, propagation, user_namespace;
};

/* A symlink leads where it would in the room, and so never to the host. */
static int open_in_root(int root, const char *path) {
    struct open_how how = {.flags = O_PATH, .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
    long fd;
    do fd = syscall(SYS_openat2, root, *path ? path : "/", &how, sizeof how);
    while (fd < 0 && errno == EAGAIN); /* any mount or rename on the machine can cause this */
    return (int)fd;
}

/* Opens an absolute path, and first makes it and its parents if they are missing. */
static int open_mount_point(int root, char *path, bool is_folder) {
    int fd = open_in_root(root, path);
    char *slash = strrchr(path, '/');
    if (fd >= 0 || errno != ENOENT || !slash) return fd;
    *slash = 0;
    int parent = open_mount_point(root, path, true);
    *slash = '/';
    if (parent < 0) return -1;
    int failed = is_folder ? mkdirat(parent, slash + 1, 0755) : mknodat(parent, slash + 1, S_IFREG | 0444, 0);
    return (failed && errno != EEXIST) || close(parent) ? -1 : open_in_root(root, path);
}

/* graft ro|rw|dev SOURCE ROOT TARGET shows SOURCE, with the mounts under it, at TARGET in ROOT.
 *
 * All of them have their flags before they appear there. "dev" leaves devices usable, and moves the mount. */
static int graft(char **args) {
    bool is_dev = !strcmp(args[0], "dev"), is_writable = is_dev || !strcmp(args[0], "rw");
    struct mount_change flags = {.set = NO_SETUID | (is_dev ? 0 : NO_DEVICES) | (is_writable ? 0 : READ_ONLY)};
    struct stat source;
    int tree = (int)syscall(SYS_open_tree, AT_FDCWD, args[1], is_dev ? 0 : TREE_CLONE | WHOLE_TREE);
    if (tree < 0 || fstat(tree, &source)) return -1;
    if (syscall(SYS_mount_setattr, tree, "", AT_EMPTY_PATH | WHOLE_TREE, &flags, sizeof flags)) return -1;
    int root = open(args[2], O_PATH | O_DIRECTORY);
    int target = root < 0 ? -1 : open_mount_point(root, args[3], S_ISDIR(source.st_mode));
    if (target < 0 || check_mount_point(root, target, args[3])) return -1;
    if (syscall(SYS_move_mount, tree, "", target, "", MOVE_FROM_FD | MOVE_TO_FD)) return -1;
    return close(target) || close(root) || close(tree);
}
