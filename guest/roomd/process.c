/* Starts a command or a file call in a child, with pipes or a terminal. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "child.h"
#include "layer.h"

enum { MAX_FDS = 8 };

/* roomd's own ids, which never change. They are read once, as system calls are dear in gVisor. */
static uid_t own_uid;
static gid_t own_gid;

__attribute__((constructor)) static void read_own_ids(void) {
    own_uid = getuid();
    own_gid = getgid();
}

/* The message must fit in the pipe, since roomd reads none of it during a vfork. */
static _Noreturn void child_failed(const char *what, int exit_code) {
    dprintf(2, "sandroom: %.*s: %s\n", PATH_MAX, what, exit_code == 127 ? "command not found" : strerror(errno));
    _exit(exit_code);
}

/* Whether it is a guest's listing of its changes, which has to look at every process's open files. */
static bool lists_layer(const struct spawn *spawn) {
    return is_guest && spawn->flags & BUILTIN && !strcmp(spawn->argv[0], "layer");
}

void find_groups(struct child *child) {
    const struct spawn *spawn = child->spawn;
    if (own_uid) return; /* where roomd is not root, the room has only one group */
    if (spawn->flags & GROUPS) child->group_count = list_groups(spawn->uid, spawn->gid, child->groups);
    add_option_groups(child);
}

static void join_groups(const struct child *child) {
    errno = ENOENT;
    if (child->group_count < 0) child_failed("group_add: finding a group in /etc/group", 126);
    if (syscall(SYS_setgroups, child->group_count, child->groups)) child_failed("joining groups", 126);
}

_Noreturn void become_child(const struct child *child) {
    const struct spawn *spawn = child->spawn;
    int *fds = child->fds, count = child->fd_count;
    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    for (int i = 3; i < count; i++) fds[i] = fcntl(fds[i], F_DUPFD, count); /* so that no dup2 clobbers one */
    for (int i = 0; i < count; i++)
        if ((child->closes_last && i == count - 1 ? dup3(fds[i], i, O_CLOEXEC) : dup2(fds[i], i)) < 0) _exit(126);
    if (syscall(SYS_close_range, count, INT_MAX, 0) || setsid() < 0) child_failed("detaching", 126);
    if (spawn->flags & PTY && ioctl(0, TIOCSCTTY, 0)) child_failed("terminal", 126);
    if (!(spawn->flags & UNTAGGED) && tag_self(child->tag)) child_failed("tagging", 126);
    if (child_niceness) setpriority(PRIO_PROCESS, 0, child_niceness);
    if (child->group_count) join_groups(child);
    /* A file call is the host's own work, so the limits for commands leave it alone. */
    const char *failure = spawn->flags & BUILTIN ? NULL : apply_command_options(!own_uid);
    if (failure) child_failed(failure, 126);
    if (spawn->gid != own_gid && syscall(SYS_setresgid, spawn->gid, spawn->gid, spawn->gid))
        child_failed("changing group", 126);
    if (spawn->uid != own_uid && syscall(SYS_setresuid, spawn->uid, spawn->uid, spawn->uid))
        child_failed("changing user", 126);
    if (in_gvisor && spawn->uid == 0 && !lists_layer(spawn) && drop_ptrace_capability())
        child_failed("capabilities", 126);
    sigprocmask(SIG_SETMASK, &none, NULL);

    wait_while_moving();
    if (chdir(spawn->cwd)) child_failed(spawn->cwd, 126);
    if (spawn->flags & BUILTIN) _exit(run_builtin(spawn->argv));
    if (spawn->script_size && offer_script(spawn->script, spawn->script_size)) child_failed("passing the command", 126);
    environ = spawn->envp;
    execvp(spawn->argv[0], spawn->argv);
    child_failed(spawn->argv[0], errno == ENOENT ? 127 : 126);
}

static int open_terminal(struct stream *stream, const struct spawn *spawn, int stdio[3]) {
    struct winsize size = {.ws_row = (unsigned short)spawn->rows, .ws_col = (unsigned short)spawn->columns};
    int master = stream->input = open("/dev/ptmx", O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (master < 0 || unlockpt(master) || ioctl(master, TIOCSWINSZ, &size)) return -1;
    stdio[0] = ptsname(master) ? open(ptsname(master), O_RDWR | O_NOCTTY | O_CLOEXEC) : -1;
    if (stdio[0] < 0 || fchown(stdio[0], spawn->uid, spawn->gid)) return -1;
    stream->output[1] = dup(master);
    stdio[1] = dup(stdio[0]);
    stdio[2] = dup(stdio[0]);
    return stream->output[1] < 0 || stdio[1] < 0 || stdio[2] < 0 ? -1 : 0;
}

/* The command must be able to reopen the pipe as /dev/stdout. */
static int open_pipe(int *reading, int *writing) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return -1;
    *reading = ends[0];
    *writing = ends[1];
    return fchmod(ends[0], 0666) && !is_guest ? -1 : 0;
}

