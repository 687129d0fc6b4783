/* What the client sends to the monitor. Both are the same program, so a struct goes as it is, and what it
 * points to follows. The monitor need not distrust any of it: the sender may run what it likes as root. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "sudo.h"

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static bool send_bytes(int connection, const void *bytes, size_t size) {
    for (ssize_t sent; size; bytes = (const char *)bytes + sent, size -= (size_t)sent)
        if ((sent = send(connection, bytes, size, MSG_NOSIGNAL)) < 0) return false;
    return true;
}

static bool receive_bytes(int connection, void *bytes, size_t size) {
    for (ssize_t got; size; bytes = (char *)bytes + got, size -= (size_t)got)
        if ((got = recv(connection, bytes, size, 0)) <= 0) return false;
    return true;
}

bool send_int(int connection, int value) { return send_bytes(connection, &value, sizeof value); }

bool receive_int(int connection, int *value) { return receive_bytes(connection, value, sizeof *value); }

/* Sends the size of all the strings, and then each with its NUL. */
static bool send_strings(int connection, char **strings) {
    size_t size = 0;
    for (char **each = strings; *each; each++) size += strlen(*each) + 1;
    char *bytes = resize(NULL, size), *end = bytes;
    for (char **each = strings; *each; each++) end = stpcpy(end, *each) + 1;
    return send_int(connection, (int)size) && send_bytes(connection, bytes, size);
}

static char **receive_strings(int connection) {
    int size;
    size_t count = 0;
    if (!receive_int(connection, &size) || size <= 0) return NULL;
    char *bytes = resize(NULL, (size_t)size), *end = bytes + size;
    if (!receive_bytes(connection, bytes, (size_t)size) || end[-1]) return NULL;
    for (char *at = bytes; at < end; at++) count += !*at;
    char **strings = resize(NULL, (count + 1) * sizeof *strings), **next = strings;
    for (char *at = bytes; at < end; at += strlen(at) + 1) *next++ = at;
    *next = NULL;
    return strings;
}

static bool send_descriptor(int connection, struct descriptor *descriptor) {
    union control control = {
        .header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&descriptor->number, sizeof(int)}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &descriptor->fd, sizeof(int));
    return sendmsg(connection, &message, MSG_NOSIGNAL) == sizeof(int);
}

static bool receive_descriptor(int connection, struct descriptor *descriptor) {
    union control control = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&descriptor->number, sizeof(int)}, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    if (recvmsg(connection, &message, MSG_CMSG_CLOEXEC) != sizeof(int)) return false;
    memcpy(&descriptor->fd, CMSG_DATA(&control.header), sizeof(int));
    return control.header.cmsg_type == SCM_RIGHTS;
}

bool send_request(int connection, struct request *request) {
    const struct command *command = &request->command;
    bool is_sent = send_bytes(connection, request, sizeof *request) &&
                   send_bytes(connection, command->groups, (size_t)command->group_count * sizeof(gid_t)) &&
                   send_strings(connection, (char *[]){command->program, command->folder, NULL}) &&
                   send_strings(connection, command->argv) && send_strings(connection, command->envp);
    for (int i = 0; is_sent && i < request->descriptor_count; i++)
        is_sent = send_descriptor(connection, &request->descriptors[i]);
    return is_sent;
}

bool receive_request(int connection, struct request *request) {
    struct command *command = &request->command;
    if (!receive_bytes(connection, request, sizeof *request)) return false;
    if (command->group_count < 0 || request->descriptor_count < 0) return false;
    size_t size = (size_t)command->group_count * sizeof(gid_t);
    if (!receive_bytes(connection, command->groups = resize(NULL, size), size)) return false;
    char **paths = receive_strings(connection);
    if (length_of(paths) != 2) return false;
    command->program = paths[0];
    command->folder = paths[1];
    if (!(command->argv = receive_strings(connection)) || !(command->envp = receive_strings(connection))) return false;
    request->descriptors = resize(NULL, (size_t)request->descriptor_count * sizeof *request->descriptors);
    for (int i = 0; i < request->descriptor_count; i++)
        if (!receive_descriptor(connection, &request->descriptors[i])) return false;
    return true;
}
