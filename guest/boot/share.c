/* Answers a VM's questions on stdin, about one read-only folder. The VM is hostile. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <linux/openat2.h>
#include <stddef.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "share.h"

static struct question question;
static struct answer answer;

static ssize_t describe(const struct stat *info) {
    struct fuse_attr attributes = {
        .size = (uint64_t)info->st_size, .blocks = (uint64_t)info->st_blocks, .mode = info->st_mode,
        .mtime = (uint64_t)info->st_mtime, .mtimensec = (uint32_t)info->st_mtim.tv_nsec,
        .atime = (uint64_t)info->st_mtime, .ctime = (uint64_t)info->st_mtime,
        .nlink = (uint32_t)info->st_nlink, .uid = info->st_uid, .gid = info->st_gid,
    };
    memcpy(answer.data, &attributes, sizeof attributes);
    return sizeof attributes;
}

static ssize_t list(int folder) {
    static _Alignas(struct dirent) char entries[1 << 15];
    size_t used = 0;
    ssize_t size = lseek(folder, (off_t)question.offset, SEEK_SET) < 0 ? -1 : getdents(folder, (void *)entries, sizeof entries);
    for (struct dirent *entry = (void *)entries; (char *)entry < entries + size; entry = (void *)((char *)entry + entry->d_reclen)) {
        struct fuse_dirent head = {1, (uint64_t)entry->d_off, (uint32_t)strlen(entry->d_name), entry->d_type};
        if (used + FUSE_DIRENT_SIZE(&head) > question.size) break;
        memset(answer.data + used, 0, FUSE_DIRENT_SIZE(&head));
        memcpy(mempcpy(answer.data + used, &head, FUSE_NAME_OFFSET), entry->d_name, head.namelen);
        used += FUSE_DIRENT_SIZE(&head);
    }
    return size < 0 ? -1 : (ssize_t)used;
}

static ssize_t look_at(int fd) {
    struct stat info;
    if (fstat(fd, &info)) return -1;
    if (question.operation == FUSE_GETATTR) return describe(&info);
    if (question.operation == FUSE_READLINK) return readlinkat(fd, "", answer.data, PATH_MAX - 1);
    if (question.operation == FUSE_READDIR) return list(fd);
    return S_ISREG(info.st_mode) ? pread(fd, answer.data, question.size, (off_t)question.offset) : (errno = EINVAL, -1);
}

int serve_share(char **args) {
    int root = open(args[0], O_PATH | O_DIRECTORY);
    while (root >= 0 && transfer(0, &question, offsetof(struct question, path), false)) {
        if (question.path_size >= PATH_MAX || question.size > MAX_READ || !transfer(0, question.path, question.path_size, false)) break;
        question.path[question.path_size] = 0;
        bool opens = question.operation == FUSE_READ || question.operation == FUSE_READDIR;
        struct open_how how = {.flags = O_NOFOLLOW | (opens ? O_RDONLY | O_NONBLOCK | O_NOCTTY : O_PATH),
                               .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
        int fd = (int)syscall(SYS_openat2, root, question.path, &how, sizeof how);
        ssize_t size = fd < 0 ? -1 : look_at(fd);
        answer.error = size < 0 ? errno : 0, answer.size = size < 0 ? 0 : (uint32_t)size;
        if (fd >= 0) close(fd);
        if (!transfer(0, &answer, offsetof(struct answer, data) + answer.size, true)) break;
    }
    return -1;
}
