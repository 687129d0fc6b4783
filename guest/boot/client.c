/* Makes the VM's requests to share.c, one at a time. */
#include <stdlib.h>
#include <string.h>

#include "daemon.h"

int port;
struct share_request request;
struct share_response response;
static int path_error; /* which fails the request before it is sent */

void *allocate(void *old, size_t size) {
    void *memory = realloc(old, size);
    if (!memory) _exit(1);
    return memory;
}

void begin_request(uint32_t operation, const struct node *node, const char *name) {
    memset(&request, 0, REQUEST_HEAD + 1);
    request.operation = operation;
    request.handle = name ? 0 : node->handle;
    path_error = request.handle ? 0 : write_path(request.bytes, node, name);
    request.path_size = (uint32_t)strlen(request.bytes) + 1;
}

void add_data(const void *bytes, size_t size) {
    memcpy(request.bytes + request.path_size, bytes, size);
    request.data_size = (uint32_t)size;
}

void add_path(const struct node *node, const char *name) {
    char *path = request.bytes + request.path_size;
    if (!path_error && !(path_error = write_path(path, node, name))) request.data_size = (uint32_t)strlen(path);
}

/* The host gives files their times, and make and tar complain about any that lie in the future. */
static void catch_up_with_host(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    bool is_behind = now.tv_sec == response.now.tv_sec ? now.tv_nsec < response.now.tv_nsec
                                                       : now.tv_sec < response.now.tv_sec;
    if (is_behind) clock_settime(CLOCK_REALTIME, &response.now);
}

int ask_host(void) {
    if (path_error) return path_error;
    if (!transfer(port, &request, REQUEST_HEAD + request.path_size + request.data_size, true) ||
        !transfer(port, &response, RESPONSE_HEAD, false) || !transfer(port, response.data, response.size, false))
        _exit(1);
    if (is_writable) catch_up_with_host();
    return response.error;
}
