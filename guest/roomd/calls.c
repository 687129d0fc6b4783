/* Decides what has to be copied up before a call goes on. sandroom/walls/container/supervisor.py lists the same calls. */
#include <dirent.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "copy_up.h"

enum { NONE = -1, NO_REPLACE = 1, EXCHANGE = 2, FCHMODAT2 = 452 };

/* The positions of a call's arguments. A rename's second path follows its first. */
struct signature {
    int number, fd, path, flags;
    bool follows;   /* a symlink in the path's last part */
    unsigned flips; /* the flag that reverses that */
    bool renames;
};

static const struct signature signatures[] = {
#ifdef SYS_rename
    {SYS_rename, NONE, 0, NONE, false, 0, true},
    {SYS_open, NONE, 0, 1, true, O_NOFOLLOW, false},
    {SYS_creat, NONE, 0, NONE, true, 0, false},
    {SYS_link, NONE, 0, NONE, false, 0, false},
    {SYS_chmod, NONE, 0, NONE, true, 0, false},
    {SYS_chown, NONE, 0, NONE, true, 0, false},
    {SYS_lchown, NONE, 0, NONE, false, 0, false},
    {SYS_utime, NONE, 0, NONE, true, 0, false},
    {SYS_utimes, NONE, 0, NONE, true, 0, false},
    {SYS_futimesat, 0, 1, NONE, true, 0, false},
#endif
    {SYS_renameat, 0, 1, NONE, false, 0, true},
    {SYS_renameat2, 0, 1, 4, false, 0, true},
    {SYS_openat, 0, 1, 2, true, O_NOFOLLOW, false},
    {SYS_openat2, 0, 1, 2, true, O_NOFOLLOW, false},
    {SYS_truncate, NONE, 0, NONE, true, 0, false},
    {SYS_linkat, 0, 1, 4, false, AT_SYMLINK_FOLLOW, false},
    {SYS_fchmod, 0, NONE, NONE, false, 0, false},
    {SYS_fchmodat, 0, 1, NONE, true, 0, false},
    {FCHMODAT2, 0, 1, 3, true, AT_SYMLINK_NOFOLLOW, false},
    {SYS_fchown, 0, NONE, NONE, false, 0, false},
    {SYS_fchownat, 0, 1, 4, true, AT_SYMLINK_NOFOLLOW, false},
    {SYS_utimensat, 0, 1, 3, true, AT_SYMLINK_NOFOLLOW, false},
    {SYS_setxattr, NONE, 0, NONE, true, 0, false},
    {SYS_lsetxattr, NONE, 0, NONE, false, 0, false},
    {SYS_fsetxattr, 0, NONE, NONE, false, 0, false},
    {SYS_removexattr, NONE, 0, NONE, true, 0, false},
    {SYS_lremovexattr, NONE, 0, NONE, false, 0, false},
    {SYS_fremovexattr, 0, NONE, NONE, false, 0, false},
};

struct request {
    const struct call *call;
    const struct signature *signature;
    unsigned flags;
    int changed; /* how many of the operands the call moves or changes */
    struct operand operands[2];
    struct place places[2];
};

/* Returns false if the call changes no file that exists. */
static bool decode(const struct call *call, struct request *request) {
    const struct signature *signature = signatures, *end = signatures + sizeof signatures / sizeof *signatures;
    while (signature < end && signature->number != call->notice.data.nr) signature++;
    if (signature == end) return false;
    request->call = call;
    request->signature = signature;
    unsigned long long flags = signature->flags == NONE ? 0 : call->notice.data.args[signature->flags];
    if (signature->number == SYS_openat2) { /* whose flags are in memory, where the filter cannot see them */
        struct open_how how = {0};
        if (read_memory(call, flags, &how, sizeof how) || !(how.flags & (O_WRONLY | O_RDWR | O_TRUNC))) return false;
        flags = how.flags;
    }
    request->flags = (unsigned)flags;
    request->changed = signature->renames && flags & EXCHANGE ? 2 : 1;
    return true;
}

static int load(struct request *request, int index) {
    const struct signature *signature = request->signature;
    const __u64 *arguments = request->call->notice.data.args + index * (signature->path + 1);
    request->operands[index].follows = signature->follows != !!(request->flags & signature->flips);
    int fd = signature->fd == NONE ? AT_FDCWD : (int)arguments[signature->fd];
    unsigned long long path = signature->path == NONE ? 0 : arguments[signature->path];
    return load_operand(request->call, fd, path, &request->operands[index]);
}

