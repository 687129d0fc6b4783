/* Starts a command as vfork does, in roomd's own memory. In gVisor, a fork costs as much as a whole short command.
 *
 * - The room cannot reach the shared memory, since that is not dumpable. roomd has no signal handlers to run in it.
 * - The room can hold the child up: with SIGSTOP, or with a FIFO in its program's place. A real vfork would then
 *   block roomd for good. So roomd waits for a socket to close instead, and kills such a child. A pipe would not
 *   do, since gVisor lets the room open roomd's pipes through /proc.
 * - The child can thus die between any two instructions, so it must not use the heap or take a lock. */
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "child.h"

enum { STACK_SIZE = 64 << 10, CHECK_MS = 20 };

static int run_child(void *child) { become_child(child); }

/* A child that only waits for a core or for the host's disk is in another state. */
static bool is_held_up(pid_t pid) {
    char state = thread_state(pid, pid);
    return state == 'T' || state == 'S';
}

/* The child has the use of errno until this returns. */
static void wait_for_exec(pid_t pid, int own_end) {
    struct pollfd closed = {own_end, POLLIN, 0};
    while (poll(&closed, 1, CHECK_MS) < 1)
        if (is_held_up(pid) && !poll(&closed, 1, 0)) kill(pid, SIGKILL);
}

pid_t vfork_command(const struct spawn *spawn, uint32_t tag, const int stdio[3]) {
    _Alignas(16) char stack[STACK_SIZE];
    char **own_environment = environ;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return -1;
    int fds[] = {stdio[0], stdio[1], stdio[2], ends[1]};
    struct child child = {.spawn = spawn, .tag = tag, .fds = fds, .fd_count = 4, .closes_last = true};
    find_groups(&child);
    pid_t pid = lend_oom_score() ? clone(run_child, stack + sizeof stack, CLONE_VM | SIGCHLD, &child) : -1;
    close(ends[1]);
    if (pid > 0) wait_for_exec(pid, ends[0]);
    close(ends[0]);
    restore_oom_score();
    environ = own_environment;
    return pid;
}
