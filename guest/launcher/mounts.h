/* The step that puts a volume or a tmpfs in its place, in a room that has started and has run nothing yet.
 *
 * It runs inside the room's root, where an image's symlinks lead nowhere else.
 * sandroom/walls/options.py lists the steps. */
#pragma once
#include <limits.h>
#include <sys/mount.h>

#include "steps.h"

static int make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        if (access(path, F_OK) && mkdir(path, 0755) && errno != EEXIST) return -1;
    }
    return 0;
}

/* Another room may be making the same one, in a volume that both have. */
static int make_missing_path(char *path, bool is_folder) {
    if (!access(path, F_OK)) return 0;
    if (make_parents(path)) return -1;
    return (is_folder ? mkdir(path, 0755) : mknod(path, S_IFREG | 0644, 0)) && errno != EEXIST;
}

/* The host and roomd trust what they find in these folders. */
static bool is_reserved(const char *path) {
    static const char *const folders[] = {"/", "/proc", "/dev", "/sys", "/.sandroom"};
    size_t first = 1 + strcspn(path + 1, "/");
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++)
        if (strlen(folders[i]) == first && !strncmp(path, folders[i], first)) return true;
    return *path != '/';
}

static int path_of(int fd, char path[PATH_MAX]) {
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t size = readlink(link, path, PATH_MAX - 1);
    if (size >= 0) path[size] = 0;
    return size < 0;
}

/* Fails if a symlink led `target` to a reserved folder of `root`. `point` is what it led to. */
static int check_mount_point(int root, int point, const char *target) {
    char above[PATH_MAX], whole[PATH_MAX];
    if (path_of(root, above) || path_of(point, whole)) return -1;
    size_t size = strlen(above);
    errno = EINVAL;
    if (strncmp(whole, above, size) || whole[size] != '/') return -1;
    return strcmp(whole + size, target) && is_reserved(whole + size);
}

static int own_fds = -1;

/* find-fds PATH opens this process's folder of descriptors, which a room's /proc may not show. */
static int find_fds(char **args) { return (own_fds = open(args[0], O_PATH | O_DIRECTORY)) < 0; }

/* place SOURCE TARGET moves a mount. It needs find-fds.
 *
 * The target is opened before it is checked, since another room can swap a symlink in a shared volume. */
static int place_mount(char **args) {
    char name[16], resolved[PATH_MAX] = "";
    struct stat source;
    if (stat(args[0], &source) || make_missing_path(args[1], S_ISDIR(source.st_mode))) return -1;
    int target = open(args[1], O_PATH);
    snprintf(name, sizeof name, "%d", target);
    if (target < 0 || fchdir(own_fds) || readlink(name, resolved, sizeof resolved - 1) < 0) return -1;
    errno = EINVAL;
    if (is_reserved(resolved) && strcmp(args[1], "/dev/shm")) return -1;
    return mount(args[0], name, NULL, MS_BIND | MS_REC, NULL) || umount2(args[0], MNT_DETACH) || close(target);
}

/* tmpfs FOLDER exec|noexec OPTIONS makes the folder too. */
static int mount_tmpfs(char **args) {
    unsigned long flags = MS_NOSUID | MS_NODEV | (strcmp(args[1], "exec") ? MS_NOEXEC : 0);
    return make_missing_path(args[0], true) || mount("tmpfs", args[0], "tmpfs", flags, args[2]);
}
