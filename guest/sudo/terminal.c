/* Gives the command a terminal of its own, and relays that to the caller's, as sudo's use_pty does.
 *
 * A terminal controls only one session, and the command is in the monitor's. To pass keys on, the caller's
 * terminal has to be raw, which would disturb a pager or a prompt further down a pipeline. So a command that
 * is not plainly interactive starts in the background of its terminal, and gets the keyboard when the kernel
 * stops it for wanting that. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#include "sudo.h"

enum { CHUNK = 4096, DRAIN_CHUNKS = 256, FOREGROUND_CHECK_MS = 100 };
static int outer = -1, master = -1; /* the caller's terminal, and our end of the command's */
static struct termios saved;        /* of the caller's, from before it was made raw */
static bool is_wanted, is_raw, is_in_pipeline;
static char typed[CHUNK]; /* the last input, of which the command's terminal has taken `passed` bytes */
static size_t typed_size, passed;

bool is_callers_terminal(int fd) { return isatty(fd) && tcgetpgrp(fd) == tcgetpgrp(outer); }

bool is_in_foreground(void) { return tcgetpgrp(outer) == getpgrp(); }

void copy_window_size(void) {
    struct winsize size;
    if (!ioctl(outer, TIOCGWINSZ, &size)) ioctl(master, TIOCSWINSZ, &size);
}

/* Such lines are most likely for the caller's shell, which could not get them back from the command. */
static bool has_typed_ahead(int terminal) {
    int size;
    return !ioctl(terminal, FIONREAD, &size) && size;
}

/* gVisor has no /dev/tty, and lets any process use a terminal, so it would never stop the command for wanting
 * the keyboard. There, a command that is not plainly interactive uses the caller's terminal as it is. */
static int open_callers_terminal(void) {
    int fd = open("/dev/tty", O_RDWR | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0 || tcgetpgrp(0) != getpgrp() || tcgetpgrp(1) != getpgrp() || has_typed_ahead(0)) return fd;
    return fcntl(0, F_DUPFD_CLOEXEC, 3);
}

int open_terminal(void) {
    if ((outer = open_callers_terminal()) < 0) return -1;
    master = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
    int inner = master < 0 || unlockpt(master) ? -1 : open(ptsname(master), O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (inner < 0) die("unable to allocate a terminal: %s", strerror(errno));
    /* In the background, the settings are those of whatever has the keyboard, such as a line editor. */
    if (is_in_foreground() && !tcgetattr(outer, &saved)) tcsetattr(inner, TCSANOW, &saved);
    is_in_pipeline = !is_callers_terminal(0) || !is_callers_terminal(1);
    copy_window_size();
    return inner;
}

bool is_interactive(void) { return !is_in_pipeline && !has_typed_ahead(outer) && is_in_foreground(); }

static void take_keyboard(void) {
    if (is_raw || !is_wanted || !is_in_foreground() || tcgetattr(outer, &saved)) return;
    struct termios raw = saved;
    cfmakeraw(&raw);
    if (is_in_pipeline) raw.c_oflag = saved.c_oflag; /* other programs write there too */
    is_raw = !tcsetattr(outer, TCSANOW, &raw);
    copy_window_size();
}

void want_keyboard(void) {
    is_wanted = true;
    take_keyboard();
}

bool has_keyboard(void) { return is_raw; }

void release_keyboard(void) {
    if (is_raw && is_in_foreground()) tcsetattr(outer, TCSANOW, &saved);
    is_raw = false;
}

bool was_typed(int number) {
    if (number != SIGINT && number != SIGQUIT) return false;
    return memchr(typed, saved.c_cc[number == SIGINT ? VINTR : VQUIT], typed_size);
}

/* If the caller's terminal puts a CR before each LF, the one that the command's has put there must go. */
static size_t drop_returns(char *bytes, size_t size) {
    struct termios settings;
    size_t kept = 0;
    if (tcgetattr(outer, &settings) || (settings.c_oflag & (OPOST | ONLCR)) != (OPOST | ONLCR)) return size;
    for (size_t i = 0; i < size; i++)
        if (bytes[i] != '\r' || i + 1 == size || bytes[i + 1] != '\n') bytes[kept++] = bytes[i];
    return kept;
}

/* Returns whether there was any output. */
static bool relay_output(void) {
    char bytes[CHUNK];
    ssize_t got = read(master, bytes, sizeof bytes);
    if (got <= 0) return false;
    for (size_t done = 0, size = drop_returns(bytes, (size_t)got); done < size;) {
        ssize_t written = write(outer, bytes + done, size - done);
        if (written >= 0) done += (size_t)written;
        else if (errno == EAGAIN) poll(&(struct pollfd){outer, POLLOUT, 0}, 1, -1);
        else break;
    }
    return true;
}

/* It is bounded, so that a chatty background process cannot prolong it. */
void drain_terminal(void) {
    for (int i = 0; i < DRAIN_CHUNKS && master >= 0 && relay_output(); i++) continue;
}

int watch_terminal(struct pollfd *slots) {
    if (is_raw && !is_in_foreground()) is_raw = false; /* after SIGSTOP, the shell has taken the terminal back */
    take_keyboard();
    slots[0] = (struct pollfd){outer, is_raw && passed == typed_size ? POLLIN : 0, 0};
    slots[1] = (struct pollfd){master, passed < typed_size ? POLLIN | POLLOUT : POLLIN, 0};
    /* No signal tells a running job that `fg` has given it the terminal. */
    return is_wanted && !is_raw ? FOREGROUND_CHECK_MS : -1;
}

static void hang_up(void) {
    close(outer);
    close(master);
    outer = master = -1;
    is_wanted = is_raw = false;
}

bool relay_terminal(const struct pollfd *slots) {
    if (slots[0].revents & (POLLHUP | POLLERR) || slots[1].revents & (POLLHUP | POLLERR)) {
        drain_terminal();
        release_keyboard();
        hang_up();
        return !(slots[0].revents & (POLLHUP | POLLERR));
    }
    if (slots[1].revents & POLLIN) relay_output();
    ssize_t size = slots[0].revents & POLLIN ? read(outer, typed, sizeof typed) : 0;
    if (size > 0) {
        typed_size = (size_t)size;
        passed = 0;
    }
    size = passed < typed_size ? write(master, typed + passed, typed_size - passed) : 0;
    if (size > 0) passed += (size_t)size;
    return true;
}
