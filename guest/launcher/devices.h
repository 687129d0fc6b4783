/* The step that makes a container's /dev, with the same entries as bubblewrap's --dev. */
#pragma once
#include <sys/mount.h>

#include "steps.h"

/* Both work in the current folder. */
static int bind_devices(void) {
    static const char *const paths[] = {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"};
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        const char *name = paths[i] + strlen("/dev/");
        if (mknod(name, S_IFREG | 0444, 0) || mount(paths[i], name, NULL, MS_BIND, NULL)) return -1;
    }
    return 0;
}

static int make_device_links(void) {
    return symlink("/proc/self/fd/0", "stdin") || symlink("/proc/self/fd/1", "stdout") ||
           symlink("/proc/self/fd/2", "stderr") || symlink("/proc/self/fd", "fd") || symlink("/proc/kcore", "core") ||
           symlink("pts/ptmx", "ptmx");
}

/* devices FOLDER SHM makes the read-only FOLDER, in which the folder SHM appears as shm. */
static int make_devices(char **args) {
    const unsigned long flags = MS_NOSUID | MS_NODEV;
    if (mkdir(args[0], 0755) || mount("tmpfs", args[0], "tmpfs", flags, "mode=755") || chdir(args[0])) return -1;
    if (bind_devices() || make_device_links() || mkdir("pts", 0755) || mkdir("shm", 0755)) return -1;
    if (mount("devpts", "pts", "devpts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666,mode=620")) return -1;
    if (mount(args[1], "shm", NULL, MS_BIND, NULL)) return -1;
    return mount(NULL, ".", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | flags, NULL) || chdir("/");
}