/* Whether overlayfs would refuse this resolved operand, or part it from its other names. */
static bool is_affected(struct request *request, int index) {
    const struct stat *info = &request->operands[index].info;
    struct place *place = &request->places[index];
    if (!info->st_mode || (S_ISDIR(info->st_mode) ? !request->signature->renames : info->st_nlink < 2)) return false;
    if (!locate(&request->operands[index], place)) return false;
    return S_ISDIR(info->st_mode) ? is_lower_folder(place, info) : !is_in_upper(place);
}

bool needs_copy_up(const struct call *call) {
    struct request request;
    bool is_needed = false;
    if (!decode(call, &request)) return false;
    for (int i = 0; i < request.changed && !is_needed; i++) {
        is_needed = !load(&request, i) && !resolve(call, &request.operands[i]) && is_affected(&request, i);
        close_operand(&request.operands[i]);
    }
    return is_needed;
}

static int refuse_any(struct place *place, int folder, const char *name, const struct stat *info) {
    (void)place, (void)folder, (void)name, (void)info;
    return ENOTEMPTY;
}

static bool is_within(const struct place *inner, const struct place *outer) {
    size_t length = strlen(outer->path);
    return !strncmp(inner->path, outer->path, length) && (!inner->path[length] || inner->path[length] == '/');
}

/* A rename that the kernel will refuse anyway must not cost a copy. */
static bool may_rename(struct request *request) {
    const struct operand *from = &request->operands[0], *to = &request->operands[1];
    if (!may_remove(from) || !may_remove(to)) return false;
    if (request->flags & EXCHANGE ? !to->info.st_mode : request->flags & NO_REPLACE && to->info.st_mode) return false;
    struct stat folders[2];
    if (fstat(from->folder, &folders[0]) || fstat(to->folder, &folders[1])) return false;
    for (int i = 0; i < request->changed && folders[0].st_ino != folders[1].st_ino; i++) {
        const struct operand *moved = &request->operands[i]; /* a folder's ".." changes with its parent */
        if (S_ISDIR(moved->info.st_mode) && syscall(SYS_faccessat2, moved->folder, moved->name, W_OK, AT_EACCESS))
            return false;
    }
    return true;
}

static bool can_rename(struct request *request) {
    const struct operand *from = &request->operands[0], *to = &request->operands[1];
    struct place *source = &request->places[0], *target = &request->places[1];
    if (!locate(from, source) || !locate(to, target) || source->overlay != target->overlay) return false;
    if (is_within(source, target) || is_within(target, source)) return false;
    if (request->flags & EXCHANGE || !to->info.st_mode) return true;
    return S_ISDIR(from->info.st_mode) == S_ISDIR(to->info.st_mode);
}

/* Returns ENOTEMPTY if the call would replace a folder that has entries. overlayfs would say EXDEV first. */
static int check_target(struct request *request) {
    const struct operand *to = &request->operands[1];
    if (!request->signature->renames || request->flags & EXCHANGE || !S_ISDIR(to->info.st_mode)) return 0;
    return visit_children(&request->places[1], to->folder, to->name, refuse_any);
}

static bool is_allowed(struct request *request, int count) {
    bool renames = request->signature->renames, is_possible = !act_as_caller(request->call);
    for (int i = 0; i < count && is_possible; i++) is_possible = !resolve(request->call, &request->operands[i]);
    if (is_possible && renames) is_possible = may_rename(request);
    act_as_roomd();
    return is_possible && (!renames || can_rename(request));
}

static int copy_up_operand(struct request *request, int index) {
    const struct operand *operand = &request->operands[index];
    struct place *place = &request->places[index];
    if (!S_ISDIR(operand->info.st_mode)) return visit_place(place, copy_up_file);
    int error = copy_up_contents(request->call, place);
    if (error) return error;
    begin_moving();
    error = replace_folder(place);
    reopen_folders(request->call, operand, place);
    end_moving();
    return error;
}

int copy_up_for(const struct call *call) {
    static struct request request;
    if (!decode(call, &request)) return 0;
    int count = request.signature->renames ? 2 : 1, error = 0;
    bool is_loaded = true;
    for (int i = 0; i < count; i++) is_loaded &= !load(&request, i);
    /* While the call waits, its process id cannot have gone to another process. */
    if (is_loaded && is_allowed(&request, count) && is_waiting(call)) {
        error = check_target(&request);
        for (int i = 0; i < request.changed && !error; i++)
            if (is_affected(&request, i)) error = copy_up_operand(&request, i);
    }
    for (int i = 0; i < count; i++) close_operand(&request.operands[i]);
    if (error == EFBIG) return ENOSPC; /* that is how the host makes a full room read-only */
    /* After any other failure the kernel gives its own answer, such as EXDEV, on which mv copies. */
    return error == ENOSPC || error == EDQUOT || error == ENOMEM || error == ENOTEMPTY ? error : 0;
}
