/* Marks the entries that differ from the last listing's, and joins the hard links to each file. */
#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include "layer.h"
#include "roomd.h"
#include "sudo.h"

static struct node **linked;
static size_t linked_count;
static bool needs_whole;

static int by_name(const void *name, const void *entry) { return strcmp(name, ((const struct node *)entry)->name); }

const struct node *find_child(const struct node *folder, const char *name) {
    if (!folder || !folder->children) return NULL;
    return bsearch(name, folder->children, folder->facts.children, sizeof *folder, by_name);
}

static uint32_t crc32_of(int fd) {
    uint32_t table[256], crc = ~0u;
    unsigned char chunk[BLOCK];
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xEDB88320 : 0);
    }
    for (ssize_t size; (size = read(fd, chunk, sizeof chunk)) > 0;)
        for (ssize_t i = 0; i < size; i++) crc = crc >> 8 ^ table[(crc ^ chunk[i]) & 255];
    return ~crc;
}

static bool is_link_to_sudo(const struct node *entry) {
    if (!S_ISLNK(entry->facts.stored.mode) || strcmp(entry->name, "sudo")) return false;
    int fd = open_entry(entry->source, S_IFLNK);
    bool is_match = is_sudo_link(fd, "");
    close(fd);
    return is_match;
}

/* Whether it is a file that Sandroom put there, such as the proxy's certificate. */
static bool is_injected(const struct node *entry) {
    unsigned long long size;
    unsigned crc;
    bool is_match = false;
    if (is_link_to_sudo(entry)) return true;
    if (!S_ISREG(entry->facts.stored.mode) || strncmp(layer_path, "./etc/", 6)) return false;
    for (char **word = options.words; *word && !is_match; word++) {
        if (sscanf(*word, "omit=%llu:%u", &size, &crc) != 2 || size != entry->facts.stored.size) continue;
        int fd = open_entry(entry->source, S_IFREG);
        is_match = crc32_of(fd) == crc;
        close(fd);
    }
    return is_match;
}

/* Reading a guest overlay's own attributes takes a capability that no room has. But a folder is opaque
 * if the room cannot see something that only the lower folder has. Returns whether any of that shows. */
static bool infer_opaque(struct node *folder) {
    static char lower[2 * PATH_MAX];
    struct stat root, seen;
    snprintf(lower, sizeof lower, "%s/%s", options.lower, layer_path);
    if (lstat(lower, &seen) || !S_ISDIR(seen.st_mode)) return false;
    /* What a mount covers has not been deleted. */
    if (lstat("/", &root) || lstat(layer_path, &seen) || seen.st_dev != root.st_dev) return false;
    DIR *listing = opendir(lower);
    for (struct dirent *found; listing && (found = readdir(listing));) {
        if (!strcmp(found->d_name, ".") || !strcmp(found->d_name, "..") || find_child(folder, found->d_name)) continue;
        snprintf(lower, sizeof lower, "%s/%s", layer_path, found->d_name);
        folder->facts.is_opaque = lstat(lower, &seen) && errno == ENOENT;
        break;
    }
    if (listing) closedir(listing);
    return !folder->facts.is_opaque;
}

/* An entry that has not changed takes over what the index knew of it. */
static bool has_changed(struct node *entry, const struct node *old, uint32_t events) {
    struct facts *facts = &entry->facts;
    if (!old || memcmp(&facts->stored, &old->facts.stored, sizeof facts->stored)) return true;
    if (S_ISCHR(facts->stored.mode)) return false;
    bool has_new_stamp = memcmp(&facts->stamp, &old->facts.stamp, sizeof facts->stamp);
    if (has_new_stamp && facts->stored.links > 1) return true; /* it may have other names now */
    bool is_suspect = has_new_stamp || old->facts.is_unsettled || events & (IN_CLOSE_WRITE | IN_ATTRIB);
    facts->checksum = old->facts.checksum;
    if (!is_suspect && !(events && S_ISREG(facts->stored.mode))) return false;
    int fd = open_entry(entry->source, facts->stored.mode);
    facts->is_unsettled = is_unsettled(entry, fd);
    bool differs = (is_suspect || facts->is_unsettled) && read_contents(entry, fd) != old->facts.checksum;
    if (!differs && facts->is_unsettled) write_back(entry, fd);
    close(fd);
    return differs;
}

static void compare_folder(struct node *folder, const struct node *old_folder, bool shows_lower) {
    if (shows_lower && layer_path[1]) shows_lower = infer_opaque(folder);
    /* A folder that has become opaque is copied anew, with all that is in it. */
    if (old_folder && folder->facts.is_opaque && !old_folder->facts.is_opaque) old_folder = NULL;
    folder->old = old_folder;
    folder->facts.watch = watch_folder();
    uint32_t kept = 0, still_there = 0;
    for (uint32_t i = 0; i < folder->facts.children; i++) {
        struct node entry = folder->children[i];
        const struct node *old = find_child(old_folder, entry.name);
        char *cut = enter(entry.name);
        entry.is_changed = has_changed(&entry, old, events_of(folder, entry.name));
        bool is_unused_usr = entry.source == options.usr && !strcmp(layer_path, "./usr") && !entry.facts.children && !old;
        if (is_unused_usr || (entry.is_changed && is_injected(&entry))) {
            needs_whole |= old != NULL; /* no layer can bring back the file of a lower one */
        } else {
            if (S_ISDIR(entry.facts.stored.mode))
                compare_folder(&entry, old && S_ISDIR(old->facts.stored.mode) ? old : NULL, shows_lower);
            still_there += old != NULL;
            folder->children[kept++] = entry;
        }
        *cut = 0;
    }
    folder->facts.children = kept;
    folder->is_changed |= !old_folder || still_there < old_folder->facts.children;
    for (struct node *entry = folder->children; entry < folder->children + kept; entry++) {
        if (entry->facts.stored.links < 2) continue;
        if (!(linked_count & (linked_count - 1))) linked = resize(linked, (2 * linked_count + 1) * sizeof *linked);
        linked[linked_count++] = entry;
    }
}

static int by_inode(const void *first, const void *second) {
    const struct node *a = *(struct node *const *)first, *b = *(struct node *const *)second;
    if (a->device != b->device) return a->device < b->device ? -1 : 1;
    return (a->facts.stamp.inode > b->facts.stamp.inode) - (a->facts.stamp.inode < b->facts.stamp.inode);
}

/* No link can cross layers, so if one name of a file goes into the layer, all do. */
static void join_links(void) {
    if (linked) qsort(linked, linked_count, sizeof *linked, by_inode);
    for (size_t first = 0, end; first < linked_count; first = end) {
        bool is_changed = false;
        for (end = first; end < linked_count && !by_inode(linked + first, linked + end); end++)
            is_changed |= linked[end]->is_changed;
        for (size_t i = first; i < end && end - first > 1; i++) {
            linked[i]->twin = linked[i + 1 < end ? i + 1 : first];
            linked[i]->is_changed = is_changed;
        }
    }
}

bool compare(struct node *root, const struct node *old) {
    compare_folder(root, old, options.lower);
    join_links();
    return !needs_whole;
}
