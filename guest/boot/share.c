/* Serves one read-only folder to a VM, whose requests come on stdin. The VM is hostile. */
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

static struct share_request request;
static struct share_response response;

static ssize_t get_attributes(const struct stat *info) {
    struct fuse_attr attributes = {
        .size = (uint64_t)info->st_size, .blocks = (uint64_t)info->st_blocks, .mode = info->st_mode,
        .mtime = (uint64_t)info->st_mtime, .mtimensec = (uint32_t)info->st_mtim.tv_nsec,
        .atime = (uint64_t)info->st_mtime, .ctime = (uint64_t)info->st_mtime,
        .nlink = (uint32_t)info->st_nlink, .uid = info->st_uid, .gid = info->st_gid,
    };
    memcpy(response.data, &attributes, sizeof attributes);
    return sizeof attributes;
}

static ssize_t list_folder(int folder) {
    static _Alignas(struct dirent) char entries[1 << 15];
    size_t used = 0;
    if (lseek(folder, (off_t)request.offset, SEEK_SET) < 0) return -1;
    ssize_t size = getdents(folder, (void *)entries, sizeof entries);
    for (ssize_t at = 0; at < size;) {
        struct dirent *entry = (void *)(entries + at);
        at += entry->d_reclen;
        struct fuse_dirent head = {1, (uint64_t)entry->d_off, (uint32_t)strlen(entry->d_name), entry->d_type};
        if (used + FUSE_DIRENT_SIZE(&head) > request.size) break;
        memset(response.data + used, 0, FUSE_DIRENT_SIZE(&head));
        memcpy(mempcpy(response.data + used, &head, FUSE_NAME_OFFSET), entry->d_name, head.namelen);
        used += FUSE_DIRENT_SIZE(&head);
    }
    return size < 0 ? -1 : (ssize_t)used;
}

/* Fills in the response's data, and returns its size or -1. */
static ssize_t perform(int fd) {
    struct stat info;
    if (fstat(fd, &info)) return -1;
    if (request.operation == FUSE_GETATTR) return get_attributes(&info);
    if (request.operation == FUSE_READLINK) return readlinkat(fd, "", response.data, PATH_MAX - 1);
    if (request.operation == FUSE_READDIR) return list_folder(fd);
    if (S_ISREG(info.st_mode)) return pread(fd, response.data, request.size, (off_t)request.offset);
    errno = EINVAL;
    return -1;
}

int serve_share(char **args) {
    int root = open(args[0], O_PATH | O_DIRECTORY);
    while (root >= 0 && transfer(0, &request, offsetof(struct share_request, path), false)) {
        if (request.path_size >= PATH_MAX || request.size > MAX_READ) break;
        if (!transfer(0, request.path, request.path_size, false)) break;
        request.path[request.path_size] = 0;
        bool opens = request.operation == FUSE_READ || request.operation == FUSE_READDIR;
        struct open_how how = {.flags = O_NOFOLLOW | (opens ? O_RDONLY | O_NONBLOCK | O_NOCTTY : O_PATH),
                               .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_SYMLINKS};
        int fd = (int)syscall(SYS_openat2, root, request.path, &how, sizeof how);
        ssize_t size = fd < 0 ? -1 : perform(fd);
        response.error = size < 0 ? errno : 0;
        response.size = size < 0 ? 0 : (uint32_t)size;
        if (fd >= 0) close(fd);
        if (!transfer(0, &response, offsetof(struct share_response, data) + response.size, true)) break;
    }
    return -1;
}
