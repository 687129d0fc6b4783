/* A library for guest/python/_sandroom/template.py, which forks Python into a room with one copy of its memory.
 *
 * That takes three new processes. The first enters the room's namespaces. Only its child is in the room's
 * PID namespace. That one's child, as an orphan, is roomd's. The first two use the caller's memory, since
 * copying and freeing the page tables of a large Python takes longer than all the rest.
 *
 * It links to nothing, so it loads into any Python, which supplies the symbols and the C library. */
#include <stddef.h>

#ifdef __x86_64__
#define SYS_rseq 334
#define RSEQ_SIGNATURE 0x53053053L
#else
#define SYS_rseq 293
#define RSEQ_SIGNATURE 0xd428bc00L
#endif
#define errno (*__errno_location())
enum { EINTR = 4, ALL_NAMESPACES = 0x7E020000, SMALLEST_RSEQ = 32 };
enum { IS_CHILD = -1, WAS_KILLED = 255 };

void PyOS_BeforeFork(void), PyOS_AfterFork_Parent(void), PyOS_AfterFork_Child(void);
int *__errno_location(void), fork(void), setns(int fd, int kinds), waitpid(int pid, int *status, int options);
__attribute__((returns_twice)) int vfork(void);
_Noreturn void _exit(int code);
long syscall(long number, ...);
extern const ptrdiff_t __rseq_offset __attribute__((weak));
extern const unsigned __rseq_size __attribute__((weak));

/* glibc has the kernel keep it told of the thread's processor. A fork inherits that, but a vfork does not. */
static void register_rseq(void) {
    if (!&__rseq_size || !__rseq_size) return;
    long size = __rseq_size < SMALLEST_RSEQ ? SMALLEST_RSEQ : __rseq_size;
    syscall(SYS_rseq, (char *)__builtin_thread_pointer() + __rseq_offset, size, 0L, RSEQ_SIGNATURE);
}

/* Returns the child's exit code, which is an errno. */
static int wait_for(int child) {
    int status = 0;
    if (child < 0) return errno;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {}
    return status & 0xFF ? WAS_KILLED : status >> 8;
}

/* Returns IS_CHILD in the new process. The caller gets 0, an errno, or WAS_KILLED, after which its
 * memory may hold locks that nobody will release. The GIL must be held. */
int fork_into(int pidfd) {
    PyOS_BeforeFork();
    int outside = vfork();
    if (outside) {
        int error = wait_for(outside);
        if (error != WAS_KILLED) PyOS_AfterFork_Parent();
        return error;
    }
    if (setns(pidfd, ALL_NAMESPACES)) _exit(errno);
    int inside = vfork();
    if (inside) _exit(wait_for(inside));
    int orphan = fork();
    if (orphan) _exit(orphan < 0 ? errno : 0);
    register_rseq();
    PyOS_AfterFork_Child();
    return IS_CHILD;
}
