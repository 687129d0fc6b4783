/* Keeps the tree of the last listing in a file: a `struct index`, and each entry's facts and name. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "buffers.h"
#include "layer.h"

enum { MAX_QUEUED = 1 << 20 };
static int guest_index = -1, guest_watcher = -1;

static char *parse_entry(struct node *entry, char *next) {
    memcpy(&entry->facts, next, sizeof entry->facts);
    entry->name = next + sizeof entry->facts;
    next = strchr(entry->name, 0) + 1;
    if (entry->facts.children) entry->children = allocate(entry->facts.children * sizeof *entry);
    for (uint32_t i = 0; i < entry->facts.children; i++) next = parse_entry(&entry->children[i], next);
    return next;
}

/* This also spoils the index, since the events that it relies on are about to be read. After a failure
 * the next listing is then a whole one. */
struct node *take_index(struct index *index) {
    static const struct index spoiled;
    static struct node root;
    struct stat info;
    bool is_wanted = pread(options.index, index, sizeof *index, 0) == sizeof *index && *options.since &&
                     !strncmp(index->token, options.since, sizeof index->token);
    if (pwrite(options.index, &spoiled, sizeof spoiled, 0) != sizeof spoiled || fstat(options.index, &info)) fail(errno);
    if (!is_wanted) return NULL;
    char *entries = allocate((size_t)info.st_size);
    if (pread(options.index, entries, (size_t)info.st_size, 0) != info.st_size) fail(EIO);
    parse_entry(&root, entries + sizeof *index);
    return &root;
}

static void write_entry(const struct node *entry, FILE *file) {
    const char *name = entry->name ? entry->name : "";
    fwrite(&entry->facts, sizeof entry->facts, 1, file);
    fwrite(name, strlen(name) + 1, 1, file);
    for (uint32_t i = 0; i < entry->facts.children; i++) write_entry(&entry->children[i], file);
}

void save_index(const struct index *index, const struct node *root) {
    enum { SIZE = 256 << 10 };
    FILE *file = fdopen(options.index, "w");
    if (!file || setvbuf(file, BUFFER(SIZE), _IOFBF, SIZE) || fseek(file, sizeof *index, SEEK_SET)) fail(errno);
    write_entry(root, file);
    if (fflush(file) || ferror(file) || ftruncate(options.index, ftello(file))) fail(errno);
    if (pwrite(options.index, index, sizeof *index, 0) != sizeof *index) fail(errno);
}

void open_guest_index(int fds[2]) {
    if (guest_index < 0) guest_index = memfd_create("index", MFD_CLOEXEC);
    if (guest_watcher < 0) guest_watcher = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    fds[0] = dup(guest_index);
    fds[1] = dup(guest_watcher);
}

/* gVisor queues events without limit. So each second, a long queue is dropped. */
void bound_guest_events(void) {
    static time_t checked;
    static char events[16 << 10];
    int queued = 0;
    if (guest_watcher < 0 || checked == time(NULL)) return;
    checked = time(NULL);
    if (ioctl(guest_watcher, FIONREAD, &queued) || queued < MAX_QUEUED || pwrite(guest_index, "", 1, 0) < 1) return;
    for (ssize_t size = 1; queued > 0 && size > 0; queued -= (int)size) size = read(guest_watcher, events, sizeof events);
}
