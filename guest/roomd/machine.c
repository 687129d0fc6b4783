/* Shows the room as a machine of its own size, so that programs size themselves by its limits.
 *
 * The files of sandroom/walls/container/machine.py that show the memory in use are kept up to date here.
 * The two system calls that would tell the host's size come here from supervisor.c. */
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "copy_up.h"
#include "roomd.h"

/* SOURCE is the room's memory.stat, a guest kernel's own meminfo, or an empty file. */
enum { SOURCE = 3, MEMINFO, CURRENT, STAT, FIRST_FREE };
/* Times are in microseconds. A refresh is followed by a rest that is many times as long. */
enum { BUSY = 50000, IDLE = 1000000, REST = 50, LEAST_REST = 2000, LEAST_REST_IN_GUEST = 25000 };
enum { STEP = 64 << 10 };
static long long total; /* 0 is no limit */
static atomic_llong shown;
static int cores;

/* The text begins with a newline, so that every line can be searched for in the same way. */
const char *read_memory_source(void) {
    static char text[8192] = "\n";
    ssize_t size = pread(SOURCE, text + 1, sizeof text - 2, 0);
    text[size > 0 ? size + 1 : 1] = 0;
    return text;
}

/* With no cgroup. Pages that processes share since a fork take long to count, so they are counted once
 * only when the quick sum is large enough to matter. */
static long long used_by_processes(bool is_exact) {
    long long sum = 0;
    int count = 0;
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes)); count++) {
        const char *text = is_exact ? read_proc("%d/smaps_rollup", pid) : "";
        if (*text) sum += number_after(text, "\nPss_Anon:", 10) << 10;
        else sum += number_after(read_proc("%d/status", pid), "\nRssAnon:", 10) << 10;
    }
    return !is_exact && count > 1 && sum > total / 4 ? used_by_processes(true) : sum;
}

static long long used_in_container(void) {
    struct statvfs tmpfs = {0};
    const char *stat = read_memory_source();
    statvfs("/dev/shm", &tmpfs);
    long long files = (long long)((tmpfs.f_blocks - tmpfs.f_bfree) * tmpfs.f_frsize);
    if (!stat[1]) return used_by_processes(false) + (is_on_disk ? files : 0);
    /* Unless the room is on disk, all of its files are in that tmpfs, and count towards the disk limit. */
    long long shared = (long long)number_after(stat, "\nshmem ", 10) - (is_on_disk ? 0 : files);
    long long private = number_after(stat, "\nanon ", 10) + number_after(stat, "\nrss ", 10); /* v2 or v1 */
    return private + (shared > 0 ? shared : 0);
}

static void rewrite(int fd, const char *text, int size) {
    if (pwrite(fd, text, (size_t)size, 0) == size) (void)!ftruncate(fd, size);
}

static void show(long long used) {
    const struct { const char *label; long long bytes; } rows[] = {
        {"MemTotal:", total}, {"MemFree:", total - used}, {"MemAvailable:", total - used}, {"Buffers:", 0},
        {"Cached:", 0},       {"SwapCached:", 0},         {"Active:", used},               {"Inactive:", 0},
        {"SwapTotal:", 0},    {"SwapFree:", 0},           {"Dirty:", 0},                   {"AnonPages:", used},
        {"Shmem:", 0},        {"Slab:", 0},               {"SReclaimable:", 0},
    };
    char text[1024];
    int size = 0;
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++)
        size += sprintf(text + size, "%-14s%10lld kB\n", rows[i].label, rows[i].bytes >> 10);
    rewrite(MEMINFO, text, size);
    rewrite(CURRENT, text, sprintf(text, "%lld\n", used));
    rewrite(STAT, text, sprintf(text, "anon %lld\nfile 0\ninactive_file 0\nactive_file 0\n", used));
    shown = used;
}

int start_machine(char **options) {
    int first = 0;
    for (; *options; options++) {
        sscanf(*options, "machine:cores=%d", &cores);
        sscanf(*options, "machine:memory=%lld,%d", &total, &first);
    }
    if (!total) return SOURCE;
    for (int fd = SOURCE; fd < FIRST_FREE; fd++)
        if (dup2(first++, fd) < 0) return -1;
    show(0);
    return FIRST_FREE;
}

static long long microseconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000LL + time.tv_nsec / 1000;
}

int refresh_usage(bool is_active) {
    static long long due, rested, interval;
    static bool is_empty = true;
    if (!total || is_paused()) return -1;
    long long now = microseconds(CLOCK_MONOTONIC);
    /* An empty room's first command has had no time to use memory, so it need not wait for a refresh. */
    if (is_active && is_empty) rested = now + LEAST_REST, is_empty = false;
    if (is_active) due = rested, interval = BUSY;
    if (now >= due) {
        long long started = microseconds(CLOCK_THREAD_CPUTIME_ID);
        is_empty = !has_children();
        long long used = is_empty ? 0 : is_guest ? used_in_guest() : used_in_container();
        used = used < 0 ? 0 : used > total ? total : used - used % STEP;
        interval = used != shown ? BUSY : interval < IDLE ? interval + interval / 4 : IDLE;
        if (used != shown) show(used);
        if (is_empty) return -1;
        long long rest = REST * (microseconds(CLOCK_THREAD_CPUTIME_ID) - started);
        rested = now + rest + (is_guest ? LEAST_REST_IN_GUEST : LEAST_REST);
        due = rested > now + interval ? rested : now + interval;
    }
    return (int)((due - now) / 1000 + 1);
}

/* The caller's pages keep their protection, so it gains nothing that the call itself would not give it. */
static bool write_to_caller(const struct call *call, unsigned long long address, void *bytes, size_t size) {
    struct iovec ours = {bytes, size}, theirs = {(void *)address, size};
    return is_waiting(call) && process_vm_writev((pid_t)call->notice.pid, &ours, 1, &theirs, 1, 0) == (ssize_t)size;
}

long answer_sysinfo(const struct call *call) {
    enum { KERNEL_SIZE = 112 }; /* the C library's struct is longer */
    struct sysinfo info = {0};
    if (sysinfo(&info)) return -1;
    info.totalram = (unsigned long)total;
    info.freeram = (unsigned long)(total - shown);
    info.sharedram = info.bufferram = info.totalswap = info.freeswap = 0;
    info.mem_unit = 1;
    return write_to_caller(call, call->notice.data.args[0], &info, KERNEL_SIZE) ? 0 : -1;
}

long answer_affinity(const struct call *call) {
    unsigned char mask[1024];
    const __u64 *arguments = call->notice.data.args;
    unsigned wanted = (unsigned)arguments[1];
    if (wanted % sizeof(long)) return -1;
    /* The kernel's own answer says whether the process exists, and how long a mask is. */
    long size = syscall(SYS_sched_getaffinity, (pid_t)arguments[0], wanted < sizeof mask ? wanted : sizeof mask, mask);
    if (size < 0) return -1;
    memset(mask, 0, (size_t)size);
    for (int core = 0; core < cores && core < 8 * size; core++) mask[core / 8] |= (unsigned char)(1 << core % 8);
    return write_to_caller(call, arguments[2], mask, (size_t)size) ? size : -1;
}
