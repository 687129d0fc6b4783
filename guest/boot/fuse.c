/* Answers the VM's kernel, through FUSE, by asking the host.
 *
 * Writes are not cached, so the host has each one when it returns. Each handler returns 0 or an
 * errno, and leaves its answer in `response`. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "daemon.h"

#define FOREVER (1ULL << 30)
int fuse;
bool is_writable;
static const struct fuse_in_header *header; /* of the request being served */
static uint64_t linked_writes;              /* to files that have other names too */

/* An open folder's entries. The host's offsets would skip some when others are removed meanwhile. */
struct listing {
    char *entries;
    size_t size;
};

static int answer(const void *bytes, size_t size) {
    memcpy(response.data, bytes, response.size = (uint32_t)size);
    return 0;
}

static void send_to_kernel(uint64_t unique, int code, void *bytes, size_t size) {
    struct fuse_out_header head = {(uint32_t)(sizeof head + size), code, unique};
    if (writev(fuse, (struct iovec[]){{&head, sizeof head}, {bytes, size}}, 2) < 0 && errno != ENOENT) _exit(1);
}

static int ask_about_range(uint32_t operation, struct node *node, uint64_t offset, uint64_t size, uint32_t flags) {
    begin_request(operation, node, NULL);
    request.offset = offset;
    request.size = size;
    request.flags = flags;
    return ask_host();
}

/* Only the room changes what is under /lower. The caller's mounts may change on the host, and a
 * restored room lacks the files that doors wrote under /etc, since snapshots leave those out. */
static uint64_t cache_seconds(const char *path, uint32_t mode) {
    if (is_writable && S_ISREG(mode) && !strncmp(path, "/lower/etc/", 11)) return 0;
    return strncmp(path, "/lower", 6) ? 0 : FOREVER;
}

/* Takes the attributes from the host's response. A hard link's may change through its other names. */
static struct fuse_attr_out take_attributes(struct node *node, const char *path) {
    struct fuse_attr_out found = {0};
    memcpy(&found.attr, response.data, sizeof found.attr);
    bool has_links = found.attr.nlink > 1 && !S_ISDIR(found.attr.mode);
    if (has_links || !node->inode_number) node->inode_number = found.attr.ino;
    node->is_linked |= has_links && is_writable;
    node->mode = found.attr.mode;
    found.attr.ino = node->inode_number;
    found.attr.blksize = is_writable ? 64 << 10 : 0; /* which programs take as the size of their writes */
    found.attr_valid = node->is_linked ? 0 : cache_seconds(path, node->mode);
    return found;
}

static int ask_for_attributes(struct node *node) {
    int error = ask_host();
    if (error) return error;
    struct fuse_attr_out found = take_attributes(node, request.bytes);
    return answer(&found, sizeof found);
}

/* Sends a request whose response describes the child at `path`. */
static int ask_for_entry(struct node *parent, const char *name, const char *path) {
    int error = ask_host();
    if (error) return error;
    struct node *child = hold_child(parent, name);
    struct fuse_attr_out found = take_attributes(child, path);
    struct fuse_entry_out entry = {.nodeid = (uintptr_t)child, .entry_valid = cache_seconds(path, child->mode),
                                   .attr_valid = found.attr_valid, .attr = found.attr};
    return answer(&entry, sizeof entry);
}

static int look_up(struct node *parent, const char *name) {
    begin_request(FUSE_GETATTR, parent, name);
    int error = ask_for_entry(parent, name, request.bytes);
    struct fuse_entry_out absent = {.entry_valid = cache_seconds(request.bytes, 0)}; /* node 0 caches the absence */
    return error == ENOENT ? answer(&absent, sizeof absent) : error;
}

static struct timespec new_time(uint32_t valid, uint32_t given, uint32_t now, uint64_t seconds, uint32_t nanoseconds) {
    return (struct timespec){(time_t)seconds, !(valid & given) ? UTIME_OMIT : valid & now ? UTIME_NOW : nanoseconds};
}

static int set_attributes(struct node *node, const struct fuse_setattr_in *in) {
    begin_request(FUSE_SETATTR, node, NULL);
    request.flags = in->valid;
    request.size = in->size;
    request.mode = in->mode;
    request.uid = in->uid;
    request.gid = in->gid;
    request.times[0] = new_time(in->valid, FATTR_ATIME, FATTR_ATIME_NOW, in->atime, in->atimensec);
    request.times[1] = new_time(in->valid, FATTR_MTIME, FATTR_MTIME_NOW, in->mtime, in->mtimensec);
    return ask_for_attributes(node);
}

static int create(struct node *parent, const char *name, uint32_t mode, const char *link_target) {
    begin_request(FUSE_MKNOD, parent, name);
    request.mode = mode;
    request.uid = header->uid;
    request.gid = header->gid;
    add_data(link_target, strlen(link_target));
    return ask_for_entry(parent, name, request.bytes);
}

