/* Moves bytes between processes' pipes and the channel. Each side sends only what it has credit for. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "roomd.h"

/* The most that a pipe holds. A drain stops there, so a chatty background child cannot prolong it. */
enum { DRAIN_LIMIT = 1 << 20 };

struct stream *streams;

struct stream *new_stream(uint32_t id) {
    struct stream *stream = malloc(sizeof *stream);
    if (!stream) _exit(EXIT_FAILED);
    *stream = (struct stream){.next = streams, .id = id, .credit = WINDOW, .input = -1, .output = {-1, -1, -1}};
    streams = stream;
    return stream;
}

void close_slot(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

void queue_input(struct stream *stream, const char *bytes, size_t size) {
    if (size > WINDOW - stream->pending_size) _exit(EXIT_BAD_FRAME);
    if (!stream->pending && !(stream->pending = malloc(WINDOW))) _exit(EXIT_FAILED);
    if (stream->pid && stream->output[0] >= 0) stream->pid_at_input = newest_pid();
    memcpy(stream->pending + stream->pending_size, bytes, size);
    stream->pending_size += size;
    write_input(stream);
}

void write_input(struct stream *stream) {
    if (stream->pending_size) {
        ssize_t written = write(stream->input, stream->pending, stream->pending_size);
        if (written < 0 && errno == EAGAIN) return;
        size_t done = written < 0 ? stream->pending_size : (size_t)written; /* no reader: drop it */
        stream->pending_size -= done;
        memmove(stream->pending, stream->pending + done, stream->pending_size);
        send_word(stream->id, CREDIT, (uint32_t)done);
    }
    if (!stream->input_ended || stream->pending_size) return;
    if (!stream->pid) shutdown(stream->input, SHUT_WR);
    close_slot(&stream->input);
}

bool wants_output(const struct stream *stream) {
    if (stream->successor) stream = stream->successor;
    return stream->credit || stream->reported;
}

/* The stream must have credit, unless its exit has been reported. Output after that is read and
 * dropped, so that a background child does not get SIGPIPE. */
long forward_output(struct stream *stream, int index) {
    static char chunk[MAX_CHUNK];
    struct stream *sender = stream->successor ? stream->successor : stream;
    size_t wanted = sender->reported || sender->credit > MAX_CHUNK ? MAX_CHUNK : sender->credit;
    ssize_t size = read(stream->output[index], chunk, wanted);
    if (size == 0 || (size < 0 && errno != EAGAIN)) close_slot(&stream->output[index]);
    if (!stream->pid && !stream->is_replaced && stream->output[index] < 0) send_word(stream->id, SYNC, 0);
    if (size > 0 && !sender->reported) {
        sender->credit -= (uint32_t)size;
        send_frame(sender->id, OUTPUT, stream->is_replaced ? index + EARLIER : index, chunk, (size_t)size, -1);
    }
    return size;
}

void begin_drain(struct stream *stream) {
    for (int i = 0; i < 3; i++) stream->to_drain[i] = DRAIN_LIMIT;
}

/* Forwards the output that is waiting. Returns false if the credit ran out first. */
static bool drain(struct stream *stream) {
    for (int i = 0; i < 3; i++) {
        while (stream->output[i] >= 0 && stream->to_drain[i] > 0) {
            if (!stream->credit) return false;
            long size = forward_output(stream, i);
            stream->to_drain[i] = size > 0 ? stream->to_drain[i] - size : 0;
        }
    }
    return true;
}

/* Reports syncs and exits once the output before them is sent, and frees finished streams. */
void finish_streams(void) {
    for (struct stream **link = &streams, *stream; (stream = *link);) {
        if (!stream->reported && (stream->exited || stream->sync_wanted) && drain(stream)) {
            if (stream->renewal_wanted && !stream->exited) renew_pipes(stream);
            send_word(stream->id, stream->exited ? EXITED : SYNC, (uint32_t)stream->exit_code);
            stream->sync_wanted = stream->renewal_wanted = false;
            stream->reported = stream->exited;
        }
        if (stream->reported) {
            close_slot(&stream->input);
            stream->pending_size = 0;
        }
        if (stream->reported && stream->output[0] < 0 && stream->output[1] < 0 && stream->output[2] < 0) {
            *link = stream->next;
            for (struct stream *other = streams; other; other = other->next)
                if (other->successor == stream) other->successor = NULL;
            free(stream->pending);
            free(stream);
        } else {
            link = &stream->next;
        }
    }
}
