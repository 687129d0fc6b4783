/* Relays sockets of the room's loopback as streams, for walls that cannot pass the host a descriptor.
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

/* Returns a new descriptor of the port's listener, which stays open from one connection to the next. */
static int listener_on(const struct sockaddr_in *address) {
    int i = 0;
    while (i < MAX_LISTENERS && listeners[i].port && listeners[i].port != address->sin_port) i++;
    if (i == MAX_LISTENERS) {
        errno = EMFILE;
        return -1;
    }
    if (listeners[i].port) return dup(listeners[i].fd);
    int fd = socket(AF_INET, TYPE, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(fd, (void *)address, sizeof *address) || listen(fd, 512)) {
        close_slot(&fd);
        return -1;
    }
    listeners[i].fd = fd;
    listeners[i].port = address->sin_port;
    return dup(fd);
}

/* The argument is 4 or 6 to dial the port, and 0 to wait for one connection to it. */
int open_relay(struct stream *stream, const struct frame *frame) {
    in_port_t port = htons((uint16_t)frame_word(frame, 0));
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = port, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    if (!frame->argument) {
        stream->awaited = POLLIN;
        stream->input = listener_on(&v4);
        return stream->input < 0 ? errno : 0;
    }
    bool is_v6 = frame->argument == 6;
    stream->awaited = POLLOUT;
    int fd = stream->input = socket(is_v6 ? AF_INET6 : AF_INET, TYPE, 0);
    if (fd < 0) return errno;
    int failed = is_v6 ? connect(fd, (void *)&v6, sizeof v6) : connect(fd, (void *)&v4, sizeof v4);
    return failed && errno != EINPROGRESS ? errno : 0;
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
}

void close_relay(struct stream *stream) {
    close_slot(&stream->output[0]);
    stream->awaited = 0;
    stream->exited = true;
}
