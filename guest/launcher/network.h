/* The steps that set up a network stack. sandroom/linux/redirect.py builds their messages. */
#pragma once
#include <linux/netlink.h>
#include <sys/socket.h>

#include "steps.h"

/* Decodes hexadecimal text in place, and returns the number of bytes. */
static size_t decode_hex(char *text) {
    size_t size = strlen(text) / 2;
    for (size_t i = 0; i < size; i++) text[i] = (char)strtol((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return size;
}

/* Sends messages of a netlink protocol. The kernel handles them at once, and answers only a failure. */
static int send_netlink(char **args) {
    struct { struct nlmsghdr header; struct nlmsgerr failure; } answer;
    int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, atoi(args[0]));
    bool failed = fd < 0 || send(fd, args[1], decode_hex(args[1]), 0) < 0;
    strcpy(args[1], "..."); /* for the error message */
    if (failed) return -1;
    if (recv(fd, &answer, sizeof answer, MSG_DONTWAIT) < 0) return errno != EAGAIN || close(fd);
    errno = -answer.failure.error;
    return -1;
}
