/* Carries across a save the files that a snapshot's layer lacks: sockets, and deleted files that
 * are still open. They wait in the VM's memory, and are made again if the host no longer has them. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon.h"

/* A deleted file is made here and deleted again. The room does not see this folder change. */
#define TEMPORARY "lower/.sandroom/restoring"

struct stashed {
    struct fuse_attr attributes;
    char contents[];
};

static uint64_t budget;
static int first_error;

static uint64_t size_of(const struct fuse_attr *attributes) { return S_ISREG(attributes->mode) ? attributes->size : 0; }

static int stash(struct node *node) {
    struct fuse_attr attributes;
    begin_request(FUSE_GETATTR, node, NULL);
    int error = ask_host();
    if (error) return error == ENOENT ? 0 : error;
    memcpy(&attributes, response.data, sizeof attributes);
    uint64_t size = size_of(&attributes);
    if (node->writers && attributes.nlink) return EMLINK; /* a copy would not pass writes on to its other names */
    if (size > budget || !(node->stashed = calloc(1, sizeof *node->stashed + size))) return ENOMEM;
    budget -= size;
    node->stashed->attributes = attributes;
    for (uint64_t done = 0; done < size; done += response.size) {
        begin_request(FUSE_READ, node, NULL);
        request.offset = done;
        request.size = size - done;
        if ((error = ask_host()) || !response.size) return error;
        memcpy(node->stashed->contents + done, response.data, response.size);
    }
    return 0;
}

static void stash_if_needed(struct node *node) {
    bool is_needed = node->handle ? !S_ISLNK(node->mode) : S_ISSOCK(node->mode);
    if (is_needed && !node->stashed && !first_error) first_error = stash(node);
}

int stash_files(void) {
    unsigned long available = 0;
    FILE *memory = fopen("/proc/meminfo", "r");
    if (!memory) return errno;
    fscanf(memory, "MemTotal: %*u kB MemFree: %*u kB MemAvailable: %lu", &available);
    fclose(memory);
    budget = (available << 10) / 2;
    first_error = 0;
    visit_nodes(stash_if_needed);
    return first_error;
}

static int make_again(struct node *node) {
    const struct fuse_attr *attributes = &node->stashed->attributes;
    if (node->handle) begin_request(FUSE_MKNOD, node_by_id(FUSE_ROOT_ID), TEMPORARY);
    else begin_request(FUSE_MKNOD, node, NULL);
    request.mode = attributes->mode;
    request.uid = attributes->uid;
    request.gid = attributes->gid;
    int error = ask_host();
    if (error || !node->handle) return error;
    begin_request(S_ISDIR(attributes->mode) ? FUSE_RMDIR : FUSE_UNLINK, node_by_id(FUSE_ROOT_ID), TEMPORARY);
    if ((error = ask_host())) return error;
    node->handle = response.handle;
    for (uint64_t done = 0, size = size_of(attributes); done < size;) {
        struct fuse_write_out written;
        begin_request(FUSE_WRITE, node, NULL);
        request.offset = done;
        add_data(node->stashed->contents + done, size - done < MAX_DATA ? size - done : MAX_DATA);
        if ((error = ask_host())) return error;
        memcpy(&written, response.data, sizeof written);
        done += written.size;
    }
    begin_request(FUSE_SETATTR, node, NULL);
    request.flags = FATTR_ATIME | FATTR_MTIME;
    request.times[0] = (struct timespec){(time_t)attributes->atime, attributes->atimensec};
    request.times[1] = (struct timespec){(time_t)attributes->mtime, attributes->mtimensec};
    return ask_host();
}

static void restore_if_missing(struct node *node) {
    if (!node->stashed) return;
    begin_request(FUSE_GETATTR, node, NULL);
    int error = ask_host() ? make_again(node) : 0;
    if (error) {
        fprintf(stderr, "boot: restoring a socket or a deleted file: %s\n", strerror(error));
        _exit(1);
    }
    free(node->stashed);
    node->stashed = NULL;
}

void restore_files(void) { visit_nodes(restore_if_missing); }
