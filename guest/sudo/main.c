/* Decides which half of sudo this process is, and what it has been asked for. sudo.h has the overview. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sudo.h"

static int list_rights(const struct options *options) {
    struct command command;
    if (!*options->command)
        return printf("User %s may run the following commands on sandroom:\n    (ALL : ALL) NOPASSWD: ALL\n",
                      find_caller().pw_name) < 0;
    plan_command(options, &command);
    environ = command.envp;
    char *found = find_program(*options->command, getenv("PATH"));
    if (!found) die("%s: command not found", *options->command);
    *options->command = found;
    return puts(joined(options->command)) < 0;
}

static void continue_in_background(void) {
    pid_t child = fork();
    if (child < 0) die("cannot fork: %s", strerror(errno));
    if (child) _exit(0);
    setpgid(0, 0);
}

/* Otherwise the connection could get the number of a standard stream, and an error be written to it. */
static void fill_standard_streams(void) {
    for (int fd = 0; fd < 3; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) exit(1);
}

int main(int argc, char **argv) {
    struct options options = {0};
    struct command command;
    if (argc == 2 && !strcmp(argv[1], MONITOR_OPTION)) return run_monitor();
    fill_standard_streams();
    parse_options(argc, argv, &options);
    bool runs = *options.command || options.is_login || options.is_shell;
    if (!(runs || options.lists || options.validates)) return 0; /* -k, and there is no password to forget */
    int connection = geteuid() ? connect_to_monitor() : -1;
    if (options.lists) return list_rights(&options);
    if (options.validates) return 0;
    plan_command(&options, &command);
    if (options.in_background) continue_in_background();
    if (connection < 0) become_command(&command);
    run_through_monitor(connection, &command, options.in_background);
}
