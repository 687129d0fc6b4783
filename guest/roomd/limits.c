/* Enforces the memory limit and reports disk use, in a room with a kernel of its own.
 *
 * The host limits all of that kernel's memory, and can only kill it as a whole. So that a room
 * survives a command that takes too much, roomd kills the largest process first. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/statvfs.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <time.h>

#include "roomd.h"

enum { BUSY_MS = 25, IDLE_MS = 1000, GRACE_MS = 250, INODE_COST = 1024 };
static long long memory_limit; /* 0 is no limit */
static long long baseline;     /* what the kernel used before the first command */
static long long due;          /* the time of the next check, in milliseconds */
static long long interval = BUSY_MS;
static uint32_t disk_reported;

/* The memory that the kernel cannot reclaim, in bytes. */
static long long unavailable_memory(void) {
    long long total = 0, unused = 0, available = 0;
    const char *text = read_memory_source();
    sscanf(text, " MemTotal: %lld kB MemFree: %lld kB MemAvailable: %lld", &total, &unused, &available);
    /* gVisor gives one number for both, though the host can reclaim the files that are mapped. */
    if (available == unused)
        available += number_after(text, "\nActive(file):", 10) + number_after(text, "\nInactive(file):", 10);
    return (total - available) << 10;
}

void set_memory_limit(long long bytes) {
    memory_limit = bytes;
    baseline = bytes ? unavailable_memory() : 0;
}

static long long disk_bytes(const struct statvfs *disk) {
    return (long long)((disk->f_blocks - disk->f_bfree) * disk->f_frsize);
}

static void report_disk(const struct statvfs *disk) {
    uint32_t kibibytes = (uint32_t)(disk_bytes(disk) >> 10);
    if (kibibytes != disk_reported) send_word(0, DISK_USED, kibibytes);
    disk_reported = kibibytes;
}

void forget_disk_report(void) { disk_reported = 0; }

/* MemAvailable would count the pages that a VM's kernel has freed but keeps at hand. */
long long used_in_guest(void) {
    struct statvfs disk = {0};
    const char *text = read_memory_source();
    long long anonymous = number_after(text, "\nActive(anon):", 10) + number_after(text, "\nInactive(anon):", 10);
    if (!is_on_disk) statvfs("/", &disk);
    return (anonymous << 10) - disk_bytes(&disk);
}

static void check_memory(const struct sysinfo *memory, const struct statvfs *disk, long long now) {
    static long long used_before;
    /* Files that are not on disk are in memory too, but the disk limit is what bounds them. */
    long long files = disk_bytes(disk) + (long long)(disk->f_files - disk->f_ffree) * INODE_COST;
    long long allowed = memory_limit + baseline + files;
    long long used = (long long)(memory->totalram - memory->freeram) * memory->mem_unit; /* with caches */
    if (llabs(used - used_before) >= 1 << 20) interval = BUSY_MS;
    else interval = interval < IDLE_MS ? interval + interval / 8 : IDLE_MS;
    used_before = used;
    due = now + interval;
    if (!memory_limit || used <= allowed || unavailable_memory() <= allowed || !largest_process()) return;
    send_word(0, OOM_KILLED, 0);
    kill_largest_process();
    due = now + GRACE_MS; /* for its memory to be freed */
}

bool has_children(void) { return !waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT); }

int check_limits(bool is_active) {
    struct timespec time;
    struct statvfs disk = {0};
    struct sysinfo memory;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long long now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    if (is_active && interval > BUSY_MS) {
        interval = BUSY_MS;
        due = now + interval;
    }
    if (now < due && !is_active) return (int)(due - now);
    if (!is_on_disk && statvfs("/", &disk)) return now < due ? (int)(due - now) : IDLE_MS;
    report_disk(&disk);
    if (!has_children()) return -1;
    if (now < due) return (int)(due - now);
    if (sysinfo(&memory)) return IDLE_MS;
    check_memory(&memory, &disk, now);
    return (int)(due - now);
}
