/* Reads sudo's command line. The options about passwords are accepted, since none is ever asked for. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sudo.h"

enum { PRESERVE_ENV = 256 };
static const char usage[] = "usage: sudo -h | -K | -k | -V | -v\n"
                            "usage: sudo -l [command [arg ...]]\n"
                            "usage: sudo [-ABbEHkNnPS] [-D directory] [-g group] [-p prompt] [-u user]\n"
                            "            [--preserve-env=list] [VAR=value] [-i | -s] [command [arg ...]]\n";
static const struct option long_options[] = {
    {"askpass", no_argument, NULL, 'A'},
    {"background", no_argument, NULL, 'b'},
    {"bell", no_argument, NULL, 'B'},
    {"chdir", required_argument, NULL, 'D'},
    {"group", required_argument, NULL, 'g'},
    {"help", no_argument, NULL, 'h'},
    {"list", no_argument, NULL, 'l'},
    {"login", no_argument, NULL, 'i'},
    {"no-update", no_argument, NULL, 'N'},
    {"non-interactive", no_argument, NULL, 'n'},
    {"preserve-env", optional_argument, NULL, PRESERVE_ENV},
    {"preserve-groups", no_argument, NULL, 'P'},
    {"prompt", required_argument, NULL, 'p'},
    {"remove-timestamp", no_argument, NULL, 'K'},
    {"reset-timestamp", no_argument, NULL, 'k'},
    {"set-home", no_argument, NULL, 'H'},
    {"shell", no_argument, NULL, 's'},
    {"stdin", no_argument, NULL, 'S'},
    {"user", required_argument, NULL, 'u'},
    {"validate", no_argument, NULL, 'v'},
    {"version", no_argument, NULL, 'V'},
    {0},
};

static _Noreturn void refuse(const char *cause) {
    fprintf(stderr, "sudo: %s\n%s", cause, usage);
    exit(1);
}

static void preserve(struct options *options, const char *names) {
    if (!names) options->keeps_environment = true;
    else if (strchr(names, '=')) refuse(text("invalid environment variable name: %s", names));
    else
        for (char *name = strtok(text("%s", names), ","); name; name = strtok(NULL, ","))
            append(&options->preserved, name);
}

/* `word` is the argument that the option is in. */
static void apply(struct options *options, int letter, const char *word) {
    switch (letter) {
    case 'b': options->in_background = true; break;
    case 'D': options->folder = optarg; break;
    case 'E': options->keeps_environment = true; break;
    case 'g': options->group = optarg; break;
    case 'H': options->sets_home = true; break;
    case 'i': options->is_login = true; break;
    case 'K':
    case 'k': options->resets = true; break;
    case 'l': options->lists = true; break;
    case 'P': options->keeps_groups = true; break;
    case 's': options->is_shell = true; break;
    case 'u': options->user = optarg; break;
    case 'v': options->validates = true; break;
    case PRESERVE_ENV: preserve(options, optarg); break;
    case 'h': exit(fputs(usage, stdout) < 0);
    case 'V': exit(puts("Sudo version 1.9 (Sandroom's own, which asks for no password and reads no sudoers)") < 0);
    case ':': refuse(text("%s needs a value", word));
    case '?': refuse(word[1] == '-' ? text("unknown option %s", word) : text("unknown option -%c", optopt));
    }
}

static bool is_assignment(const char *word) { return *word != '/' && *word != '=' && strchr(word, '='); }

void parse_options(int argc, char **argv, struct options *options) {
    opterr = 0;
    /* Options and assignments may come in any order, up to the command or "--". */
    while (optind < argc) {
        char *word = argv[optind];
        int letter = getopt_long(argc, argv, "+:ABbD:Eg:HhiKklNnPp:Ssu:Vv", long_options, NULL);
        if (letter != -1) apply(options, letter, word);
        else if (is_assignment(word)) append(&options->assignments, argv[optind++]);
        else break;
    }
    options->command = argv + optind;
    if (options->is_login && options->is_shell) refuse("you may not specify both the -i and -s options");
    if (options->is_login && options->keeps_environment) refuse("you may not specify both the -i and -E options");
    if (options->validates && *options->command) refuse("-v takes no command");
    bool needs_command = !(options->is_login || options->is_shell || options->lists || options->validates);
    if (needs_command && !options->resets && !*options->command) refuse("there is no command");
}
