/* Holds a gVisor room's processes in ptrace stops while the room is paused.
 *
 * SIGSTOP is not safe there. Each command leads a session, so its process group is orphaned. gVisor
 * sends SIGHUP to such a group whenever a member is reaped while another is stopped (handleOrphan in
 * pkg/sentry/kernel/sessions.go), and no order of signals rules that out. A ptrace stop does not count.
 *
 * The tracer is a thread of roomd, since Yama lets only an ancestor attach. When the thread ends, the
 * kernel detaches every tracee. Nobody waits for their stops, so each keeps a signal that it was taking. */
#include <pthread.h>
#include <semaphore.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "roomd.h"

enum { MAX_PASSES = 40 }; /* about two seconds */
static pid_t tracer_id;   /* 0 while there is no tracer */
static sem_t all_held, released;
static void (*report_held)(pid_t);

/* Returns false if the thread may still run. One that cannot be traced is left to the caller. */
static bool hold_thread(pid_t pid, pid_t thread) {
    char state = thread_state(pid, thread);
    if (state == 't' || state == 'T' || state == 'Z' || state == 'X') return true;
    bool is_new = !ptrace(PTRACE_SEIZE, thread, 0, 0);
    if (ptrace(PTRACE_INTERRUPT, thread, 0, 0)) return true;
    report_held(pid);
    return !is_new && state == 'D'; /* a parent in vfork stops only after its child has gone on */
}

static bool hold_all_once(void) {
    bool are_held = true;
    DIR *processes = list_processes();
    for (pid_t pid; (pid = next_id(processes));) {
        DIR *threads = list_threads(pid);
        for (pid_t thread; (thread = next_id(threads));)
            if (!hold_thread(pid, thread)) are_held = false;
    }
    return are_held;
}

static void *run_tracer(void *unused) {
    tracer_id = (pid_t)syscall(SYS_gettid);
    useconds_t delay = 50;
    /* A process can fork and then stop during one pass, so it takes a second to be sure. */
    for (int pass = 0; pass < MAX_PASSES && !(hold_all_once() && hold_all_once()); pass++) {
        usleep(delay);
        delay += delay / 4;
    }
    sem_post(&all_held);
    while (sem_wait(&released)) continue;
    return unused;
}

bool start_tracer(void (*on_held)(pid_t)) {
    pthread_t thread;
    if (tracer_id) return true;
    if (!has_children()) return false;
    report_held = on_held;
    if (sem_init(&all_held, 0, 0) || sem_init(&released, 0, 0)) return false;
    if (pthread_create(&thread, NULL, run_tracer, NULL)) return false;
    pthread_detach(thread);
    while (sem_wait(&all_held)) continue;
    return true;
}

void stop_tracer(void) {
    if (!tracer_id) return;
    sem_post(&released);
    /* pthread_join would return before the kernel has detached the tracees. */
    while (!syscall(SYS_tgkill, 1, tracer_id, 0)) usleep(50);
    tracer_id = 0;
}
