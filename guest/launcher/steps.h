/* Runs a list of named steps, for the launcher and guest/boot. It also has the steps that they share. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

struct step {
    const char *name;
    int arguments;           /* how many words it takes */
    int (*run)(char **args); /* returns 0, or anything else with errno set */
};

static int write_text(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd < 0 || write(fd, text, strlen(text)) < 0 ? -1 : close(fd);
}

static int write_step(char **args) { return write_text(args[0], args[1]); }

/* A folder that is there already, on a disk that is used again, is left as it is. */
static int make_folder(char **args) {
    uid_t owner = (uid_t)atoi(args[2]);
    if (mkdir(args[0], (mode_t)strtol(args[1], NULL, 8))) return errno != EEXIST;
    return owner && chown(args[0], owner, owner);
}

/* create PATH LINE */
static int create_file(char **args) {
    int fd = open(args[0], O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    return fd < 0 || dprintf(fd, "%s\n", args[1]) < 0 || close(fd);
}

/* Both steps take the number that the descriptor is to have, and a path. */
static int open_numbered(char **args, int flags) {
    int fd = open(args[1], flags, 0444), wanted = atoi(args[0]);
    return fd < 0 || (fd != wanted && (dup2(fd, wanted) < 0 || close(fd)));
}

static int open_to_read(char **args) { return open_numbered(args, O_RDONLY); }

static int open_new(char **args) { return open_numbered(args, O_WRONLY | O_CREAT | O_EXCL); }

static int raise_loopback(void) {
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP};
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    return fd < 0 || ioctl(fd, SIOCSIFFLAGS, &request) || close(fd);
}

static int execute(char **args) { return execv(args[0], args); }

/* Returns an exit code, unless a step runs another program. It prints a failure. */
static int run_steps(const char *program, const struct step *steps, int argc, char **argv) {
    umask(0);
    for (int i = 1; i < argc;) {
        const struct step *step = steps;
        while (step->name && strcmp(step->name, argv[i])) step++;
        errno = EINVAL;
        if (!step->name || i + step->arguments >= argc || step->run(argv + i + 1)) {
            const char *cause = strerror(errno);
            fprintf(stderr, "%s:", program);
            for (int j = i; j <= i + step->arguments && j < argc; j++) fprintf(stderr, " %s", argv[j]);
            fprintf(stderr, ": %s\n", cause);
            return 1;
        }
        i += 1 + step->arguments;
    }
    return 0;
}
