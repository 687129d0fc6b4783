/* roomd's start-up and event loop. Stdin is the channel to the host.
 *
 * Usage: roomd NICENESS [OPTION]...
 *   RESOURCE=LIMIT  lowers a resource limit, which is given by its number
 *   guest=MEMORY    the room has a kernel of its own, in which roomd enforces this memory limit
 *   on-disk         the room's files are on the host's disk, which the host measures
 *   gvisor          that kernel is gVisor's, which needs tracer.c and vfork.c
 *   command:...     the options of command_options.c
 *   machine:...     the options of machine.c, from sandroom/walls/container/machine.py
 *   supervisor:...  the options of supervisor.c, from sandroom/walls/container/supervisor.py
 *   capable         must come last. roomd keeps its capabilities, for runsc to make namespaces with,
 *                   and stops all processes at once (see sandroom/walls/gvisor/systrap.py) */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "layer.h"
#include "roomd.h"

int child_niceness;
bool is_guest, is_on_disk, in_gvisor, hosts_runsc;

static void reap(int signals) {
    struct signalfd_siginfo ignored;
    int status;
    if (read(signals, &ignored, sizeof ignored) < 0) return;
    /* __WNOTHREAD leaves out the stops of the tracer thread's tracees. */
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL | __WNOTHREAD)) > 0;) {
        if (WIFSTOPPED(status)) { /* PTRACE_TRACEME has made roomd its tracer. The trap is that of an exec. */
            ptrace(PTRACE_DETACH, pid, 0, (void *)(long)(WSTOPSIG(status) == SIGTRAP ? 0 : WSTOPSIG(status)));
            continue;
        }
        for (struct stream *stream = streams; stream; stream = stream->next) {
            if (stream->pid != pid || stream->exited) continue;
            stream->exited = true;
            stream->exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
            begin_drain(stream);
        }
    }
}

/* Each stream has four slots in the poll set: its three outputs, and then its input. */
static void fill_slots(const struct stream *stream, struct pollfd slots[4]) {
    for (int i = 0; i < 3; i++) slots[i] = (struct pollfd){wants_output(stream) ? stream->output[i] : -1, POLLIN, 0};
    short events = stream->pending_size ? POLLOUT : stream->awaited;
    slots[3] = (struct pollfd){events ? stream->input : -1, events, 0};
}

static void serve_slots(struct stream *stream, const struct pollfd slots[4]) {
    for (int i = 0; i < 3; i++)
        if (slots[i].revents && wants_output(stream)) forward_output(stream, i);
    if (!slots[3].revents) return;
    if (stream->awaited) complete_relay(stream);
    else write_input(stream);
}

static void serve_once(int signals) {
    static int timeout = -1;
    size_t count = 4;
    for (struct stream *stream = streams; stream; stream = stream->next) count += 4;
    struct pollfd fds[count], *slots = fds + 4;
    fds[0] = (struct pollfd){CHANNEL, POLLIN, 0};
    fds[1] = (struct pollfd){signals, POLLIN, 0};
    fds[2] = (struct pollfd){sudo_listener(), POLLIN, 0};
    fds[3] = (struct pollfd){resolver_to_poll(), POLLIN, 0};
    for (struct stream *stream = streams; stream; stream = stream->next, slots += 4) fill_slots(stream, slots);
    if (poll(fds, count, timeout) < 0) {
        if (errno == EINTR || errno == ENOMEM) return;
        _exit(EXIT_FAILED);
    }
    slots = fds + 4;
    for (struct stream *stream = streams; stream; stream = stream->next, slots += 4) serve_slots(stream, slots);
    if (fds[3].revents) receive_query();
    if (fds[1].revents) reap(signals);
    if (fds[2].revents) accept_sudo();
    if (fds[0].revents) receive_frames(handle_frame);
    while (is_frozen) receive_frames(handle_frame);
    bool is_active = fds[0].revents || fds[1].revents;
    int until_check = is_guest ? check_limits(is_active) : -1;
    bound_guest_events();
    finish_streams();
    timeout = refresh_usage(is_active);
    if (timeout < 0 || (until_check >= 0 && until_check < timeout)) timeout = until_check;
}

static int apply_option(const char *text) {
    enum { SOFT_OPEN_FILES = 16384 };
    int resource;
    unsigned long value;
    struct rlimit limit;
    if (!strcmp(text, "capable") || !strncmp(text, "supervisor:", 11) || !strncmp(text, "machine:", 8)) return 0;
    if (!strncmp(text, "command:", 8)) return add_command_option(text + 8);
    if (!strcmp(text, "gvisor")) {
        in_gvisor = true;
        return 0;
    }
    if (!strcmp(text, "on-disk")) {
        is_on_disk = true;
        return 0;
    }
    if (!strncmp(text, "guest=", 6)) {
        is_guest = true;
        set_memory_limit(atoll(text + 6));
        return connect_vm_daemon();
    }
    if (sscanf(text, "%d=%lu", &resource, &value) != 2 || getrlimit(resource, &limit)) return -1;
    limit.rlim_cur = limit.rlim_max = value < limit.rlim_max ? value : limit.rlim_max;
    /* Some programs close every descriptor up to the soft limit. One that needs more raises it. */
    if (resource == RLIMIT_NOFILE && limit.rlim_cur > SOFT_OPEN_FILES) limit.rlim_cur = SOFT_OPEN_FILES;
    return setrlimit(resource, &limit);
}

/* Returns a descriptor that reports the exits of children, or -1. */
static int start(int argc, char **argv) {
    sigset_t child_exits, blocked;
    sigemptyset(&child_exits);
    sigaddset(&child_exits, SIGCHLD);
    blocked = child_exits;
    sigaddset(&blocked, SIGXFSZ); /* gVisor passes on the one that it gets when a soft quota stops its writes */
    if (argc < 2 || getpid() != 1) return -1;
    child_niceness = atoi(argv[1]);
    hosts_runsc = !strcmp(argv[argc - 1], "capable");
    /* A PID 1 with no handlers gets no signal from inside its namespace. */
    for (int number = 1; number < NSIG; number++) signal(number, number == SIGPIPE ? SIG_IGN : SIG_DFL);
    int first_free = start_machine(argv + 2);
    if (first_free < 0 || syscall(SYS_close_range, first_free, INT_MAX, 0)) return -1;
    open_oom_score();
    /* An undumpable process cannot be traced, nor can its memory be read. Its children stay so until an exec. */
    if (prctl(PR_SET_DUMPABLE, 0) || sigprocmask(SIG_SETMASK, &blocked, NULL)) return -1;
    if (start_supervisor(argv + 2) || (!hosts_runsc && limit_capabilities())) return -1;
    for (int i = 2; i < argc; i++)
        if (apply_option(argv[i])) return -1;
    if (start_resolver()) return -1;
    int null = open("/dev/null", O_RDWR), signals = signalfd(-1, &child_exits, SFD_CLOEXEC | SFD_NONBLOCK);
    if (null < 0 || signals < 0 || dup2(null, 1) < 0 || dup2(null, 2) < 0) return -1;
    close(null);
    umask(022);
    return signals;
}

int main(int argc, char **argv) {
    if (argc == 4 && !strcmp(argv[1], "hold")) return hold_pipes(atoi(argv[2]), (uint32_t)atol(argv[3])); /* script.c */
    int signals = start(argc, argv);
    if (signals < 0) {
        perror("roomd: starting");
        return 1;
    }
    send_word(0, HELLO, PROTOCOL_VERSION);
    for (;;) serve_once(signals);
}
