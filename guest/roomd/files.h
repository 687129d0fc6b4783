/* What the file calls share. Unless it says otherwise, a function returns 0 or an errno. */
#pragma once
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/stat.h>
#include <unistd.h>

static inline int result(long returned) { return returned < 0 ? errno : 0; }

static inline void close_if_open(const int *fd) {
    if (*fd >= 0) close(*fd);
}
/* Marks a descriptor that is closed when its function returns, as one process may handle many files. */
#define SCOPED __attribute__((cleanup(close_if_open)))

/* batch.c */
/* Takes `count` entries from stdin, and stops at the first that fails, whose index it prints. */
int write_batch(unsigned count);
/* Prints the files whose paths are on stdin, up to `limit` bytes in all, and then each one's size as
 * an i32. The size is inverted if what was printed is not one whole version of the file. */
int read_batch(unsigned count, unsigned long long limit);

/* files.c */
int write_all(int fd, const char *bytes, size_t size);
int make_parents(char *path);
int make_folder(char *path);
int remove_tree(const char *path);
int print_info(const char *path, const char *name, struct stat *info);

/* details.c */
struct attributes {
    const char *prefix; /* of the names of the extended attributes that are replaced */
    const char *lines;  /* the new ones, each as "NAME=VALUE\n", without the prefix */
};
int replace_attributes(int fd, const struct attributes *wanted); /* NULL leaves them all */
/* Describes each of the paths on stdin, which end in NUL, and skips those that it cannot reach. */
int describe_files(const char *prefix);

/* watch.c */
int watch(const char *path, bool recursive, bool detailed);

/* settle.c */
int settle(int most_milliseconds);

/* read.c */
int read_file(const char *path, long long offset, unsigned long long length);
/* The same from the start, through stdout's buffer. `size` gets the bytes printed, even after a failure. */
int read_buffered(const char *path, unsigned long long length, unsigned long long *size);

/* write.c. sandroom/rooms/features/file_streams.py has the same flags. */
enum write_flag {
    APPEND = 1,
    KEEP_MODE = 2, /* a file that exists keeps its mode, except that it may become executable */
    FRAMED = 4,    /* each piece of stdin follows its u32 size, and a size of 0 commits */
};
/* Fills the buffer from stdin, or gives ECANCELED. */
int receive_exactly(void *buffer, size_t size);
/* A mode of -1 means that none was given. */
int write_file(char *path, int flags, int mode, const struct attributes *attributes);

/* replace.c */
enum temporary { NOT_TEMPORARY, CREATES = 'c', MODIFIES = 'm', MOVES = 'v' };
/* Fills `name`, of PATH_MAX bytes, with a new name in the folder of `path`. */
int name_temporary(char *name, const char *path, enum temporary purpose);
/* Returns what a file of this name is for, if it is one of our temporary files. `is_in_use` may be NULL. */
enum temporary parse_temporary(const char *name, bool *is_in_use);
/* Writers that change a file in place hold this lock exclusively. It takes flock's operations. */
void lock_contents(int operation);
int replace_with_link(const char *path, const char *target);
int move(const char *from, const char *to);
