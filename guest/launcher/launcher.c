/* Runs the steps in its arguments, then becomes bubblewrap.
 *
 * These steps have to happen between fork and exec, where a threaded Python cannot safely run.
 * sandroom/walls/container/plan.py chooses them. A failed step is fatal. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/openat2.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "devices.h"
#include "mounts.h"
#include "network.h"
#include "steps.h"
#include "tree.h"

static int exit_code_of(pid_t child) {
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

/* Tells the host that the steps so far are done, and waits, so that it can open the namespaces. */
static int wait_for_host(char **unused) {
    char byte;
    (void)unused;
    if (write(1, "", 1) < 0) return -1;
    exit(read(0, &byte, 1) < 0);
}

/* Makes a user namespace and waits, so that the host can map its ids and keep it open. */
static int hold(char **unused) { return unshare(CLONE_NEWUSER) || wait_for_host(unused); }

static int enter_users(char **args) { return setns(atoi(args[0]), CLONE_NEWUSER) || close(atoi(args[0])); }

/* Continues in a child inside the PID namespace of the process that the descriptor names. */
static int enter_pids(char **args) {
    if (setns(atoi(args[0]), CLONE_NEWPID) || close(atoi(args[0]))) return -1;
    pid_t child = fork();
    if (child <= 0) return child;
    syscall(SYS_close_range, 0, ~0U, 0);
    exit(exit_code_of(child));
}

/* Enters the network namespace that the descriptor names, or that of the process which it names. */
static int enter_network(char **args) { return setns(atoi(args[0]), CLONE_NEWNET); }

/* Enters the mount namespace of the process that the descriptor names, and with that its root. */
static int enter_mounts(char **args) { return setns(atoi(args[0]), CLONE_NEWNS); }

/* The other flags are locked in a user namespace, and so have to be stated again. */
static int read_only(char **args) {
    struct statvfs now;
    if (statvfs(args[0], &now)) return -1;
    unsigned long kept = now.f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC);
    return mount(NULL, args[0], NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, NULL);
}

static int private_mounts(char **unused) {
    (void)unused;
    return unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL);
}

/* Swaps the host's descriptor for a detached copy of the mounts at the path, if that still leads to the same file.
 *
 * Only mounts of this namespace can be copied. A copy made later would take along our own, if they are under the path. */
static int reopen(char **args) {
    struct stat wanted, found;
    int fd = (int)syscall(SYS_open_tree, AT_FDCWD, args[1], TREE_CLONE | WHOLE_TREE);
    if (fd < 0 || fstat(fd, &found) || fstat(atoi(args[0]), &wanted)) return -1;
    errno = ESTALE;
    if (found.st_dev != wanted.st_dev || found.st_ino != wanted.st_ino) return -1;
    return dup2(fd, atoi(args[0])) < 0 || close(fd);
}

static int drop_groups(char **unused) {
    (void)unused;
    return setgroups(0, NULL);
}

/* Becomes root of the user namespace, which is an unprivileged id on the host. */
static int become_root(char **unused) {
    (void)unused;
    return setresgid(0, 0, 0) || setresuid(0, 0, 0) || prctl(PR_SET_DUMPABLE, 1);
}

static int mount_new(char **args) { return mount(args[0], args[1], args[0], MS_NOSUID | MS_NODEV, args[2]); }

static int make_mount_point(int source, const char *path) {
    struct stat info;
    if (fstat(source, &info)) return -1;
    return S_ISDIR(info.st_mode) ? mkdir(path, 0755) : mknod(path, S_IFREG | 0644, 0);
}

static int bind_and_close(int fd, const char *target) {
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", fd);
    return make_mount_point(fd, target) || mount(source, target, NULL, MS_BIND | MS_REC, NULL) || close(fd);
}

