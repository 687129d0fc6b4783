/* The file call `store-layer`, which writes the listing on stdin into an empty folder.
 *
 * The listing is hostile. Each entry is made anew, under a plain name, in a folder that this call has
 * made. So no link is ever followed, and nothing is replaced. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "layer.h"

enum { NOBODY = 65534, ID_COUNT = 65536, MAX_LINKED_BYTES = 1 << 30 };
/* As in ext4: the size of an inode, and the longest target or attributes that fit into one. */
enum { INODE = 256, IN_INODE = 59 };
/* Overlayfs lists the whiteouts of a folder that is in one layer only, unless it has this mark. */
#define ORIGIN_ATTRIBUTE "user.overlay.origin"

static char chunk[MAX_ATTRIBUTE], input[64 << 10];
static char *unread = input, *input_end = input;
static bool is_piped;
static int root;
static bool keeps_owners, changes_usr;
static uint64_t max_bytes, max_entries, bytes, entries, folders;
static uint64_t overhead; /* what the disk needs beyond `bytes`, and the room's own limit may not have counted */
static char **linked; /* the paths of the files with HAS_LINKS */
static size_t linked_count, linked_bytes;
static char capability[24]; /* of the file at hand. A write or a change of owner would clear it. */
static size_t capability_size;

static int checked(long returned) {
    if (returned < 0) fail(errno);
    return (int)returned;
}

/* Returns how many bytes of the listing are at `unread`, up to `most`. At its end that is 0. */
static size_t available(uint64_t most) {
    if (unread == input_end) input_end = (unread = input) + checked(read(0, input, sizeof input));
    return (size_t)(input_end - unread) < most ? (size_t)(input_end - unread) : most;
}

static void take(void *into, size_t size) {
    for (size_t count; size; size -= count, unread += count) {
        if (!(count = available(size))) fail(EBADMSG);
        into = mempcpy(into, unread, count);
    }
}

/* Most of a large file goes straight from the listing to `fd`. */
static void take_into_file(int fd, uint64_t size) {
    for (size_t count; size; size -= count) {
        size_t most = size < 1 << 30 ? size : 1 << 30;
        if (unread < input_end || size < sizeof input) {
            count = available(size);
            count = (size_t)checked(write(fd, unread, count));
            unread += count;
        } else {
            count = (size_t)checked(is_piped ? splice(0, NULL, fd, NULL, most, 0) : sendfile(fd, 0, NULL, most));
        }
        if (!count) fail(EBADMSG);
    }
}

static void take_text(char *into, uint64_t size, size_t capacity) {
    if (!size || size >= capacity) fail(EBADMSG);
    take(into, size);
    into[size] = 0;
    if (strlen(into) != size) fail(EBADMSG);
}

/* Counts whole blocks, since that is what they take on the disk. */
static void spend(uint64_t size) {
    if (size > max_bytes - bytes || (bytes += size + -size % BLOCK) > max_bytes) fail(EFBIG);
}

static void store_attributes(int fd) {
    char name[NAME_MAX + 1];
    uint64_t total = 0;
    for (struct pair sizes; take(&sizes, sizeof sizes), sizes.first;) {
        take_text(name, sizes.first, sizeof name);
        if (!is_carried(name) || sizes.second > MAX_ATTRIBUTE) fail(EBADMSG);
        take(chunk, sizes.second);
        total += sizes.first + sizes.second;
        if (!strcmp(name, CAPABILITY_ATTRIBUTE)) {
            if (sizes.second > sizeof capability) fail(EBADMSG);
            memcpy(capability, chunk, capability_size = sizes.second);
            continue;
        }
        /* ext4 says ENOSPC if a file's attributes pass one block. */
        if (fsetxattr(fd, name, chunk, sizes.second, XATTR_CREATE)) fail(errno == ENOSPC && total > BLOCK / 2 ? ERANGE : errno);
    }
    spend(total - total % BLOCK);
    if (total % BLOCK > IN_INODE) overhead += BLOCK;
}

static void store_extents(int fd, uint64_t size) {
    uint64_t end = 0;
    if (size > INT64_MAX) fail(EBADMSG);
    for (struct pair extent; take(&extent, sizeof extent), extent.second;) {
        if (extent.first < end || extent.first > size || extent.second > size - extent.first) fail(EBADMSG);
        spend(extent.second);
        if (extent.first > end && lseek(fd, (off_t)extent.first, SEEK_SET) < 0) fail(EFBIG);
        take_into_file(fd, extent.second);
        end = extent.first + extent.second;
    }
    if (end < size) checked(ftruncate(fd, (off_t)size));
}

