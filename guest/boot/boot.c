/* The first process on a room's own kernel. It runs the steps in its arguments, or else in /steps,
 * and then becomes roomd. sandroom/walls/jail/steps.py chooses them. A failed step is fatal.
 * In the jail around that kernel, the same program starts the monitor and serves a VM's files. */
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/membarrier.h>
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>

#include "../launcher/mounts.h"
#include "../launcher/network.h"
#include "../launcher/steps.h"
#include "share.h"

static int mount_new(char **args) { return mount(args[0], args[1], args[0], MS_NOSUID, args[2]); }

static int bind_path(char **args) {
    struct stat info;
    return stat(args[0], &info) || make_missing_path(args[1], S_ISDIR(info.st_mode)) ||
           mount(args[0], args[1], NULL, MS_BIND, NULL);
}

static int read_only(char **args) {
    return mount(NULL, args[0], NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID, NULL);
}

/* graft ro|rw SOURCE ROOT TARGET shows SOURCE at TARGET in ROOT, as the launcher's step does.
 *
 * gVisor has no openat2, so this enters ROOT for a moment, where a symlink leads where it would in the room. */
static int graft(char **args) {
    char link[32], resolved[PATH_MAX];
    struct stat source;
    int outer = open("/", O_PATH), root = open(args[2], O_PATH);
    if (outer < 0 || root < 0 || stat(args[1], &source) || chroot(args[2])) return -1;
    int target = make_missing_path(args[3], S_ISDIR(source.st_mode)) ? -1 : open(args[3], O_PATH);
    if (target < 0 || fchdir(outer) || chroot(".")) return -1;
    snprintf(link, sizeof link, "/proc/self/fd/%d", target);
    if (check_mount_point(root, target, args[3]) || path_of(target, resolved)) return -1;
    if (mount(args[1], link, NULL, MS_BIND, NULL)) return -1;
    return (strcmp(args[0], "rw") && read_only((char *[]){resolved})) || close(target) || close(root) || close(outer);
}

static int make_device(char **args) { return mknod(args[0], S_IFCHR | 0666, makedev(atoi(args[1]), atoi(args[2]))); }

static int make_link(char **args) { return symlink(args[0], args[1]); }

static int load_module(char **args) {
    int fd = open(args[0], O_RDONLY);
    return fd < 0 || syscall(SYS_finit_module, fd, "", 0) || close(fd) || unlink(args[0]);
}

/* Opens a path as the given descriptor. A virtio port appears only a moment after its driver has loaded. */
static int open_as(char **args) {
    int fd, retries = 5000;
    while ((fd = open(args[1], O_RDWR)) < 0 && retries--) usleep(2000);
    return fd < 0 || dup2(fd, atoi(args[0])) < 0 || close(fd);
}

static int start_loopback(char **args) { return raise_loopback() || sethostname(args[0], strlen(args[0])); }

/* Replaces a table of iptables, which gVisor has in place of nftables. */
static int replace_table(char **args) {
    enum { IPT_SO_SET_REPLACE = 64 };
    int fd = socket(AF_INET, SOCK_RAW, IPPROTO_RAW);
    bool failed = fd < 0 || setsockopt(fd, IPPROTO_IP, IPT_SO_SET_REPLACE, args[0], (socklen_t)decode_hex(args[0]));
    strcpy(args[0], "..."); /* for the error message */
    return failed || close(fd);
}

/* Goes on as PID 1 of a new namespace, from which the rest of the VM cannot be seen. */
static int new_pids(char **unused) {
    (void)unused;
    pid_t child = unshare(CLONE_NEWPID) ? -1 : fork();
    if (child > 0) _exit(wait(NULL) < 0);
    return child;
}

static int bind_all(char **args) { return mount(args[0], args[1], NULL, MS_BIND | MS_REC, NULL); }

/* Two ways to replace the root of the mount namespace. An initramfs takes only the first, and gVisor the second. */
static int move_root(char **args) { return chdir(args[0]) || mount(".", "/", NULL, MS_MOVE, NULL) || chroot("."); }

static int pivot_root(char **args) { return syscall(SYS_pivot_root, args[0], args[1]) || chdir("/"); }

/* In gVisor, a process's cores are only what it is told, and the host still picks where it runs. */
static int show_cores(char **args) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int core = 0; core < atoi(args[0]); core++) CPU_SET(core, &cores);
    return sched_setaffinity(0, sizeof cores, &cores);
}

static int enter_root(char **args) { return chdir(args[0]) || chroot("."); }

