/* Copies a file up together with its other names, which overlayfs would leave with the old contents.
 *
 * The names are searched for outwards from the file, until there are as many as it has links. A name in
 * a lower layer never moves, so no folder is searched twice in a room's life. */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "copy_up.h"

struct name {
    struct name *next;
    char path[];
};

struct linked_file {
    struct { long long overlay, device, inode; } key;
    nlink_t count;
    struct name *names;
};

static void *linked_files, *searched_folders; /* trees of tsearch */

static int by_key(const void *a, const void *b) { return memcmp(a, b, sizeof((struct linked_file *)a)->key); }

static int by_text(const void *a, const void *b) { return strcmp(a, b); }

/* Returns the file's entry in the index, or NULL if memory has run out. */
static struct linked_file *index_entry(const struct overlay *overlay, const struct stat *info) {
    struct linked_file *file = malloc(sizeof *file), **found;
    if (!file) return NULL;
    *file = (struct linked_file){.key = {overlay->number, (long long)info->st_dev, (long long)info->st_ino}};
    found = tsearch(file, &linked_files, by_key);
    if (!found || *found != file) free(file);
    return found ? *found : NULL;
}

static int add_name(const struct place *place, const struct stat *info) {
    struct linked_file *file = index_entry(place->overlay, info);
    struct name *name = file ? malloc(sizeof *name + strlen(place->path) + 1) : NULL;
    if (!name) return ENOMEM;
    strcpy(name->path, place->path);
    name->next = file->names;
    file->names = name;
    file->count++;
    return 0;
}

static visitor search_entry;

static int search_folder(struct place *place, int folder, const char *name) {
    char *key, **found;
    if (asprintf(&key, "%d%s", place->overlay->number, place->path) < 0) return ENOMEM;
    found = tsearch(key, &searched_folders, by_text);
    if (found && *found == key) return visit_children(place, folder, name, search_entry) == ENOMEM ? ENOMEM : 0;
    free(key);
    return found ? 0 : ENOMEM;
}

static int search_entry(struct place *place, int folder, const char *name, const struct stat *info) {
    if (S_ISDIR(info->st_mode)) return is_lower_folder(place, info) ? search_folder(place, folder, name) : 0;
    return info->st_nlink > 1 && !is_in_upper(place) ? add_name(place, info) : 0;
}

static int find_names(const struct place *place, const struct linked_file *file, nlink_t count) {
    struct place scope = *place;
    int error = 0;
    for (char *slash; !error && file->count < count && (slash = strrchr(scope.path, '/'));) {
        *slash = 0;
        int folder = open_folder(scope.overlay, scope.path);
        if (folder < 0) continue;
        error = search_folder(&scope, folder, ".");
        close(folder);
    }
    return error;
}

/* If `place` is still a name of the lower file `info`, makes it a name of the open file `copy`. */
static int relink(const struct place *place, const struct stat *info, int copy) {
    char source[32], temporary[PATH_MAX];
    const char *name;
    struct stat before;
    int error = 0, folder = open_parent(place, &name);
    if (folder < 0) return 0;
    if (is_same_file(folder, name, info) && !is_in_upper(place) && !fstat(folder, &before)) {
        sprintf(source, "/proc/self/fd/%d", copy);
        error = name_temporary(temporary, "", MODIFIES);
        if (!error) error = result(linkat(AT_FDCWD, source, folder, temporary, AT_SYMLINK_FOLLOW));
        if (!error && (error = result(renameat(folder, temporary, folder, name)))) unlinkat(folder, temporary, 0);
        utimensat(folder, ".", (struct timespec[]){before.st_atim, before.st_mtim}, 0);
    }
    close(folder);
    return error;
}

/* Any change makes overlayfs copy a file up, with its owner, mode, times and attributes. */
static int touch(int folder, const char *name, const struct stat *info) {
    struct timespec times[] = {info->st_atim, {.tv_nsec = UTIME_OMIT}};
    return result(utimensat(folder, name, times, AT_SYMLINK_NOFOLLOW));
}

int copy_up_file(struct place *place, int folder, const char *name, const struct stat *info) {
    static struct place other;
    if (S_ISDIR(info->st_mode) || is_in_upper(place)) return 0;
    if (info->st_nlink < 2) return touch(folder, name, info);
    struct linked_file *file = index_entry(place->overlay, info);
    int error = file ? find_names(place, file, info->st_nlink) : ENOMEM;
    if (error) return error;
    /* Links are made from a descriptor, since the room could put another file at this name. */
    int copy = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (copy < 0) return errno;
    error = is_same_file(copy, "", info) ? touch(folder, name, info) : ENOENT;
    other.overlay = place->overlay;
    for (struct name *each = file->names; each && !error; each = each->next) {
        strcpy(other.path, each->path);
        error = relink(&other, info, copy);
    }
    close(copy);
    return error;
}
