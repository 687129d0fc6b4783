/* Replaces a name in one step: the new thing is made under a temporary name, and then renamed. */
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "archive.h"
#include "files.h"

#define PREFIX ".sandroom-partial-"

int name_temporary(char *name, const char *path, enum temporary purpose) {
    const char *slash = strrchr(path, '/');
    unsigned salt; /* rooms that share a mount have the same process ids */
    if (getrandom(&salt, sizeof salt, 0) < 0) return errno;
    int folder_length = slash ? (int)(slash + 1 - path) : 0;
    int size = snprintf(name, PATH_MAX, "%.*s" PREFIX "%c%d-%08x", folder_length, path, purpose, getpid(), salt);
    return size < PATH_MAX ? 0 : ENAMETOOLONG;
}

enum temporary parse_temporary(const char *name, bool *is_in_use) {
    char purpose;
    int pid;
    if (strncmp(name, PREFIX, strlen(PREFIX))) return NOT_TEMPORARY;
    if (sscanf(name, PREFIX "%c%9d", &purpose, &pid) != 2) return NOT_TEMPORARY;
    if (is_in_use) *is_in_use = pid > 1 && (!kill(pid, 0) || errno == EPERM);
    return purpose == CREATES || purpose == MODIFIES || purpose == MOVES ? (enum temporary)purpose : NOT_TEMPORARY;
}

/* The lock is on the root folder, because the room's programs may hold one on the file itself. */
void lock_contents(int operation) {
    static int root = -1;
    if (root < 0) root = open("/", O_RDONLY | O_DIRECTORY);
    flock(root, operation);
}

int replace_with_link(const char *path, const char *target) {
    static char name[PATH_MAX];
    int error = name_temporary(name, path, MOVES);
    if (error || (error = result(symlink(target, name)))) return error;
    if ((error = result(rename(name, path))) == EISDIR) error = rmdir(path) ? errno : result(rename(name, path));
    if (error) unlink(name);
    return error;
}

static int wait_for(pid_t child) {
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0) return errno;
    return WIFEXITED(status) ? WEXITSTATUS(status) : EINTR;
}

/* cp keeps holes and extended attributes. If it fails, this gives EXDEV, and stderr says why. */
static int copy_with_cp(const char *from, const char *to) {
    pid_t child = fork();
    if (!child) _exit(execle("/bin/cp", "cp", "-a", "--", from, to, NULL, (char *[]){NULL}));
    return wait_for(child) ? EXDEV : 0;
}

/* A child writes an archive into a pipe, and this process extracts it. */
static int copy_without_cp(const char *from, const char *to) {
    char root[] = "/", owner[40] = "-1 -1 -1";
    int ends[2], error;
    if (pipe(ends)) return errno;
    pid_t child = fork();
    if (child < 0 || (child ? dup2(ends[0], 0) : dup2(ends[1], 1)) < 0) return errno;
    close(ends[0]);
    close(ends[1]);
    if (!child) {
        error = write_archive(from, to, false);
        _exit(error ? error : result(fflush(stdout)));
    }
    if (getuid()) sprintf(owner, "%u %u -1", getuid(), getgid());
    error = extract_archive(root, owner);
    return error ? error : wait_for(child);
}

/* rename cannot move across mounts, so this then copies. */
int move(const char *from, const char *to) {
    static char name[PATH_MAX], destination[PATH_MAX];
    struct stat info;
    int error = result(rename(from, to));
    if (error != EXDEV) return error;
    if (lstat(from, &info) || access(dirname(strcpy(name, from)), W_OK)) return errno;
    char *end = stpcpy(destination, to);
    while (end > destination + 1 && end[-1] == '/') *--end = 0;
    if (access(dirname(strcpy(name, destination)), W_OK)) return errno;
    if ((error = name_temporary(name, destination, MOVES))) return error;
    error = access("/bin/cp", X_OK) ? copy_without_cp(from, name) : copy_with_cp(from, name);
    if (!error) error = result(rename(name, to));
    if (!error) return remove_tree(from);
    remove_tree(name);
    return error;
}
