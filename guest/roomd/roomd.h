/* roomd, the room's PID 1. Mechanism only: every decision is the host's. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

#include "wire.h"

/* One process and its pipes. It outlives the process while a background child holds them. */
struct stream {
    struct stream *next;
    uint32_t id, credit;
    pid_t pid, pid_at_input; /* the newest in the room when a duplex stream last got input */
    int input, output[3]; /* output[0] is the way back on a duplex stdin; -1 when closed */
    char *pending;        /* input that the process has not taken yet */
    size_t pending_size;
    long to_drain[3];
    int exit_code;
    short awaited; /* the poll event that will complete a relayed socket, which has no process */
    bool is_builtin, input_ended, sync_wanted, exited, reported;
};

/* guest.c */
extern bool is_guest, is_frozen;
int become_guest(const char *memory_limit);
void freeze_or_thaw(const struct frame *frame);
int tend_limits(bool is_active);

/* relay.c */
int open_relay(struct stream *stream, const struct frame *frame);
void complete_relay(struct stream *stream);
void close_listeners(void);
void close_relay(struct stream *stream);

/* channel.c */
enum { CHANNEL = 0 };
void receive_frames(void (*handle)(const struct frame *));
int take_passed_fd(void);
void send_frame(uint32_t stream, int kind, int argument, const void *payload, size_t size, int fd);
void send_word(uint32_t stream, int kind, uint32_t word);

/* stream.c */
extern struct stream *streams;
struct stream *new_stream(uint32_t id);
void close_slot(int *fd);
void queue_input(struct stream *stream, const char *bytes, size_t size);
void write_input(struct stream *stream);
long forward_output(struct stream *stream, int index);
void begin_drain(struct stream *stream);
void settle_streams(void);

/* process.c */
extern int child_niceness;
int start_process(struct stream *stream, const struct frame *frame);
int adopt_process(struct stream *stream, pid_t pid);

/* tree.c */
int tag_self(uint32_t tag);
const char *read_proc(const char *folder, const char *name);
pid_t newest_pid(void);
void kill_tree(uint32_t tag, pid_t spared, pid_t newer_than);

/* capabilities.c */
int limit_capabilities(void);
int drop_ptrace_capability(void);

/* tracer.c. start_tracer calls on_held for each process that it holds, and returns whether it runs. */
bool start_tracer(void (*on_held)(pid_t));
void stop_tracer(void);

/* pause.c */
extern bool pauses_by_ptrace;
void pause_room(void);
void resume_room(void);
char thread_state(pid_t pid, pid_t thread);
bool all_threads_in(pid_t pid, const char *states);

/* files.c, watch.c and layer.c. These run in a child, as the room's user, and return 0 or an errno. */
int run_builtin(char **argv);
int dump_layer(const char *upper, const char *lower);
int watch(const char *path, bool recursive);