/* On an account with one id, all files appear to be root's. This maps root to the room's user. */
static int become_user(char **args) {
    if (unshare(CLONE_NEWUSER)) return -1;
    if (!access("/proc/self/setgroups", F_OK) && write_text("/proc/self/setgroups", "deny")) return -1;
    return write_text("/proc/self/uid_map", args[0]) || write_text("/proc/self/gid_map", args[0]);
}

/* After the next exec, only the capabilities in this bit mask are left. */
static int keep_capabilities(char **args) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    for (int cap = 0; prctl(PR_CAPBSET_READ, cap) >= 0; cap++)
        if (!(atoll(args[0]) >> cap & 1) && prctl(PR_CAPBSET_DROP, cap)) return -1;
    if (syscall(SYS_capget, &header, sets)) return -1;
    /* A user other than root keeps only its ambient capabilities across an exec. */
    sets[0].inheritable = getuid() ? (unsigned)atoll(args[0]) : 0;
    sets[1].inheritable = 0;
    if (syscall(SYS_capset, &header, sets)) return -1;
    for (int cap = 0; cap < 32; cap++)
        if (sets[0].inheritable >> cap & 1 && prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, cap, 0, 0)) return -1;
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
}

/* With no new privileges, an exec does not give them back, even to root. */
static int drop_capabilities(char **unused) {
    (void)unused;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || syscall(SYS_capset, &header, (struct __user_cap_data_struct[2]){0});
}

/* Answers two of runsc's system calls. They share a filter, since each filter slows all of gVisor's own calls.
 *
 * fgetxattr would give EBADF for each symlink, and `ls -l` in the room would print that.
 * Each of runsc's processes would wait 10 ms or more to register for a membarrier that only its KVM platform uses.
 * Newer releases leave that out. It seems to succeed, since runsc would print an error. */
static int filter_runsc(char **unused) {
    (void)unused;
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fgetxattr, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EOPNOTSUPP),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter});
}

/* For gVisor, which has no setting for that. A filter cannot read clone3's flags. */
static int refuse_user_namespaces(char **unused) {
    (void)unused;
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_unshare, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_NEWUSER, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter});
}

/* Fails if any process still has the file open for writing after two seconds, which a lease shows. */
static int no_writers(char **args) {
    int fd = open(args[0], O_RDONLY | O_NONBLOCK), retries = 1000;
    while (fd >= 0 && fcntl(fd, F_SETLEASE, F_RDLCK) && errno == EAGAIN)
        if (!retries-- || usleep(2000)) return -1;
    return fd < 0 || close(fd);
}

static int allow_open_files(char **args) {
    rlim_t most = strtoul(args[0], NULL, 10);
    return setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most});
}

static const struct step steps[] = {
    {"mount", 3, mount_new},     {"mkdir", 3, make_folder},      {"bind", 2, bind_path},
    {"read-only", 1, read_only}, {"device", 3, make_device},     {"link", 2, make_link},
    {"write", 2, write_step},    {"module", 1, load_module},     {"open", 2, open_as},
    {"network", 1, start_loopback}, {"new-pids", 0, new_pids},   {"enter-root", 1, enter_root},
    {"become-user", 1, become_user}, {"keep-capabilities", 1, keep_capabilities},
    {"drop-capabilities", 0, drop_capabilities}, {"filter-runsc", 0, filter_runsc},
    {"no-writers", 1, no_writers}, {"create", 2, create_file},   {"open-to-read", 2, open_to_read},
    {"open-new", 2, open_new},   {"bind-all", 2, bind_all},      {"move-root", 1, move_root},
    {"pivot-root", 2, pivot_root}, {"show-cores", 1, show_cores},
    {"refuse-user-namespaces", 0, refuse_user_namespaces}, {"allow-open-files", 1, allow_open_files},
    {"netlink", 2, send_netlink}, {"iptables", 1, replace_table},
    {"find-fds", 1, find_fds},   {"place", 2, place_mount},     {"tmpfs", 3, mount_tmpfs},
    {"mount-share", 3, mount_share}, {"serve-share", 1, serve_share}, {"graft", 4, graft},
    {"exec", 1, execute},
    {NULL, 0, NULL},
};

int main(int argc, char **argv) {
    static char *words[1 << 16];
    FILE *listed = argc < 2 ? fopen("/steps", "r") : NULL;
    if (listed) {
        for (size_t size = 0; argc < 1 << 15 && getdelim(&words[argc], &size, 0, listed) > 0; size = 0) argc++;
        words[argc] = NULL;
        argv = words;
    }
    return run_steps("boot", steps, argc, argv);
}
