/* Copies a folder up, so that overlayfs can rename it.
 *
 * Only a folder that is in no lower layer can be renamed. So once the files have been copied up, each
 * folder, the deepest first, has its entries moved into a new one that then takes its name. Open files
 * stay valid, and the tree is whole after each folder. */
#include <dirent.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "buffers.h"
#include "copy_up.h"

/* While a folder's entries are being moved, this symlink in the overlay's root reads "v1/TEMPORARY/PATH".
 * A room's disk can outlive a crash at that moment, and the next roomd then moves them back. */
#define JOURNAL ".sandroom-partial-v0-journal"
enum { FOLDER = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, MAX_PASSES = 8 };
enum { INODE_COST = 4096, SMALL_COPY = 4 << 20 };

unsigned long long soft_quota;
static const struct call *current_call;
static unsigned long long bytes_needed, inodes_needed;

static int measure(struct place *place, int folder, const char *name, const struct stat *info) {
    if (S_ISDIR(info->st_mode) && info->st_dev != place->overlay->device) return EXDEV; /* a mount point */
    if (!is_in_upper(place)) {
        inodes_needed++;
        if (S_ISREG(info->st_mode) && info->st_nlink) {
            off_t stored = info->st_blocks * 512 < info->st_size ? info->st_blocks * 512 : info->st_size;
            bytes_needed += (unsigned long long)stored / info->st_nlink;
        }
    }
    return is_lower_folder(place, info) ? visit_children(place, folder, name, measure) : 0;
}

static int copy_up_entry(struct place *place, int folder, const char *name, const struct stat *info) {
    if (!is_waiting(current_call)) return ESRCH;
    if (!S_ISDIR(info->st_mode)) return copy_up_file(place, folder, name, info);
    return is_lower_folder(place, info) ? visit_children(place, folder, name, copy_up_entry) : 0;
}

static unsigned long long bytes_used;

static int add_size(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)path, (void)walk;
    if (type == FTW_NS) return 0;
    unsigned long long size = (unsigned long long)info->st_blocks * 512;
    if (size < INODE_COST) size = INODE_COST;
    bytes_used += S_ISREG(info->st_mode) && info->st_nlink ? size / info->st_nlink : size;
    return 0;
}

/* The host holds a soft quota by killing the writer, which it cannot do to roomd. */
static bool exceeds_soft_quota(unsigned long long bytes) {
    char path[32];
    if (!soft_quota || bytes < SMALL_COPY) return false;
    bytes_used = 0;
    for (const struct overlay *overlay = overlays; overlay; overlay = overlay->next) {
        sprintf(path, "/proc/self/fd/%d/.", overlay->upper);
        nftw(path, add_size, PATH_MAX / 2, FTW_PHYS);
    }
    return bytes_used + bytes > soft_quota;
}

/* A copy cannot be taken back, so a folder that cannot fit is refused before it fills the disk. */
int copy_up_contents(const struct call *call, struct place *place) {
    struct statvfs disk;
    current_call = call;
    bytes_needed = inodes_needed = 0;
    int error = visit_place(place, measure);
    if (error || (error = result(fstatvfs(place->overlay->upper, &disk)))) return error;
    if (disk.f_blocks && bytes_needed > disk.f_bavail * disk.f_frsize) return ENOSPC;
    if (disk.f_files && inodes_needed > disk.f_ffree) return ENOSPC;
    /* On average, a file leaves half of its last block empty. */
    if (exceeds_soft_quota(bytes_needed + inodes_needed * INODE_COST / 2)) return ENOSPC;
    return visit_place(place, copy_up_entry);
}

static int copy_extended_attributes(int from, int to) {
    enum { MAX_ATTRIBUTE = 1 << 16 };
    char *names = BUFFER(MAX_ATTRIBUTE), *value = BUFFER(MAX_ATTRIBUTE);
    fremovexattr(to, "system.posix_acl_access"); /* which it may have inherited */
    fremovexattr(to, "system.posix_acl_default");
    ssize_t total = flistxattr(from, names, MAX_ATTRIBUTE);
    if (total < 0) return errno == EOPNOTSUPP ? 0 : errno;
    for (char *name = names; name < names + total; name += strlen(name) + 1) {
        ssize_t size = fgetxattr(from, name, value, MAX_ATTRIBUTE);
        if (size >= 0 && !fsetxattr(to, name, value, (size_t)size, 0)) continue;
        if (strncmp(name, "security.", 9)) return errno; /* the host's policy gives labels by itself */
    }
    return 0;
}

