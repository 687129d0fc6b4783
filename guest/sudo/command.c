/* Works out what runs and as whom, and runs it. */
#include <ctype.h>
#include <errno.h>
#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../roomd/groups.h"
#include "sudo.h"

/* Returns the id in "#1000", or -1. */
static long numeric_id(const char *name) {
    char *end;
    if (*name != '#' || !isdigit(name[1])) return -1;
    long id = strtol(name + 1, &end, 10);
    return *end || id > LARGEST_ID ? -1 : id;
}

/* The C library reuses its entry. An id that has none gets a made-up one, since an image may have no users. */
static struct passwd copy_user(const struct passwd *found, uid_t uid) {
    struct passwd user = {.pw_uid = uid, .pw_gid = uid ? getgid() : 0, .pw_shell = ""};
    if (found) user = *found;
    user.pw_name = found ? text("%s", found->pw_name) : uid ? text("#%u", uid) : "root";
    user.pw_dir = found ? text("%s", found->pw_dir) : uid ? "/" : "/root";
    user.pw_shell = text("%s", *user.pw_shell ? user.pw_shell : "/bin/sh");
    return user;
}

struct passwd find_caller(void) { return copy_user(getpwuid(getuid()), getuid()); }

static struct passwd find_user(const char *name) {
    long id = numeric_id(name);
    struct passwd *found = id < 0 ? getpwnam(name) : getpwuid((uid_t)id);
    if (!found && id < 0 && strcmp(name, "root")) die("unknown user %s", name);
    return copy_user(found, id < 0 ? 0 : (uid_t)id);
}

static gid_t find_group(const char *name) {
    if (numeric_id(name) >= 0) return (gid_t)numeric_id(name);
    struct group *found = getgrnam(name);
    if (!found && strcmp(name, "root")) die("unknown group %s", name);
    return found ? found->gr_gid : 0;
}

static void choose_groups(const struct options *options, const struct passwd *target, struct command *command) {
    static gid_t groups[MAX_SUPPLEMENTARY + 1];
    int count = options->keeps_groups ? getgroups(MAX_SUPPLEMENTARY, groups)
                                      : list_groups(target->pw_uid, target->pw_gid, groups);
    if (count < 0) die("cannot list the groups: %s", strerror(errno));
    command->gid = options->group ? find_group(options->group) : target->pw_gid;
    if (command->gid != target->pw_gid) groups[count++] = command->gid;
    command->groups = groups;
    command->group_count = count;
}

/* As sudo does, this escapes all but the dollar sign, so that the shell expands variables. */
static char *for_shell(char **words) {
    size_t count = length_of(words);
    char **escaped = resize(NULL, (count + 1) * sizeof *escaped);
    for (size_t i = 0; i < count; i++) {
        char *end = escaped[i] = resize(NULL, 2 * strlen(words[i]) + 1);
        for (const char *letter = words[i]; *letter; *end++ = *letter++)
            if (!isalnum((unsigned char)*letter) && !strchr("_-$", *letter)) *end++ = '\\';
        *end = 0;
    }
    escaped[count] = NULL;
    return joined(escaped);
}

static void run_in_shell(const struct options *options, char *shell, struct command *command) {
    char *slash = strrchr(shell, '/');
    command->program = shell;
    command->argv = NULL;
    append(&command->argv, options->is_login ? text("-%s", slash ? slash + 1 : shell) : shell);
    if (!*options->command) return;
    /* With -c, bash reads the profile only if it is told to. */
    if (options->is_login && slash && !strcmp(slash, "/bash")) append(&command->argv, "--login");
    append(&command->argv, "-c");
    append(&command->argv, for_shell(options->command));
}

void plan_command(const struct options *options, struct command *command) {
    struct passwd caller = find_caller();
    struct passwd target = options->user ? find_user(options->user) : options->group ? caller : find_user("root");
    char *own_shell = getenv("SHELL") && *getenv("SHELL") ? getenv("SHELL") : caller.pw_shell;
    *command = (struct command){.uid = target.pw_uid, .program = *options->command, .argv = options->command};
    choose_groups(options, &target, command);
    if (options->is_login || options->is_shell)
        run_in_shell(options, options->is_login ? target.pw_shell : own_shell, command);
    command->needs_folder = options->folder;
    command->folder = text("%s", options->folder ? options->folder : options->is_login ? target.pw_dir : "");
    command->envp = make_environment(options, &caller, &target, joined(command->argv));
}

char *find_program(const char *name, const char *search_path) {
    struct stat info;
    char *folders = text("%s", strchr(name, '/') ? "" : search_path);
    for (char *folder; (folder = strsep(&folders, ":"));) {
        char *path = *folder ? text("%s/%s", folder, name) : text("%s", name);
        if (!stat(path, &info) && S_ISREG(info.st_mode) && info.st_mode & 0111) return path;
    }
    return NULL;
}

_Noreturn void become_command(const struct command *command) {
    if (setgroups((size_t)command->group_count, command->groups) || setgid(command->gid) || setuid(command->uid))
        die("cannot become user %u in group %u: %s", command->uid, command->gid, strerror(errno));
    if (*command->folder && chdir(command->folder)) {
        fprintf(stderr, "sudo: unable to change directory to %s: %s\n", command->folder, strerror(errno));
        if (command->needs_folder) exit(1);
    }
    umask(umask(0) | 022);
    environ = command->envp;
    execvp(command->program, command->argv);
    if (errno == ENOEXEC) { /* a script with no #! line */
        size_t size = (length_of(command->argv) + 1) * sizeof(char *);
        char **argv = resize(NULL, size + sizeof(char *));
        memcpy(argv + 1, command->argv, size);
        argv[0] = "sh";
        argv[1] = find_program(command->program, getenv("PATH"));
        if (argv[1]) execv("/bin/sh", argv);
    }
    if (errno == ENOENT) die("%s: command not found", command->program);
    die("unable to execute %s: %s", command->program, strerror(errno));
}
