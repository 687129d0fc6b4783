/* The tree of names that the VM's kernel knows, from which requests to the host get their paths. */
#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "daemon.h"

static struct node root = {.references = 1};
static void *nodes; /* all but the root */
static void (*visitor)(struct node *);

static int compare(const void *left, const void *right) {
    const struct node *a = left, *b = right;
    if (a->parent != b->parent) return (uintptr_t)a->parent < (uintptr_t)b->parent ? -1 : 1;
    if (a->parent) return strcmp(a->name, b->name);
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

struct node *node_by_id(uint64_t id) { return id > FUSE_ROOT_ID ? (struct node *)(uintptr_t)id : &root; }

struct node *find_child(struct node *parent, const char *name) {
    struct node **found = tfind(&(struct node){.parent = parent, .name = (char *)name}, &nodes, compare);
    return found ? *found : NULL;
}

void move_node(struct node *node, struct node *parent, const char *name) {
    struct node *old_parent = node->parent;
    tdelete(node, &nodes, compare);
    node->parent = parent;
    node->name = strcpy(allocate(node->name, strlen(name) + 1), name);
    if (!tsearch(node, &nodes, compare)) _exit(1);
    if (parent) parent->references++;
    if (old_parent) release_node(old_parent, 1);
}

struct node *hold_child(struct node *parent, const char *name) {
    struct node *child = find_child(parent, name);
    if (!child) {
        *(child = allocate(NULL, sizeof *child)) = (struct node){0};
        move_node(child, parent, name);
    }
    child->references++;
    return child;
}

void release_node(struct node *node, uint64_t references) {
    if (node == &root || (node->references -= references)) return;
    if (node->handle) {
        begin_request(FUSE_FORGET, node, NULL);
        ask_host();
    }
    tdelete(node, &nodes, compare);
    if (node->parent) release_node(node->parent, 1);
    free(node->name);
    free(node);
}

static void visit_once(const void *entry, VISIT order, int depth) {
    (void)depth;
    if (order == postorder || order == leaf) visitor(*(struct node *const *)entry);
}

void visit_nodes(void (*visit)(struct node *)) {
    visitor = visit;
    twalk(nodes, visit_once);
}

int write_path(char *path, const struct node *node, const char *name) {
    char *end = path + PATH_MAX - 1, *start = end - 1;
    *start = 0;
    while (name || node != &root) {
        if (!name) {
            if (!node->parent) return ENOENT;
            name = node->name;
            node = node->parent;
        }
        size_t size = strlen(name);
        if (size >= (size_t)(start - path)) return ENAMETOOLONG;
        start = memcpy(start - size, name, size);
        *--start = '/';
        name = NULL;
    }
    if (!*start) *--start = '/';
    memmove(path, start, (size_t)(end - start));
    return 0;
}
