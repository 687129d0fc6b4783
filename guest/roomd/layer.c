/* The file call `layer`, which prints what a room has changed. layer.h has the format.
 *
 * Its words, in which a FOLDER is a path or the number of a descriptor:
 *   source=FOLDER    an overlay's upper folder, or a layer. Several are merged, topmost first.
 *   usr=FOLDER       the upper folder of /usr, if that is an overlay of its own. It comes first.
 *   out=FD           where to print
 *   index=FD since=TOKEN token=TOKEN
 *                    lists only what has changed since the listing whose token was `since`
 *   watcher=FD watches=COUNT view=PATH
 *                    see layer_writes.c. The path leads from the last source to the room's root.
 *   lower=PATH       it runs in the room's own kernel, and this is what the overlay lies on
 *   omit=SIZE:CRC32  leaves out the files under /etc that have these contents */
#include "layer.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "roomd.h"

enum { SPARE_WEIGHT = 1 << 20 };
struct options options = {.usr = -1, .index = -1, .watcher = -1, .since = "", .token = ""};
char layer_path[PATH_MAX] = ".";

char *enter(const char *name) {
    char *end = layer_path + strlen(layer_path);
    if ((size_t)(end - layer_path) + strlen(name) > MAX_PATH + 1) fail(ENAMETOOLONG);
    strcpy(stpcpy(end, "/"), name);
    return end;
}

_Noreturn void fail(int error) {
    dprintf(2, "%s", layer_path[1] ? layer_path + 2 : "");
    _exit(error);
}

void *allocate(size_t size) {
    static char *next;
    static size_t left, step = 32 << 10;
    size += -size % sizeof(uint64_t);
    if (size > left) {
        if (step < 1 << 20) step *= 2;
        left = size > step ? size : step;
        next = mmap(NULL, left, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        if (next == MAP_FAILED) fail(ENOMEM);
    }
    left -= size;
    return (next += size) - size;
}

void *resize(void *memory, size_t size) {
    if (!(memory = realloc(memory, size ? size : 1))) fail(ENOMEM);
    return memory;
}

bool is_reserved(const char *top_name) {
    return !strcmp(top_name, ".sandroom") || !strcmp(top_name, "dev") || !strcmp(top_name, "proc") ||
           !strcmp(top_name, "sys");
}

/* Overlay's own attributes could redirect a layer's folders, so a room never gets to choose those. */
bool is_carried(const char *attribute) {
    if (!strcmp(attribute, CAPABILITY_ATTRIBUTE)) return true;
    return !strncmp(attribute, "user.", 5) && strncmp(attribute, "user.overlay.", 13);
}

/* In a paused room, a thread that is not running will stop before it does anything more. */
static int wait_until_paused(void) {
    int milliseconds_left = 5000;
    DIR *processes = list_processes();
    if (!processes) return errno;
    for (pid_t pid; (pid = next_id(processes));) {
        while (pid != getpid() && !all_threads_in(pid, "SIDTtZX")) {
            if (!milliseconds_left--) return EBUSY;
            usleep(1000);
        }
    }
    return 0;
}

static void add_source(const char *folder) {
    int fd = isdigit(*folder) ? atoi(folder) : open(folder, O_RDONLY | O_DIRECTORY);
    if (fd < 0) fail(errno);
    options.sources = resize(options.sources, (size_t)(options.source_count + 1) * sizeof fd);
    options.sources[options.source_count++] = fd;
}

static void apply_word(const char *word) {
    const char *value = strchrnul(word, '=');
    if (!*value++) fail(EINVAL);
#define IS(key) !strncmp(word, key "=", sizeof key)
    if (IS("usr")) options.usr = options.source_count;
    if (IS("usr") || IS("source")) add_source(value);
    if (IS("out") && dup2(atoi(value), 1) < 0) fail(errno);
    if (IS("index")) options.index = atoi(value);
    if (IS("since")) options.since = value;
    if (IS("token")) options.token = value;
    if (IS("watcher")) options.watcher = atoi(value);
    if (IS("watches")) options.max_watches = (uint32_t)atoi(value);
    if (IS("lower")) options.lower = value;
    if (IS("view") && (!options.source_count || fchdir(options.sources[options.source_count - 1]) || chdir(value)))
        fail(errno);
}

/* Sums the weights of all entries, and of the changed ones. A change counts for the folders above it too. */
static void weigh(struct node *folder, uint64_t *all, uint64_t *changed) {
    for (struct node *entry = folder->children; entry < folder->children + folder->facts.children; entry++) {
        weigh(entry, all, changed);
        *all += entry->weight;
        if (entry->is_changed) *changed += entry->weight;
        folder->is_changed |= entry->is_changed;
    }
}

int list_layer(char **words) {
    struct node root = {.facts.stored.mode = S_IFDIR};
    struct index index = {0};
    const struct node *old = NULL;
    for (options.words = words; *words; words++) apply_word(*words);
    if (!options.source_count) return EINVAL;
    int error = options.lower ? wait_until_paused() : 0;
    if (error) return error;
    if (options.index >= 0) {
        old = take_index(&index);
        start_watching(index.has_all_events);
    }
    scan(&root);
    bool is_whole = !compare(&root, old) || !old;

    /* A whole listing lets go of the room's earlier layers. That is worth its cost once over half of
     * what they hold is out of date, or when nearly everything has to be copied anyway. */
    uint64_t all = 0, changed = 0;
    weigh(&root, &all, &changed);
    is_whole |= root.is_changed && index.stored_weight + changed > 2 * all + SPARE_WEIGHT;
    is_whole |= index.stored_weight > SPARE_WEIGHT && all - changed < changed / 16;
    print_listing(&root, is_whole);
    if (options.index < 0) return 0;
    index.has_all_events = true;
    index.stored_weight = is_whole ? all : index.stored_weight + changed;
    snprintf(index.token, sizeof index.token, "%s", options.token);
    save_index(&index, &root);
    return 0;
}
