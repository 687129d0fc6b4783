/* Pauses and resumes the room's processes so that they cannot tell. It needs no cgroup.
 *
 * A shell hears when a child stops, and takes it for a job that the user suspended. So a parent
 * stops before its children and goes on after them. What was stopped already stays stopped. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "roomd.h"

enum { PID_LIMIT = 1 << 22, PATIENCE_SECONDS = 2 };
enum mark { UNSEEN, PAUSED, WAS_STOPPED };
#define BIT(number) (1ULL << ((number) - 1))
#define STOP_SIGNALS (BIT(SIGSTOP) | BIT(SIGTSTP) | BIT(SIGTTIN) | BIT(SIGTTOU))
/* States in /proc. D may be a parent in vfork, which cannot stop before its child has gone on. */
#define STILL "TtDZX"
#define NOT_STOPPED "RSIDZXt"

static char *marks;  /* by pid, while the room is paused */
static pid_t *order; /* the marked ones, parents first */
static size_t count;

bool all_threads_in(pid_t pid, const char *states) {
    char folder[32], name[300];
    bool are_in = true;
    snprintf(folder, sizeof folder, "/proc/%d/task", pid);
    DIR *threads = opendir(folder);
    for (struct dirent *entry; are_in && threads && (entry = readdir(threads));) {
        snprintf(name, sizeof name, "%s/stat", entry->d_name);
        const char *name_end = *entry->d_name == '.' ? NULL : strrchr(read_proc(folder + strlen("/proc/"), name), ')');
        are_in = !name_end || strchr(states, name_end[2]);
    }
    if (threads) closedir(threads);
    return are_in;
}

static unsigned long long field(const char *status, const char *label, int base) {
    const char *line = strstr(status, label);
    return line ? strtoull(line + strlen(label), NULL, base) : 0;
}

/* If patient, it leaves a process whose parent still runs, or that has yet to act on a stop signal. */
static void pause_process(const char *name, bool is_patient) {
    const char *status = read_proc(name, "status");
    pid_t pid = atoi(name), parent = (pid_t)field(status, "\nPPid:", 10);
    unsigned long long pending = field(status, "\nSigPnd:", 16) | field(status, "\nShdPnd:", 16);
    bool may_stop = pending & ~field(status, "\nSigBlk:", 16) & STOP_SIGNALS;
    if (is_patient && parent > 1 && !(marks[parent] && all_threads_in(parent, STILL))) return;
    if (is_patient && may_stop && !all_threads_in(pid, STILL)) return;
    bool was_stopped = pending & BIT(SIGSTOP) || !all_threads_in(pid, NOT_STOPPED);
    marks[pid] = was_stopped ? WAS_STOPPED : PAUSED;
    order[count++] = pid;
    if (!was_stopped) kill(pid, SIGSTOP);
}

/* Gives true once it finds nothing left to do. */
static bool pause_once(bool is_patient) {
    bool is_done = true;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        if (pid < 2 || (marks[pid] && all_threads_in(pid, STILL))) continue;
        is_done = false;
        if (!marks[pid]) pause_process(entry->d_name, is_patient);
        else marks[pid] = PAUSED, kill(pid, SIGSTOP); /* another process may have continued it */
    }
    if (proc) closedir(proc);
    return is_done;
}

void pause_room(void) {
    struct timespec start, now;
    if (!marks) marks = calloc(PID_LIMIT, 1), order = calloc(PID_LIMIT, sizeof *order);
    if (!marks || !order) _exit(3);
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (useconds_t delay = 50; !pause_once(true); delay += delay / 4) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        if (now.tv_sec - start.tv_sec > PATIENCE_SECONDS) break;
        usleep(delay);
    }
    /* Processes that wake one another, or fork without end, must not keep the room running. */
    pause_once(false);
    kill(-1, SIGSTOP);
}

void resume_room(void) {
    if (!marks) return;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));)
        if (atoi(entry->d_name) > 1 && !marks[atoi(entry->d_name)]) kill(atoi(entry->d_name), SIGCONT);
    if (proc) closedir(proc);
    while (count)
        if (marks[order[--count]] == PAUSED) kill(order[count], SIGCONT);
    free(marks), free(order);
    marks = NULL;
}
