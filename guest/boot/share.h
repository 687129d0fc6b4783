/* The protocol by which a VM reaches its files. It asks by path, over a virtio port, so the server
 * has no state but the deleted files that are still open. A saved VM can therefore go on with
 * another server and another copy of the files, and no disk image has to be built. */
#pragma once
#include <limits.h>
#include <linux/fuse.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

enum { MAX_DATA = 256 << 10 };

/* `operation` is one of FUSE's. It acts on the deleted file that `handle` names, or else on the path.
 * `bytes` holds the path with its NUL, and then the data: what to write, or a second path. */
struct share_request {
    uint64_t handle, offset, size;
    struct timespec times[2];
    uint32_t operation, flags, mode, uid, gid, path_size, data_size;
    char bytes[PATH_MAX + MAX_DATA];
};

/* The data is in the form that FUSE wants. `handle` names the file that the operation deleted. */
struct share_response {
    uint64_t handle;
    struct timespec now; /* on the host */
    int32_t error;
    uint32_t size;
    char data[MAX_DATA];
};

enum { REQUEST_HEAD = offsetof(struct share_request, bytes), RESPONSE_HEAD = offsetof(struct share_response, data) };

/* Reads or writes exactly `size` bytes. */
static inline bool transfer(int fd, void *bytes, size_t size, bool is_write) {
    for (ssize_t done; size; size -= (size_t)done, bytes = (char *)bytes + done)
        if ((done = is_write ? write(fd, bytes, size) : read(fd, bytes, size)) <= 0) return false;
    return true;
}

int mount_share(char **args); /* daemon.c, in the VM */
int serve_share(char **args); /* share.c, in the container around it */
