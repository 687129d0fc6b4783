/* The file call `settle`, which returns once the room's other processes all wait for something or have ended.
 *
 * A program that fails as it starts has done so by then, however busy the machine is, and one that
 * starts well costs its caller no fixed delay. */
#include <time.h>
#include <unistd.h>

#include "files.h"
#include "roomd.h"

enum { QUIET_LOOKS = 4, PAUSE_US = 2000 };

static bool is_quiet(void) {
    bool is_all_waiting = true;
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes));)
        if (is_all_waiting && pid != getpid()) is_all_waiting = all_threads_in(pid, "SITtZX");
    return is_all_waiting;
}

static long long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

int settle(int most_milliseconds) {
    long long deadline = milliseconds() + most_milliseconds;
    for (int quiet = 0; quiet < QUIET_LOOKS && milliseconds() < deadline; quiet = is_quiet() ? quiet + 1 : 0)
        usleep(PAUSE_US);
    return 0;
}
