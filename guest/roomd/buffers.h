/* Large buffers, kept apart from roomd's variables.
 *
 * After a fork, gVisor answers the first write to a variable by copying the whole 2 MiB around it.
 * So each static buffer would slow down the start of every command, though few of them use it. */
#pragma once
#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

static inline void *map_buffer(size_t size) {
    void *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) _exit(ENOMEM);
    return buffer;
}

/* Like a static array, it is the same buffer each time that this line runs. It is mapped at its first use. */
#define BUFFER(size) ({ static void *kept; kept ? kept : (kept = map_buffer(size)); })
