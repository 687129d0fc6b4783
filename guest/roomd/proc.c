/* Reads the room's /proc. */
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "roomd.h"

const char *read_proc(const char *format, ...) {
    static _Thread_local char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsprintf(stpcpy(text, "/proc/"), format, arguments);
    va_end(arguments);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    if (fd >= 0) close(fd);
    text[size > 0 ? size : 0] = 0;
    return text;
}

unsigned long long number_after(const char *text, const char *label, int base) {
    const char *line = strstr(text, label);
    return line ? strtoull(line + strlen(label), NULL, base) : 0;
}

DIR *list_processes(void) { return opendir("/proc"); }

DIR *list_threads(pid_t pid) {
    char folder[32];
    snprintf(folder, sizeof folder, "/proc/%d/task", pid);
    return opendir(folder);
}

pid_t next_id(DIR *listing) {
    if (!listing) return 0;
    for (struct dirent *entry; (entry = readdir(listing));)
        if (atoi(entry->d_name) > 1) return atoi(entry->d_name);
    closedir(listing);
    return 0;
}

char thread_state(pid_t pid, pid_t thread) {
    const char *name_end = strrchr(read_proc("%d/task/%d/stat", pid, thread), ')');
    return name_end ? name_end[2] : 'X';
}

/* Twice the process's CPU time in hundredths of a second, plus 1 if it is waiting of its own accord. */
uint32_t describe_activity(pid_t pid) {
    char state = 0;
    unsigned long user = 0, system = 0;
    const char *name_end = strrchr(read_proc("%d/stat", pid), ')');
    if (name_end) sscanf(name_end, ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu %lu", &state, &user, &system);
    return (uint32_t)(2 * (user + system) + (state == 'S'));
}

bool all_threads_in(pid_t pid, const char *states) {
    DIR *threads = list_threads(pid);
    for (pid_t thread; (thread = next_id(threads));) {
        if (strchr(states, thread_state(pid, thread))) continue;
        closedir(threads);
        return false;
    }
    return true;
}

pid_t newest_pid(void) {
    const char *last_word = strrchr(read_proc("loadavg"), ' ');
    pid_t newest = last_word ? atoi(last_word) : 0;
    if (newest) return newest;
    DIR *processes = list_processes(); /* gVisor's loadavg always says 0 */
    for (pid_t pid; (pid = next_id(processes));)
        if (pid > newest) newest = pid;
    return newest;
}
