/* Prints one version of a file. A file that is replaced meanwhile stays open as it was, and one
 * that only grows is read to its end. If what was printed has been overwritten, this gives ESTALE. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "buffers.h"
#include "files.h"
#include "wire.h"

/* A file's time can lag by one tick of the kernel's clock, so a change within it may not show. */
enum { TICK_NS = 20 * 1000 * 1000 };

struct digest {
    unsigned long long size;
    uint64_t hash;
};

typedef int (*printer)(const char *bytes, size_t size);

static int print_now(const char *bytes, size_t size) { return write_all(1, bytes, size); }

static int print_buffered(const char *bytes, size_t size) { return fwrite(bytes, 1, size, stdout) == size ? 0 : errno; }

static long long nanoseconds(struct timespec time) { return time.tv_sec % 1000000000 * 1000000000LL + time.tv_nsec; }

/* Reads up to `length` bytes from `offset` into the digest, and prints them if asked to. */
static int scan(int fd, long long offset, unsigned long long length, printer print, struct digest *digest) {
    uint64_t *words = BUFFER(MAX_CHUNK + 8);
    char *chunk = (char *)words;
    if (lseek(fd, offset, SEEK_SET) < 0) return errno;
    while (digest->size < length) {
        size_t wanted = length - digest->size < MAX_CHUNK ? length - digest->size : MAX_CHUNK, size = 0;
        for (ssize_t got = 1; got && size < wanted; size += (size_t)got)
            if ((got = read(fd, chunk + size, wanted - size)) < 0) return errno;
        memset(chunk + size, 0, 8);
        uint64_t hash = digest->hash;
        for (size_t i = 0; i * 8 < size; i++) hash = ((hash << 23 | hash >> 41) ^ words[i]) * 0x9E3779B97F4A7C15;
        digest->hash = hash;
        digest->size += size;
        int error = print ? print(chunk, size) : 0;
        if (error || size < wanted) return error;
    }
    return 0;
}

static int read_version(const char *path, long long offset, unsigned long long length, printer print,
                        struct digest *printed) {
    struct stat before, after;
    struct timespec now;
    struct digest current = {0};
    /* Non-blocking, and regular files only: a FIFO or a device would never end. */
    int error, fd SCOPED = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return errno;
    lock_contents(LOCK_SH);
    if (clock_gettime(CLOCK_REALTIME, &now) || fstat(fd, &before)) return errno;
    lock_contents(LOCK_UN); /* a slow reader must not hold up a writer */
    if (!S_ISREG(before.st_mode)) return S_ISDIR(before.st_mode) ? EISDIR : ENXIO;
    if ((error = scan(fd, offset, length, print, printed))) return error;

    lock_contents(LOCK_SH);
    if (fstat(fd, &after)) return errno;
    long long modified = nanoseconds(before.st_mtim);
    bool is_unchanged = modified == nanoseconds(after.st_mtim) && before.st_size == after.st_size;
    bool is_generated = !before.st_size && !after.st_size; /* as in /proc, where no two reads agree */
    if (is_generated || (is_unchanged && nanoseconds(now) - modified > TICK_NS)) return 0;
    if ((error = scan(fd, offset, printed->size, NULL, &current))) return error;
    bool missed_the_end = printed->size < length && offset + (long long)printed->size < before.st_size && !is_unchanged;
    return current.size == printed->size && current.hash == printed->hash && !missed_the_end ? 0 : ESTALE;
}

int read_file(const char *path, long long offset, unsigned long long length) {
    return read_version(path, offset, length, print_now, &(struct digest){0});
}

int read_buffered(const char *path, unsigned long long length, unsigned long long *size) {
    struct digest printed = {0};
    int error = read_version(path, 0, length, print_buffered, &printed);
    *size = printed.size;
    return error;
}
