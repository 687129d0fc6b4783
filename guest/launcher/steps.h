/* Runs a list of named steps, for the launcher and guest/boot. It also has the steps that they share. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

static int execute(char **args) { return execv(args[0], args); }

/* Returns only on a failure, which it has printed. */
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
    return 1;
}
