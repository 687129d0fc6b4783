/* The VM's one process outside the room. It mounts the host's shared folder through FUSE. After a
 * restore it also sets the clock and reseeds the kernel, which roomd has no capability for. */
#include <fcntl.h>
#include <linux/random.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include "../roomd/wire.h"
#include "daemon.h"

/* Returns 0, or the errno that keeps the VM from being saved. */
static char prepare(char purpose) {
    /* The room is paused and roomd has started the last writes, so this ends. */
    if (purpose == TO_FLUSH)
        while (serve_kernel()) continue;
    return purpose == TO_SAVE && is_writable ? (char)stash_files() : 0;
}

/* Answers each of roomd's FREEZE messages, which is one byte. It serves no files until THAW brings
 * the time and a random seed. */
static void freeze_until_thaw(int roomd) {
    union { char purpose; struct { struct timespec now; char seed[32]; } thaw; } message;
    struct { int bits, size; char seed[32]; } entropy = {256, 32, {0}};
    ssize_t size;
    while ((size = read(roomd, &message, sizeof message)) == 1)
        if (write(roomd, &(char){prepare(message.purpose)}, 1) < 0) _exit(1);
    if (is_writable) restore_files();
    memcpy(entropy.seed, message.thaw.seed, sizeof entropy.seed);
    int random = open("/dev/urandom", O_RDONLY);
    if (size != sizeof message || clock_settime(CLOCK_REALTIME, &message.thaw.now) ||
        ioctl(random, RNDADDENTROPY, &entropy) || ioctl(random, RNDRESEEDCRNG) || close(random) ||
        write(roomd, "", 1) < 0)
        _exit(1);
}

/* mount-share PORT_FD FOLDER ro|rw. The steps go on in a child, whose stdout is a socket to this process. */
int mount_share(char **args) {
    char options[128];
    int ends[2];
    is_writable = !strcmp(args[2], "rw");
    if ((fuse = open("/dev/fuse", O_RDWR | O_NONBLOCK)) < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends)) return -1;
    snprintf(options, sizeof options,
             "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", fuse);
    unsigned long flags = (is_writable ? 0 : MS_RDONLY) | MS_NOSUID | MS_NODEV;
    pid_t child = mount("share", args[1], "fuse", flags, options) ? -1 : fork();
    if (child <= 0) return child || dup2(ends[1], 1) < 0;
    port = atoi(args[0]);
    /* When memory is short, this process must not wait for the writes that only it can carry out. */
    if (close(ends[1]) || prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0)) return -1;
    for (struct pollfd fds[] = {{fuse, POLLIN, 0}, {ends[0], POLLIN, 0}}; poll(fds, 2, -1) >= 0;) {
        if (fds[0].revents) serve_kernel();
        if (fds[1].revents) freeze_until_thaw(ends[0]);
    }
    return -1;
}
