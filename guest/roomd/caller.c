/* Sees files as the process that made a call does: from its root and its folders, and with its rights. */
#include <dirent.h>
#include <linux/capability.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "copy_up.h"
#include "roomd.h"

enum { MAX_LINKS = 40, MAX_GROUPS = 1024, FOLDER = O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC };
static uid_t caller_uid;
static bool caller_owns_all; /* it has CAP_FOWNER */

static int open_in_proc(const struct call *call, const char *name, int flags) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%u/%s", call->notice.pid, name);
    return open(path, flags | O_CLOEXEC);
}

/* The read stops early at the end of a mapping, and leaves the rest of `bytes` as it was. */
int read_memory(const struct call *call, unsigned long long address, void *bytes, size_t size) {
    int memory = open_in_proc(call, "mem", O_RDONLY);
    if (memory < 0) return errno;
    int error = result(pread(memory, bytes, size, (off_t)address));
    close(memory);
    return error;
}

/* Most paths are short, and each page that is read costs time. */
static int read_path(const struct call *call, unsigned long long address, char *path) {
    for (size_t size = PATH_MAX / 16; size <= PATH_MAX; size *= 16) {
        memset(path, 0, size);
        int error = address ? read_memory(call, address, path, size) : 0;
        if (error || memchr(path, 0, size)) return error;
    }
    return ENAMETOOLONG;
}

static int root_of(const struct call *call, struct operand *operand) {
    if (operand->root < 0) operand->root = open_in_proc(call, "root", O_PATH);
    return operand->root;
}

int load_operand(const struct call *call, int fd, unsigned long long address, struct operand *operand) {
    char start[32] = "cwd";
    operand->root = operand->folder = -1;
    int error = read_path(call, address, operand->path);
    if (error) return error;
    if (fd != AT_FDCWD) sprintf(start, "fd/%d", fd);
    return result(operand->folder = open_in_proc(call, *operand->path == '/' ? "root" : start, O_PATH));
}

void close_operand(struct operand *operand) {
    close_slot(&operand->root);
    close_slot(&operand->folder);
}

static int enter(struct operand *operand, int folder) {
    if (folder < 0) return errno;
    close_slot(&operand->folder);
    operand->folder = folder;
    return 0;
}

static bool is_at_root(const struct call *call, struct operand *operand) {
    struct stat here, root;
    return !fstat(operand->folder, &here) && !fstat(root_of(call, operand), &root) &&
           here.st_dev == root.st_dev && here.st_ino == root.st_ino;
}

/* For a call on a descriptor, finds a name of the file. Only one with several links needs that. The caller
 * may see its overlay at any mount point, so each ending of the descriptor's path is tried. */
static int name_descriptor(struct operand *operand) {
    struct place place;
    const char *name;
    if (fstat(operand->folder, &operand->info)) return errno;
    if (S_ISDIR(operand->info.st_mode) || operand->info.st_nlink < 2) return ENOENT;
    if (path_of(operand->folder, operand->path)) return errno;
    for (place.overlay = overlays; place.overlay; place.overlay = place.overlay->next) {
        for (const char *ending = strchr(operand->path, '/'); ending; ending = strchr(ending + 1, '/')) {
            snprintf(place.path, PATH_MAX, ".%s", ending);
            if (enter(operand, open_parent(&place, &name)) || !is_same_file(operand->folder, name, &operand->info))
                continue;
            snprintf(operand->name, sizeof operand->name, "%s", name);
            return 0;
        }
    }
    return ENOENT;
}

/* Puts the target of the symlink `name` in front of `rest`, as the operand's path. A link in /proc to a
 * folder or an open file is left to the kernel, since its text is not a path of the caller's. */
static int follow_link(const struct call *call, struct operand *operand, const char *rest) {
    char target[PATH_MAX];
    struct statfs disk;
    bool is_proc = !fstatfs(operand->folder, &disk) && disk.f_type == PROC_SUPER_MAGIC;
    ssize_t size = readlinkat(operand->folder, operand->name, target, sizeof target - 1);
    if (size < 0) return errno;
    target[size] = 0;
    if (is_proc && *target == '/') {
        memmove(operand->path, rest, strlen(rest) + 1);
        return enter(operand, openat(operand->folder, operand->name, O_PATH | O_CLOEXEC));
    }
    if (is_proc && (!strcmp(operand->name, "self") || !strcmp(operand->name, "thread-self")))
        sprintf(target, "%u", call->notice.pid);
    if (append_name(target, rest)) return ENAMETOOLONG;
    strcpy(operand->path, target);
    return *target == '/' ? enter(operand, openat(root_of(call, operand), ".", FOLDER)) : 0;
}

/* The kernel would take absolute symlinks from roomd's root, and /proc/self for roomd. */
int resolve(const struct call *call, struct operand *operand) {
    char *name = operand->name;
    int error = 0, links = 0;
    for (const char *rest = operand->path; !error;) {
        if (!*operand->path) return name_descriptor(operand);
        rest += strspn(rest, "/");
        size_t size = strcspn(rest, "/");
        if (!size || size > NAME_MAX) return EINVAL;
        *(char *)mempcpy(name, rest, size) = 0;
        rest += size + strspn(rest + size, "/");
        if (!*rest) {
            if (!strcmp(name, ".") || !strcmp(name, "..")) return EINVAL;
            operand->info.st_mode = 0;
            if (fstatat(operand->folder, name, &operand->info, AT_SYMLINK_NOFOLLOW)) return errno == ENOENT ? 0 : errno;
            if (!operand->follows || !S_ISLNK(operand->info.st_mode)) return 0;
        } else if (!strcmp(name, "..") && is_at_root(call, operand)) {
            continue;
        } else if ((error = enter(operand, openat(operand->folder, name, FOLDER))) != ENOTDIR) {
            continue;
        }
        error = ++links > MAX_LINKS ? ELOOP : follow_link(call, operand, rest);
        rest = operand->path;
    }
    return error;
}

