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

int tag_self(uint32_t tag) {
    return setrlimit(RLIMIT_LOCKS, &(struct rlimit){tag, tag}) ||
           setrlimit(RLIMIT_RTTIME, &(struct rlimit){TAG_SUM - tag, TAG_SUM - tag});
}

static const char *read_proc(const char *folder, const char *name) {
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
    return last_word ? atoi(last_word) : 0;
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
        if (!read_hard_limit(limits, "Max file locks", &id) ||
            !read_hard_limit(limits, "Max realtime timeout", &complement))
            continue;
        bool older = pid <= newer_than && newer_than <= newest_pid(); /* unless ids wrapped around */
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
