/* The VM's one process outside the room. It mounts the host's shared folder through FUSE. After a
 * restore it also sets the clock and reseeds the kernel, which roomd has no capability for. */
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <linux/random.h>
#include <poll.h>
#include <search.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

#include "share.h"

#define FOREVER (1ULL << 30)
static int fuse, port;
static struct share_request request;
static struct share_response response;

static int compare_paths(const void *a, const void *b) { return strcmp(a, b); }

/* A node's id is the address of a copy of its path, which is never freed. */
static uint64_t node_of(const char *path) {
    static void *known;
    char **found = tfind(path, &known, compare_paths);
    if (found) return (uintptr_t)*found;
    char *copy = strdup(path);
    if (!copy || !tsearch(copy, &known, compare_paths)) _exit(1);
    return (uintptr_t)copy;
}

/* The caller's mounts may change on the host. The system and the image do not. */
static uint64_t cache_seconds(void) { return strncmp(request.path, "/mounts", 7) ? FOREVER : 0; }

/* Sends the request for the current path, and returns 0 or an errno. */
static int ask_host(uint32_t operation, uint64_t offset, uint32_t size) {
    request.operation = operation;
    request.offset = offset;
    request.size = size;
    if (!transfer(port, &request, offsetof(struct share_request, path) + request.path_size, true) ||
        !transfer(port, &response, offsetof(struct share_response, data), false) ||
        !transfer(port, response.data, response.size, false))
        _exit(1);
    return response.error;
}

static void reply(const struct fuse_in_header *header, int error, void *data, size_t size) {
    struct fuse_out_header head = {(uint32_t)(sizeof head + (error ? 0 : size)), -error, header->unique};
    struct iovec parts[] = {{&head, sizeof head}, {data, size}};
    if (writev(fuse, parts, error ? 1 : 2) < 0 && errno != ENOENT) _exit(1);
}

static void serve(const struct fuse_in_header *header, const void *arguments) {
    const struct fuse_read_in *reading = arguments;
    uint32_t operation = header->opcode;
    if (operation == FUSE_FORGET || operation == FUSE_BATCH_FORGET || operation == FUSE_INTERRUPT) return;
    const char *node = header->nodeid > 1 ? (char *)(uintptr_t)header->nodeid : "";
    const char *child = operation == FUSE_LOOKUP ? arguments : "";
    request.path_size = (uint32_t)snprintf(request.path, PATH_MAX, "%s/%s", node, child);
    if (request.path_size >= PATH_MAX) return reply(header, ENAMETOOLONG, NULL, 0);
    if (operation != FUSE_LOOKUP && header->nodeid > 1) request.path[--request.path_size] = 0;
    if (operation == FUSE_INIT) {
        struct fuse_init_out init = {
            .major = 7, .minor = 31, .max_readahead = MAX_READ, .max_write = 4096, .max_pages = MAX_READ / 4096,
            .flags = FUSE_ASYNC_READ | FUSE_AUTO_INVAL_DATA | FUSE_MAX_PAGES | FUSE_CACHE_SYMLINKS,
        };
        reply(header, 0, &init, sizeof init);
    } else if (operation == FUSE_LOOKUP) {
        struct fuse_entry_out entry = {.entry_valid = cache_seconds(), .attr_valid = cache_seconds()};
        int error = ask_host(FUSE_GETATTR, 0, 0);
        if (!error) {
            memcpy(&entry.attr, response.data, sizeof entry.attr);
            entry.attr.ino = entry.nodeid = node_of(request.path);
        }
        reply(header, error == ENOENT ? 0 : error, &entry, sizeof entry); /* node 0 caches the absence */
    } else if (operation == FUSE_GETATTR) {
        struct fuse_attr_out found = {.attr_valid = cache_seconds()};
        int error = ask_host(FUSE_GETATTR, 0, 0);
        memcpy(&found.attr, response.data, sizeof found.attr);
        found.attr.ino = header->nodeid;
        reply(header, error, &found, sizeof found);
    } else if (operation == FUSE_READLINK) {
        int error = ask_host(operation, 0, 0);
        reply(header, error, response.data, response.size);
    } else if (operation == FUSE_READ || operation == FUSE_READDIR) {
        int error = ask_host(operation, reading->offset, reading->size);
        reply(header, error, response.data, response.size);
    } else if (operation == FUSE_STATFS) {
        reply(header, 0, &(struct fuse_kstatfs){.bsize = 4096, .namelen = NAME_MAX}, sizeof(struct fuse_kstatfs));
    } else {
        reply(header, ENOSYS, NULL, 0); /* with no OPEN, the kernel keeps what it has read */
    }
}

/* Answers roomd's FREEZE, which is one byte, and then asks nothing of the host until THAW brings
 * the time and a random seed. */
static void freeze_until_thaw(int roomd) {
    struct { struct timespec now; char seed[32]; } thaw;
    struct { int bits, size; char seed[32]; } entropy = {256, 32, {0}};
    ssize_t size;
    while ((size = read(roomd, &thaw, sizeof thaw)) == 1)
        if (write(roomd, "", 1) < 0) _exit(1);
    memcpy(entropy.seed, thaw.seed, sizeof thaw.seed);
    int random = open("/dev/urandom", O_RDONLY);
    if (size != sizeof thaw || clock_settime(CLOCK_REALTIME, &thaw.now) || ioctl(random, RNDADDENTROPY, &entropy) ||
        ioctl(random, RNDRESEEDCRNG) || close(random) || write(roomd, "", 1) < 0)
        _exit(1);
}

/* mount-share PORT_FD FOLDER. The steps go on in a child, whose stdout is a socket to this process. */
int mount_share(char **args) {
    static _Alignas(struct fuse_in_header) char message[FUSE_MIN_READ_BUFFER * 2];
    char options[128];
    int ends[2];
    if ((fuse = open("/dev/fuse", O_RDWR | O_NONBLOCK)) < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends)) return -1;
    snprintf(options, sizeof options,
             "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", fuse);
    pid_t child = mount("share", args[1], "fuse", MS_RDONLY | MS_NOSUID | MS_NODEV, options) ? -1 : fork();
    if (child <= 0) return child || dup2(ends[1], 1) < 0;
    port = atoi(args[0]);
    close(ends[1]);
    for (struct pollfd fds[] = {{fuse, POLLIN, 0}, {ends[0], POLLIN, 0}}; poll(fds, 2, -1) >= 0;) {
        if (fds[0].revents && read(fuse, message, sizeof message) > 0)
            serve((void *)message, message + sizeof(struct fuse_in_header));
        if (fds[1].revents) freeze_until_thaw(ends[0]);
    }
    return -1;
}
