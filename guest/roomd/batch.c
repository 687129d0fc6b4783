/* Writes or reads many files with one process, each just as a call of its own would.
 * sandroom/rooms/features/file_batches.py is the other half. */
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>

#include "buffers.h"
#include "files.h"
#include "wire.h"

/* An entry's path and a symlink's target follow this, and then a file's FRAMED data. */
struct entry {
    uint32_t type; /* S_IFREG, S_IFDIR or S_IFLNK */
    int32_t mode;
    uint32_t path_size, target_size;
};

static int receive_text(char text[PATH_MAX], uint32_t size) {
    if (size >= PATH_MAX) return ENAMETOOLONG;
    text[size] = 0;
    return receive_exactly(text, size);
}

static int write_next(void) {
    char *path = BUFFER(PATH_MAX), *target = BUFFER(PATH_MAX);
    struct entry entry;
    int error = receive_exactly(&entry, sizeof entry);
    if (error || (error = receive_text(path, entry.path_size))) return error;
    if ((error = receive_text(target, entry.target_size))) return error;
    if (!*path) return EINVAL;
    if (entry.type == S_IFDIR) return make_folder(path);
    if (entry.type == S_IFLNK) return replace_with_link(path, target);
    error = write_file(path, FRAMED | KEEP_MODE, entry.mode, NULL);
    lock_contents(LOCK_UN); /* or readers would wait for the rest of the batch */
    return error;
}

int write_batch(unsigned count) {
    for (unsigned index = 0; index < count; index++) {
        int error = write_next();
        if (!error) continue;
        dprintf(1, "%u", index);
        return error;
    }
    return 0;
}

int read_batch(unsigned count, unsigned long long limit) {
    char *path = NULL;
    size_t capacity = 0;
    int32_t *sizes = calloc(count, sizeof *sizes);
    if (!sizes) return ENOMEM;
    setvbuf(stdout, BUFFER(MAX_CHUNK), _IOFBF, MAX_CHUNK);
    for (unsigned index = 0; index < count; index++) {
        unsigned long long size = 0;
        if (getdelim(&path, &capacity, 0, stdin) < 0) return ECANCELED;
        /* One byte more than the limit shows that the file goes on. */
        bool is_whole = !read_buffered(path, limit + 1, &size) && size <= limit;
        lock_contents(LOCK_UN);
        limit -= size < limit ? size : limit;
        sizes[index] = is_whole ? (int32_t)size : ~(int32_t)size;
    }
    return fwrite(sizes, sizeof *sizes, count, stdout) == count ? 0 : errno;
}
