/* Pauses and resumes the room's processes so that they cannot tell. It needs no cgroup.
 *
 * In gVisor, tracer.c holds every process that it can. All others get SIGSTOP, in this order:
 * - A parent stops before its children, or a shell would take them for jobs that the user suspended.
 * - A job's member that roomd has adopted stops last. If the rest of the job ended while it was
 *   stopped, the kernel would send SIGHUP to the newly orphaned process group.
 * They continue in the reverse order. What was stopped already stays stopped.
 *
 * A debugger would report a SIGSTOP, and leave its program stopped. But a traced thread waits for its
 * debugger at any signal. So the debugger stops first, and the thread then gets one that means nothing. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "roomd.h"

enum { TABLES_SIZE = PID_LIMIT * (1 + sizeof(pid_t)), TIMEOUT_SECONDS = 2 };
enum mark { UNSEEN, PAUSED, HELD /* by the user's own stop signal, or by the tracer */, DEBUGGED };
/* Which processes a pass may stop. The first two scopes make a child wait for its parent. */
enum scope { NOT_ADOPTED, IN_ORDER, AT_ONCE };
/* What a pass found: nothing to do, only processes whose turn has not come, or some that are stopping. */
enum progress { ALL_STILL, ONLY_WAITING, STOPPING };
#define STOP_SIGNALS (SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) | SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU))
/* States in /proc. D may be a parent in vfork, which cannot stop before its child has gone on. */
#define STILL "TtDZX"
#define NOT_STOPPED "RSIDZXt"

static char *marks;  /* by pid, while the room is paused */
static pid_t *order; /* the marked processes, in the order in which they stopped */
static size_t count;
static bool has_debugged;
static _Atomic unsigned reasons;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void mark_held(pid_t pid) {
    if (marks[pid]) return;
    marks[pid] = HELD;
    order[count++] = pid;
}

static void stop_process(pid_t pid) {
    marks[pid] = PAUSED;
    kill(pid, SIGSTOP);
}

static enum progress pause_debugged(pid_t pid, pid_t debugger) {
    if (!marks[debugger] || !all_threads_in(debugger, STILL)) return ONLY_WAITING;
    mark_held(pid);
    marks[pid] = DEBUGGED;
    has_debugged = true;
    if (!interrupt_debugged(pid, debugger)) stop_process(pid);
    return STOPPING;
}

/* A parent that is being debugged may itself be waiting for this child to stop. */
static bool waits_for_parent(pid_t parent, enum scope scope) {
    if (scope == AT_ONCE || parent <= 1 || (marks[parent] && all_threads_in(parent, STILL))) return false;
    return scope == NOT_ADOPTED || !debugger_of(parent);
}

/* Stops a process that has no mark yet, unless its turn has not come. */
static enum progress pause_process(pid_t pid, enum scope scope) {
    const char *status = read_proc("%d/status", pid);
    pid_t parent = (pid_t)number_after(status, "\nPPid:", 10);
    unsigned long long pending = number_after(status, "\nSigPnd:", 16) | number_after(status, "\nShdPnd:", 16);
    bool may_stop = pending & ~number_after(status, "\nSigBlk:", 16) & STOP_SIGNALS;
    pid_t debugger = scope != AT_ONCE && number_after(status, "\nTracerPid:", 10) ? debugger_of(pid) : 0;
    if (debugger) return pause_debugged(pid, debugger);
    if (scope == NOT_ADOPTED && parent == 1 && getpgid(pid) != getsid(pid)) return ONLY_WAITING;
    if (waits_for_parent(parent, scope)) return ONLY_WAITING;
    if (scope != AT_ONCE && may_stop && !all_threads_in(pid, STILL)) return STOPPING;
    bool was_stopped = pending & SIGNAL_BIT(SIGSTOP) || !all_threads_in(pid, NOT_STOPPED);
    mark_held(pid);
    if (!was_stopped) stop_process(pid);
    return STOPPING;
}

static enum progress pause_once(enum scope scope) {
    enum progress progress = ALL_STILL;
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes));) {
        if (marks[pid] && all_threads_in(pid, STILL)) continue;
        enum progress found = STOPPING;
        pid_t debugger = marks[pid] == DEBUGGED && scope != AT_ONCE ? debugger_of(pid) : 0;
        if (debugger) found = pause_debugged(pid, debugger);
        else if (marks[pid]) stop_process(pid); /* another process may have continued it */
        else found = pause_process(pid, scope);
        if (found > progress) progress = found;
    }
    return progress;
}

static void pause_all(void) {
    struct timespec start, now;
    if (!marks) {
        /* calloc would write to every page, which takes 20 ms. */
        marks = mmap(NULL, TABLES_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (marks == MAP_FAILED) _exit(EXIT_FAILED);
        order = (pid_t *)(marks + PID_LIMIT);
    }
    bool is_traced = in_gvisor && start_tracer(mark_held);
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
    bool is_settled = pause_once(AT_ONCE) == ALL_STILL && progress == ALL_STILL;
    if (!is_traced && !(has_debugged && is_settled)) kill(-1, SIGSTOP);
}

static void resume_all(void) {
    if (!marks) return;
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes));)
        if (!marks[pid]) kill(pid, SIGCONT);
    while (count)
        if (marks[order[--count]] == PAUSED) kill(order[count], SIGCONT);
    stop_tracer();
    munmap(marks, TABLES_SIZE);
    marks = NULL;
    has_debugged = false;
}

bool is_paused(void) { return reasons & FOR_HOST; }

void pause_room(enum pause_reason reason) {
    pthread_mutex_lock(&lock);
    reasons |= reason;
    pause_all();
    pthread_mutex_unlock(&lock);
}

void resume_room(enum pause_reason reason) {
    pthread_mutex_lock(&lock);
    reasons &= ~reason;
    if (!reasons) resume_all();
    pthread_mutex_unlock(&lock);
}
