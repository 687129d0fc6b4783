/* Reads the contents and attributes of entries, to print them or only to take their checksum. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "buffers.h"
#include "layer.h"

enum { CHUNK = 128 << 10, SENT_AT_ONCE = 4 * CHUNK, LANES = 4 };
static union {
    char bytes[CHUNK];
    uint64_t words[CHUNK / 8];
} chunk;
static uint64_t lanes[LANES];
static bool prints;

static void print(const void *bytes, size_t size) {
    if (size && fwrite(bytes, size, 1, stdout) != 1) fail(errno);
}

static uint64_t mix(uint64_t sum, uint64_t word) {
    sum = (sum ^ word) * 0x9E3779B97F4A7C15;
    return (sum ^ sum >> 32) * 0xD6E8FEB86659FD93;
}

/* Takes in the start of `chunk`. The checksum need not resist a room, which could spoil only its own copy. */
static void sum_chunk(size_t size) {
    size_t padding = -size % sizeof lanes;
    memset(chunk.bytes + size, 0, padding);
    uint64_t a = mix(lanes[0], size), b = lanes[1], c = lanes[2], d = lanes[3];
    for (const uint64_t *word = chunk.words, *end = word + (size + padding) / 8; word < end; word += LANES)
        a = mix(a, word[0]), b = mix(b, word[1]), c = mix(c, word[2]), d = mix(d, word[3]);
    lanes[0] = a, lanes[1] = b, lanes[2] = c, lanes[3] = d;
}

static void take_chunk(size_t size) {
    if (prints) print(chunk.bytes, size);
    sum_chunk(size);
}

static void take_pair(uint64_t first, uint64_t second) {
    chunk.words[0] = first;
    chunk.words[1] = second;
    take_chunk(sizeof(struct pair));
}

static void take_attributes(int fd) {
    char *names = BUFFER(MAX_ATTRIBUTE), *value = BUFFER(MAX_ATTRIBUTE);
    ssize_t size = flistxattr(fd, NULL, 0);
    if (size > 0) size = flistxattr(fd, names, MAX_ATTRIBUTE);
    if (size < 0 && errno != EOPNOTSUPP) fail(errno);
    for (char *name = names; name - names < size; name += strlen(name) + 1) {
        if (!is_carried(name)) continue;
        ssize_t value_size = fgetxattr(fd, name, value, MAX_ATTRIBUTE);
        if (value_size < 0) fail(errno);
        take_pair(strlen(name), (uint64_t)value_size);
        memcpy(stpcpy(chunk.bytes, name), value, (size_t)value_size);
        take_chunk(strlen(name) + (size_t)value_size);
    }
    take_pair(0, 0);
}

static size_t read_chunk(int fd, off_t offset, off_t end) {
    size_t size = end - offset < CHUNK ? (size_t)(end - offset) : CHUNK;
    ssize_t found = pread(fd, chunk.bytes, size, offset);
    if (found != (ssize_t)size) fail(found < 0 ? errno : ESTALE);
    return size;
}

static bool is_zero(size_t start, size_t end) {
    uint64_t bits = 0;
    for (size_t i = start / 8; i < end / 8 && !bits; i += 4)
        bits = chunk.words[i] | chunk.words[i + 1] | chunk.words[i + 2] | chunk.words[i + 3];
    return !bits;
}

/* Like lseek with SEEK_DATA or SEEK_HOLE. gVisor lacks those, so there a block of zeros is a hole. */
static off_t seek(int fd, off_t offset, off_t size, int whence) {
    off_t found = lseek(fd, offset, whence);
    if (found >= 0 || errno == ENXIO) return found < 0 || found > size ? size : found;
    if (errno != EINVAL) fail(errno);
    for (off_t step = BLOCK; offset < size; offset += step, step = CHUNK) {
        size_t count = read_chunk(fd, offset, offset + step < size ? offset + step : size);
        memset(chunk.bytes + count, 0, -count % BLOCK);
        for (size_t block = 0; block < count; block += BLOCK)
            if (is_zero(block, block + BLOCK) == (whence == SEEK_HOLE)) return offset + (off_t)block;
    }
    return size;
}

