/* The room's overlays: which one holds a path, and in which layer. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "copy_up.h"

enum { FOLDER = O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC };
struct overlay *overlays;

int add_overlay(char *upper_and_target) {
    struct stat info;
    struct overlay *overlay = malloc(sizeof *overlay);
    char *target = strchr(upper_and_target, ':');
    if (!overlay || !target) return EINVAL;
    *target++ = 0;
    overlay->upper = open(upper_and_target, O_PATH | O_CLOEXEC);
    overlay->root = open(target, O_PATH | O_CLOEXEC);
    if (overlay->upper < 0 || overlay->root < 0 || fstat(overlay->root, &info)) return errno;
    overlay->device = info.st_dev;
    overlay->number = overlays ? overlays->number + 1 : 0;
    overlay->next = overlays;
    overlays = overlay;
    return 0;
}

int path_of(int fd, char *path) {
    char link[32];
    sprintf(link, "/proc/self/fd/%d", fd);
    ssize_t size = readlink(link, path, PATH_MAX - 1);
    if (size < 0) return errno;
    path[size] = 0;
    return 0;
}

int append_name(char *path, const char *name) {
    size_t end = strlen(path);
    if (end + strlen(name) + 2 > PATH_MAX) return ENAMETOOLONG;
    sprintf(path + end, "/%s", name);
    return 0;
}

int open_below(const struct overlay *overlay, int top, const char *path) {
    char parts[PATH_MAX], *rest;
    struct stat info;
    int folder = openat(top, ".", O_PATH | FOLDER);
    snprintf(parts, sizeof parts, "%s", path);
    for (char *name = strtok_r(parts, "/", &rest); name && folder >= 0; name = strtok_r(NULL, "/", &rest)) {
        int child = openat(folder, name, O_PATH | FOLDER);
        close(folder);
        folder = child;
    }
    if (folder < 0 || (!fstat(folder, &info) && info.st_dev == overlay->device)) return folder;
    close(folder);
    errno = EXDEV;
    return -1;
}

int open_folder(const struct overlay *overlay, const char *path) { return open_below(overlay, overlay->root, path); }

int open_parent(const struct place *place, const char **name) {
    char parent[PATH_MAX];
    *name = strrchr(place->path, '/') + 1;
    snprintf(parent, sizeof parent, "%.*s", (int)(*name - place->path), place->path);
    return open_folder(place->overlay, parent);
}

bool is_same_file(int folder, const char *name, const struct stat *info) {
    struct stat found;
    return !fstatat(folder, name, &found, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) && found.st_dev == info->st_dev &&
           found.st_ino == info->st_ino;
}

static bool leads_to(const struct place *place, const struct stat *wanted) {
    int folder = open_folder(place->overlay, place->path);
    bool is_same = folder >= 0 && is_same_file(folder, "", wanted);
    if (folder >= 0) close(folder);
    return is_same;
}

/* The caller may see the overlay at any mount point, so each ending of the folder's path is tried. */
bool locate(const struct operand *operand, struct place *place) {
    char path[PATH_MAX];
    struct stat folder;
    if (fstat(operand->folder, &folder)) return false;
    place->overlay = overlays;
    while (place->overlay && place->overlay->device != folder.st_dev) place->overlay = place->overlay->next;
    if (!place->overlay || path_of(operand->folder, path)) return false;
    for (const char *ending = path[1] ? path : "";; ending = strchrnul(ending + 1, '/')) {
        snprintf(place->path, PATH_MAX, ".%s", ending);
        if (leads_to(place, &folder)) return !append_name(place->path, operand->name);
        if (!*ending) return false;
    }
}

bool is_in_upper(const struct place *place) {
    return !fstatat(place->overlay->upper, place->path, &(struct stat){0}, AT_SYMLINK_NOFOLLOW);
}

/* overlayfs marks the upper part of a merged folder with an attribute. Where that cannot be read, as in a VM,
 * such a folder is known by its link count of 1. On btrfs every folder has that count. */
bool is_lower_folder(const struct place *place, const struct stat *info) {
    struct stat upper, merged;
    if (!S_ISDIR(info->st_mode)) return false;
    int folder = openat(place->overlay->upper, place->path, O_RDONLY | FOLDER);
    if (folder < 0) return true;
    bool is_lower = fgetxattr(folder, "user.overlay.origin", NULL, 0) >= 0;
    if (!is_lower && !fstat(folder, &upper) && upper.st_nlink != 1) /* `info` may be from before a copy-up */
        is_lower = !fstatat(place->overlay->root, place->path, &merged, AT_SYMLINK_NOFOLLOW) && merged.st_nlink == 1;
    close(folder);
    return is_lower;
}

int visit_place(struct place *place, visitor *visit) {
    char name[NAME_MAX + 1];
    const char *last_part;
    struct stat info;
    int folder = open_parent(place, &last_part);
    if (folder < 0) return errno;
    strcpy(name, last_part); /* since the path grows during the visit */
    int error = fstatat(folder, name, &info, AT_SYMLINK_NOFOLLOW) ? errno : visit(place, folder, name, &info);
    close(folder);
    return error;
}

int visit_children(struct place *place, int folder, const char *name, visitor *visit) {
    struct stat info;
    size_t end = strlen(place->path);
    int fd = openat(folder, name, O_RDONLY | FOLDER);
    if (fd < 0) return errno;
    DIR *listing = fdopendir(fd);
    if (!listing) {
        close(fd);
        return ENOMEM;
    }
    int error = fstat(fd, &info) || info.st_dev != place->overlay->device ? EXDEV : 0;
    for (struct dirent *entry; !error && (entry = readdir(listing)); place->path[end] = 0) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        error = append_name(place->path, entry->d_name);
        if (!error) error = result(fstatat(fd, entry->d_name, &info, AT_SYMLINK_NOFOLLOW));
        if (!error) error = visit(place, fd, entry->d_name, &info);
        if (error == ENOENT) error = 0; /* it has been removed meanwhile */
    }
    closedir(listing);
    return error;
}
