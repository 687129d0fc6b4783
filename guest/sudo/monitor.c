/* The half that runs as root. It leads a session of its own, with the command as a job in it. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sudo.h"

enum { CLIENT = 0 };
static struct request request;
static int terminal = -1;

static int find_descriptor(int number) {
    for (int i = 0; i < request.descriptor_count; i++)
        if (request.descriptors[i].number == number) return request.descriptors[i].fd;
    return -1;
}

/* Gives each descriptor the number that it had for the caller. All others close at the exec. */
static void place_descriptors(void) {
    struct descriptor *first = request.descriptors, *end = first + request.descriptor_count;
    for (int fd = 0; fd < 3; fd++) fcntl(fd, F_SETFD, FD_CLOEXEC);
    for (struct descriptor *each = first; each < end; each++) {
        if (each->number < 0) continue;
        for (struct descriptor *other = each; other < end; other++)
            if (other->fd == each->number) other->fd = fcntl(other->fd, F_DUPFD_CLOEXEC, 0);
        if (dup2(each->fd, each->number) < 0) die("cannot pass descriptor %d: %s", each->number, strerror(errno));
    }
}

/* A limit can only be lowered, so the room's own limits hold whatever the client has sent. */
static void inherit(const struct inheritance *from) {
    umask(from->umask);
    setpriority(PRIO_PROCESS, 0, from->niceness);
    for (int resource = 0; resource < RLIM_NLIMITS; resource++) setrlimit(resource, &from->limits[resource]);
    for (int number = 1; number < NSIG; number++)
        if (sigismember(&from->ignored, number) == 1) signal(number, SIG_IGN);
    sigprocmask(SIG_SETMASK, &from->blocked, NULL);
}

static _Noreturn void start_command(void) {
    setpgid(0, 0);
    if (request.in_foreground) tcsetpgrp(terminal, getpid());
    int error = fchdir(find_descriptor(WORKING_FOLDER)) ? errno : 0;
    place_descriptors();
    if (error) die("cannot enter the working folder: %s", strerror(error));
    inherit(&request.inheritance);
    become_command(&request.command);
}

/* The client cannot tell whether a signal was for it or for its whole group. These usually are for a group. */
static bool is_for_group(int number) {
    return number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM || number == SIGKILL ||
           number == SIGTSTP || number == SIGCONT;
}

static void obey(pid_t command, int order) {
    if (order == TO_FOREGROUND) {
        /* A shell may have given the terminal to a job of its own. */
        if (tcgetpgrp(terminal) == getpid()) tcsetpgrp(terminal, command);
        order = SIGCONT;
    }
    kill(is_for_group(order) ? -command : command, order);
}

/* Returns once the command has ended. If the client is killed, so is the command. */
static void supervise(pid_t command, int child_events) {
    struct pollfd slots[] = {{CLIENT, POLLIN, 0}, {child_events, POLLIN, 0}};
    for (int order, status;;) {
        if (poll(slots, 2, -1) < 0) continue;
        if (slots[0].revents && !receive_int(CLIENT, &order)) {
            slots[0].fd = -1;
            order = SIGKILL;
        }
        if (slots[0].revents) obey(command, order);
        if (!slots[1].revents || read(child_events, &(struct signalfd_siginfo){0}, sizeof(struct signalfd_siginfo)) < 0)
            continue;
        while (waitpid(command, &status, WNOHANG | WUNTRACED) > 0) {
            /* Otherwise, what the command has left running would get SIGHUP when this process ends. */
            if (!WIFSTOPPED(status)) tcsetpgrp(terminal, getpid());
            send_int(CLIENT, status);
            if (!WIFSTOPPED(status)) return;
        }
    }
}

int run_monitor(void) {
    sigset_t all, children;
    sigfillset(&all);
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigprocmask(SIG_SETMASK, &all, NULL);
    int child_events = signalfd(-1, &children, SFD_CLOEXEC);
    if (child_events < 0 || send(CLIENT, "", 1, MSG_NOSIGNAL) < 0 || !receive_request(CLIENT, &request)) return 1;
    terminal = find_descriptor(TERMINAL);
    if (terminal >= 0 && (ioctl(terminal, TIOCSCTTY, 0) || fchown(terminal, request.command.uid, (gid_t)-1))) return 1;
    pid_t command = fork();
    if (command < 0) return 1;
    if (!command) start_command();
    setpgid(command, command);
    /* The reader of a pipe must see its end as soon as the command closes it. */
    for (int i = 0; i < request.descriptor_count; i++)
        if (request.descriptors[i].number != TERMINAL) close(request.descriptors[i].fd);
    send_int(CLIENT, command);
    supervise(command, child_events);
    return 0;
}
