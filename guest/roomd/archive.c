/* Writes and extracts the archives that archive.h describes. */
#include "archive.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "buffers.h"
#include "wire.h"

struct overrides {
    int uid, gid, mode; /* -1 keeps the entry's own */
    enum { KEEP, UPDATE, EXACT } folders;
};

/* A folder whose mode and time are set last, since filling it needs the one and changes the other. */
struct unfinished {
    struct unfinished *earlier;
    unsigned bits;
    struct timespec times[2];
    char name[];
};
static struct unfinished *unfinished;

/* A file with several hard links, and the first name under which it was written. */
struct linked {
    dev_t device;
    ino_t inode;
    char name[];
};

static const char *top_name;
static size_t top_length;

static int copy_bytes(FILE *from, FILE *to, long long size) {
    char *chunk = BUFFER(MAX_CHUNK);
    for (size_t part; size > 0; size -= (long long)part) {
        part = size < MAX_CHUNK ? (size_t)size : MAX_CHUNK;
        if (fread(chunk, 1, part, from) != part) return EIO;
        if (fwrite(chunk, 1, part, to) != part) return errno;
    }
    return 0;
}

static int by_identity(const void *a, const void *b) { return memcmp(a, b, sizeof(struct linked)); }

/* Returns the name under which this file was first seen, "" if it is new, or NULL if memory has run out. */
static const char *earlier_name(const struct stat *info, const char *name) {
    static void *seen;
    struct linked *file = malloc(sizeof *file + strlen(name) + 1), **first;
    if (!file) return NULL;
    file->device = info->st_dev;
    file->inode = info->st_ino;
    strcpy(file->name, name);
    if (!(first = tsearch(file, &seen, by_identity))) return NULL;
    return *first == file ? "" : (*first)->name;
}

static int write_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    static char name[PATH_MAX], link_target[PATH_MAX];
    const char *target = "";
    (void)walk;
    if (type == FTW_DNR || type == FTW_NS) return EACCES;
    if (snprintf(name, sizeof name, "%s%s", top_name, path + top_length) >= PATH_MAX) return ENAMETOOLONG;
    if (S_ISLNK(info->st_mode)) {
        ssize_t size = readlink(path, link_target, sizeof link_target - 1);
        if (size < 0) return errno;
        link_target[size] = 0;
        target = link_target;
    } else if (S_ISREG(info->st_mode) && info->st_nlink > 1 && !(target = earlier_name(info, name))) {
        return ENOMEM;
    }
    long long size = S_ISREG(info->st_mode) && !*target ? info->st_size : 0;
    printf("%u %lld %lld %u %u", info->st_mode, size, (long long)info->st_mtime, info->st_uid, info->st_gid);
    printf(" %ld%c%s%c%s%c", info->st_mtim.tv_nsec, 0, name, 0, target, 0);
    if (!size) return 0;
    FILE *file = fopen(path, "r");
    if (!file) return errno;
    int error = copy_bytes(file, stdout, size);
    fclose(file);
    return error;
}

int write_archive(const char *path, const char *name, bool follow) {
    if (follow && !(path = realpath(path, NULL))) return errno;
    top_name = name;
    top_length = strlen(path);
    int error = nftw(path, write_entry, PATH_MAX / 2, FTW_PHYS);
    return error < 0 ? errno : error;
}

/* Makes the missing folders that lead to the path's last slash, with this owner. */
static int make_folders(char *path, int uid, int gid) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        bool failed = mkdir(path, 0755) ? errno != EEXIST : chown(path, (uid_t)uid, (gid_t)gid);
        *slash = '/';
        if (failed) return errno;
    }
    return 0;
}

static int make_file(const char *name, long long size) {
    FILE *file = fopen(name, "wx");
    if (!file) return errno;
    int error = copy_bytes(stdin, file, size);
    return fclose(file) ? errno : error;
}

