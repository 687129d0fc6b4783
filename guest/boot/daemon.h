/* The parts of the VM's one process outside the room, which serves the room's files through FUSE. */
#pragma once
#include "share.h"

/* A name that the VM's kernel knows. Its address is its id in FUSE. Each hard link has its own. */
struct node {
    struct node *parent; /* NULL for the root, and once it is deleted */
    char *name;
    uint64_t references;    /* the kernel's look-ups, and the children */
    uint64_t handle;        /* of a deleted file, on the host */
    uint64_t inode_number;  /* which stays the same on another copy of the files */
    uint64_t linked_writes; /* the count of them in fuse.c when it was last opened */
    uint32_t mode, writers;
    bool is_linked; /* it has, or had, other names */
    struct stashed *stashed;
};

/* nodes.c */
struct node *node_by_id(uint64_t id);
struct node *find_child(struct node *parent, const char *name);
/* Returns the child, which is made if it is new, with one more reference. */
struct node *hold_child(struct node *parent, const char *name);
void release_node(struct node *node, uint64_t references);
/* Gives a node another name, or none if `parent` is NULL. The name must be free. */
void move_node(struct node *node, struct node *parent, const char *name);
void visit_nodes(void (*visit)(struct node *));
/* Writes the path of a node, or of its child `name`, into a PATH_MAX buffer. Returns 0 or an errno. */
int write_path(char *path, const struct node *node, const char *name);

/* client.c */
extern int port;
extern struct share_request request;
extern struct share_response response;
/* Starts a request about a node, or its child `name`. The caller may then fill in more. */
void begin_request(uint32_t operation, const struct node *node, const char *name);
void add_data(const void *bytes, size_t size);
void add_path(const struct node *node, const char *name);
/* Sends the request, and returns 0 or an errno. */
int ask_host(void);
void *allocate(void *old, size_t size);

/* fuse.c */
extern int fuse;
extern bool is_writable;
/* Serves one of the kernel's requests. Returns false if none was waiting. */
bool serve_kernel(void);

/* stash.c */
int stash_files(void); /* returns 0 or an errno */
void restore_files(void);
