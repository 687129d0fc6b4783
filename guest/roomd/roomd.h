/* roomd, the room's PID 1. It only carries out requests: every decision is the host's. */
#pragma once
#include <dirent.h>
#include <stdbool.h>
#include <sys/types.h>

#include "wire.h"

#define SIGNAL_BIT(number) (1ULL << ((number) - 1)) /* in the masks of /proc */
enum { PID_LIMIT = 1 << 22 };

/* roomd's exit codes, besides 0 for a host that has hung up and 1 for a failure to start. */
enum { EXIT_BAD_FRAME = 2, EXIT_FAILED = 3 };

/* One process and its pipes, or one relayed socket. It outlives the process for as long as a
 * background child holds the pipes. A descriptor is -1 when it is closed. */
struct stream {
    struct stream *next;
    uint32_t id;
    uint32_t credit;    /* bytes of output that the host will still take */
    pid_t pid;          /* 0 for a relayed socket */
    pid_t pid_at_input; /* the room's newest process when a duplex stream last got input */
    uid_t uid;          /* the process's user, unless it was adopted */
    struct stream *successor; /* for pipes that renew.c replaced: the stream that their output goes to */
    int input;
    int output[3]; /* the way back on a duplex stdin, then stdout and stderr */
    char *pending; /* input that the process has not read yet */
    size_t pending_size;
    long to_drain[3]; /* the most that is still forwarded before a sync or the exit is reported */
    int exit_code;
    short awaited; /* the poll event that will connect a relayed socket */
    int socket_flags;
    bool is_builtin, input_ended, sync_wanted, renewal_wanted, exited;
    bool is_replaced; /* it only holds pipes that renew.c replaced */
    bool reported; /* the host has been told that the stream has ended */
};

/* main.c: what the options set. */
extern int child_niceness;
extern bool is_guest;         /* the room has a kernel of its own, gVisor's or a VM's */
extern bool is_on_disk;       /* the room's files are not in memory */
extern bool in_gvisor;        /* see tracer.c and vfork.c */
extern bool hosts_runsc;      /* this is the jail around gVisor */

/* requests.c */
void handle_frame(const struct frame *frame);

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
void finish_streams(void);
bool wants_output(const struct stream *stream);

/* renew.c */
void renew_pipes(struct stream *stream);

/* oom.c */
void open_oom_score(void);
/* Forks a child that the kernel will kill before roomd when memory runs out. */
pid_t fork_child(void);
/* The steps before and after that fork. */
bool lend_oom_score(void);
void restore_oom_score(void);
pid_t largest_process(void);
void kill_largest_process(void);
void set_oom_scores(uint32_t score, uint32_t pages_per_point);

/* process.c */
bool open_output_pipes(uid_t uid, int reading[2], int writing[2]);
/* These two return 0 or an errno. */
int start_process(struct stream *stream, const struct frame *frame);
int adopt_process(struct stream *stream, pid_t pid, bool has_listener);

/* command_options.c */
int add_command_option(const char *text);

/* sudo.c */
void set_up_sudo(const struct frame *frame);
/* Returns the socket to poll for clients, or -1. */
int sudo_listener(void);
void accept_sudo(void);
void close_sudo(void);

/* resolver.c */
int start_resolver(void);
int resolver_to_poll(void); /* -1 while it should take no query */
void receive_query(void);
void answer_query(const struct frame *frame);
void reset_resolver(void); /* for a new host, which is asked again after resend_queries */
void resend_queries(void);

/* relay.c */
/* Returns a TCP socket for a SOCKET or RELAY frame, which listens if the frame says so, or -1. */
int open_socket(const struct frame *frame);
int open_relay(struct stream *stream, const struct frame *frame);
void complete_relay(struct stream *stream);
void close_listeners(void);
void close_relay(struct stream *stream);

/* proc.c */
/* Returns a file under /proc, in a buffer that the thread's next call reuses. It is empty on any failure. */
__attribute__((format(printf, 1, 2))) const char *read_proc(const char *format, ...);
/* Returns the number that follows the label in such a text, or 0. */
unsigned long long number_after(const char *text, const char *label, int base);
DIR *list_processes(void);
DIR *list_threads(pid_t pid);
/* Returns the listing's next id other than roomd's. At the end it closes the listing and returns 0. */
pid_t next_id(DIR *listing);
/* Returns the letter of a thread's state, which is X if the thread is gone. */
char thread_state(pid_t pid, pid_t thread);
bool all_threads_in(pid_t pid, const char *states);
pid_t newest_pid(void);
uint32_t describe_activity(pid_t pid);

/* tree.c */
int tag_self(uint32_t tag);
/* Puts the caller into the tree of another process. Returns 0, or -1 if that has no tag or has ended. */
int copy_tag(pid_t pid);
void kill_tree(uint32_t tag, pid_t spared, pid_t newer_than);
int mark_children(pid_t shell, uint32_t mark);
void kill_marked(uint32_t tag, pid_t shell, uint32_t mark);

/* script.c. offer_script is for a child of roomd, and sets errno if it fails. */
int offer_script(const char *script, size_t size);
int hold_pipes(pid_t shell, uint32_t mark);

/* capabilities.c */
extern unsigned reserved_capabilities; /* a mask of those that only the threads of supervisor.c keep */
int limit_capabilities(void);
int use_capabilities(unsigned long long mask);
int drop_ptrace_capability(void);

/* pause.c. The room runs again when no reason is left. */
enum pause_reason { FOR_HOST = 1, FOR_COPY_UP = 2 };
void pause_room(enum pause_reason reason);
void resume_room(enum pause_reason reason);
bool is_paused(void); /* for the host */

/* debuggers.c */
struct call;
/* Returns the process that traces the thread, or 0 if none does, or roomd. */
pid_t debugger_of(pid_t thread);
/* Makes each thread wait for the debugger, which must be stopped. Returns false if that cannot be done. */
bool interrupt_debugged(pid_t pid, pid_t debugger);
/* Signals the debuggers of the process's threads, and returns whether it has any. */
bool signal_debuggers(pid_t pid, int number);
/* Returns the error that a ptrace call with PTRACE_O_TRACEEXIT is to fail with, or 0. */
int check_exit_stops(const struct call *call);

/* machine.c */
/* Moves the descriptors that the options name to 3 and up. Returns the number after them, or -1. */
int start_machine(char **options);
const char *read_memory_source(void);
/* Returns the milliseconds until it should be called again, or -1 if only an event can matter. */
int refresh_usage(bool is_active);
/* Each returns the call's result, or -1 to leave the call to the kernel. */
long answer_sysinfo(const struct call *call);
long answer_affinity(const struct call *call);

/* supervisor.c */
int start_supervisor(char **options);
/* Takes over the seccomp listener of a process that roomd did not start. */
void add_listener(int listener);
/* For a child of roomd. The first keeps it from seeing a folder that is half moved. */
void wait_while_moving(void);
void wait_for_copy_up(void);

/* tracer.c. start_tracer calls on_held for each process that it holds, and returns whether it runs. */
bool start_tracer(void (*on_held)(pid_t));
void stop_tracer(void);

/* checkpoint.c */
extern bool is_frozen;
int connect_vm_daemon(void);
void freeze_or_thaw(const struct frame *frame);

/* limits.c */
void set_memory_limit(long long bytes);
long long used_in_guest(void);
void forget_disk_report(void);
bool has_children(void);
/* Returns the milliseconds until it should be called again, or -1 if only an event can matter. */
int check_limits(bool is_active);

/* files.c. It runs in a child, as the room's user, and returns 0 or an errno. */
int run_builtin(char **argv);
