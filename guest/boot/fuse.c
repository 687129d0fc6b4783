/* The keeper: the VM's one process outside the room. It serves the share through FUSE, and after
 * a restore it sets the clock and reseeds the kernel, which roomd has no capability for. */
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
static struct question question;
static struct answer answer;

/* A node's id is the address of its path. */
static uint64_t node_of(const char *path) {
    static void *known;
    char **found = tfind(path, &known, (int (*)(const void *, const void *))strcmp), *copy;
    if (!found && (!(copy = strdup(path)) || !(found = tsearch(copy, &known, (int (*)(const void *, const void *))strcmp)))) _exit(1);
    return (uintptr_t)*found;
}

/* What the caller has mounted may change on the host. The system and the image do not. */
static uint64_t lifetime(void) { return strncmp(question.path, "/mounts", 7) ? FOREVER : 0; }

static int ask(uint32_t operation, uint64_t offset, uint32_t size) {
    question.operation = operation, question.offset = offset, question.size = size;
    if (!transfer(port, &question, offsetof(struct question, path) + question.path_size, true) ||
        !transfer(port, &answer, offsetof(struct answer, data), false) || !transfer(port, answer.data, answer.size, false))
        _exit(1);
    return answer.error;
}

static void reply(const struct fuse_in_header *request, int error, void *data, size_t size) {
    struct fuse_out_header head = {(uint32_t)(sizeof head + (error ? 0 : size)), -error, request->unique};
    if (writev(fuse, (struct iovec[]){{&head, sizeof head}, {data, size}}, error ? 1 : 2) < 0 && errno != ENOENT) _exit(1);
}

static void serve(const struct fuse_in_header *request, const void *arguments) {
    const struct fuse_read_in *reading = arguments;
    uint32_t operation = request->opcode;
    if (operation == FUSE_FORGET || operation == FUSE_BATCH_FORGET || operation == FUSE_INTERRUPT) return;
    question.path_size = (uint32_t)snprintf(question.path, PATH_MAX, "%s/%s", request->nodeid > 1 ? (char *)(uintptr_t)request->nodeid : "",
                                            operation == FUSE_LOOKUP ? (char *)arguments : "");
    if (question.path_size >= PATH_MAX) return reply(request, ENAMETOOLONG, NULL, 0);
    if (operation != FUSE_LOOKUP && request->nodeid > 1) question.path[--question.path_size] = 0;
    if (operation == FUSE_INIT) {
        struct fuse_init_out init = {.major = 7, .minor = 31, .max_readahead = MAX_READ, .max_write = 4096, .max_pages = MAX_READ / 4096,
                                     .flags = FUSE_ASYNC_READ | FUSE_AUTO_INVAL_DATA | FUSE_MAX_PAGES | FUSE_CACHE_SYMLINKS};
        reply(request, 0, &init, sizeof init);
    } else if (operation == FUSE_LOOKUP) {
        struct fuse_entry_out entry = {.entry_valid = lifetime(), .attr_valid = lifetime()};
        int error = ask(FUSE_GETATTR, 0, 0);
        if (!error) memcpy(&entry.attr, answer.data, sizeof entry.attr), entry.attr.ino = entry.nodeid = node_of(question.path);
        reply(request, error == ENOENT ? 0 : error, &entry, sizeof entry); /* node 0 caches the absence */
    } else if (operation == FUSE_GETATTR) {
        struct fuse_attr_out found = {.attr_valid = lifetime()};
        int error = ask(FUSE_GETATTR, 0, 0);
        memcpy(&found.attr, answer.data, sizeof found.attr), found.attr.ino = request->nodeid;
        reply(request, error, &found, sizeof found);
    } else if (operation == FUSE_READLINK || operation == FUSE_READ || operation == FUSE_READDIR) {
        int error = operation == FUSE_READLINK ? ask(operation, 0, 0) : ask(operation, reading->offset, reading->size);
        reply(request, error, answer.data, answer.size);
    } else if (operation == FUSE_STATFS) {
        reply(request, 0, &(struct fuse_kstatfs){.bsize = 4096, .namelen = NAME_MAX}, sizeof(struct fuse_kstatfs));
    } else {
        reply(request, ENOSYS, NULL, 0); /* with no OPEN, the kernel keeps what it has read */
    }
}

/* One byte freezes: nothing more is asked of the host. The time and a seed thaw. */
static void obey(int roomd) {
    struct { struct timespec now; char seed[32]; } order;
    struct { int bits, size; char seed[32]; } entropy = {256, 32, {0}};
    ssize_t size;
    while ((size = read(roomd, &order, sizeof order)) == 1)
        if (write(roomd, "", 1) < 0) _exit(1);
    memcpy(entropy.seed, order.seed, sizeof order.seed);
    int random = open("/dev/urandom", O_RDONLY);
    if (size != sizeof order || clock_settime(CLOCK_REALTIME, &order.now) || ioctl(random, RNDADDENTROPY, &entropy) ||
        ioctl(random, RNDRESEEDCRNG) || close(random) || write(roomd, "", 1) < 0)
        _exit(1);
}

/* mount-share PORT_FD FOLDER. The steps go on in a child, whose stdout leads to the keeper. */
int mount_share(char **args) {
    static _Alignas(struct fuse_in_header) char request[FUSE_MIN_READ_BUFFER * 2];
    char options[128];
    int ends[2];
    if ((fuse = open("/dev/fuse", O_RDWR | O_NONBLOCK)) < 0 || socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends)) return -1;
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", fuse);
    pid_t child = mount("share", args[1], "fuse", MS_RDONLY | MS_NOSUID | MS_NODEV, options) ? -1 : fork();
    if (child <= 0) return child || dup2(ends[1], 1) < 0;
    port = atoi(args[0]);
    close(ends[1]);
    for (struct pollfd fds[] = {{fuse, POLLIN, 0}, {ends[0], POLLIN, 0}}; poll(fds, 2, -1) >= 0;) {
        if (fds[0].revents && read(fuse, request, sizeof request) > 0) serve((void *)request, request + sizeof(struct fuse_in_header));
        if (fds[1].revents) obey(ends[0]);
    }
    return -1;
}
