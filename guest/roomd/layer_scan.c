/* Reads the sources into one tree of entries, as overlayfs would merge them. It opens no file. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "layer.h"

static struct node *unsorted; /* what the sources have in the folder at hand */
static uint32_t unsorted_count;

/* Opens layer_path in a source. A symlink or a FIFO gets a descriptor that cannot be read. */
int open_entry(int source, uint32_t mode) {
    const char *path = layer_path;
    if (source == options.usr && path[1]) path = path[strlen("./usr")] ? path + strlen("./usr/") : ".";
    int access = S_ISDIR(mode) || S_ISREG(mode) ? O_RDONLY | O_NONBLOCK : O_PATH;
    int fd = openat(options.sources[source], path, access | O_NOFOLLOW);
    if (fd < 0) fail(errno);
    return fd;
}

static void describe(struct node *entry, const struct stat *info) {
    struct facts *facts = &entry->facts;
    mode_t mode = info->st_mode;
    entry->weight = BLOCK;
    if (!(S_ISDIR(mode) || S_ISREG(mode) || S_ISLNK(mode) || S_ISFIFO(mode))) {
        facts->stored.mode = S_IFCHR; /* a whiteout, or a socket, which would have no server */
        return;
    }
    facts->stored.mode = mode;
    facts->stored.uid = info->st_uid;
    facts->stored.gid = info->st_gid;
    /* For a time before 1970, gVisor gives more nanoseconds than a second has. */
    facts->stored.seconds = info->st_mtim.tv_sec + info->st_mtim.tv_nsec / 1000000000;
    facts->stored.nanoseconds = info->st_mtim.tv_nsec % 1000000000;
    facts->stamp.inode = info->st_ino;
    facts->stamp.seconds = info->st_ctim.tv_sec;
    facts->stamp.nanoseconds = info->st_ctim.tv_nsec;
    entry->device = info->st_dev;
    if (S_ISDIR(mode)) return;
    facts->stored.links = (uint32_t)info->st_nlink;
    facts->stored.size = (uint64_t)info->st_size;
    entry->weight += (uint64_t)info->st_blocks * 512 / (info->st_nlink ? info->st_nlink : 1);
}

/* Returns 0 or an errno. gVisor serves a system call several times sooner if it can patch its code, which
 * needs exactly these two instructions in a row. */
static int look_up(int folder, const char *name, struct stat *info) {
#ifdef __x86_64__
    register long flags __asm__("r10") = AT_SYMLINK_NOFOLLOW;
    long returned;
    __asm__ volatile("movl %1, %%eax; syscall"
                     : "=&a"(returned)
                     : "i"(SYS_newfstatat), "D"((long)folder), "S"(name), "d"(info), "r"(flags)
                     : "rcx", "r11", "memory");
    return (int)-returned;
#else
    return fstatat(folder, name, info, AT_SYMLINK_NOFOLLOW) ? errno : 0;
#endif
}

static void add_child(int source, int fd, const char *path, const char *name) {
    static size_t capacity;
    struct stat info;
    int error = look_up(fd, path, &info);
    if (error) fail(error);
    if (unsorted_count == capacity) unsorted = resize(unsorted, (capacity = 2 * capacity + 64) * sizeof *unsorted);
    struct node *entry = memset(&unsorted[unsorted_count++], 0, sizeof *entry);
    entry->name = strcpy(allocate(strlen(name) + 1), name);
    entry->source = source;
    describe(entry, &info);
}

/* Adds what one source has in the folder. */
static void read_folder(struct node *folder, int source) {
    bool is_root = !layer_path[1];
    char value;
    if (is_root && source == options.usr) return add_child(source, options.sources[source], ".", "usr");
    int fd = open_entry(source, S_IFDIR);
    DIR *listing = fdopendir(fd);
    if (!listing) fail(errno);
    for (struct dirent *found; errno = 0, (found = readdir(listing));) {
        const char *name = found->d_name;
        if (strcmp(name, ".") && strcmp(name, "..") && !(is_root && is_reserved(name)))
            add_child(source, fd, name, name);
    }
    if (errno) fail(errno);
    /* A guest's overlay has attributes of another name, and there the room itself can set this one. */
    if (!is_root && !options.lower)
        folder->facts.is_opaque = fgetxattr(fd, OPAQUE_ATTRIBUTE, &value, 1) == 1 && value == 'y';
    closedir(listing);
}

static int by_name_and_source(const void *first, const void *second) {
    const struct node *a = *(struct node *const *)first, *b = *(struct node *const *)second;
    int order = strcmp(a->name, b->name);
    return order ? order : a->source - b->source;
}

/* Returns the entries that were read, in order. Pointers are sorted, since entries are large. */
static struct node *take_sorted(void) {
    if (!unsorted_count) return NULL;
    struct node **order = allocate(unsorted_count * sizeof *order), *sorted = allocate(unsorted_count * sizeof *sorted);
    for (uint32_t i = 0; i < unsorted_count; i++) order[i] = &unsorted[i];
    qsort(order, unsorted_count, sizeof *order, by_name_and_source);
    for (uint32_t i = 0; i < unsorted_count; i++) sorted[i] = *order[i];
    unsorted_count = 0;
    return sorted;
}

/* `versions` are what the sources have under the folder's name, topmost first. */
static void scan_folder(struct node *folder, const struct node *versions, uint32_t count) {
    static uint32_t total;
    for (uint32_t i = 0; i < count && !folder->facts.is_opaque; i++) {
        if (S_ISDIR(versions[i].facts.stored.mode)) read_folder(folder, versions[i].source);
        else folder->facts.is_opaque = true;
    }
    uint32_t found_count = unsorted_count, kept = 0;
    struct node *found = folder->children = take_sorted();
    for (uint32_t first = 0, end; first < found_count; first = end) {
        struct node top = found[first];
        for (end = first + 1; end < found_count && !strcmp(found[end].name, top.name);) end++;
        char *cut = enter(top.name);
        if (options.index >= 0 && ++total > MAX_ENTRIES) fail(E2BIG);
        if (S_ISDIR(top.facts.stored.mode)) scan_folder(&top, found + first, end - first);
        *cut = 0;
        found[kept++] = top;
    }
    folder->facts.children = kept;
}

void scan(struct node *root) {
    struct node *versions = allocate((size_t)options.source_count * sizeof *versions);
    for (int source = 0; source < options.source_count; source++)
        versions[source] = (struct node){.facts.stored.mode = S_IFDIR, .source = source};
    scan_folder(root, versions, (uint32_t)options.source_count);
}
