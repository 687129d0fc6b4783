/* Prints a record for each change under a folder: a letter, the relative path, NUL. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <unistd.h>

#include "files.h"

enum { APPEARED = IN_CREATE | IN_MOVED_TO, VANISHED = IN_DELETE | IN_MOVED_FROM };
static int notifier;
static char **folders; /* by watch descriptor, as "./a/b" */
static int folder_count;
static bool is_detailed; /* it reports changes of attributes, and tells a move from a removal */

static void report(char letter, const char *path) { printf("%c%s%c", letter, path + 2, 0); }

/* `announce` reports what a new folder gained before its watch began. */
static int add_folder(const char *path, bool recursive, bool announce) {
    uint32_t mask = APPEARED | VANISHED | IN_MODIFY | IN_ONLYDIR | IN_DONT_FOLLOW | IN_EXCL_UNLINK;
    int error = 0, id = inotify_add_watch(notifier, path, is_detailed ? mask | IN_ATTRIB : mask);
    if (id < 0) return errno == ENOENT || errno == ENOTDIR ? 0 : errno;
    if (id >= folder_count && !(folders = realloc(folders, (size_t)(id + 1) * sizeof *folders))) return ENOMEM;
    while (folder_count <= id) folders[folder_count++] = NULL;
    free(folders[id]);
    folders[id] = strdup(path);
    DIR *folder = recursive ? opendir(path) : NULL;
    for (struct dirent *entry; folder && !error && (entry = readdir(folder));) {
        char *child;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
        if (parse_temporary(entry->d_name, NULL)) continue;
        if (asprintf(&child, "%s/%s", path, entry->d_name) < 0) return ENOMEM;
        if (announce) report('c', child);
        if (entry->d_type == DT_DIR) error = add_folder(child, true, announce);
        free(child);
    }
    if (folder) closedir(folder);
    return error;
}

/* The kernel names a file that was made with O_TMPFILE after its inode, as "#123". */
static bool is_unnamed(const char *name, const char *path) {
    struct stat info;
    return name[0] == '#' && !name[1 + strspn(name + 1, "0123456789")] && lstat(path, &info);
}

/* A write ends with a rename from a temporary name. That is reported as a write, not a move. */
static int report_event(const struct inotify_event *event, bool recursive) {
    static char changed[PATH_MAX + NAME_MAX + 2];
    /* Renames are matched by cookie, since renames in several folders can interleave their events. */
    static struct { uint32_t cookie; enum temporary purpose; } renames[64];
    size_t slot = event->cookie % 64;
    enum temporary purpose = parse_temporary(event->name, NULL);
    if (purpose && event->mask & IN_MOVED_FROM) {
        renames[slot].cookie = event->cookie;
        renames[slot].purpose = purpose;
    }
    if (purpose) return 0;
    if (event->mask & IN_MOVED_TO && event->cookie == renames[slot].cookie) purpose = renames[slot].purpose;
    snprintf(changed, sizeof changed, "%s/%s", folders[event->wd], event->name);
    if (event->mask & APPEARED && purpose != MODIFIES) report('c', changed);
    if (event->mask & IN_MODIFY || purpose == CREATES || purpose == MODIFIES) report('m', changed);
    if (event->mask & IN_ATTRIB && !is_unnamed(event->name, changed)) report('a', changed);
    if (event->mask & VANISHED) report(is_detailed && event->mask & IN_MOVED_FROM ? 'v' : 'd', changed);
    return recursive && event->mask & IN_ISDIR && event->mask & APPEARED ? add_folder(changed, true, true) : 0;
}

int watch(const char *path, bool recursive, bool detailed) {
    static _Alignas(struct inotify_event) char events[1 << 14];
    is_detailed = detailed;
    if (chdir(path) || (notifier = inotify_init()) < 0) return errno;
    int error = add_folder(".", recursive, false);
    if (!error) report('r', "./"); /* ready */
    while (!error) {
        ssize_t size = fflush(stdout) ? -1 : read(notifier, events, sizeof events);
        if (size < 0) return errno;
        for (struct inotify_event *event = (void *)events; !error && (char *)event < events + size;
             event = (void *)(event->name + event->len)) {
            if (event->mask & IN_Q_OVERFLOW) return EOVERFLOW;
            if (event->len && event->wd < folder_count && folders[event->wd]) error = report_event(event, recursive);
        }
    }
    return error;
}
