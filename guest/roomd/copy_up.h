/* Makes the lower layers of an overlay behave like a real disk.
 *
 * Mounted without privilege, overlayfs refuses to rename a folder of a lower layer, and parts a file
 * from its other hard links when it changes. So a seccomp filter holds such calls while two threads of
 * roomd copy the folder or the links up. The call then goes on, and the kernel decides on it as usual.
 *
 * Unless it says otherwise, a function returns 0 or an errno. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/seccomp.h>
#include <stdbool.h>
#include <sys/stat.h>

#include "files.h"

/* A system call that is waiting for its answer. */
struct call {
    int listener;
    struct seccomp_notif notice;
};

struct overlay {
    struct overlay *next;
    int number;
    int root, upper; /* the mount, and a read-only view of its upper folder */
    dev_t device;    /* of its folders. A file may report that of its layer. */
};

/* A path in an overlay, as "./a/b". No part of it but the last is a symlink. */
struct place {
    const struct overlay *overlay;
    char path[PATH_MAX];
};

/* A path argument of a call. */
struct operand {
    int root;     /* the caller's, once it is needed */
    bool follows; /* a symlink in the last part */
    char path[PATH_MAX];
    int folder; /* where the path begins, and after `resolve` the folder that holds its last part */
    char name[NAME_MAX + 1];
    struct stat info; /* its mode is 0 if nothing has that name */
};

/* supervisor.c */
bool is_waiting(const struct call *call);
/* While the folders' entries are being moved, the room's processes are paused. */
void begin_moving(void);
void end_moving(void);

/* calls.c */
bool needs_copy_up(const struct call *call);
/* Returns the error that the call is to fail with, or 0 to let it go on. */
int copy_up_for(const struct call *call);

/* caller.c */
int read_memory(const struct call *call, unsigned long long address, void *bytes, size_t size);
/* An address of 0, or an empty path, stands for the descriptor itself. Close the operand even if this fails. */
int load_operand(const struct call *call, int fd, unsigned long long address, struct operand *operand);
void close_operand(struct operand *operand);
int resolve(const struct call *call, struct operand *operand);
/* Until `act_as_roomd`, this thread has the caller's rights to files. */
int act_as_caller(const struct call *call);
void act_as_roomd(void);
bool may_remove(const struct operand *operand);
void reopen_folders(const struct call *call, const struct operand *operand, const struct place *place);

/* overlay.c */
extern struct overlay *overlays;
int add_overlay(char *upper_and_target);
/* Fills `path`, of PATH_MAX bytes, with the path of one of roomd's descriptors. */
int path_of(int fd, char *path);
int append_name(char *path, const char *name);
bool is_same_file(int folder, const char *name, const struct stat *info);
bool locate(const struct operand *operand, struct place *place);
/* These three return a descriptor or -1. None follows a symlink, or leaves the overlay. */
int open_below(const struct overlay *overlay, int top, const char *path);
int open_folder(const struct overlay *overlay, const char *path);
int open_parent(const struct place *place, const char **name);
bool is_in_upper(const struct place *place);
bool is_lower_folder(const struct place *place, const struct stat *info);
/* The entry `name` of `folder` is at `place`. */
typedef int visitor(struct place *place, int folder, const char *name, const struct stat *info);
int visit_place(struct place *place, visitor *visit);
int visit_children(struct place *place, int folder, const char *name, visitor *visit);

/* hard_links.c */
visitor copy_up_file;

/* folders.c */
extern unsigned long long soft_quota; /* limits.disk of a room on disk, whose file system may not enforce it */
/* Copies the files up, which changes nothing that the room can see. */
int copy_up_contents(const struct call *call, struct place *place);
/* Replaces the folder with an equal one that is only in the upper layer. */
int replace_folder(struct place *place);
void undo_unfinished_move(const struct overlay *overlay);
