/* Copies what a room has changed into a layer: a folder in the form that overlayfs takes.
 *
 * Two file calls do that. `layer` prints a listing, wherever the room's upper folder can be read.
 * `store-layer` writes a listing out as a folder, always in the packer's container, since a room
 * with a kernel of its own can forge one. sandroom/rooms/snapshots/packer.py starts both.
 *
 * A listing is a `struct listing`, the entries of the root, and an end. An entry is a
 * `struct record`, its name, and then by its type:
 *   a symlink        its target, of `size` bytes
 *   a regular file   its attributes, and then its extents
 *   a folder         its attributes, its entries, and an end, which is a record with a mode of 0
 *   a hard link, a FIFO or a whiteout (a character device) has nothing more
 * An attribute is a `struct pair` of two sizes, a name and a value. An extent is a pair of an offset
 * and a size, and the bytes. Each of those lists ends with a pair of zeros. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MAX_ENTRIES = 1000000, MAX_PATH = 4000, MAX_ATTRIBUTE = 64 << 10, BLOCK = 4096 };
#define OPAQUE_ATTRIBUTE "user.overlay.opaque"
#define CAPABILITY_ATTRIBUTE "security.capability"

struct listing {
    uint32_t is_whole; /* it has all of the room's changes, not only those since the last listing */
    uint32_t watches;  /* the inotify watches that it took */
};

enum record_flag { OPAQUE = 1, HAS_LINKS = 2 };
struct record {
    uint32_t mode, uid, gid, flags;
    uint32_t name_size;
    uint32_t link; /* for a hard link: the place of its file among those with HAS_LINKS, from 1 */
    int64_t seconds, nanoseconds;
    uint64_t size;
};

struct pair {
    uint64_t first, second;
};

/* What the index remembers of an entry, to tell whether it has changed. */
struct facts {
    struct {
        uint32_t mode, uid, gid, links;
        int64_t seconds, nanoseconds;
        uint64_t size;
    } stored; /* a change to any of these needs a new copy */
    struct {
        uint64_t inode;
        int64_t seconds, nanoseconds;
    } stamp;           /* with the ctime. A change here is a reason to compare the checksum. */
    uint64_t checksum; /* of the contents and the attributes */
    uint32_t children;
    int32_t watch; /* a folder's inotify watch, or 0 */
    bool is_opaque;
    bool is_unsettled; /* it could change again and keep its stamp */
};

struct node {
    struct facts facts;
    char *name;
    struct node *children;  /* sorted by name */
    const struct node *old; /* for a folder: the last listing's, unless this one is copied anew */
    struct node *twin;      /* the next hard link to the same file, in a ring */
    uint64_t device, weight;
    uint32_t link; /* as in a record, once the file has been printed */
    int source;
    bool is_changed;
};

/* layer.c */
struct options {
    int *sources; /* folders in overlay form, topmost first */
    int source_count;
    int usr;     /* the source that is the upper folder of /usr, or -1 */
    int index;   /* a file that lasts from one listing to the next, or -1 */
    int watcher; /* an inotify instance that does too, or -1 */
    uint32_t max_watches;
    const char *lower;         /* in a guest, the folder below the room's overlay */
    const char *since, *token; /* the names of the last listing that was stored, and of this one */
    char **words;
};
extern struct options options;
extern char layer_path[]; /* the entry at hand, such as "./etc/hosts" */
/* Appends a name to layer_path. Returns the place at which to cut it off again. */
char *enter(const char *name);
/* Prints layer_path to stderr, and exits with the errno. */
_Noreturn void fail(int error);
/* Returns zeros that are never freed, which for thousands of entries is far quicker than malloc. */
void *allocate(size_t size);
void *resize(void *memory, size_t size);
bool is_reserved(const char *top_name);
bool is_carried(const char *attribute);
int list_layer(char **words);

/* layer_scan.c */
int open_entry(int source, uint32_t mode);
void scan(struct node *root);

/* layer_compare.c */
const struct node *find_child(const struct node *folder, const char *name);
/* `old` may be NULL. Returns false if the difference cannot be a layer. */
bool compare(struct node *root, const struct node *old);

/* layer_index.c */
struct index {
    bool has_all_events; /* this is the first byte, which whoever drops events clears */
    char token[39];
    uint64_t stored_weight; /* of the last whole listing, and of all since */
};
/* Returns the root of the last listing, or NULL if that is not the one that `since` names. */
struct node *take_index(struct index *index);
void save_index(const struct index *index, const struct node *root);
/* roomd keeps a guest's index and watcher. This gives a copy of each descriptor, or -1. */
void open_guest_index(int fds[2]);
void bound_guest_events(void);

/* layer_writes.c */
extern uint32_t watches;
void start_watching(bool has_all_events);
int32_t watch_folder(void);
/* Returns what may have happened to an entry of the folder since the last listing, as an inotify mask. */
uint32_t events_of(const struct node *folder, const char *name);
bool is_unsettled(const struct node *entry, int fd);
void write_back(struct node *entry, int fd);

/* layer_print.c */
/* Returns the checksum. */
uint64_t read_contents(const struct node *entry, int fd);
void print_listing(struct node *root, bool is_whole);

/* layer_store.c */
int store_layer(const char *folder, const char *limits, bool owners);