/* The owner goes first, since changing it clears set-id bits. */
static void set_metadata(int folder, const char *name, const struct record *record) {
    struct timespec time = {record->seconds, record->nanoseconds};
    uid_t uid = record->uid < ID_COUNT ? record->uid : NOBODY;
    gid_t gid = record->gid < ID_COUNT ? record->gid : NOBODY;
    if (record->nanoseconds < 0 || record->nanoseconds >= 1000000000) fail(EBADMSG);
    if (keeps_owners) checked(fchownat(folder, name, uid, gid, AT_SYMLINK_NOFOLLOW));
    if (!S_ISLNK(record->mode)) checked(fchmodat(folder, name, record->mode & 07777, 0));
    checked(utimensat(folder, name, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW));
}

static void store_entries(int folder);

static void store_entry(int folder, const char *name, const struct record *record) {
    int fd = -1;
    capability_size = 0;
    if (record->link) {
        if (record->link > linked_count) fail(EBADMSG);
        checked(linkat(root, linked[record->link - 1], folder, name, 0));
        return;
    }
    switch (record->mode & S_IFMT) {
    case S_IFCHR:
        checked(mknodat(folder, name, S_IFCHR, 0));
        checked(fsetxattr(folder, ORIGIN_ATTRIBUTE, "", 0, 0));
        return;
    case S_IFIFO: checked(mknodat(folder, name, S_IFIFO, 0)); break;
    case S_IFLNK:
        take_text(chunk, record->size, PATH_MAX);
        checked(symlinkat(chunk, folder, name));
        if (record->size > IN_INODE) overhead += BLOCK;
        break;
    case S_IFREG:
        store_attributes(fd = checked(openat(folder, name, O_WRONLY | O_CREAT | O_EXCL, 0600)));
        store_extents(fd, record->size);
        break;
    case S_IFDIR:
        checked(mkdirat(folder, name, 0700));
        overhead += BLOCK;
        store_attributes(fd = checked(openat(folder, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW)));
        if (record->flags & OPAQUE) checked(fsetxattr(fd, OPAQUE_ATTRIBUTE, "y", 1, 0));
        store_entries(fd);
        break;
    default: fail(EBADMSG);
    }
    set_metadata(folder, name, record);
    /* The kernel ties it to the rooms' root, so it means nothing on the host. */
    if (S_ISREG(record->mode) && capability_size && keeps_owners)
        checked(fsetxattr(fd, CAPABILITY_ATTRIBUTE, capability, capability_size, 0));
    if (fd >= 0) checked(close(fd));
    if (!(record->flags & HAS_LINKS)) return;
    if ((linked_bytes += strlen(layer_path)) > MAX_LINKED_BYTES) fail(ENOMEM);
    if (!(linked_count & (linked_count - 1))) linked = resize(linked, (2 * linked_count + 1) * sizeof *linked);
    linked[linked_count++] = strcpy(resize(NULL, strlen(layer_path) + 1), layer_path);
}

static void store_entries(int folder) {
    char name[NAME_MAX + 1];
    folders++;
    for (struct record record; take(&record, sizeof record), record.mode;) {
        take_text(name, record.name_size, sizeof name);
        char *cut = enter(name);
        if (strchr(name, '/') || (folder == root && is_reserved(name))) fail(EBADMSG);
        if (++entries > max_entries) fail(E2BIG);
        overhead += INODE + record.name_size;
        changes_usr |= folder == root && !strcmp(name, "usr");
        store_entry(folder, name, &record);
        *cut = 0;
    }
}

/* `limits` is "BYTES ENTRIES". It prints what it has stored, as JSON. */
int store_layer(const char *folder, const char *limits, bool owners) {
    struct listing listing;
    if (sscanf(limits, "%lu %lu", &max_bytes, &max_entries) != 2) return EINVAL;
    keeps_owners = owners;
    root = checked(open(folder, O_RDONLY | O_DIRECTORY));
    is_piped = lseek(0, 0, SEEK_CUR) < 0;
    take(&listing, sizeof listing);
    store_entries(root);
    if (available(1)) fail(EBADMSG);
#define JSON(flag) (flag) ? "true" : "false"
    printf("{\"size\": %lu, \"entries\": %lu, \"folders\": %lu, \"watches\": %u, ", bytes + overhead, entries, folders,
           listing.watches);
    printf("\"is_whole\": %s, \"changes_usr\": %s, \"hard_links\": %s}", JSON(listing.is_whole), JSON(changes_usr),
           JSON(linked_count));
    return 0;
}
