/* The half that runs as the caller. It stands in for the command: it takes its signals, and stops and ends with it. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sudo.h"

static const int relayed[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGTERM,  SIGUSR1,
                              SIGUSR2, SIGALRM, SIGTSTP, SIGWINCH, SIGCONT, 0};
static pid_t monitor, command_pid;

static _Noreturn void refuse(void) {
    unsigned count = 0;
    FILE *ids = fopen("/proc/self/uid_map", "re");
    if (ids && fscanf(ids, "%*u %*u %u", &count) == 1 && count == 1)
        die("this room has no root. sudo=True needs a range of ids on the host: see `sandroom doctor` there.");
    die("this room's users may not become root. Start it with sudo=True, or --sudo on the command line.");
}

static _Noreturn void lost_monitor(void) {
    release_keyboard();
    die("the command could not start, or its monitor was killed. The room may be at its limit of processes or memory.");
}

int connect_to_monitor(void) {
    struct ucred sender;
    int connection = open_sudo_socket(0);
    if (connection < 0) die("cannot make a socket: %s", strerror(errno));
    if (connect(connection, (const void *)&sudo_address, SUDO_ADDRESS_SIZE)) refuse();
    int answer = send(connection, "", 1, MSG_NOSIGNAL) < 0 ? -1 : receive_sender(connection, &sender);
    if (answer < 0) lost_monitor();
    /* Where roomd does not listen, any user could, and would be handed the caller's descriptors. */
    if (sender.uid) refuse();
    if (answer == NOT_IN_SUDOERS) die("%s is not in the sudoers file.", find_caller().pw_name);
    monitor = sender.pid;
    return connection;
}

static void add_descriptor(struct request *request, int fd, int number) {
    size_t count = (size_t)request->descriptor_count++;
    request->descriptors = resize(request->descriptors, (count + 1) * sizeof *request->descriptors);
    request->descriptors[count] = (struct descriptor){fd, number};
}

/* Lists all that the caller passed down, which are those that do not close at an exec. */
static void list_descriptors(struct request *request, int terminal) {
    DIR *listing = opendir("/proc/self/fd");
    int folder = open("/proc/self/cwd", O_PATH | O_CLOEXEC);
    if (!listing || folder < 0) die("cannot read /proc/self: %s", strerror(errno));
    add_descriptor(request, folder, WORKING_FOLDER);
    if (terminal >= 0) add_descriptor(request, terminal, TERMINAL);
    for (struct dirent *entry; (entry = readdir(listing));) {
        int fd = atoi(entry->d_name);
        if (*entry->d_name == '.' || fcntl(fd, F_GETFD) != 0) continue;
        add_descriptor(request, terminal >= 0 && is_callers_terminal(fd) ? terminal : fd, fd);
    }
    closedir(listing);
}

/* Only the command may keep a pipe open, or the other end would not see it close. Stderr is still needed. */
static void close_descriptors(const struct request *request) {
    for (int i = 0; i < request->descriptor_count; i++) {
        int number = request->descriptors[i].number;
        if (number >= 0 && number != 2) close(number);
    }
}

static void read_inheritance(struct inheritance *inheritance) {
    struct sigaction action;
    umask(inheritance->umask = umask(0));
    inheritance->niceness = getpriority(PRIO_PROCESS, 0);
    for (int resource = 0; resource < RLIM_NLIMITS; resource++) getrlimit(resource, &inheritance->limits[resource]);
    for (int number = 1; number < NSIG; number++)
        if (!sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN) sigaddset(&inheritance->ignored, number);
    sigprocmask(SIG_SETMASK, NULL, &inheritance->blocked);
}

/* Has the signal do to this process what it did to the command. If it came from a key that this process passed
 * on, the rest of the caller's job has missed it, and gets it now. */
static void mirror_signal(int number) {
    sigset_t only, before;
    pid_t target = has_keyboard() && (number == SIGTSTP || was_typed(number)) ? 0 : getpid();
    release_keyboard();
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &only, &before);
    kill(target, number);
    sigprocmask(SIG_SETMASK, &before, NULL);
}

static bool take_continue_signal(void) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, SIGCONT);
    return sigtimedwait(&only, NULL, &(struct timespec){0}) == SIGCONT;
}

static void follow_stop(int connection, int number, bool has_terminal) {
    bool wants_terminal = has_terminal && (number == SIGTTIN || number == SIGTTOU);
    if (!has_terminal && number == SIGSTOP) return; /* whoever sent it will continue the command itself */
    if (!(wants_terminal && is_in_foreground())) {
        mirror_signal(number);
        /* A job that has lost its shell does not stop, and can never have the terminal. */
        if (!take_continue_signal() && wants_terminal) send_int(connection, SIGHUP);
    }
    if (wants_terminal && is_in_foreground()) want_keyboard();
    send_int(connection, wants_terminal && is_in_foreground() ? TO_FOREGROUND : SIGCONT);
}

static void follow_status(int connection, bool has_terminal) {
    int status;
    if (!receive_int(connection, &status)) lost_monitor();
    drain_terminal();
    if (WIFSTOPPED(status)) return follow_stop(connection, WSTOPSIG(status), has_terminal);
    if (WIFSIGNALED(status)) mirror_signal(WTERMSIG(status));
    release_keyboard();
    exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void relay_signal(int connection, int signals) {
    struct signalfd_siginfo info;
    if (read(signals, &info, sizeof info) != sizeof info || info.ssi_signo == SIGCONT) return;
    if (info.ssi_signo == SIGWINCH) copy_window_size();
    /* gVisor sends a key's signal even from a raw terminal, and the key itself has been passed on. */
    if (has_keyboard() && info.ssi_code == SI_KERNEL && info.ssi_signo != SIGHUP) return;
    /* `sudo pkill -f NAME` also finds this process, and must not be ended by that. */
    pid_t sender = info.ssi_code <= SI_USER ? (pid_t)info.ssi_pid : 0;
    if (sender && (sender == command_pid || getsid(sender) == monitor)) return;
    send_int(connection, (int)info.ssi_signo);
}

static int catch_signals(const sigset_t *ignored) {
    sigset_t caught;
    sigemptyset(&caught);
    for (const int *number = relayed; *number; number++)
        if (!sigismember(ignored, *number)) sigaddset(&caught, *number);
    sigprocmask(SIG_BLOCK, &caught, NULL);
    return signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK);
}

_Noreturn void run_through_monitor(int connection, const struct command *command, bool in_background) {
    struct request request = {.command = *command};
    read_inheritance(&request.inheritance);
    int signals = catch_signals(&request.inheritance.ignored);
    if (signals < 0) die("cannot catch signals: %s", strerror(errno));
    int terminal = in_background ? -1 : open_terminal();
    request.in_foreground = terminal >= 0 && is_interactive();
    if (request.in_foreground) want_keyboard();
    list_descriptors(&request, terminal);
    if (!send_request(connection, &request) || !receive_int(connection, &command_pid)) lost_monitor();
    close_descriptors(&request);
    for (;;) {
        struct pollfd slots[4] = {{connection, POLLIN, 0}, {signals, POLLIN, 0}};
        if (poll(slots, 4, watch_terminal(slots + 2)) < 0) continue;
        if (!relay_terminal(slots + 2)) send_int(connection, SIGHUP);
        if (slots[1].revents) relay_signal(connection, signals);
        if (slots[0].revents) follow_status(connection, terminal >= 0);
    }
}
