/* Settings for every command of the room, which leave roomd itself alone. sandroom/walls/options.py lists them.
 *
 *   command:drop=MASK                     capabilities that no command can have
 *   command:group=NAME                    one more group, by name or id
 *   command:limit=RESOURCE:SOFT:HARD:NAME a resource limit, by its number; -1 is unlimited */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "child.h"

static unsigned long long dropped;
static const char *group_names[MAX_ADDED_GROUPS];
static int group_count;
static struct rlimit limits[RLIM_NLIMITS];
static bool has_limit[RLIM_NLIMITS];

static int add_limit(const char *text) {
    struct rlimit most;
    long long soft, hard;
    unsigned resource;
    char name[16];
    errno = EINVAL;
    if (sscanf(text, "%u:%lld:%lld:%15s", &resource, &soft, &hard, name) != 4 || getrlimit((int)resource, &most))
        return -1;
    struct rlimit wanted = {(rlim_t)soft, (rlim_t)hard};
    if (resource == RLIMIT_NPROC) { /* the room's own limit on processes holds beside this one */
        wanted.rlim_max = wanted.rlim_max < most.rlim_max ? wanted.rlim_max : most.rlim_max;
        wanted.rlim_cur = wanted.rlim_cur < most.rlim_max ? wanted.rlim_cur : most.rlim_max;
    }
    if (wanted.rlim_max > most.rlim_max) {
        fprintf(stderr, "roomd: ulimits.%s can be at most %llu in this room.\n", name, (unsigned long long)most.rlim_max);
        _exit(1);
    }
    limits[resource] = wanted;
    has_limit[resource] = true;
    return 0;
}

int add_command_option(const char *text) {
    if (!strncmp(text, "limit=", 6)) return add_limit(text + 6);
    if (strncmp(text, "group=", 6)) return sscanf(text, "drop=%llu", &dropped) != 1;
    if (group_count == MAX_ADDED_GROUPS) return -1;
    group_names[group_count++] = text + 6;
    return 0;
}

static long find_group(const char *name) {
    if (!name[strspn(name, "0123456789")]) return atol(name);
    long id = -1;
    FILE *table = open_table("/etc/group");
    for (struct group *group; table && id < 0 && (group = fgetgrent(table));)
        if (!strcmp(group->gr_name, name)) id = group->gr_gid;
    if (table) fclose(table);
    return id;
}

void add_option_groups(struct child *child) {
    if (group_count && !child->group_count) child->group_count = getgroups(MAX_SUPPLEMENTARY, child->groups);
    for (int i = 0; i < group_count && child->group_count >= 0; i++) {
        long id = find_group(group_names[i]);
        if (id >= 0) child->groups[child->group_count++] = (gid_t)id;
        else if (!(child->spawn->flags & BUILTIN)) child->group_count = -1;
    }
}

const char *apply_command_options(bool is_root) {
    for (int resource = 0; resource < RLIM_NLIMITS; resource++)
        if (has_limit[resource] && setrlimit(resource, &limits[resource])) return "ulimits";
    /* The exec that follows keeps only what is in the bounding set. */
    for (int capability = 0; is_root && capability < 64; capability++)
        if (dropped >> capability & 1 && prctl(PR_CAPBSET_DROP, capability)) return "cap_drop";
    return NULL;
}