static bool writes(uint32_t open_flags) { return (open_flags & O_ACCMODE) != O_RDONLY; }

static int create_and_open(struct node *parent, const char *name, const struct fuse_create_in *in) {
    int error = create(parent, name, in->mode, "");
    if (error) return error;
    find_child(parent, name)->writers += writes(in->flags);
    memset(response.data + response.size, 0, sizeof(struct fuse_open_out));
    response.size += sizeof(struct fuse_open_out);
    return 0;
}

static int add_link(struct node *parent, const char *name, uint64_t old_id) {
    struct fuse_notify_inval_inode_out attributes_only = {.ino = old_id, .off = -1};
    send_to_kernel(0, FUSE_NOTIFY_INVAL_INODE, &attributes_only, sizeof attributes_only);
    begin_request(FUSE_LINK, node_by_id(old_id), NULL);
    add_path(parent, name);
    return ask_for_entry(parent, name, request.bytes + request.path_size);
}

/* The host's overlay copies a file up when it is opened for writing, and cannot once that is deleted. */
static int prepare_to_delete(struct node *node) {
    return node && node->writers ? ask_about_range(FUSE_OPEN, node, 0, 0, 0) : 0;
}

static void mark_deleted(struct node *node) {
    node->handle = response.handle;
    move_node(node, NULL, "");
}

/* The kernel has looked up every name that it removes or renames, so their nodes exist. */
static int remove_entry(struct node *parent, const char *name) {
    struct node *node = find_child(parent, name);
    int error = prepare_to_delete(node);
    if (error) return error;
    begin_request(header->opcode, parent, name);
    if (!(error = ask_host())) mark_deleted(node);
    return error;
}

static int rename_entry(struct node *parent, const char *name, struct node *new_parent, uint32_t flags) {
    const char *new_name = name + strlen(name) + 1;
    struct node *moved = find_child(parent, name), *other = find_child(new_parent, new_name);
    int error = prepare_to_delete(other);
    if (error) return error;
    begin_request(FUSE_RENAME2, parent, name);
    add_path(new_parent, new_name);
    request.flags = flags;
    if ((error = ask_host())) return error;
    if (other) mark_deleted(other);
    move_node(moved, new_parent, new_name);
    if (other && flags & RENAME_EXCHANGE) move_node(other, parent, name);
    return 0;
}

static int open_file(struct node *node, uint32_t flags) {
    int error = writes(flags) || flags & O_TRUNC ? ask_about_range(FUSE_OPEN, node, 0, 0, flags) : 0;
    if (error) return error;
    node->writers += writes(flags);
    bool may_be_stale = node->is_linked && node->linked_writes != linked_writes;
    node->linked_writes = linked_writes;
    struct fuse_open_out opened = {.open_flags = may_be_stale ? 0 : FOPEN_KEEP_CACHE};
    return answer(&opened, sizeof opened);
}

static int close_file(struct node *node, uint32_t flags) {
    node->writers -= writes(flags);
    return 0;
}

static int write_file(struct node *node, const struct fuse_write_in *in) {
    linked_writes += node->is_linked;
    begin_request(FUSE_WRITE, node, NULL);
    request.offset = in->offset;
    /* The kernel does not see the end of a file move through its other names. */
    request.flags = node->is_linked && !(in->write_flags & FUSE_WRITE_CACHE) ? in->flags : 0;
    add_data(in + 1, in->size);
    return ask_host();
}

static int open_folder(void) {
    struct listing *listing = allocate(NULL, sizeof *listing);
    *listing = (struct listing){0};
    return answer(&(struct fuse_open_out){.fh = (uintptr_t)listing}, sizeof(struct fuse_open_out));
}

/* Each entry's offset becomes that of the next one in the listing. */
static int fetch_listing(struct node *node, struct listing *listing) {
    listing->size = 0;
    for (uint64_t offset = 0;;) {
        int error = ask_about_range(FUSE_READDIR, node, offset, MAX_DATA, 0);
        if (error || !response.size) return error;
        size_t end = listing->size + response.size;
        listing->entries = allocate(listing->entries, end);
        memcpy(listing->entries + listing->size, response.data, response.size);
        while (listing->size < end) {
            struct fuse_dirent *entry = (void *)(listing->entries + listing->size);
            offset = entry->off;
            entry->off = listing->size += FUSE_DIRENT_SIZE(entry);
        }
    }
}

static int read_folder(struct node *node, const struct fuse_read_in *in) {
    struct listing *listing = (void *)(uintptr_t)in->fh;
    if (!listing) return ask_about_range(FUSE_READDIR, node, in->offset, in->size, 0);
    int error = in->offset && listing->entries ? 0 : fetch_listing(node, listing);
    if (error || in->offset >= listing->size) return error ? error : answer("", 0);
    size_t left = listing->size - in->offset;
    return answer(listing->entries + in->offset, left < in->size ? left : in->size); /* a cut entry is ignored */
}

