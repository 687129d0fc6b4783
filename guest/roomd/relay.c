/* Relays sockets of the room's network as streams, for walls that cannot pass the host a descriptor.
 *
 * STARTED says that a socket is connected, and SYNC that its peer has finished sending. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "roomd.h"

enum { TYPE = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, MAX_LISTENERS = 64 };

static struct { int fd; in_port_t port; } listeners[MAX_LISTENERS];

void close_listeners(void) {
    for (int i = 0; i < MAX_LISTENERS && listeners[i].port; i++) {
        close(listeners[i].fd);
        listeners[i].port = 0;
    }
}

union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* Fills in the address that a frame names, and returns its size. The first word is a port. A second is
 * an IPv4 address, in place of the loopback's. */
static socklen_t address_in(const struct frame *frame, union address *address) {
    in_port_t port = htons((uint16_t)frame_word(frame, 0));
    if (frame->argument & IPV6) {
        address->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = port, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
        return sizeof address->v6;
    }
    uint32_t host = frame_word(frame, 1) ? frame_word(frame, 1) : INADDR_LOOPBACK;
    address->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(host)}};
    return sizeof address->v4;
}

int open_socket(const struct frame *frame) {
    union address address;
    socklen_t size = address_in(frame, &address);
    int fd = socket(address.any.sa_family, TYPE, 0);
    if (fd < 0 || !(frame->argument & LISTENS)) return fd;
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) || bind(fd, &address.any, size) ||
        listen(fd, 512))
        close_slot(&fd);
    return fd;
}

/* Returns a new descriptor of the port's listener, which stays open from one connection to the next. */
static int listener_for(const struct frame *frame) {
    in_port_t port = (in_port_t)frame_word(frame, 0);
    int i = 0;
    while (i < MAX_LISTENERS && listeners[i].port && listeners[i].port != port) i++;
    if (i == MAX_LISTENERS) {
        errno = EMFILE;
        return -1;
    }
    if (!listeners[i].port && (listeners[i].fd = open_socket(frame)) < 0) return -1;
    listeners[i].port = port;
    return dup(listeners[i].fd);
}

/* Dials the frame's port, or waits for one connection to it. */
int open_relay(struct stream *stream, const struct frame *frame) {
    union address address;
    socklen_t size = address_in(frame, &address);
    bool listens = frame->argument & LISTENS;
    stream->socket_flags = frame->argument;
    stream->awaited = listens ? POLLIN : POLLOUT;
    stream->input = listens ? listener_for(frame) : open_socket(frame);
    if (stream->input < 0) return errno;
    return !listens && connect(stream->input, &address.any, size) && errno != EINPROGRESS ? errno : 0;
}

/* The address is all zeros for a client that has dialled the listener itself. */
static void send_original_destination(struct stream *stream) {
    enum { ORIGINAL_DESTINATION = 80 }; /* SO_ORIGINAL_DST, and IP6T_SO_ORIGINAL_DST */
    union address address = {.v6 = {0}};
    int level = stream->socket_flags & IPV6 ? IPPROTO_IPV6 : IPPROTO_IP;
    getsockopt(stream->input, level, ORIGINAL_DESTINATION, &address, &(socklen_t){sizeof address});
    stream->credit -= sizeof address;
    send_frame(stream->id, OUTPUT, 0, &address, sizeof address, -1);
}

/* Called when the awaited event has come. It tells the host whether the socket is connected. */
void complete_relay(struct stream *stream) {
    int error = 0;
    if (stream->awaited == POLLIN) {
        int accepted = accept4(stream->input, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (accepted < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
        error = accepted < 0 ? errno : 0;
        close(stream->input);
        stream->input = accepted;
    } else {
        getsockopt(stream->input, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    }
    stream->awaited = 0;
    if (!error && (stream->output[0] = dup(stream->input)) < 0) error = errno;
    if (!error) setsockopt(stream->input, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    stream->exited = stream->reported = error;
    send_word(stream->id, error ? FAILED : STARTED, error ? (uint32_t)error : 1);
    if (!error && stream->socket_flags & REDIRECTED) send_original_destination(stream);
}

void close_relay(struct stream *stream) {
    close_slot(&stream->output[0]);
    stream->awaited = 0;
    stream->exited = true;
}
