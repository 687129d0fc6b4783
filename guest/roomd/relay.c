/* Sockets of the room's loopback as streams, where no descriptor can be passed to the host.
 *
 * STARTED says that one is connected, and SYNC that its peer has finished sending. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "roomd.h"

enum { TYPE = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, MAX_LISTENERS = 64 };

static struct { int fd; in_port_t port; } known[MAX_LISTENERS];

void close_listeners(void) {
    for (int i = 0; i < MAX_LISTENERS && known[i].port; i++) close(known[i].fd), known[i].port = 0;
}

/* It stays open from one connection to the next. */
static int listener_on(const struct sockaddr_in *address) {
    int i = 0;
    while (i < MAX_LISTENERS && known[i].port && known[i].port != address->sin_port) i++;
    if (i == MAX_LISTENERS) return errno = EMFILE, -1;
    if (known[i].port) return dup(known[i].fd);
    int fd = socket(AF_INET, TYPE, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(fd, (void *)address, sizeof *address) || listen(fd, 512))
        return close_slot(&fd), -1;
    known[i].fd = fd, known[i].port = address->sin_port;
    return dup(fd);
}

/* The argument is 4 or 6 to dial the port, and 0 to wait for one connection to it. */
int open_relay(struct stream *stream, const struct frame *frame) {
    in_port_t port = htons((uint16_t)frame_word(frame, 0));
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = port, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = port, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    bool is_v6 = frame->argument == 6;
    stream->awaited = frame->argument ? POLLOUT : POLLIN;
    int fd = stream->input = frame->argument ? socket(is_v6 ? AF_INET6 : AF_INET, TYPE, 0) : listener_on(&v4);
    if (fd < 0) return errno;
    if (!frame->argument || !connect(fd, is_v6 ? (void *)&v6 : (void *)&v4, is_v6 ? sizeof v6 : sizeof v4)) return 0;
    return errno == EINPROGRESS ? 0 : errno;
}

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
