/* Finds everything that one command started, wherever it has moved to.
 *
 * Two limits that a room has no use for are handed down through fork, exec and setsid. They hold
 * the stream's id and its complement. A process can only lower them, which breaks their sum, and
 * such a process dies with the next tree that is killed. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "roomd.h"

#define TAG_SUM (1UL << 62)

/* gVisor lets only the second pair be set. */
static const struct { int resource; const char *label; } marks[2][2] = {
    {{RLIMIT_LOCKS, "Max file locks"}, {RLIMIT_RTTIME, "Max realtime timeout"}},
    {{RLIMIT_RSS, "Max resident set"}, {RLIMIT_FSIZE, "Max file size"}},
};

int tag_self(uint32_t tag) {
    return setrlimit(marks[is_guest][0].resource, &(struct rlimit){tag, tag}) ||
           setrlimit(marks[is_guest][1].resource, &(struct rlimit){TAG_SUM - tag, TAG_SUM - tag});
}

const char *read_proc(const char *folder, const char *name) {
    static char text[4096];
    snprintf(text, sizeof text, "/proc/%s/%s", folder, name);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    if (fd >= 0) close(fd);
    text[size > 0 ? size : 0] = 0;
    return text;
}

pid_t newest_pid(void) {
    const char *last_word = strrchr(read_proc(".", "loadavg"), ' ');
    pid_t newest = last_word ? atoi(last_word) : 0;
    DIR *proc = newest ? NULL : opendir("/proc"); /* gVisor's is always 0 */
    for (struct dirent *entry; proc && (entry = readdir(proc));)
        if (atoi(entry->d_name) > newest) newest = atoi(entry->d_name);
    if (proc) closedir(proc);
    return newest;
}

static bool read_hard_limit(const char *limits, const char *name, unsigned long *value) {
    const char *line = strstr(limits, name);
    return line && sscanf(line + strlen(name), "%*s %lu", value) == 1;
}

static bool kill_once(uint32_t tag, pid_t spared, pid_t newer_than) {
    bool found = false;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        unsigned long id, complement;
        pid_t pid = atoi(entry->d_name);
        const char *limits = pid > 1 && pid != spared ? read_proc(entry->d_name, "limits") : "";
        if (!read_hard_limit(limits, marks[is_guest][0].label, &id) ||
            !read_hard_limit(limits, marks[is_guest][1].label, &complement))
            continue;
        bool older = pid <= newer_than && (is_guest || newer_than <= newest_pid()); /* unless ids wrapped around */
        if (id + complement == TAG_SUM && (id != tag || older)) continue;
        kill(pid, SIGKILL);
        const char *name_end = strrchr(read_proc(entry->d_name, "stat"), ')');
        found |= name_end && name_end[2] != 'Z';
    }
    if (proc) closedir(proc);
    return found;
}

/* Nothing is reaped meanwhile, so a fork loop runs into the process limit and cannot outrun this. */
void kill_tree(uint32_t tag, pid_t spared, pid_t newer_than) {
    for (int pass = 0; pass < 1000 && kill_once(tag, spared, newer_than); pass++) usleep(500);
}
