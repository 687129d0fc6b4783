/* Starts a command as vfork does, in roomd's own memory. In gVisor, a fork costs as much as a whole short command.
 *
 * The room can hold the child up: with SIGSTOP once it has changed its user, or with a FIFO in its program's
 * place. A real vfork would then block roomd for good. So roomd waits on a pipe instead, and kills such a child.
 * The room cannot reach the shared memory, since that is not dumpable. */
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

#include "roomd.h"

enum { STACK_SIZE = 64 << 10, CHECK_MS = 20 };

struct child {
    const struct spawn *spawn;
    uint32_t tag;
    int fds[4]; /* its stdio, and the pipe that its exec or exit closes */
};

static int run_child(void *argument) {
    struct child *child = argument;
    become_child(child->spawn, child->tag, child->fds, 4, true);
}

/* A child that only waits for a core or for the host's disk is in another state. */
static bool is_held_up(pid_t pid) {
    char state = thread_state(pid, pid);
    return state == 'T' || state == 'S';
}

/* The child has the use of errno and the heap until this returns. */
static void wait_for_exec(pid_t pid, int pipe_end) {
    struct pollfd closed = {pipe_end, POLLIN, 0};
    while (poll(&closed, 1, CHECK_MS) < 1)
        if (is_held_up(pid) && !poll(&closed, 1, 0)) kill(pid, SIGKILL);
}

pid_t vfork_command(const struct spawn *spawn, uint32_t tag, const int stdio[3]) {
    _Alignas(16) char stack[STACK_SIZE];
    char **own_environment = environ;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return -1;
    struct child child = {spawn, tag, {stdio[0], stdio[1], stdio[2], ends[1]}};
    pid_t pid = lend_oom_score() ? clone(run_child, stack + sizeof stack, CLONE_VM | SIGCHLD, &child) : -1;
    close(ends[1]);
    if (pid > 0) wait_for_exec(pid, ends[0]);
    close(ends[0]);
    restore_oom_score();
    environ = own_environment;
    return pid;
}