static int close_folder(struct listing *listing) {
    free(listing->entries);
    free(listing);
    return 0;
}

static int negotiate(void) {
    struct fuse_init_out init = {
        .major = 7, .minor = 31, .max_readahead = MAX_DATA, .max_write = MAX_DATA, .max_pages = MAX_DATA / 4096,
        .flags = FUSE_ASYNC_READ | FUSE_AUTO_INVAL_DATA | FUSE_MAX_PAGES | FUSE_CACHE_SYMLINKS | FUSE_BIG_WRITES |
                 FUSE_ATOMIC_O_TRUNC,
    };
    return answer(&init, sizeof init);
}

/* The fixed arguments of each request. A name or data may follow them. */
union arguments {
    struct fuse_forget_in forget;
    struct fuse_batch_forget_in batch;
    struct fuse_setattr_in setattr;
    struct fuse_mknod_in mknod;
    struct fuse_mkdir_in mkdir;
    struct fuse_create_in create;
    struct fuse_link_in link;
    struct fuse_rename_in rename;
    struct fuse_rename2_in rename2;
    struct fuse_open_in open;
    struct fuse_release_in release;
    struct fuse_read_in read;
    struct fuse_write_in write;
    struct fuse_fallocate_in fallocate;
    struct fuse_lseek_in lseek;
};
#define AFTER(member) ((const char *)(&in->member + 1))

static int handle(struct node *node, const union arguments *in) {
    const char *name = (const char *)in;
    uint32_t operation = header->opcode;
    switch (operation) {
    case FUSE_INIT: return negotiate();
    case FUSE_LOOKUP: return look_up(node, name);
    case FUSE_GETATTR: return begin_request(operation, node, NULL), ask_for_attributes(node);
    case FUSE_READLINK:
    case FUSE_STATFS: return ask_about_range(operation, node, 0, 0, 0);
    case FUSE_READ: return ask_about_range(operation, node, in->read.offset, in->read.size, 0);
    case FUSE_READDIR: return read_folder(node, &in->read);
    }
    if (!is_writable) return ENOSYS; /* with no OPEN or OPENDIR, the kernel keeps what it has read */
    switch (operation) {
    case FUSE_SETATTR: return set_attributes(node, &in->setattr);
    case FUSE_MKNOD: return create(node, AFTER(mknod), in->mknod.mode, "");
    case FUSE_MKDIR: return create(node, AFTER(mkdir), S_IFDIR | in->mkdir.mode, "");
    case FUSE_SYMLINK: return create(node, name, S_IFLNK, name + strlen(name) + 1);
    case FUSE_CREATE: return create_and_open(node, AFTER(create), &in->create);
    case FUSE_LINK: return add_link(node, AFTER(link), in->link.oldnodeid);
    case FUSE_UNLINK:
    case FUSE_RMDIR: return remove_entry(node, name);
    case FUSE_RENAME: return rename_entry(node, AFTER(rename), node_by_id(in->rename.newdir), 0);
    case FUSE_RENAME2: return rename_entry(node, AFTER(rename2), node_by_id(in->rename2.newdir), in->rename2.flags);
    case FUSE_OPEN: return open_file(node, in->open.flags);
    case FUSE_RELEASE: return close_file(node, in->release.flags);
    case FUSE_WRITE: return write_file(node, &in->write);
    case FUSE_FSYNC:
    case FUSE_FSYNCDIR: return ask_about_range(FUSE_FSYNC, node, 0, 0, 0);
    case FUSE_LSEEK: return ask_about_range(operation, node, in->lseek.offset, 0, in->lseek.whence);
    case FUSE_FALLOCATE:
        return ask_about_range(operation, node, in->fallocate.offset, in->fallocate.length, in->fallocate.mode);
    case FUSE_OPENDIR: return open_folder();
    case FUSE_RELEASEDIR: return close_folder((void *)(uintptr_t)in->release.fh);
    }
    return ENOSYS;
}

bool serve_kernel(void) {
    static _Alignas(uint64_t) char message[FUSE_MIN_READ_BUFFER + MAX_DATA];
    if (read(fuse, message, sizeof message) <= 0) return false;
    header = (void *)message;
    const union arguments *in = (void *)(header + 1);
    if (header->opcode == FUSE_FORGET) {
        release_node(node_by_id(header->nodeid), in->forget.nlookup);
    } else if (header->opcode == FUSE_BATCH_FORGET) {
        const struct fuse_forget_one *each = (const void *)AFTER(batch);
        for (uint32_t i = 0; i < in->batch.count; i++) release_node(node_by_id(each[i].nodeid), each[i].nlookup);
    } else if (header->opcode != FUSE_INTERRUPT) {
        response.size = 0;
        int error = handle(node_by_id(header->nodeid), in);
        send_to_kernel(header->unique, -error, response.data, error ? 0 : response.size);
    }
    return true;
}
