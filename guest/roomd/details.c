/* What a listing leaves out of a file: its owners' names, where a symlink ends, and extended attributes. */
#include <limits.h>
#include <stdlib.h>
#include <sys/xattr.h>

#include "buffers.h"
#include "files.h"
#include "groups.h"

enum { MAX_ATTRIBUTE = 1 << 16 }; /* the kernel's limit on a value, and on a list of names */

/* Neighbouring files mostly have one owner, so these two remember their last answer. */
static const char *user_name(uid_t uid) {
    static char found[MAX_NAMES][MAX_NAME];
    static long long known = -1;
    if (known != uid && !list_names(uid, found)) sprintf(found[0], "%u", uid);
    known = uid;
    return found[0];
}

static const char *group_name(gid_t gid) {
    static char found[MAX_NAME];
    static long long known = -1;
    if (known == gid) return found;
    known = gid;
    sprintf(found, "%u", gid);
    FILE *table = open_table("/etc/group");
    struct group *group = NULL;
    while (table && (group = fgetgrent(table)) && group->gr_gid != gid) continue;
    if (group) snprintf(found, sizeof found, "%s", group->gr_name);
    if (table) fclose(table);
    return found;
}

static bool has_prefix(const char *name, const char *prefix) { return !strncmp(name, prefix, strlen(prefix)); }

static void print_hex(const char *bytes, size_t size, char end) {
    for (size_t i = 0; i < size; i++) printf("%02x", (unsigned char)bytes[i]);
    putchar(end);
}

static void print_attributes(const char *path, const char *prefix) {
    char *names = BUFFER(MAX_ATTRIBUTE), *value = BUFFER(MAX_ATTRIBUTE);
    ssize_t total = listxattr(path, names, MAX_ATTRIBUTE);
    for (char *name = names; total > 0 && name < names + total; name += strlen(name) + 1) {
        ssize_t size = has_prefix(name, prefix) ? getxattr(path, name, value, MAX_ATTRIBUTE) : -1;
        if (size < 0) continue;
        print_hex(name + strlen(prefix), strlen(name) - strlen(prefix), '=');
        print_hex(value, (size_t)size, ' ');
    }
}

/* After the three fields of a listing come "index target-mode", the two names, the target and the attributes. */
int describe_files(const char *prefix) {
    static char target[PATH_MAX];
    char *path = NULL;
    size_t capacity = 0;
    for (unsigned index = 0; getdelim(&path, &capacity, 0, stdin) > 0; index++) {
        struct stat info, end;
        if (print_info(path, "", &info)) continue;
        bool is_resolved = S_ISLNK(info.st_mode) && realpath(path, target) && !stat(target, &end);
        printf("%u %u%c%s%c", index, is_resolved ? end.st_mode : 0, 0, user_name(info.st_uid), 0);
        printf("%s%c%s%c", group_name(info.st_gid), 0, is_resolved ? target : "", 0);
        print_attributes(path, prefix);
        putchar(0);
    }
    return 0;
}

int replace_attributes(int fd, const struct attributes *wanted) {
    static char name[NAME_MAX + 1];
    if (!wanted) return 0;
    char *names = BUFFER(MAX_ATTRIBUTE);
    ssize_t total = flistxattr(fd, names, MAX_ATTRIBUTE); /* if that fails, the file system has none */
    for (char *old = names; total > 0 && old < names + total; old += strlen(old) + 1)
        if (has_prefix(old, wanted->prefix) && fremovexattr(fd, old)) return errno;
    for (const char *line = wanted->lines, *end; (end = strchr(line, '\n')); line = end + 1) {
        const char *equals = memchr(line, '=', (size_t)(end - line));
        if (!equals) return EINVAL;
        if (snprintf(name, sizeof name, "%s%.*s", wanted->prefix, (int)(equals - line), line) > NAME_MAX)
            return ERANGE;
        if (fsetxattr(fd, name, equals + 1, (size_t)(end - equals - 1), 0)) return errno;
    }
    return 0;
}
