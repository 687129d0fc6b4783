/* What a new child of roomd does before it runs a command or a file call. */
#pragma once
#include "groups.h"
#include "roomd.h"

enum { MAX_ADDED_GROUPS = 64 };

struct child {
    const struct spawn *spawn;
    uint32_t tag;
    int *fds, fd_count; /* these become its descriptors, from 0 up */
    bool closes_last;   /* its exec closes the last of them */
    int group_count;    /* 0 keeps roomd's groups, and -1 is for a name that /etc/group lacks */
    gid_t groups[MAX_SUPPLEMENTARY + MAX_ADDED_GROUPS];
};

/* process.c */
/* Fills in the groups. It uses the heap, which `become_child` must not do for a plain command: see vfork.c. */
void find_groups(struct child *child);
_Noreturn void become_child(const struct child *child);

/* vfork.c */
/* Returns once the command has begun or failed. It cannot be a file call or have a script. */
pid_t vfork_command(const struct spawn *spawn, uint32_t tag, const int stdio[3]);

/* command_options.c */
/* Appends the groups that every command joins. */
void add_option_groups(struct child *child);
/* For a command that still has roomd's ids. Returns NULL, or what has failed, with errno set. */
const char *apply_command_options(bool is_root);
