/* The threads that answer the calls which a seccomp filter holds, for copy_up.h, machine.c and debuggers.c.
 *
 * The receiver answers at once, but queues copies for the worker, if the room has overlays. They are threads
 * of PID 1 so that the room cannot kill or stop them, and the event loop never waits for a copy. The filter
 * is loaded after they have started, so it covers roomd's children but not them. */
#include <linux/filter.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "copy_up.h"
#include "roomd.h"

/* The kernel's headers may be older than the kernel. */
enum { WAIT_KILLABLE_RECV = 1 << 5, RESTART_BEFORE_RECV = 1 << 6, SYNC_WAKE_UP = 1 };
#define SET_FLAGS SECCOMP_IOW(4, __u64)
enum { WORKER_ID = 3, MAX_LISTENERS = 1024, MAX_QUEUED = 512, STACK_SIZE = 8 << 20 };

/* The worker's name says what it is doing, for roomd's children and for the host. */
#define IDLE "roomd"
#define COPYING "copying"
#define MOVING "moving"

static bool is_jail;
static int new_listeners[2] = {-1, -1}; /* a pipe to the receiver */
static pthread_t worker;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static struct call queue[MAX_QUEUED];
static size_t first;
static atomic_size_t queued; /* with the call that the worker has */
static atomic_bool is_moving;

bool is_waiting(const struct call *call) {
    return !ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->notice.id);
}

/* Without an error, the call goes on. */
static void answer(const struct call *call, int error) {
    struct seccomp_notif_resp response = {
        .id = call->notice.id, .error = -error, .flags = error ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ioctl(call->listener, (int)SECCOMP_IOCTL_NOTIF_SEND, &response);
}

/* With a negative result, the call goes on. */
static void answer_with(const struct call *call, long result) {
    if (result < 0) return answer(call, 0);
    ioctl(call->listener, (int)SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){.id = call->notice.id, .val = result});
}

/* A jail is not paused: the kernel in it holds its own lock during a rename. */
void begin_moving(void) {
    if (is_jail) return;
    pthread_setname_np(worker, MOVING);
    is_moving = true;
    pause_room(FOR_COPY_UP);
}

void end_moving(void) {
    if (is_jail) return;
    is_moving = false;
    pthread_setname_np(worker, COPYING);
    resume_room(FOR_COPY_UP);
}

static bool is_worker_named(const char *line) { return !strcmp(read_proc("1/task/%d/comm", WORKER_ID), line); }

/* In a child, the variables are as they were at its fork. */
void wait_while_moving(void) {
    while (is_moving && is_worker_named(MOVING "\n")) usleep(1000);
}

void wait_for_copy_up(void) {
    while (is_worker_named(COPYING "\n") || is_worker_named(MOVING "\n")) usleep(1000);
}

