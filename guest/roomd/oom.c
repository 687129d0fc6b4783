/* Decides which of the room's processes goes first when memory runs out.
 *
 * The kernel kills the process with the highest sum of its memory and its oom_score_adj, which is in
 * thousandths of the memory that has run out. sandroom/rooms/memory_shares.py chooses the scores. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "roomd.h"

enum { HIGHEST = 1000 };
static int oom_score;
static char own_score[8], child_score[12] = "1000";

/* The file may be opened only while roomd is dumpable. A template has no /proc, and so no such file. */
void open_oom_score(void) {
    oom_score = open("/proc/self/oom_score_adj", O_RDWR | O_CLOEXEC);
    if (oom_score >= 0 && read(oom_score, own_score, sizeof own_score - 1) < 1) close_slot(&oom_score);
}

/* The child inherits its score. To write that itself it would have to be dumpable, and could then be traced. */
bool lend_oom_score(void) { return oom_score < 0 || write(oom_score, child_score, strlen(child_score)) >= 0; }

void restore_oom_score(void) {
    if (oom_score >= 0 && write(oom_score, own_score, strlen(own_score)) < 0) _exit(EXIT_FAILED);
}

pid_t fork_child(void) {
    if (!lend_oom_score()) return -1;
    pid_t child = fork();
    if (child) restore_oom_score();
    return child;
}

static pid_t find_largest(long *most) {
    long pages;
    pid_t largest = 0;
    DIR *processes = list_processes();
    *most = 0;
    for (pid_t pid; (pid = next_id(processes));) {
        if (sscanf(read_proc("%d/statm", pid), "%*d %ld", &pages) != 1 || pages <= *most) continue;
        *most = pages;
        largest = pid;
    }
    return largest;
}

pid_t largest_process(void) { return find_largest(&(long){0}); }

void kill_largest_process(void) {
    static pid_t last_victim;
    pid_t victim = largest_process();
    if (!victim) return;
    kill(victim, SIGKILL);
    if (victim == last_victim) signal_debuggers(victim, SIGKILL); /* one is keeping it from its end */
    last_victim = victim;
}

/* What the largest process holds now is taken off the score, so that the kernel compares rooms by how much
 * they grow from here. All processes get the same score, so that the room's own limit still kills the largest.
 * It stays well above roomd's, which is also the host process's. */
void set_oom_scores(uint32_t score, uint32_t pages_per_point) {
    long largest, own = atol(own_score), lowest = (HIGHEST + (own > 0 ? own : 0) + 1) / 2;
    find_largest(&largest);
    long wanted = (long)(score < HIGHEST ? score : HIGHEST) - (pages_per_point ? largest / pages_per_point : 0);
    int size = snprintf(child_score, sizeof child_score, "%d", (int)(wanted > lowest ? wanted : lowest));
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes));) {
        char path[40];
        snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
        int fd = open(path, O_WRONLY | O_CLOEXEC);
        if (fd < 0) continue;
        ssize_t written = write(fd, child_score, (size_t)size);
        (void)written; /* it fails if the process has just ended */
        close(fd);
    }
}
