/* Carries out each frame that the host sends. */
#include <errno.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "roomd.h"

/* Passes the host a TCP socket of the room's network. */
static void send_socket(const struct frame *frame) {
    int fd = open_socket(frame);
    if (fd < 0)
        send_word(frame->stream, FAILED, (uint32_t)errno);
    else
        send_frame(frame->stream, SOCKET, 0, "", 0, fd);
    if (fd >= 0) close(fd);
}

static void open_stream(const struct frame *frame) {
    struct stream *stream = new_stream(frame->stream);
    int error;
    if (frame->kind == SPAWN) error = start_process(stream, frame);
    else if (frame->kind == RELAY) error = open_relay(stream, frame);
    else error = adopt_process(stream, (pid_t)frame_word(frame, 0), frame_word(frame, 1));
    if (!error) return;
    stream->exited = stream->reported = true;
    send_word(stream->id, FAILED, (uint32_t)error);
}

static void signal_room(int number) {
    if (number == SIGSTOP && !hosts_runsc) pause_room(FOR_HOST);
    else if (number == SIGCONT && !hosts_runsc) resume_room(FOR_HOST);
    else kill(-1, number);
    if (number == SIGCONT) resend_queries();
}

static void signal_shell(const struct frame *frame, const struct stream *stream) {
    pid_t shell = stream && !stream->exited ? stream->pid : 0;
    if (shell) kill(shell, frame->argument);
    if (frame_word(frame, 1)) kill_marked(frame->stream, shell, frame_word(frame, 1));
}

/* `stream` is NULL for a signal to the whole room, and for a command whose exit has been reported. */
static void send_signal(const struct frame *frame, struct stream *stream) {
    uint32_t scope = frame_word(frame, 0);
    if (stream && !stream->pid) return close_relay(stream);
    if (scope == TO_MARKED) return signal_shell(frame, stream);
    if (scope == TO_ROOM) signal_room(frame->argument);
    /* A child that has not reached setsid has no process group yet. */
    if (stream && !stream->exited && kill(-stream->pid, frame->argument)) kill(stream->pid, frame->argument);
    if (scope == TO_TREE) kill_tree(frame->stream, 0, 0);
    if (scope == TO_RECENT && stream) kill_tree(stream->id, stream->pid, stream->pid_at_input);
}

static void resize_terminal(const struct frame *frame, struct stream *stream) {
    struct winsize size = {.ws_row = (unsigned short)frame_word(frame, 0),
                           .ws_col = (unsigned short)frame_word(frame, 1)};
    ioctl(stream->output[1], TIOCSWINSZ, &size);
}

void handle_frame(const struct frame *frame) {
    struct stream *stream = streams;
    while (stream && (stream->id != frame->stream || stream->reported)) stream = stream->next;
    switch (frame->kind) {
    case SPAWN:
    case ADOPT:
    case RELAY: return open_stream(frame);
    case FREEZE:
        if (frame->argument) close_sudo(); /* a restored room has sudo only if its new host grants that again */
        return freeze_or_thaw(frame);
    case THAW: return freeze_or_thaw(frame);
    case SUDO: return set_up_sudo(frame);
    case SOCKET: return send_socket(frame);
    case LOOKUP: return answer_query(frame);
    case SIGNAL: return send_signal(frame, stream);
    case OOM_SCORE: return set_oom_scores(frame_word(frame, 0), frame_word(frame, 1));
    case KILL_LARGEST: return kill_largest_process();
    }
    if (!stream) return; /* it ended while this frame was on its way */
    switch (frame->kind) {
    case INPUT: return queue_input(stream, frame->payload, frame->size);
    case INPUT_END:
        stream->input_ended = true;
        return write_input(stream);
    case CREDIT:
        stream->credit += frame_word(frame, 0);
        return;
    case SYNC:
        stream->sync_wanted = true;
        stream->renewal_wanted = frame->argument == RENEWS_PIPES;
        return begin_drain(stream);
    case PROBE: return send_word(stream->id, PROBE, describe_activity(stream->pid));
    case RESIZE: return resize_terminal(frame, stream);
    default: _exit(EXIT_BAD_FRAME);
    }
}
