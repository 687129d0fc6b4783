/* The room's sudo. No program in a room can gain privileges by being run, so it has two halves.
 *
 * The client runs as the caller. It reads the options, works out the command, and connects to roomd.
 * roomd, if the room has sudo=True, starts this program again as root (guest/roomd/sudo.c). That is the
 * monitor, which starts the command with the caller's descriptors, and reports how it stops or ends.
 * A caller that is root already needs neither, and simply becomes the command. */
#pragma once
#include <pwd.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/types.h>

#include "../roomd/sudo.h"

struct options {
    const char *user, *group, *folder;
    bool in_background, keeps_environment, keeps_groups, sets_home, is_login, is_shell;
    bool lists, validates, resets;
    char **preserved;   /* the names from --preserve-env= */
    char **assignments; /* NAME=VALUE */
    char **command;     /* all three end with NULL */
};

struct command {
    uid_t uid;
    gid_t gid, *groups;
    int group_count;
    char *program, **argv, **envp;
    char *folder; /* empty for the caller's own */
    bool needs_folder;
};

/* What a command would have inherited from its caller, had it been a child. */
struct inheritance {
    mode_t umask;
    int niceness;
    sigset_t ignored, blocked;
    struct rlimit limits[RLIM_NLIMITS];
};

/* A descriptor, and the number that the command knows it by, or one of these. */
enum { WORKING_FOLDER = -1, TERMINAL = -2 };
struct descriptor {
    int fd, number;
};

struct request {
    struct command command;
    struct inheritance inheritance;
    struct descriptor *descriptors;
    int descriptor_count;
    bool in_foreground; /* of its terminal */
};

/* After the request, each side sends only ints. The monitor sends the command's process id, and then each
 * of its wait statuses. The client sends signal numbers, or this, which also continues the command. */
enum { TO_FOREGROUND = -1 };

/* support.c */
/* Prints "sudo: MESSAGE", and exits with 1. */
__attribute__((format(printf, 1, 2))) _Noreturn void die(const char *format, ...);
__attribute__((format(printf, 1, 2))) char *text(const char *format, ...);
void *resize(void *memory, size_t size);
size_t length_of(char **list);
/* Appends to a list that ends with NULL. A null pointer is the empty list. */
void append(char ***list, char *item);
/* Returns the words with a space between them. */
char *joined(char **words);

/* options.c */
void parse_options(int argc, char **argv, struct options *options);

/* environment.c */
char **make_environment(const struct options *options, const struct passwd *caller, const struct passwd *target,
                        const char *command_line);

/* command.c */
struct passwd find_caller(void);
void plan_command(const struct options *options, struct command *command);
/* Returns the file that a name stands for, or NULL. */
char *find_program(const char *name, const char *search_path);
_Noreturn void become_command(const struct command *command);

/* request.c. Each returns false if the other side has gone. */
bool send_int(int connection, int value);
bool receive_int(int connection, int *value);
bool send_request(int connection, struct request *request);
bool receive_request(int connection, struct request *request);

/* client.c */
int connect_to_monitor(void);
_Noreturn void run_through_monitor(int connection, const struct command *command, bool in_background);

/* terminal.c */
struct pollfd;
/* Returns the terminal for the command, or -1 if the caller has none. */
int open_terminal(void);
bool is_callers_terminal(int fd);
bool is_in_foreground(void);
/* Whether the command should have the keyboard from its start, and not only once it asks for it. */
bool is_interactive(void);
void want_keyboard(void);
bool has_keyboard(void);
void release_keyboard(void);
/* Whether the last input had the key that sends this signal. */
bool was_typed(int number);
void copy_window_size(void);
/* Fills two slots, and returns the timeout for poll. */
int watch_terminal(struct pollfd *slots);
/* Returns false if the caller's terminal has just hung up. */
bool relay_terminal(const struct pollfd *slots);
void drain_terminal(void);

/* monitor.c */
int run_monitor(void);
