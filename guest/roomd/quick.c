/* Starts a child that shares roomd's memory until its exec. In gVisor, a fork takes longer than a
 * small command does.
 *
 * vfork blocks its caller, and the room can stop the child, so a thread does it for the main loop.
 * The child is as undumpable as roomd, which keeps the room out of that memory. */
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "roomd.h"

static sem_t asked, born;
static atomic_bool is_busy;
static struct child child;
static volatile pid_t pid; /* or a negative errno */

static void *serve(void *unused) {
    for (;;) {
        while (sem_wait(&asked)) {}
        pid_t made = vfork();
        if (!made) pid = getpid(), sem_post(&born), become_child(&child);
        if (!pid) pid = made < 0 ? -errno : made, sem_post(&born);
        is_busy = false;
    }
    return unused;
}

/* Only for a child of another user than roomd's. Before it is born, only the room's root could stop
 * it, and in gVisor that can end roomd anyway. Gives its pid, or 0 if it must be forked after all. */
pid_t start_quickly(const struct frame *frame, const int stdio[3]) {
    static pthread_t thread;
    static struct frame copy; /* the child may outlast the inbox */
    if (is_busy || (!thread && (sem_init(&asked, 0, 0) || sem_init(&born, 0, 0) || pthread_create(&thread, NULL, serve, NULL))))
        return 0;
    free(copy.payload), free(child.spawn.argv);
    copy = *frame, child = (struct child){.tag = frame->stream, .count = 3, .shares_memory = true};
    if (!(copy.payload = malloc(frame->size))) return 0;
    memcpy(copy.payload, frame->payload, frame->size);
    if (parse_spawn(&copy, &child.spawn)) return child.spawn.argv = NULL, 0;
    memcpy(child.fds, stdio, 3 * sizeof *stdio);
    is_busy = true, pid = 0;
    sem_post(&asked);
    while (sem_wait(&born)) {}
    return pid > 0 ? pid : 0;
}