static int copy_attributes(int from, int to) {
    struct stat wanted, made;
    if (fstat(from, &wanted) || fstat(to, &made)) return errno;
    /* The room could have put a folder of its own at the new one's name. */
    if (made.st_uid != geteuid() || made.st_mode & 077) return EPERM;
    if (fchown(to, wanted.st_uid, wanted.st_gid)) return errno;
    int error = copy_extended_attributes(from, to);
    return error ? error : result(fchmod(to, wanted.st_mode & 07777));
}

/* Tries every entry, and returns the first error. */
static int move_entries(int from, int to) {
    int error = 0, fd = openat(from, ".", FOLDER);
    if (fd < 0) return errno;
    DIR *listing = fdopendir(fd);
    if (!listing) {
        close(fd);
        return ENOMEM;
    }
    for (struct dirent *entry; (entry = readdir(listing));) {
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (renameat(from, entry->d_name, to, entry->d_name) && !error && errno != ENOENT) error = errno;
    }
    closedir(listing);
    return error;
}

static void move_back(int parent, const char *temporary, const char *name) {
    int from = openat(parent, temporary, FOLDER), to = openat(parent, name, FOLDER);
    /* On a full disk, an entry that goes back frees the space that another needs. */
    for (int pass = 0; from >= 0 && to >= 0 && pass < MAX_PASSES && move_entries(from, to); pass++) continue;
    if (from >= 0) close(from);
    if (to >= 0) close(to);
    unlinkat(parent, temporary, AT_REMOVEDIR);
}

static int fill_and_replace(int parent, const char *temporary, const char *name) {
    int old = openat(parent, name, FOLDER), new = openat(parent, temporary, FOLDER);
    int error = old < 0 || new < 0 ? errno : copy_attributes(old, new);
    /* A call that was under way when the room was paused can still add an entry. */
    for (int pass = 1; !error && !(error = move_entries(old, new)); pass++) {
        error = result(renameat(parent, temporary, parent, name));
        if (error != ENOTEMPTY) break;
        error = pass < MAX_PASSES ? 0 : EBUSY;
    }
    if (old >= 0) close(old);
    if (new >= 0) close(new);
    return error;
}

/* Its subfolders have been replaced already. */
static int replace_one(const struct place *place, int parent, const char *name) {
    static char temporary[PATH_MAX], record[2 * PATH_MAX + 16];
    int error = name_temporary(temporary, "", MOVES);
    if (error) return error;
    sprintf(record, "v1/%s/%s", temporary, place->path);
    if (symlinkat(record, place->overlay->root, JOURNAL)) return errno;
    error = result(mkdirat(parent, temporary, 0700));
    if (!error && (error = fill_and_replace(parent, temporary, name))) move_back(parent, temporary, name);
    unlinkat(place->overlay->root, JOURNAL, 0);
    return error;
}

static int replace_tree(struct place *place, int folder, const char *name, const struct stat *info) {
    if (!is_lower_folder(place, info)) return 0;
    int error = visit_children(place, folder, name, replace_tree);
    if (!error) error = replace_one(place, folder, name);
    utimensat(folder, name, (struct timespec[]){info->st_atim, info->st_mtim}, AT_SYMLINK_NOFOLLOW);
    return error;
}

int replace_folder(struct place *place) {
    struct stat root;
    if (fstat(place->overlay->root, &root)) return errno;
    int error = visit_place(place, replace_tree);
    utimensat(place->overlay->root, ".", (struct timespec[]){root.st_atim, root.st_mtim}, 0);
    return error;
}

void undo_unfinished_move(const struct overlay *overlay) {
    char record[PATH_MAX] = "", temporary[NAME_MAX + 1];
    struct place place = {.overlay = overlay};
    struct stat info;
    const char *name;
    int path_start = 0;
    /* A journal that the room's user wrote must not move files with roomd's rights. */
    if (fstatat(overlay->root, JOURNAL, &info, AT_SYMLINK_NOFOLLOW) || info.st_uid != geteuid()) return;
    if (readlinkat(overlay->root, JOURNAL, record, sizeof record - 1) < 0) return;
    sscanf(record, "v1/%255[^/]/./%n", temporary, &path_start);
    if (!path_start || parse_temporary(temporary, NULL) != MOVES) return;
    strcpy(place.path, record + path_start - 2);
    int parent = open_parent(&place, &name);
    if (parent >= 0) {
        move_back(parent, temporary, name);
        close(parent);
    }
    unlinkat(overlay->root, JOURNAL, 0);
}
