/* Pauses and resumes the room's processes so that they cannot tell. It needs no cgroup.
 *
 * In gVisor, tracer.c holds every process that it can. All others get SIGSTOP, in this order:
 * - A parent stops before its children, or a shell would take them for jobs that the user suspended.
 * - A job's member that roomd has adopted stops last. If the rest of the job ended while it was
 *   stopped, the kernel would send SIGHUP to the newly orphaned process group.
 * They continue in the reverse order. What was stopped already stays stopped. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "roomd.h"

enum { PID_LIMIT = 1 << 22, TIMEOUT_SECONDS = 2 };
enum mark { UNSEEN, PAUSED, HELD /* by the user's own stop signal, or by the tracer */ };
enum scope { NOT_ADOPTED, IN_ORDER, AT_ONCE };
enum progress { ALL_STILL, ONLY_WAITING, STOPPING };
#define BIT(number) (1ULL << ((number) - 1))
#define STOP_SIGNALS (BIT(SIGSTOP) | BIT(SIGTSTP) | BIT(SIGTTIN) | BIT(SIGTTOU))
/* States in /proc. D may be a parent in vfork, which cannot stop before its child has gone on. */
#define STILL "TtDZX"
#define NOT_STOPPED "RSIDZXt"

bool pauses_by_ptrace;
static char *marks;  /* by pid, while the room is paused */
static pid_t *order; /* the marked processes, in the order in which they stopped */
static size_t count;

char thread_state(pid_t pid, pid_t thread) {
    char folder[48];
    snprintf(folder, sizeof folder, "%d/task/%d", pid, thread);
    const char *name_end = strrchr(read_proc(folder, "stat"), ')');
    return name_end ? name_end[2] : 'X';
}

bool all_threads_in(pid_t pid, const char *states) {
    char folder[32];
    bool are_in = true;
    snprintf(folder, sizeof folder, "/proc/%d/task", pid);
    DIR *threads = opendir(folder);
    for (struct dirent *entry; are_in && threads && (entry = readdir(threads));)
        are_in = !atoi(entry->d_name) || strchr(states, thread_state(pid, atoi(entry->d_name)));
    if (threads) closedir(threads);
    return are_in;
}

static unsigned long long field(const char *status, const char *label, int base) {
    const char *line = strstr(status, label);
    return line ? strtoull(line + strlen(label), NULL, base) : 0;
}

static void mark_held(pid_t pid) {
    if (marks[pid]) return;
    marks[pid] = HELD;
    order[count++] = pid;
}

static void stop_process(pid_t pid) {
    marks[pid] = PAUSED;
    kill(pid, SIGSTOP);
}

/* Stops a process that has no mark yet, unless its turn has not come. */
static enum progress pause_process(const char *name, enum scope scope) {
    const char *status = read_proc(name, "status");
    pid_t pid = atoi(name), parent = (pid_t)field(status, "\nPPid:", 10);
    unsigned long long pending = field(status, "\nSigPnd:", 16) | field(status, "\nShdPnd:", 16);
    bool may_stop = pending & ~field(status, "\nSigBlk:", 16) & STOP_SIGNALS;
    if (scope == NOT_ADOPTED && parent == 1 && getpgid(pid) != getsid(pid)) return ONLY_WAITING;
    if (scope != AT_ONCE && parent > 1 && !(marks[parent] && all_threads_in(parent, STILL))) return ONLY_WAITING;
    if (scope != AT_ONCE && may_stop && !all_threads_in(pid, STILL)) return STOPPING;
    bool was_stopped = pending & BIT(SIGSTOP) || !all_threads_in(pid, NOT_STOPPED);
    mark_held(pid);
    if (!was_stopped) stop_process(pid);
    return STOPPING;
}

static enum progress pause_once(enum scope scope) {
    enum progress progress = ALL_STILL;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        if (pid < 2 || (marks[pid] && all_threads_in(pid, STILL))) continue;
        enum progress found = STOPPING;
        if (marks[pid]) stop_process(pid); /* another process may have continued it */
        else found = pause_process(entry->d_name, scope);
        if (found > progress) progress = found;
    }
    if (proc) closedir(proc);
    return progress;
}

void pause_room(void) {
    struct timespec start, now;
    if (!marks) {
        marks = calloc(PID_LIMIT, 1);
        order = calloc(PID_LIMIT, sizeof *order);
    }
    if (!marks || !order) _exit(3);
    bool is_traced = pauses_by_ptrace && start_tracer(mark_held);
    clock_gettime(CLOCK_MONOTONIC, &start);
    enum scope scope = NOT_ADOPTED;
    enum progress progress;
    for (useconds_t delay = 50; (progress = pause_once(scope)) != ALL_STILL; delay += delay / 4) {
        if (progress == ONLY_WAITING) scope = IN_ORDER;
        clock_gettime(CLOCK_MONOTONIC, &now);
        if (now.tv_sec - start.tv_sec > TIMEOUT_SECONDS) break;
        usleep(delay);
    }
    /* Processes that wake one another, or fork without end, must not keep the room running. */
    pause_once(AT_ONCE);
    if (!is_traced) kill(-1, SIGSTOP);
}

void resume_room(void) {
    if (!marks) return;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));)
        if (atoi(entry->d_name) > 1 && !marks[atoi(entry->d_name)]) kill(atoi(entry->d_name), SIGCONT);
    if (proc) closedir(proc);
    while (count)
        if (marks[order[--count]] == PAUSED) kill(order[count], SIGCONT);
    stop_tracer();
    free(marks);
    free(order);
    marks = NULL;
}
