/* How guest/sudo and roomd find each other. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SUDO_PROGRAM "/.sandroom/sudo"
#define MONITOR_OPTION "--sandroom-monitor"
/* An abstract address is in no file system, so no snapshot holds it and no mount shows it. */
#define SUDO_NAME "\0sandroom-sudo"
#define SUDO_ADDRESS_SIZE (offsetof(struct sockaddr_un, sun_path) + sizeof SUDO_NAME - 1)
static const struct sockaddr_un sudo_address = {AF_UNIX, SUDO_NAME};

static inline bool is_sudo_link(int folder, const char *name) {
    char target[sizeof SUDO_PROGRAM];
    return readlinkat(folder, name, target, sizeof target) == sizeof target - 1 &&
           !memcmp(target, SUDO_PROGRAM, sizeof target - 1);
}

static inline int pass_credentials(int fd, int is_on) {
    return setsockopt(fd, SOL_SOCKET, SO_PASSCRED, &is_on, sizeof is_on);
}

static inline int open_sudo_socket(int flags) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | flags, 0);
    return fd < 0 || pass_credentials(fd, 1) ? -1 : fd;
}

/* Each side begins with one byte, for which the kernel names the sender. gVisor has no true SO_PEERCRED.
 * Returns that byte, which is 0 unless it is NOT_IN_SUDOERS, or -1 if the other side has gone. */
enum { NOT_IN_SUDOERS = 1 };
static inline int receive_sender(int connection, struct ucred *sender) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof *sender)];
    } control = {0};
    unsigned char byte;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    if (pass_credentials(connection, 1) || recvmsg(connection, &message, 0) != 1) return -1;
    memcpy(sender, CMSG_DATA(&control.header), sizeof *sender);
    return control.header.cmsg_type == SCM_CREDENTIALS && !pass_credentials(connection, 0) ? byte : -1;
}
