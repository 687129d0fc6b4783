/* The capabilities that roomd holds, and those that it lets its descendants have. */
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "roomd.h"

#define SETPCAP (1u << CAP_SETPCAP)
#define SYS_PTRACE (1u << CAP_SYS_PTRACE)
typedef struct __user_cap_data_struct capability_sets[2];
unsigned reserved_capabilities;

/* Reads or writes the calling thread's sets, with SYS_capget or SYS_capset. */
static int access_sets(long call, capability_sets sets) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    return (int)syscall(call, &header, sets);
}

/* Makes the capabilities that roomd holds the most that any descendant can have, apart from the reserved
 * ones and two more. CAP_SYS_PTRACE is only for tracer.c, and CAP_SETPCAP only for this step, unless the
 * room has a root, which CAP_SYS_CHROOT shows. */
int limit_capabilities(void) {
    capability_sets sets;
    if (access_sets(SYS_capget, sets)) return -1;
    bool has_root = sets[0].permitted & 1u << CAP_SYS_CHROOT;
    sets[0].permitted &= ~((has_root ? 0 : SETPCAP) | reserved_capabilities);
    sets[0].effective = sets[0].permitted;
    sets[0].inheritable = sets[1].inheritable = 0;
    for (int cap = 0; cap < 64; cap++) {
        bool is_kept = cap != CAP_SYS_PTRACE && sets[cap / 32].permitted & 1u << cap % 32;
        if (!is_kept && prctl(PR_CAPBSET_READ, cap) == 1 && prctl(PR_CAPBSET_DROP, cap)) return -1;
    }
    return access_sets(SYS_capset, sets);
}

/* Puts into effect, for this thread, those of its capabilities that are in the mask. */
int use_capabilities(unsigned long long mask) {
    capability_sets sets;
    if (access_sets(SYS_capget, sets)) return -1;
    for (int i = 0; i < 2; i++) sets[i].effective = sets[i].permitted & (unsigned)(mask >> 32 * i);
    return access_sets(SYS_capset, sets);
}

/* For a child that stays root. A change of user drops every capability by itself. */
int drop_ptrace_capability(void) {
    capability_sets sets;
    if (access_sets(SYS_capget, sets)) return -1;
    sets[0].permitted &= ~SYS_PTRACE;
    sets[0].effective &= ~SYS_PTRACE;
    return access_sets(SYS_capset, sets);
}