/* gVisor lets only the user who made a pipe reopen it. */
static bool make_pipes_as(uid_t uid) { return !is_guest || !syscall(SYS_setresuid, -1, uid, -1); }

bool open_output_pipes(uid_t uid, int reading[2], int writing[2]) {
    if (!make_pipes_as(uid)) return false;
    bool is_done = !open_pipe(&reading[0], &writing[0]) && !open_pipe(&reading[1], &writing[1]);
    if (!make_pipes_as(own_uid)) _exit(EXIT_FAILED);
    return is_done;
}

static int open_pipes(struct stream *stream, uint32_t flags, int stdio[3]) {
    int ends[2];
    if (flags & PASSED_STDIN) {
        if ((stdio[0] = take_passed_fd()) < 0) return -1;
    } else if (flags & DUPLEX) {
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return -1;
        stdio[0] = ends[0];
        stream->input = ends[1];
        if ((stream->output[0] = dup(ends[1])) < 0) return -1;
    } else if (open_pipe(&stdio[0], &stream->input)) {
        return -1;
    }
    return open_pipe(&stream->output[1], &stdio[1]) || open_pipe(&stream->output[2], &stdio[2]) ? -1 : 0;
}

/* Returns 0 or an errno. */
static int open_stdio(struct stream *stream, const struct spawn *spawn, int stdio[3]) {
    if (spawn->flags & PTY) return open_terminal(stream, spawn, stdio) ? errno : 0;
    if (!make_pipes_as(spawn->uid)) return errno;
    int error = open_pipes(stream, spawn->flags, stdio) ? errno : 0;
    if (!make_pipes_as(own_uid)) _exit(EXIT_FAILED);
    return error;
}

static void set_nonblocking(const struct stream *stream) {
    const int fds[] = {stream->input, stream->output[1], stream->output[2]};
    for (int i = 0; i < 3; i++)
        if (fds[i] >= 0) fcntl(fds[i], F_SETFL, O_NONBLOCK);
}

int start_process(struct stream *stream, const struct frame *frame) {
    struct spawn spawn;
    struct stat cwd;
    int stdio[MAX_FDS] = {-1, -1, -1}, count = 3, error = parse_spawn(frame, &spawn);
    if (error) return error;
    while (spawn.flags & PASSED_MORE && count < MAX_FDS && spawn.rows--) stdio[count++] = take_passed_fd();
    if (lists_layer(&spawn)) {
        open_guest_index(stdio + 3);
        count = 5;
    }
    if (stat(spawn.cwd, &cwd)) error = errno;
    else if (!S_ISDIR(cwd.st_mode)) error = ENOTDIR;
    else error = open_stdio(stream, &spawn, stdio);
    if (!error) {
        bool only_executes = count == 3 && !(spawn.flags & BUILTIN) && !spawn.script_size;
        stream->pid = in_gvisor && only_executes ? vfork_command(&spawn, stream->id, stdio) : fork_child();
        if (stream->pid < 0) error = errno;
        if (stream->pid == 0) {
            struct child child = {.spawn = &spawn, .tag = stream->id, .fds = stdio, .fd_count = count};
            find_groups(&child);
            become_child(&child);
        }
    }
    for (int i = 0; i < count; i++)
        if (stdio[i] >= 0) close(stdio[i]);
    set_nonblocking(stream);
    stream->uid = spawn.uid;
    stream->is_builtin = spawn.flags & BUILTIN;
    if (!error && spawn.flags & ANNOUNCE) send_word(stream->id, STARTED, (uint32_t)stream->pid);
    free(spawn.argv);
    return error;
}

/* Takes over a process that was forked into the room, with its duplex stdin, stdout and stderr, and perhaps
 * its seccomp listener. */
int adopt_process(struct stream *stream, pid_t pid, bool has_listener) {
    for (int i = 0; i < 3; i++) stream->output[i] = take_passed_fd();
    if (has_listener) add_listener(take_passed_fd());
    stream->input = dup(stream->output[0]);
    set_nonblocking(stream);
    if (stream->input < 0 || pid < 2 || kill(pid, 0)) return ESRCH;
    stream->pid = pid;
    return 0;
}
