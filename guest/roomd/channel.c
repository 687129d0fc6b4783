/* The byte stream to the host. When it ends, roomd exits, and the room with it. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "buffers.h"
#include "roomd.h"

enum { MAX_PASSED = 16, KEPT_INPUT = 1 << 20, INPUT_SIZE = HEADER_SIZE + MAX_PAYLOAD };
static size_t input_size;
static int passed[MAX_PASSED];
static size_t passed_count;

union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(MAX_PASSED * sizeof(int))];
};

/* Returns the oldest descriptor that the host has passed, or -1. */
int take_passed_fd(void) {
    if (!passed_count) return -1;
    int fd = passed[0];
    memmove(passed, passed + 1, --passed_count * sizeof(int));
    return fd;
}

void receive_frames(void (*handle)(const struct frame *)) {
    char *input = BUFFER(INPUT_SIZE); /* only the pages in use cost memory */
    union control control;
    size_t room_left = INPUT_SIZE - input_size;
    /* gVisor allocates every page that a read could fill. */
    struct iovec space = {input + input_size, room_left < WINDOW ? room_left : WINDOW};
    struct msghdr message = {.msg_iov = &space, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t received = is_guest ? readv(CHANNEL, &space, 1) : recvmsg(CHANNEL, &message, MSG_CMSG_CLOEXEC);
    if (received < 0 && errno == EINTR) return;
    if (received <= 0) _exit(0);
    struct cmsghdr *rights = is_guest ? NULL : CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        size_t count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
        if (passed_count + count > MAX_PASSED) _exit(EXIT_BAD_FRAME);
        memcpy(passed + passed_count, CMSG_DATA(rights), count * sizeof(int));
        passed_count += count;
    }
    input_size += (size_t)received;

    size_t used = 0;
    struct frame frame;
    for (long size; (size = parse_frame(input + used, input_size - used, &frame)); used += (size_t)size) {
        if (size < 0) _exit(EXIT_BAD_FRAME);
        handle(&frame);
    }
    input_size -= used;
    memmove(input, input + used, input_size);
    /* A long command must not cost the room memory for the rest of its life. */
    if (used > KEPT_INPUT && input_size <= KEPT_INPUT)
        madvise(input + KEPT_INPUT, INPUT_SIZE - KEPT_INPUT, MADV_DONTNEED);
}

/* Sends the header and the payload in one write, since a VM's port wakes the host for each write. */
static ssize_t write_whole(const struct iovec parts[2]) {
    static char whole[HEADER_SIZE + MAX_CHUNK];
    memcpy(mempcpy(whole, parts[0].iov_base, parts[0].iov_len), parts[1].iov_base, parts[1].iov_len);
    return write(CHANNEL, whole, parts[0].iov_len + parts[1].iov_len);
}

/* This may block. That is safe because the host always reads, and credit bounds what it has to hold. */
void send_frame(uint32_t stream, int kind, int argument, const void *payload, size_t size, int fd) {
    uint32_t header[3] = {(uint32_t)size, stream, (uint32_t)(kind | argument << 8)};
    struct iovec parts[2] = {{header, HEADER_SIZE}, {(void *)payload, size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    union control control = {.header = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET,
                                        .cmsg_type = SCM_RIGHTS}};
    if (fd >= 0) {
        memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(sizeof fd);
    }
    while (parts[0].iov_len + parts[1].iov_len) {
        ssize_t sent = is_guest ? write_whole(parts) : sendmsg(CHANNEL, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno == EINTR) continue;
        if (sent < 0) _exit(0);
        message.msg_control = NULL;
        message.msg_controllen = 0;
        for (int i = 0; i < 2 && sent; i++) {
            size_t step = (size_t)sent < parts[i].iov_len ? (size_t)sent : parts[i].iov_len;
            parts[i].iov_base = (char *)parts[i].iov_base + step;
            parts[i].iov_len -= step;
            sent -= (ssize_t)step;
        }
    }
}

void send_word(uint32_t stream, int kind, uint32_t word) {
    send_frame(stream, kind, 0, &word, sizeof word, -1);
}
