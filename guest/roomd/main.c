/* roomd NICENESS [RESOURCE=LIMIT | guest=MEMORY | ptrace | capable]...: the event loop.
 * Stdin is the channel to the host. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "roomd.h"

/* runsc sets up namespaces of its own, so it gets a roomd that keeps all it was given. Its
 * processes must also stop all at once: see sandroom/walls/gvisor/systrap.py. */
static bool is_capable;

/* A TCP socket of the room's network: listening on loopback if a port is given, else unconnected. */
static void send_socket(const struct frame *frame) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)frame_word(frame, 0)),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(frame->argument == 6 ? AF_INET6 : AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || (address.sin_port && (bind(fd, (void *)&address, sizeof address) || listen(fd, 512))))
        send_word(frame->stream, FAILED, (uint32_t)errno);
    else
        send_frame(frame->stream, SOCKET, 0, "", 0, fd);
    if (fd >= 0) close(fd);
}

static void open_stream(const struct frame *frame) {
    struct stream *stream = new_stream(frame->stream);
    int error = frame->kind == SPAWN   ? start_process(stream, frame)
                : frame->kind == RELAY ? open_relay(stream, frame)
                                       : adopt_process(stream, (pid_t)frame_word(frame, 0));
    if (!error) return;
    stream->exited = stream->reported = true;
    send_word(stream->id, FAILED, (uint32_t)error);
}

static void signal_room(int number) {
    if (number == SIGSTOP && !is_capable) pause_room();
    else if (number == SIGCONT && !is_capable) resume_room();
    else kill(-1, number);
}

static void send_signal(const struct frame *frame, struct stream *stream) {
    uint32_t scope = frame_word(frame, 0);
    if (stream && !stream->pid) return close_relay(stream);
    if (scope == TO_ROOM) signal_room(frame->argument);
    /* A child that has not reached setsid has no group yet. */
    if (stream && !stream->exited && kill(-stream->pid, frame->argument)) kill(stream->pid, frame->argument);
    if (scope == TO_TREE) kill_tree(frame->stream, 0, 0);
    if (scope == TO_RECENT && stream) kill_tree(stream->id, stream->pid, stream->pid_at_input);
}

static void handle(const struct frame *frame) {
    struct stream *stream = streams;
    while (stream && (stream->id != frame->stream || stream->reported)) stream = stream->next;
    if (frame->kind == SPAWN || frame->kind == ADOPT || frame->kind == RELAY) open_stream(frame);
    else if (frame->kind == FREEZE || frame->kind == THAW) freeze_or_thaw(frame);
    else if (frame->kind == SOCKET) send_socket(frame);
    else if (frame->kind == SIGNAL) send_signal(frame, stream);
    else if (!stream) return; /* it ended while this frame was on its way */
    else if (frame->kind == INPUT) queue_input(stream, frame->payload, frame->size);
    else if (frame->kind == CREDIT) stream->credit += frame_word(frame, 0);
    else if (frame->kind == INPUT_END) {
        stream->input_ended = true;
        write_input(stream);
    } else if (frame->kind == SYNC) {
        stream->sync_wanted = true;
        begin_drain(stream);
    } else if (frame->kind == RESIZE) {
        struct winsize size = {.ws_row = (unsigned short)frame_word(frame, 0),
                               .ws_col = (unsigned short)frame_word(frame, 1)};
        ioctl(stream->output[1], TIOCSWINSZ, &size);
    } else _exit(2);
}

static void reap(int signals) {
    struct signalfd_siginfo ignored;
    int status;
    if (read(signals, &ignored, sizeof ignored) < 0) return;
    /* __WNOTHREAD leaves out the stops of the tracer thread's tracees. */
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL | __WNOTHREAD)) > 0;) {
        for (struct stream *stream = streams; stream; stream = stream->next) {
            if (stream->pid != pid || stream->exited) continue;
            stream->exited = true;
            stream->exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
            begin_drain(stream);
        }
    }
}

static bool wants_output(const struct stream *stream) { return stream->credit || stream->reported; }

static void serve_once(int signals) {
    static int patience = -1;
    size_t count = 2;
    for (struct stream *stream = streams; stream; stream = stream->next) count += 4;
    struct pollfd fds[count], *slot = fds + 2;
    fds[0] = (struct pollfd){CHANNEL, POLLIN, 0};
    fds[1] = (struct pollfd){signals, POLLIN, 0};
    for (struct stream *stream = streams; stream; stream = stream->next) {
        for (int i = 0; i < 3; i++) *slot++ = (struct pollfd){wants_output(stream) ? stream->output[i] : -1, POLLIN, 0};
        short events = stream->pending_size ? POLLOUT : stream->awaited;
        *slot++ = (struct pollfd){events ? stream->input : -1, events, 0};
    }
    if (poll(fds, count, patience) < 0) {
        if (errno == EINTR || errno == ENOMEM) return;
        _exit(3);
    }
    slot = fds + 2;
    for (struct stream *stream = streams; stream; stream = stream->next, slot += 4) {
        for (int i = 0; i < 3; i++)
            if (slot[i].revents && wants_output(stream)) forward_output(stream, i);
        if (slot[3].revents) stream->awaited ? complete_relay(stream) : write_input(stream);
    }
    if (fds[1].revents) reap(signals);
    if (fds[0].revents) receive_frames(handle);
    while (is_frozen) receive_frames(handle);
    patience = tend_limits(fds[0].revents || fds[1].revents);
    settle_streams();
}

static int apply_option(const char *text) {
    int resource;
    unsigned long value;
    struct rlimit now;
    if (!strcmp(text, "capable")) return 0;
    if (!strcmp(text, "ptrace")) {
        pauses_by_ptrace = true;
        return 0;
    }
    if (!strncmp(text, "guest=", 6)) return become_guest(text + 6);
    if (sscanf(text, "%d=%lu", &resource, &value) != 2 || getrlimit(resource, &now)) return -1;
    now.rlim_cur = now.rlim_max = value < now.rlim_max ? value : now.rlim_max;
    return setrlimit(resource, &now);
}

int main(int argc, char **argv) {
    sigset_t child_exits;
    sigemptyset(&child_exits);
    sigaddset(&child_exits, SIGCHLD);
    /* Without handlers, a PID 1 gets no signal from inside; undumpable, it cannot be read or traced. */
    for (int number = 1; number < NSIG; number++) signal(number, number == SIGPIPE ? SIG_IGN : SIG_DFL);
    is_capable = !strcmp(argv[argc - 1], "capable");
    bool failed = argc < 2 || getpid() != 1 || prctl(PR_SET_DUMPABLE, 0) || (!is_capable && limit_capabilities()) ||
                  sigprocmask(SIG_SETMASK, &child_exits, NULL) || syscall(SYS_close_range, 3, INT_MAX, 0);
    for (int i = 2; i < argc && !failed; i++) failed = apply_option(argv[i]);
    int null = open("/dev/null", O_RDWR), signals = signalfd(-1, &child_exits, SFD_CLOEXEC | SFD_NONBLOCK);
    if (failed || null < 0 || signals < 0 || dup2(null, 1) < 0 || dup2(null, 2) < 0) {
        perror("roomd: starting");
        return 1;
    }
    close(null);
    umask(022);
    child_niceness = atoi(argv[1]);
    send_word(0, HELLO, PROTOCOL_VERSION);
    for (;;) serve_once(signals);
}
