/* Hands shell code to a shell, in the two cases where an argument will not do: a command that is
 * longer than Linux allows, and a command for a session's bash, which is running already. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "files.h"
#include "roomd.h"

/* sandroom/rooms/features/shell_code.py has the same numbers. */
enum { NOTES_FD = 8, SCRIPT_FD = 9 };

/* The writer is a grandchild, so that the shell does not find a child that it never started. */
static int write_in_background(int fd, const char *bytes, size_t size) {
    int status;
    pid_t child = fork();
    if (child < 0) return -1;
    if (child == 0) {
        prctl(PR_SET_DUMPABLE, 0); /* it keeps a copy of roomd's memory */
        pid_t writer = fork();
        if (writer) _exit(writer < 0 ? errno : 0);
        if (dup2(fd, 0) < 0 || syscall(SYS_close_range, 1, INT_MAX, 0) || fcntl(0, F_SETFL, 0)) _exit(1);
        _exit(write_all(0, bytes, size));
    }
    if (waitpid(child, &status, 0) < 0) return -1;
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
    return errno ? -1 : 0;
}

/* A pipe needs no space, so this works in a room whose disk is full. */
int offer_script(const char *script, size_t size) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) || fcntl(ends[1], F_SETFL, O_NONBLOCK)) return -1;
    ssize_t written = write(ends[1], script, size);
    if (written < 0) return -1;
    if ((size_t)written < size && write_in_background(ends[1], script + written, size - (size_t)written)) return -1;
    close(ends[1]);
    return ends[0] == SCRIPT_FD ? fcntl(SCRIPT_FD, F_SETFD, 0) : dup2(ends[0], SCRIPT_FD) < 0;
}

/* `roomd hold SHELL MARK` is an ordinary command, which only holds its descriptors until it is killed.
 * The shell opens them through /proc, and so each of its commands has pipes of its own. */
int hold_pipes(pid_t shell, uint32_t mark) {
    int notes[2];
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL); /* a command may signal every process of its user */
    uint32_t own_id = (uint32_t)getpid();
    if (mark_children(shell, mark) || pipe(notes) || dup2(notes[0], NOTES_FD) < 0 || close(notes[1]) ||
        write(1, &own_id, sizeof own_id) < 0) {
        perror("sandroom: reaching the session's shell");
        return 126;
    }
    for (;;) pause();
}
