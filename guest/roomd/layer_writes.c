/* Finds the files that may have changed although their ctime has not.
 *
 * That happens in two ways. A second write within one tick of the clock leaves the same time. And on
 * tmpfs, a write through a shared mapping leaves no time at all. But such a mapping needs the file
 * to be opened for writing. So a file is compared by its checksum if it was open for writing at the
 * last listing, is so now, or has been closed after that in between, which inotify reports. Where a
 * folder has no watch, or events were lost, all of its files are compared. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "layer.h"
#include "roomd.h"

/* gVisor leaves the ctime alone when an attribute changes, too. */
enum { WATCHED = IN_OPEN | IN_CLOSE_WRITE | IN_ATTRIB };
uint32_t watches;
static struct timespec started;
static bool is_complete;    /* no event is missing */
static bool stamps_mapping; /* the file system sets the ctime when a clean page of a mapping is written */
static void *events;        /* a tree of struct inotify_event, one for each name */
static void *writers;       /* a tree of the inode numbers that are open for writing */

static int by_watch_and_name(const void *first, const void *second) {
    const struct inotify_event *a = first, *b = second;
    return a->wd != b->wd ? a->wd - b->wd : strcmp(a->name, b->name);
}

static void read_events(void) {
    enum { CHUNK = 64 << 10 };
    char *chunk;
    for (ssize_t size; (size = read(options.watcher, chunk = resize(NULL, CHUNK), CHUNK)) > 0;) {
        for (char *next = chunk; next < chunk + size;) {
            struct inotify_event *event = (void *)next, **known;
            next += sizeof *event + event->len;
            if (event->mask & IN_Q_OVERFLOW) is_complete = false;
            if (!event->len) continue;
            if (!(known = tsearch(event, &events, by_watch_and_name))) fail(ENOMEM);
            (*known)->mask |= event->mask;
        }
    }
    if (errno != EAGAIN) fail(errno);
}

void start_watching(bool has_all_events) {
    struct statfs disk;
    if (clock_gettime(CLOCK_REALTIME_COARSE, &started) || fstatfs(options.sources[0], &disk)) fail(errno);
    stamps_mapping = disk.f_type == EXT4_SUPER_MAGIC || disk.f_type == XFS_SUPER_MAGIC || disk.f_type == BTRFS_SUPER_MAGIC;
    is_complete = has_all_events;
    signal(SIGIO, SIG_IGN); /* which the holder of a lease is sent */
    if (options.watcher >= 0) read_events();
}

/* The working folder is the room's root, since older kernels report no event on an upper folder. */
int32_t watch_folder(void) {
    if (options.watcher < 0 || stamps_mapping || watches >= options.max_watches) return 0;
    int watch = inotify_add_watch(options.watcher, layer_path, WATCHED | IN_ONLYDIR | IN_DONT_FOLLOW);
    watches += watch > 0;
    return watch > 0 ? watch : 0;
}

uint32_t events_of(const struct node *folder, const char *name) {
    static union {
        struct inotify_event event;
        char space[sizeof(struct inotify_event) + NAME_MAX + 1];
    } wanted;
    int32_t watch = folder->facts.watch;
    if (stamps_mapping || !folder->old) return 0;
    if (!is_complete || !watch || watch != folder->old->facts.watch || strlen(name) > NAME_MAX) return WATCHED;
    wanted.event.wd = watch;
    strcpy(wanted.space + sizeof wanted.event, name);
    struct inotify_event **found = tfind(&wanted, &events, by_watch_and_name);
    return found ? (*found)->mask & WATCHED : 0;
}

static int by_number(const void *a, const void *b) { return (a > b) - (a < b); }

static bool add_writer(uint64_t inode) { return tsearch((void *)(uintptr_t)inode, &writers, by_number); }

/* Adds what a process has mapped shared, or has open for writing. Returns false if it cannot tell. */
static bool add_writers_of(pid_t pid) {
    static char *line;
    static size_t line_size;
    char path[64], sharing;
    unsigned long long inode;
    unsigned flags;
    struct stat info;
    snprintf(path, sizeof path, "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "r");
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *fds = opendir(path);
    bool is_known = maps && fds;
    while (is_known && getline(&line, &line_size, maps) > 0)
        if (sscanf(line, "%*s %*3c%c %*s %*s %llu", &sharing, &inode) == 2 && sharing == 's') is_known = add_writer(inode);
    for (struct dirent *fd; is_known && (fd = readdir(fds));) {
        if (*fd->d_name == '.') continue;
        const char *label = strstr(read_proc("%d/fdinfo/%.16s", pid, fd->d_name), "flags:");
        if (label && sscanf(label, "flags: %o", &flags) == 1 && (flags & O_ACCMODE) != O_RDWR) continue;
        is_known = !fstatat(dirfd(fds), fd->d_name, &info, 0) && (!S_ISREG(info.st_mode) || add_writer(info.st_ino));
    }
    if (maps) fclose(maps);
    if (fds) closedir(fds);
    return is_known || all_threads_in(pid, "ZX");
}

static bool has_writer_in_proc(uint64_t inode) {
    static bool has_looked, is_known = true;
    if (!has_looked) {
        DIR *processes = list_processes();
        for (pid_t pid; (pid = next_id(processes));) is_known &= pid == getpid() || add_writers_of(pid);
        has_looked = true;
    }
    return !is_known || tfind((void *)(uintptr_t)inode, &writers, by_number);
}

/* Linux refuses a read lease on a file that anything has open for writing. gVisor has no leases. */
static bool has_writer(const struct node *entry, int fd) {
    if (options.lower && in_gvisor) return has_writer_in_proc(entry->facts.stamp.inode);
    int previous = setfsuid(entry->facts.stored.uid); /* only a file's owner may ask */
    bool is_refused = fcntl(fd, F_SETLEASE, F_RDLCK);
    setfsuid((uid_t)previous);
    return is_refused;
}

static bool is_in_this_tick(const struct node *entry) {
    int64_t seconds = entry->facts.stamp.seconds, nanoseconds = entry->facts.stamp.nanoseconds;
    if (seconds != started.tv_sec) return seconds > started.tv_sec;
    return !nanoseconds || nanoseconds >= started.tv_nsec; /* some file systems keep whole seconds */
}

bool is_unsettled(const struct node *entry, int fd) {
    if (options.index < 0) return false;
    return is_in_this_tick(entry) || (S_ISREG(entry->facts.stored.mode) && has_writer(entry, fd));
}

/* Makes a file's pages clean, where the next write to a mapping of them will then set the ctime.
 * Without this, a large file that stays open would be read again for each listing. */
void write_back(struct node *entry, int fd) {
    unsigned all = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (stamps_mapping && !is_in_this_tick(entry) && !sync_file_range(fd, 0, 0, all)) entry->facts.is_unsettled = false;
}
