/* A user's groups, from the room's /etc/passwd and /etc/group as they are now. guest/sudo shares this. */
#pragma once
#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LARGEST_ID = 65535, MAX_SUPPLEMENTARY = 512, MAX_NAMES = 8, MAX_NAME = 256, MAX_TABLE = 4 << 20 };

/* The room may have put anything there, and a FIFO or an endless file must not hold up every command. */
static inline int open_table_file(const char *path) {
    struct stat info;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (fd < 0) return -1;
    if (!fstat(fd, &info) && S_ISREG(info.st_mode) && info.st_size <= MAX_TABLE) return fd;
    close(fd);
    return -1;
}

static inline FILE *open_table(const char *path) {
    int fd = open_table_file(path);
    return fd < 0 ? NULL : fdopen(fd, "r");
}

/* In most rooms every line of /etc/group ends in a colon. Parsing it would add a tenth to each command's time. */
static inline bool may_have_members(void) {
    char text[4096];
    int fd = open_table_file("/etc/group");
    if (fd < 0) return false;
    ssize_t size = read(fd, text, sizeof text);
    close(fd);
    if (size < 1 || size == sizeof text || text[size - 1] != '\n') return true;
    for (ssize_t i = 1; i < size; i++)
        if (text[i] == ',' || (text[i] == '\n' && text[i - 1] != ':')) return true;
    return false;
}

/* One id can have several names. Returns how many it has found. */
static inline int list_names(uid_t uid, char names[MAX_NAMES][MAX_NAME]) {
    int count = 0;
    FILE *table = open_table("/etc/passwd");
    for (struct passwd *user; table && count < MAX_NAMES && (user = fgetpwent(table));)
        if (user->pw_uid == uid) snprintf(names[count++], MAX_NAME, "%s", user->pw_name);
    if (table) fclose(table);
    return count;
}

/* Fills in the primary group and then the others, and returns their number. No room has an id past LARGEST_ID. */
static inline int list_groups(uid_t uid, gid_t primary, gid_t groups[MAX_SUPPLEMENTARY]) {
    char names[MAX_NAMES][MAX_NAME];
    int name_count = -1, count = 1;
    FILE *table = may_have_members() ? open_table("/etc/group") : NULL;
    groups[0] = primary;
    for (struct group *group; table && count < MAX_SUPPLEMENTARY && (group = fgetgrent(table));) {
        bool is_member = false;
        for (char **member = group->gr_mem; *member; member++) {
            if (name_count < 0) name_count = list_names(uid, names);
            for (int i = 0; i < name_count; i++) is_member |= !strcmp(*member, names[i]);
        }
        if (is_member && group->gr_gid != primary && group->gr_gid <= LARGEST_ID) groups[count++] = group->gr_gid;
    }
    if (table) fclose(table);
    return count;
}