/* Whether it is a folder below the working one, and neither a link to one nor a mount such as /proc. */
static bool is_subfolder(const char *name) {
    struct stat top, info;
    return strcmp(name, ".") && !stat(".", &top) && !lstat(name, &info) && S_ISDIR(info.st_mode) &&
           info.st_dev == top.st_dev;
}

static int extract_entry(const char *numbers, char *name, const char *target, const struct overrides *overrides) {
    struct stat existing;
    unsigned mode;
    long long size, seconds;
    long nanoseconds = 0;
    int uid, gid, error;
    int count = sscanf(numbers, "%u %lld %lld %d %d %ld", &mode, &size, &seconds, &uid, &gid, &nanoseconds);
    if (count < 5 || !*name) return EINVAL;
    if (overrides->uid >= 0) uid = overrides->uid;
    if (overrides->gid >= 0) gid = overrides->gid;
    bool has_folder = S_ISDIR(mode) && !stat(name, &existing) && S_ISDIR(existing.st_mode);
    bool updates_top = overrides->folders == EXACT && !strcmp(name, ".");
    if (has_folder && !updates_top && !(overrides->folders != KEEP && is_subfolder(name))) return 0;
    if (!has_folder && unlink(name) && errno != ENOENT) return errno;
    if ((error = make_folders(name, uid, gid))) return error;
    if (S_ISREG(mode) && *target) return link(target, name) ? errno : 0;

    if (S_ISREG(mode)) error = make_file(name, size);
    else if (S_ISDIR(mode)) error = !has_folder && mkdir(name, 0700) ? errno : 0;
    else if (S_ISLNK(mode)) error = symlink(target, name) ? errno : 0;
    else if (S_ISFIFO(mode)) error = mkfifo(name, 0600) ? errno : 0;
    else return 0;
    if (error) return error;

    unsigned bits = overrides->mode < 0 ? mode & 07777 : (unsigned)overrides->mode;
    struct timespec time = {.tv_sec = seconds, .tv_nsec = nanoseconds}, times[2] = {time, time};
    if (S_ISDIR(mode) && overrides->folders == EXACT) {
        struct unfinished *folder = malloc(sizeof *folder + strlen(name) + 1);
        if (!folder) return ENOMEM;
        *folder = (struct unfinished){unfinished, bits, {time, time}};
        strcpy(folder->name, name);
        unfinished = folder;
    }
    if (S_ISDIR(mode) && getuid()) bits |= S_IRWXU; /* only root could go on to fill it */
    /* The owner goes first, since changing it clears set-id bits. */
    if (lchown(name, (uid_t)uid, (gid_t)gid) || (!S_ISLNK(mode) && chmod(name, bits))) return errno;
    return utimensat(AT_FDCWD, name, times, AT_SYMLINK_NOFOLLOW) ? errno : 0;
}

/* The latest goes first, so a folder is closed only after those inside it. */
static int finish_folders(void) {
    for (const struct unfinished *folder = unfinished; folder; folder = folder->earlier)
        if (utimensat(AT_FDCWD, folder->name, folder->times, 0) || chmod(folder->name, folder->bits)) return errno;
    return 0;
}

int extract_archive(char *folder, const char *overrides_text) {
    char *fields[3] = {0};
    size_t sizes[3] = {0};
    struct overrides overrides = {0};
    int error;
    int count = sscanf(overrides_text, "%d %d %d %u", &overrides.uid, &overrides.gid, &overrides.mode,
                       &overrides.folders);
    if (count < 3) return EINVAL;
    if ((error = make_folders(folder, overrides.uid, overrides.gid))) return error;
    if (chdir(folder)) return errno;
    for (;;) {
        for (int i = 0; i < 3; i++)
            if (getdelim(&fields[i], &sizes[i], 0, stdin) < 0) return i || !feof(stdin) ? EIO : finish_folders();
        if ((error = extract_entry(fields[0], fields[1], fields[2], &overrides))) {
            fputs(fields[1], stdout);
            fflush(stdout);
            return error;
        }
    }
}