/* A pipe takes a file's pages as they are, which saves two copies of a large one. */
static void send_extent(int fd, off_t start, off_t end) {
    if (fflush(stdout)) fail(errno);
    while (start < end) {
        off_t stop = end - start < SENT_AT_ONCE ? end : start + SENT_AT_ONCE;
        for (off_t offset = start; offset < stop;) {
            ssize_t sent = sendfile(1, fd, &offset, (size_t)(stop - offset));
            if (sent <= 0) fail(sent ? errno : ESTALE);
        }
        for (size_t count; options.index >= 0 && start < stop; start += (off_t)count)
            sum_chunk(count = read_chunk(fd, start, stop));
        start = stop;
    }
}

static void take_extents(int fd, off_t size) {
    for (off_t start, end = 0; end < size && (start = seek(fd, end, size, SEEK_DATA)) < size;) {
        if ((end = seek(fd, start, size, SEEK_HOLE)) <= start) fail(ESTALE);
        take_pair((uint64_t)start, (uint64_t)(end - start));
        if (prints && end - start > CHUNK) send_extent(fd, start, end);
        else for (size_t count; start < end; start += (off_t)count) take_chunk(count = read_chunk(fd, start, end));
    }
    take_pair(0, 0);
}

uint64_t read_contents(const struct node *entry, int fd) {
    const struct facts *facts = &entry->facts;
    uint32_t mode = facts->stored.mode;
    struct stat info;
    memset(lanes, 0, sizeof lanes);
    if (S_ISLNK(mode)) {
        if (readlinkat(fd, "", chunk.bytes, PATH_MAX) != (ssize_t)facts->stored.size) fail(ESTALE);
        take_chunk(facts->stored.size);
    }
    if (S_ISDIR(mode) || S_ISREG(mode)) take_attributes(fd);
    if (S_ISREG(mode)) {
        take_extents(fd, (off_t)facts->stored.size);
        if (fstat(fd, &info)) fail(errno);
        if (info.st_ctim.tv_sec != facts->stamp.seconds || info.st_ctim.tv_nsec != facts->stamp.nanoseconds) fail(ESTALE);
    }
    return mix(mix(mix(mix(0, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
}

static void print_whiteout(const char *name) {
    print(&(struct record){.mode = S_IFCHR, .name_size = (uint32_t)strlen(name)}, sizeof(struct record));
    print(name, strlen(name));
}

static void print_entry(struct node *entry, bool is_whole) {
    static uint32_t linked_files;
    struct facts *facts = &entry->facts;
    struct record record = {
        .mode = facts->stored.mode, .uid = facts->stored.uid, .gid = facts->stored.gid,
        .name_size = (uint32_t)strlen(entry->name), .link = entry->link, .size = facts->stored.size,
        .seconds = facts->stored.seconds, .nanoseconds = facts->stored.nanoseconds,
    };
    /* A folder that was opaque before must go on showing what the earlier layers put in it. */
    if (facts->is_opaque && (is_whole || !entry->old)) record.flags |= OPAQUE;
    if (entry->twin && !entry->link) record.flags |= HAS_LINKS;
    print(&record, sizeof record);
    print(entry->name, record.name_size);
    if (entry->link || S_ISCHR(record.mode)) return;
    int fd = open_entry(entry->source, record.mode);
    facts->is_unsettled = is_unsettled(entry, fd);
    facts->checksum = read_contents(entry, fd);
    close(fd);
    linked_files += entry->twin != NULL;
    for (struct node *twin = entry->twin; twin && twin != entry; twin = twin->twin) {
        twin->facts = *facts;
        twin->link = linked_files;
    }
}

static void print_folder(struct node *folder, bool is_whole) {
    for (uint32_t i = 0; !is_whole && folder->old && i < folder->old->facts.children; i++) {
        const struct node *old = &folder->old->children[i];
        if (!S_ISCHR(old->facts.stored.mode) && !find_child(folder, old->name)) print_whiteout(old->name);
    }
    for (struct node *entry = folder->children; entry < folder->children + folder->facts.children; entry++) {
        if (!(is_whole || entry->is_changed)) continue;
        char *cut = enter(entry->name);
        print_entry(entry, is_whole);
        if (S_ISDIR(entry->facts.stored.mode)) print_folder(entry, is_whole);
        *cut = 0;
    }
    print(&(struct record){0}, sizeof(struct record));
}

void print_listing(struct node *root, bool is_whole) {
    enum { SIZE = 64 << 10 };
    setvbuf(stdout, BUFFER(SIZE), _IOFBF, SIZE);
    prints = true;
    print(&(struct listing){is_whole, watches}, sizeof(struct listing));
    print_folder(root, is_whole);
    if (fflush(stdout)) fail(errno);
}
