/* Keeps the room's own debuggers, and whatever else uses ptrace there, from getting around a pause or a kill. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "copy_up.h"
#include "roomd.h"

enum { SIGSETXID = 33 };

static pid_t id_in_status(pid_t thread, const char *label) {
    return (pid_t)number_after(read_proc("%d/status", thread), label, 10);
}

pid_t debugger_of(pid_t thread) {
    pid_t tracer = id_in_status(thread, "\nTracerPid:");
    pid_t process = tracer ? id_in_status(tracer, "\nTgid:") : 0;
    return process > 1 ? process : 0;
}

/* Returns a signal that the thread takes without any effect, and that gdb passes on in silence, or 0.
 * glibc lets no program block the last one, and its handler ignores other senders. */
static int quiet_signal(pid_t thread) {
    static const int numbers[] = {SIGURG, SIGWINCH, SIGCHLD};
    const char *status = read_proc("%d/status", thread);
    unsigned long long unblocked = ~number_after(status, "\nSigBlk:", 16);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
        if (unblocked & SIGNAL_BIT(numbers[i])) return numbers[i];
    return unblocked & number_after(status, "\nSigCgt:", 16) & SIGNAL_BIT(SIGSETXID) ? SIGSETXID : 0;
}

bool interrupt_debugged(pid_t pid, pid_t debugger) {
    bool is_done = true;
    DIR *threads = list_threads(pid);
    for (pid_t thread; (thread = next_id(threads));) {
        char state = thread_state(pid, thread);
        if (state == 'Z' || state == 'X') continue;
        int number = debugger_of(thread) == debugger ? quiet_signal(thread) : -1;
        if (number < 0 || (state != 't' && (!number || syscall(SYS_tgkill, pid, thread, number)))) is_done = false;
    }
    return is_done;
}

bool signal_debuggers(pid_t pid, int number) {
    bool has_any = false;
    DIR *threads = list_threads(pid);
    for (pid_t thread, debugger; (thread = next_id(threads));)
        if ((debugger = debugger_of(thread)) && !kill(debugger, number)) has_any = true;
    return has_any;
}

enum role { HOLDER = 1, HELD };

/* Gives the thread's process a role for the rest of its life, unless it has had the other one. */
static int take_role(pid_t thread, enum role role) {
    static unsigned long long *roles; /* by pid: when the process started, and in the two low bits its role */
    if (!roles || roles == MAP_FAILED)
        roles = mmap(NULL, PID_LIMIT * sizeof *roles, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (roles == MAP_FAILED) return ENOMEM;
    pid_t pid = id_in_status(thread, "\nTgid:");
    const char *field = strrchr(read_proc("%d/stat", pid), ')');
    for (int i = 0; i < 20 && field; i++) field = strchr(field + 1, ' ');
    if (!field) return ESRCH;
    unsigned long long started = number_after(field, " ", 10);
    if (roles[pid] == (started << 2 | (role == HOLDER ? HELD : HOLDER))) return EPERM;
    roles[pid] = started << 2 | role;
    return 0;
}

/* With PTRACE_O_TRACEEXIT, which strace needs, even a killed process waits for its tracer. If tracers could
 * wait for one another in that way, nothing could ever end them. So no process is on both sides. */
int check_exit_stops(const struct call *call) {
    pid_t caller = (pid_t)call->notice.pid;
    if (id_in_status(caller, "\nTracerPid:")) return EPERM; /* it may have inherited the option */
    int error = take_role(caller, HOLDER);
    return error ? error : take_role((pid_t)call->notice.data.args[1], HELD);
}
