/* Gives a cell runner new pipes for stdout and stderr, once a cell may have left processes behind.
 *
 * Those processes keep the old pipes. So the host can tell their output from that of later cells. */
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "roomd.h"

/* The runner gets an empty line, with the two descriptors attached. */
static bool send_pipes(int socket, const int writing[2]) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(2 * sizeof(int))];
    } control = {.header = {.cmsg_len = CMSG_LEN(2 * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec line = {"\n", 1};
    struct msghdr message = {.msg_iov = &line, .msg_iovlen = 1,
                             .msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), writing, 2 * sizeof(int));
    return sendmsg(socket, &message, MSG_DONTWAIT) == 1;
}

/* If a step fails, the runner goes on with the pipes that it has. */
void renew_pipes(struct stream *stream) {
    int reading[2] = {-1, -1}, writing[2] = {-1, -1};
    if (stream->output[0] < 0 || stream->pending_size || newest_pid() == stream->pid_at_input) return;
    if (open_output_pipes(stream->uid, reading, writing) && send_pipes(stream->input, writing)) {
        struct stream *earlier = new_stream(stream->id);
        streams = earlier->next; /* it goes behind the runner's stream, which so gets credit first */
        earlier->next = stream->next;
        stream->next = earlier;
        earlier->reported = true; /* so no frame is for it, and it is freed when its pipes have ended */
        earlier->is_replaced = true;
        earlier->successor = stream;
        for (int i = 0; i < 2; i++) {
            fcntl(reading[i], F_SETFL, O_NONBLOCK);
            earlier->output[i + 1] = stream->output[i + 1];
            stream->output[i + 1] = reading[i];
            reading[i] = -1;
        }
    }
    for (int i = 0; i < 2; i++) {
        close_slot(&reading[i]);
        close_slot(&writing[i]);
    }
}