/* These are raw calls, which change only this thread. A change of ids can make a process dumpable. */
static int set_rights(uid_t uid, gid_t gid, const gid_t *groups, size_t count, unsigned long long capabilities) {
    if (use_capabilities(~0ULL)) return errno;
    syscall(SYS_setgroups, count, groups); /* where that is refused, all processes have the same groups */
    syscall(SYS_setfsgid, gid);
    syscall(SYS_setfsuid, uid);
    if (prctl(PR_SET_DUMPABLE, 0) || use_capabilities(capabilities)) return errno;
    return (uid_t)syscall(SYS_setfsuid, -1) == uid && (gid_t)syscall(SYS_setfsgid, -1) == gid ? 0 : EPERM;
}

int act_as_caller(const struct call *call) {
    static gid_t groups[MAX_GROUPS];
    const char *status = read_proc("%u/status", call->notice.pid), *ids = strstr(status, "\nUid:");
    const char *list = strstr(status, "\nGroups:"), *effective = strstr(status, "\nCapEff:");
    size_t count = 0;
    gid_t gid;
    if (!ids || !list || !effective) return ESRCH;
    if (sscanf(ids, " Uid: %*u %*u %*u %u Gid: %*u %*u %*u %u", &caller_uid, &gid) != 2) return ESRCH;
    list += strlen("\nGroups:");
    for (int size; count < MAX_GROUPS && sscanf(list, "%u%n", &groups[count], &size) == 1; list += size) count++;
    unsigned long long capabilities = strtoull(effective + strlen("\nCapEff:"), NULL, 16);
    caller_owns_all = capabilities >> CAP_FOWNER & 1;
    return set_rights(caller_uid, gid, groups, count, capabilities);
}

void act_as_roomd(void) {
    if (set_rights(geteuid(), getegid(), NULL, 0, ~0ULL)) _exit(EXIT_FAILED);
}

/* Whether the caller may take this name from its folder, or give it to something else. */
bool may_remove(const struct operand *operand) {
    struct stat folder;
    if (syscall(SYS_faccessat2, operand->folder, ".", W_OK | X_OK, AT_EACCESS) || fstat(operand->folder, &folder))
        return false;
    if (!(folder.st_mode & S_ISVTX) || !operand->info.st_mode) return true;
    return caller_owns_all || caller_uid == folder.st_uid || caller_uid == operand->info.st_uid;
}

static long descriptor_field(pid_t pid, int fd, const char *label) {
    const char *line = strstr(read_proc("%d/fdinfo/%d", pid, fd), label);
    return line ? strtol(line + strlen(label), NULL, 0) : -1;
}

/* The caller must gain nothing by the new descriptor, so it is opened with the caller's rights, and on
 * the same mount as the old one. */
static void reopen_folder(const struct call *call, int number, const struct overlay *overlay, int top,
                          const char *path) {
    pid_t pid = (pid_t)call->notice.pid;
    int flags = (int)descriptor_field(pid, number, "flags:");
    int folder = act_as_caller(call) ? -1 : open_below(overlay, top, path);
    int fd = openat(folder, ".", (flags & O_PATH) | O_DIRECTORY | O_CLOEXEC);
    act_as_roomd();
    struct seccomp_notif_addfd request = {.id = call->notice.id, .flags = SECCOMP_ADDFD_FLAG_SETFD, .srcfd = (__u32)fd,
                                          .newfd = (__u32)number, .newfd_flags = flags & O_CLOEXEC};
    if (fd >= 0 && descriptor_field(1, fd, "mnt_id:") == descriptor_field(pid, number, "mnt_id:"))
        ioctl(call->listener, SECCOMP_IOCTL_NOTIF_ADDFD, &request);
    close_slot(&folder);
    close_slot(&fd);
}

/* Points the caller's descriptors of the folders that were replaced, at or under `place`, to the new ones.
 * gVisor depends on that, since it keeps a descriptor of each folder that it has seen. */
void reopen_folders(const struct call *call, const struct operand *operand, const struct place *place) {
    static const char deleted[] = " (deleted)";
    static char top[PATH_MAX], target[PATH_MAX], path[2 * PATH_MAX];
    struct stat info;
    if (path_of(operand->folder, top)) return;
    if (!top[1]) *top = 0;
    if (append_name(top, operand->name)) return;
    size_t length = strlen(top);
    sprintf(path, "/proc/%u/fd", call->notice.pid);
    DIR *listing = opendir(path);
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        ssize_t size = readlinkat(dirfd(listing), entry->d_name, target, sizeof target) - (ssize_t)strlen(deleted);
        if (size < (ssize_t)length || memcmp(target + size, deleted, strlen(deleted))) continue;
        target[size] = 0;
        if (memcmp(target, top, length) || (target[length] && target[length] != '/')) continue;
        if (fstatat(dirfd(listing), entry->d_name, &info, 0) || !S_ISDIR(info.st_mode)) continue;
        sprintf(path, "%s%s", operand->name, target + length);
        reopen_folder(call, atoi(entry->d_name), place->overlay, operand->folder, path);
    }
    if (listing) closedir(listing);
}