static void *run_worker(void *unused) {
    if (syscall(SYS_gettid) != WORKER_ID) _exit(EXIT_FAILED);
    if (child_niceness) setpriority(PRIO_PROCESS, 0, child_niceness);
    for (;;) {
        pthread_mutex_lock(&lock);
        while (!queued) pthread_cond_wait(&has_work, &lock);
        struct call call = queue[first];
        pthread_mutex_unlock(&lock);
        answer(&call, copy_up_for(&call));
        close(call.listener);
        pthread_mutex_lock(&lock);
        first = (first + 1) % MAX_QUEUED;
        if (!--queued) pthread_setname_np(worker, IDLE);
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

/* The worker gets a descriptor of its own, since the receiver closes one whose processes are gone. */
static bool enqueue(struct call call) {
    if (queued == MAX_QUEUED || (call.listener = dup(call.listener)) < 0) return false;
    pthread_mutex_lock(&lock);
    if (!queued) pthread_setname_np(worker, COPYING);
    queue[(first + queued++) % MAX_QUEUED] = call;
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&has_work);
    return true;
}

static void receive(int listener) {
    struct call call = {.listener = listener};
    if (ioctl(listener, (int)SECCOMP_IOCTL_NOTIF_RECV, &call.notice)) return; /* a signal has withdrawn it */
    int number = call.notice.data.nr;
    if (call.notice.pid == 1) answer(&call, 0);
    else if (number == SYS_sysinfo) answer_with(&call, answer_sysinfo(&call));
    else if (number == SYS_sched_getaffinity) answer_with(&call, answer_affinity(&call));
    else if (number == SYS_ptrace) answer(&call, check_exit_stops(&call));
    else if (!needs_copy_up(&call)) answer(&call, 0);
    else if (!enqueue(call)) answer(&call, ENOMEM);
}

static void *run_receiver(void *unused) {
    static struct pollfd fds[1 + MAX_LISTENERS];
    nfds_t count = 1;
    int listener;
    fds[0] = (struct pollfd){new_listeners[0], POLLIN, 0};
    for (;;) {
        if (poll(fds, count, -1) < 0) continue;
        for (nfds_t i = count - 1; i > 0; i--) {
            if (fds[i].revents & POLLIN) {
                receive(fds[i].fd);
            } else if (fds[i].revents) {
                close(fds[i].fd);
                fds[i] = fds[--count];
            }
        }
        if (!fds[0].revents || read(fds[0].fd, &listener, sizeof listener) < 0) continue;
        if (count > MAX_LISTENERS) close(listener);
        else fds[count++] = (struct pollfd){listener, POLLIN, 0};
    }
    return unused;
}

void add_listener(int listener) {
    /* With this, the caller and the receiver take turns on one processor. It needs Linux 6.6. */
    ioctl(listener, SET_FLAGS, SYNC_WAKE_UP);
    if (write(new_listeners[1], &listener, sizeof listener) < 0) close(listener);
}

/* Returns the listener, or -1. Both extra flags keep signals from failing a call, where the kernel has them. */
static int load_filter(const char *hex) {
    static struct sock_filter code[BPF_MAXINSNS];
    static const int extras[] = {WAIT_KILLABLE_RECV | RESTART_BEFORE_RECV, WAIT_KILLABLE_RECV, 0};
    size_t size = 0;
    for (; hex[0] && hex[1] && size < sizeof code; hex += 2)
        ((char *)code)[size++] = (char)strtol((char[]){hex[0], hex[1], 0}, NULL, 16);
    struct sock_fprog program = {(unsigned short)(size / sizeof *code), code};
    long listener = -1;
    errno = EINVAL;
    for (size_t i = 0; i < sizeof extras / sizeof *extras && listener < 0 && errno == EINVAL; i++) {
        unsigned long flags = SECCOMP_FILTER_FLAG_NEW_LISTENER | extras[i];
        listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    }
    return (int)listener;
}

/* PID 1 ignores a signal only if the thread that it is sent to does not block it. Otherwise any thread that
 * would take it dies of it. So every thread blocks them all, also those that the C library keeps for itself. */
static int block_all_signals(void) {
    return (int)syscall(SYS_rt_sigprocmask, SIG_SETMASK, &(unsigned long long){~0ULL}, NULL, 8);
}

static pthread_barrier_t started;

static void *start_thread(void *is_worker) {
    if (block_all_signals()) _exit(EXIT_FAILED);
    pthread_barrier_wait(&started);
    return is_worker ? run_worker(NULL) : run_receiver(NULL);
}

static int start_threads(void) {
    pthread_attr_t attributes;
    pthread_t receiver;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_barrier_init(&started, NULL, overlays ? 3 : 2);
    if (pipe2(new_listeners, O_CLOEXEC)) return -1;
    if ((errno = pthread_create(&receiver, &attributes, start_thread, NULL))) return -1;
    if (overlays && (errno = pthread_create(&worker, &attributes, start_thread, &worker))) return -1;
    pthread_barrier_wait(&started);
    return block_all_signals();
}

int start_supervisor(char **options) {
    const char *filter = NULL;
    for (; *options; options++) {
        if (!strncmp(*options, "supervisor:overlay=", 19) && (errno = add_overlay(*options + 19))) return -1;
        if (!strncmp(*options, "supervisor:filter=", 18)) filter = *options + 18;
        if (!strncmp(*options, "supervisor:capabilities=", 24)) reserved_capabilities = (unsigned)atoi(*options + 24);
        if (!strncmp(*options, "supervisor:quota=", 17)) soft_quota = strtoull(*options + 17, NULL, 10);
        if (!strcmp(*options, "supervisor:jail")) is_jail = true;
    }
    if (!filter) return 0;
    for (const struct overlay *overlay = overlays; overlay; overlay = overlay->next) undo_unfinished_move(overlay);
    if (start_threads()) return -1;
    int listener = load_filter(filter);
    if (listener >= 0) add_listener(listener);
    /* A process can have only one listener, and a container around Sandroom may have taken it. */
    return listener < 0 && errno != EBUSY ? -1 : 0;
}
