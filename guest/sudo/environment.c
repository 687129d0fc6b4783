/* The command's variables. As with any sudo, most of the caller's are dropped unless it asks to keep them. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sudo.h"

static const char *const kept[] = {
    /* What sudo keeps by default. */
    "COLORS", "COLORTERM", "DISPLAY", "HOSTNAME", "LANG", "LANGUAGE", "LC_*", "LINGUAS", "LS_COLORS", "PS1", "PS2",
    "TERM", "TZ", "XAUTHORITY",
    /* The room's proxy and certificates. */
    "*_PROXY", "*_proxy", "*_CA_BUNDLE", "*_CAINFO", "SSL_CERT_*", "APT_CONFIG", "NODE_EXTRA_CA_CERTS", "NODE_OPTIONS",
    "JAVA_TOOL_OPTIONS",
    /* Its package registries. */
    "PIP_*", "UV_*", "NPM_CONFIG_*", "npm_config_*", "CARGO_REGISTR*", "GOPROXY", "GO*SUMDB", "GOFLAGS", "CONDARC",
    "MAVEN_ARGS", "MAVEN_OPTS", "DEBIAN_FRONTEND",
    /* What fits programs to its limits. */
    "*_THREADS", "PYTHONUNBUFFERED", NULL};
static const char *const system_folders[] = {"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin",
                                             "/sbin",           "/bin",           NULL};

static void put(char ***variables, char *assignment) {
    size_t size = strcspn(assignment, "=") + 1;
    for (char **each = *variables; each && *each; each++) {
        if (strncmp(*each, assignment, size)) continue;
        *each = assignment;
        return;
    }
    append(variables, assignment);
}

static bool is_kept(const char *assignment) {
    const char *name = text("%.*s", (int)strcspn(assignment, "="), assignment);
    for (const char *const *pattern = kept; *pattern; pattern++)
        if (!fnmatch(*pattern, name, 0)) return true;
    return false;
}

/* The caller's PATH stays, since the room's Python or an image's tools may be only there. */
static char *search_path(void) {
    char *path = getenv("PATH") ? getenv("PATH") : "";
    for (const char *const *folder = system_folders; *folder; folder++)
        if (!strstr(text(":%s:", path), text(":%s:", *folder))) path = text("%s%s%s", path, *path ? ":" : "", *folder);
    return path;
}

char **make_environment(const struct options *options, const struct passwd *caller, const struct passwd *target,
                        const char *command_line) {
    char **variables = NULL;
    bool keeps_all = options->keeps_environment;
    append(&variables, "TERM=unknown");
    append(&variables, text("HOME=%s", target->pw_dir));
    append(&variables, text("SHELL=%s", target->pw_shell));
    append(&variables, text("MAIL=/var/mail/%s", target->pw_name));
    for (char **each = environ; *each; each++)
        if (keeps_all || is_kept(*each)) put(&variables, *each);
    if (options->sets_home) put(&variables, text("HOME=%s", target->pw_dir));
    put(&variables, text("PATH=%s", search_path()));
    put(&variables, text("USER=%s", target->pw_name));
    put(&variables, text("LOGNAME=%s", target->pw_name));
    put(&variables, text("SUDO_COMMAND=%.4096s", command_line));
    put(&variables, text("SUDO_USER=%s", caller->pw_name));
    put(&variables, text("SUDO_HOME=%s", caller->pw_dir));
    put(&variables, text("SUDO_UID=%u", getuid()));
    put(&variables, text("SUDO_GID=%u", getgid()));
    for (char **name = options->preserved; name && *name; name++)
        if (getenv(*name)) put(&variables, text("%s=%s", *name, getenv(*name)));
    for (char **each = options->assignments; each && *each; each++) put(&variables, *each);
    return variables;
}
