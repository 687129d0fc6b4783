/* The protocol by which a VM reads its files. It asks by path, over a virtio port, and the server
 * keeps no state. A VM can therefore be saved at any moment, and no disk image has to be built. */
#pragma once
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

enum { MAX_READ = 256 << 10 };

/* `operation` is FUSE_GETATTR, FUSE_READLINK, FUSE_READ or FUSE_READDIR. The path follows. */
struct share_request {
    uint64_t offset;
    uint32_t operation, size, path_size, unused;
    char path[PATH_MAX];
};

/* The data is in the form that FUSE wants. */
struct share_response {
    int32_t error;
    uint32_t size;
    char data[MAX_READ];
};

/* Reads or writes exactly `size` bytes. */
static inline bool transfer(int fd, void *bytes, size_t size, bool is_write) {
    for (ssize_t done; size; size -= (size_t)done, bytes = (char *)bytes + done)
        if ((done = is_write ? write(fd, bytes, size) : read(fd, bytes, size)) <= 0) return false;
    return true;
}

int mount_share(char **args); /* fuse.c, in the VM */
int serve_share(char **args); /* share.c, in the container around it */