/* bind-beneath FOLDER PATH TARGET is for a folder that rooms write to, so it follows no symlink in PATH. */
static int bind_beneath(char **args) {
    struct open_how how = {.flags = O_PATH, .resolve = RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
    int folder = open(args[0], O_PATH | O_DIRECTORY | O_NOFOLLOW);
    int fd = folder < 0 ? -1 : (int)syscall(SYS_openat2, folder, args[1], &how, sizeof how);
    return fd < 0 || close(folder) || bind_and_close(fd, args[2]);
}

/* attach FD TARGET is for a detached mount, from reopen or from the host. */
static int attach(char **args) {
    int fd = atoi(args[0]);
    return make_mount_point(fd, args[1]) || syscall(SYS_move_mount, fd, "", AT_FDCWD, args[1], MOVE_FROM_FD) || close(fd);
}

/* Enters a new user namespace. A process cannot map a range of ids for itself, so a child
 * that stays behind does it. */
static int new_users(char **args) {
    int unshared[2];
    char byte;
    if (pipe2(unshared, O_CLOEXEC) || chdir("/proc/self")) return -1;
    pid_t mapper = fork();
    if (mapper == 0) {
        close(unshared[1]);
        bool failed = read(unshared[0], &byte, 1) != 1 || write_text("uid_map", args[0]) ||
                      write_text("gid_map", args[0]);
        _exit(failed ? errno : 0);
    }
    if (mapper < 0 || unshare(CLONE_NEWUSER) || write(unshared[1], "", 1) < 0) return -1;
    errno = exit_code_of(mapper);
    return errno || chdir("/");
}

static int limit_processes(char **args) {
    struct rlimit limit;
    rlim_t wanted = strtoul(args[0], NULL, 10);
    if (getrlimit(RLIMIT_NPROC, &limit)) return -1;
    limit.rlim_cur = wanted < limit.rlim_max ? wanted : limit.rlim_max;
    return setrlimit(RLIMIT_NPROC, &limit);
}

/* Like new-users, for the one id that the process has, which it can map by itself. */
static int new_user(char **unused) {
    (void)unused;
    return unshare(CLONE_NEWUSER) || write_text("/proc/self/uid_map", "0 0 1") ||
           write_text("/proc/self/gid_map", "0 0 1");
}

/* Enters a new network namespace, with the two settings that Docker changes. It takes the groups that may ping. */
static int new_network(char **args) {
    return unshare(CLONE_NEWNET) || raise_loopback() || write_text("/proc/sys/net/ipv4/ping_group_range", args[0]) ||
           write_text("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
}

/* Enters a new network namespace, in which not even the loopback is up. */
static int new_bare_network(char **unused) {
    (void)unused;
    return unshare(CLONE_NEWNET);
}

static const struct step steps[] = {
    {"hold", 0, hold},           {"write", 2, write_step},         {"enter-users", 1, enter_users},
    {"enter-pids", 1, enter_pids}, {"private-mounts", 0, private_mounts}, {"reopen", 2, reopen},
    {"drop-groups", 0, drop_groups}, {"become-root", 0, become_root}, {"mount", 3, mount_new},
    {"enter-network", 1, enter_network}, {"netlink", 2, send_netlink},
    {"mkdir", 3, make_folder},   {"attach", 2, attach},
    {"create", 2, create_file},  {"open-to-read", 2, open_to_read}, {"open-new", 2, open_new},
    {"new-user", 0, new_user},   {"new-network", 1, new_network}, {"devices", 2, make_devices},
    {"limit-processes", 1, limit_processes}, {"new-bare-network", 0, new_bare_network}, {"wait", 0, wait_for_host},
    {"bind-beneath", 3, bind_beneath}, {"tmpfs", 3, mount_tmpfs}, {"enter-mounts", 1, enter_mounts},
    {"find-fds", 1, find_fds},   {"place", 2, place_mount},        {"read-only", 1, read_only},
    {"new-users", 1, new_users}, {"graft", 4, graft},             {"exec", 1, execute},
    {NULL, 0, NULL},
};

int main(int argc, char **argv) {
    signal(SIGCHLD, SIG_DFL);
    return run_steps("launcher", steps, argc, argv);
}
