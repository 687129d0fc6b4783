/* What a room has changed, from inside a guest kernel, in the entries of archive.h.
 *
 * A deletion is a character device, as in the overlay. Those that an opaque folder implies are
 * found by comparing, since reading its mark takes a capability that no room has. */
#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "archive.h"
#include "roomd.h"

static const char *lower_root;
static size_t upper_length;
static dev_t root_device;

/* After SIGSTOP, a thread that is not running will stop before it does anything more. */
static int await_stillness(void) {
    DIR *proc = opendir("/proc");
    int patience = 5000;
    for (struct dirent *entry; proc && (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        while (pid > 1 && pid != getpid() && !all_threads_in(pid, "SIDTtZX"))
            if (usleep(1000), !patience--) return EBUSY;
    }
    return proc ? 0 : errno;
}

static int print_deletions(const char *path, const struct stat *info, int type, struct FTW *walk) {
    static char name[PATH_MAX];
    struct stat seen;
    (void)info, (void)walk;
    /* What a mount covers has not been deleted. */
    if (type == FTW_D && path[upper_length] && (lstat(path + upper_length, &seen) || seen.st_dev != root_device)) return 0;
    if (type != FTW_D || snprintf(name, sizeof name, "%s%s", lower_root, path + upper_length) >= PATH_MAX) return 0;
    DIR *folder = opendir(name);
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (snprintf(name, sizeof name, "%s/%s", path + upper_length, entry->d_name) < PATH_MAX &&
            lstat(name, &seen) && errno == ENOENT)
            printf("%u 0 0 0 0%c%s%c%c", S_IFCHR, 0, name, 0, 0);
    if (folder) closedir(folder);
    return 0;
}

int dump_layer(const char *upper, const char *lower) {
    struct stat root;
    if (stat("/", &root)) return errno;
    root_device = root.st_dev;
    int error = await_stillness();
    lower_root = lower, upper_length = strlen(upper), with_nanoseconds = true;
    if (error || (error = dump(upper, "", false))) return error;
    return nftw(upper, print_deletions, PATH_MAX / 2, FTW_PHYS) ? errno : 0;
}
