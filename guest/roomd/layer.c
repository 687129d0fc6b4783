/* Prints what a room has changed, in the format of archive.h, from inside the room's own kernel.
 *
 * A deletion is a character device, as in the overlay. The deletions that an opaque folder implies
 * are found by comparing with the lower layer, since reading its attribute takes a capability that
 * no room has. */
#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "archive.h"
#include "files.h"
#include "roomd.h"

static const char *lower_root;
static size_t upper_length;
static dev_t root_device;

/* In a paused room, a thread that is not running will stop before it does anything more. */
static int wait_until_paused(void) {
    int milliseconds_left = 5000;
    DIR *processes = list_processes();
    if (!processes) return errno;
    for (pid_t pid; (pid = next_id(processes));) {
        while (pid != getpid() && !all_threads_in(pid, "SIDTtZX")) {
            if (!milliseconds_left--) return EBUSY;
            usleep(1000);
        }
    }
    return 0;
}

/* For a folder of the upper layer, prints each entry of the lower one that the room no longer sees. */
static int print_deletions(const char *path, const struct stat *info, int type, struct FTW *walk) {
    static char name[PATH_MAX];
    const char *in_room = path + upper_length;
    struct stat seen;
    (void)info, (void)walk;
    if (type != FTW_D) return 0;
    /* What a mount covers has not been deleted. */
    if (*in_room && (lstat(in_room, &seen) || seen.st_dev != root_device)) return 0;
    if (snprintf(name, sizeof name, "%s%s", lower_root, in_room) >= PATH_MAX) return 0;
    DIR *folder = opendir(name);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        if (snprintf(name, sizeof name, "%s/%s", in_room, entry->d_name) >= PATH_MAX) continue;
        if (lstat(name, &seen) && errno == ENOENT) printf("%u 0 0 0 0%c%s%c%c", S_IFCHR, 0, name, 0, 0);
    }
    if (folder) closedir(folder);
    return 0;
}

int dump_layer(const char *upper, const char *lower) {
    struct stat root;
    if (stat("/", &root)) return errno;
    root_device = root.st_dev;
    lower_root = lower;
    upper_length = strlen(upper);
    with_nanoseconds = true;
    int error = wait_until_paused();
    if (!error) error = write_archive(upper, "", false);
    if (error) return error;
    return nftw(upper, print_deletions, PATH_MAX / 2, FTW_PHYS) ? errno : 0;
}
