/* What roomd does besides when it runs on a kernel of the room's own: gVisor's, or a VM's.
 *
 * The host bounds all of that kernel's memory, and can only end it whole. So that a room outlives
 * a greedy command, roomd kills the largest process first. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "roomd.h"

enum { BUSY_MS = 25, IDLE_MS = 1000, GRACE_MS = 250, INODE_COST = 1024 };
bool is_guest, is_frozen;
static int keeper = -1; /* a VM's process outside the room: guest/boot/fuse.c */
static long long limit, baseline;
static uint32_t disk_reported;

static long long unavailable(void) {
    long long total = 0, available = 0;
    sscanf(read_proc(".", "meminfo"), "MemTotal: %lld kB MemFree: %*d kB MemAvailable: %lld", &total, &available);
    return (total - available) << 10;
}

int become_guest(const char *memory_limit) {
    struct stat output;
    is_guest = true, limit = atoll(memory_limit), baseline = unavailable();
    return fstat(1, &output) || (S_ISSOCK(output.st_mode) && (keeper = dup(1)) < 0);
}

/* For a host that has restored the room, and knows nothing of it. Only commands go on. */
static void start_over(void) {
    close_listeners();
    for (struct stream *stream = streams; stream; stream = stream->next) {
        if (stream->reported) continue;
        if (!stream->pid) close_relay(stream), close_slot(&stream->input);
        else if (stream->is_builtin && !stream->exited) kill(stream->pid, SIGKILL);
        stream->credit = WINDOW, stream->sync_wanted = false;
        stream->reported = !stream->pid || stream->is_builtin;
        if (!stream->reported) send_word(stream->id, RESTORED, (uint32_t)stream->pending_size);
    }
    disk_reported = 0;
}

/* Between the two, nothing is on its way in either direction, and the room can be saved. */
void freeze_or_thaw(const struct frame *frame) {
    char done;
    is_frozen = frame->kind == FREEZE;
    if (frame->argument) start_over();
    if (keeper >= 0 && (write(keeper, frame->payload, frame->size) < 1 || read(keeper, &done, 1) < 1)) _exit(3);
    send_word(0, SYNC, 0);
}

static pid_t largest_process(void) {
    long most = 0, pages;
    pid_t largest = 0;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));)
        if (atoi(entry->d_name) > 1 && sscanf(read_proc(entry->d_name, "statm"), "%*d %ld", &pages) == 1 && pages > most)
            most = pages, largest = atoi(entry->d_name);
    if (proc) closedir(proc);
    return largest;
}

static void report_disk(const struct statvfs *disk) {
    uint32_t kibibytes = (uint32_t)((disk->f_blocks - disk->f_bfree) * disk->f_frsize >> 10);
    if (kibibytes != disk_reported) send_word(0, DISK_USED, disk_reported = kibibytes);
}

/* Gives the milliseconds until it wants to be called again. */
int tend_limits(bool is_active) {
    static long long due, used_before, delay = BUSY_MS;
    struct timespec time;
    struct statvfs disk;
    struct sysinfo memory;
    if (!is_guest) return -1;
    clock_gettime(CLOCK_MONOTONIC, &time);
    long long now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    if (is_active && delay > BUSY_MS) due = now + (delay = BUSY_MS);
    if ((now < due && !is_active) || statvfs("/", &disk)) return (int)(now < due ? due - now : IDLE_MS);
    report_disk(&disk);
    if (waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT)) return -1; /* it is alone */
    if (now < due) return (int)(due - now);
    if (sysinfo(&memory)) return IDLE_MS;
    long long allowed = limit + baseline + (long long)((disk.f_blocks - disk.f_bfree) * disk.f_frsize +
                                                       (disk.f_files - disk.f_ffree) * INODE_COST);
    long long used = (long long)(memory.totalram - memory.freeram) * memory.mem_unit; /* with caches */
    delay = llabs(used - used_before) >> 20 ? BUSY_MS : delay < IDLE_MS ? delay + delay / 8 : IDLE_MS;
    used_before = used, due = now + delay;
    pid_t victim = limit && used > allowed && unavailable() > allowed ? largest_process() : 0;
    if (victim) {
        send_word(0, OOM_KILLED, 0);
        kill(victim, SIGKILL);
        due = now + GRACE_MS; /* for its memory to come back */
    }
    return (int)(due - now);
}
