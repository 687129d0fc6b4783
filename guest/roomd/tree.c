/* Finds and kills every process that one command started, even one that has left its session.
 *
 * A command is tagged with two resource limits that a room has no use for, since those survive
 * fork, exec and setsid. They hold the stream's id and its complement. A process can only lower
 * them, which breaks their sum, and such a process dies with the next tree that is killed.
 *
 * The commands of a session share their shell's tag. Each has a mark, which is the distance from the
 * complement's soft limit to its hard one. So one can be killed without the jobs of the others. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "roomd.h"

#define TAG_SUM (1UL << 62)

struct limit {
    int resource;
    const char *label; /* in /proc/PID/limits */
};

/* The limit that holds the id, followed by the one that holds its complement. */
static const struct limit *tag_limits(void) {
    static const struct limit usual[] = {{RLIMIT_LOCKS, "Max file locks"}, {RLIMIT_RTTIME, "Max realtime timeout"}};
    /* gVisor does not let the usual pair be set. */
    static const struct limit in_guest[] = {{RLIMIT_RSS, "Max resident set"}, {RLIMIT_FSIZE, "Max file size"}};
    return is_guest ? in_guest : usual;
}

int tag_self(uint32_t tag) {
    return setrlimit(tag_limits()[0].resource, &(struct rlimit){tag, tag}) ||
           setrlimit(tag_limits()[1].resource, &(struct rlimit){TAG_SUM - tag, TAG_SUM - tag});
}

int mark_children(pid_t shell, uint32_t mark) {
    struct rlimit limit;
    /* This runs outside roomd, so only the shell's own limits tell which pair is in use. */
    if (prlimit(shell, RLIMIT_RTTIME, NULL, &limit) || limit.rlim_max == RLIM_INFINITY) is_guest = true;
    if (prlimit(shell, tag_limits()[1].resource, NULL, &limit)) return -1;
    if (limit.rlim_max <= TAG_SUM / 2) return 0; /* the shell has broken its tag */
    limit.rlim_cur = limit.rlim_max - mark;
    return prlimit(shell, tag_limits()[1].resource, &limit, NULL);
}

static bool has_mark(const char *limits, uint32_t mark) {
    unsigned long soft, hard;
    const char *label = tag_limits()[1].label;
    return sscanf(strstr(limits, label) + strlen(label), "%lu %lu", &soft, &hard) == 2 && hard - soft == mark;
}

static bool read_hard_limit(const char *limits, const char *label, unsigned long *value) {
    const char *line = strstr(limits, label);
    return line && sscanf(line + strlen(label), "%*s %lu", value) == 1;
}

/* A tag that the process has broken is copied as it is, so that nobody can choose another's this way. */
int copy_tag(pid_t pid) {
    const char *limits = read_proc("%d/limits", pid);
    for (const struct limit *limit = tag_limits(); limit < tag_limits() + 2; limit++) {
        unsigned long soft, hard;
        const char *line = strstr(limits, limit->label);
        if (!line || sscanf(line + strlen(limit->label), "%lu %lu", &soft, &hard) != 2) return -1;
        if (setrlimit(limit->resource, &(struct rlimit){soft, hard})) return -1;
    }
    /* If its tree was killed before the tag was copied, the caller has been missed. */
    return all_threads_in(pid, "ZX") ? -1 : 0;
}

static bool is_in_tree(pid_t pid, uint32_t tag, pid_t newer_than, uint32_t mark) {
    unsigned long id, complement;
    const char *limits = read_proc("%d/limits", pid);
    if (!read_hard_limit(limits, tag_limits()[0].label, &id)) return false;
    if (!read_hard_limit(limits, tag_limits()[1].label, &complement)) return false;
    if (id + complement != TAG_SUM) return true;
    if (id != tag || (mark && !has_mark(limits, mark))) return false;
    /* Once process ids have wrapped around, a lower one no longer means an older process. */
    return pid > newer_than || (!is_guest && newest_pid() < newer_than);
}

/* Returns whether any process of the tree is still alive, or is kept from its parent by a debugger. */
static bool kill_once(uint32_t tag, pid_t spared, pid_t newer_than, uint32_t mark, int for_debuggers) {
    bool is_alive = false;
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes));) {
        if (pid == spared || !is_in_tree(pid, tag, newer_than, mark)) continue;
        kill(pid, SIGKILL);
        if (signal_debuggers(pid, for_debuggers) || !strchr("ZX", thread_state(pid, pid))) is_alive = true;
    }
    return is_alive;
}

/* Nothing is reaped meanwhile, so a fork loop runs into the process limit and cannot outrun this. */
static void kill_all(uint32_t tag, pid_t spared, pid_t newer_than, uint32_t mark) {
    /* A debugger in another tree gets some time to let go, and is then killed too. */
    for (int pass = 0; pass < 1000 && kill_once(tag, spared, newer_than, mark, pass < 200 ? 0 : SIGKILL); pass++)
        usleep(500);
}

void kill_tree(uint32_t tag, pid_t spared, pid_t newer_than) { kill_all(tag, spared, newer_than, 0); }

void kill_marked(uint32_t tag, pid_t shell, uint32_t mark) { kill_all(tag, shell, 0, mark); }
