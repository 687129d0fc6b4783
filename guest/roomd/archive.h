/* Whole trees in one call, for images that have no tar. Each returns 0 or an errno.
 *
 * An entry is "mode size mtime uid gid", its name and a link's target, each ended by NUL, and then
 * `size` bytes. A regular file with a target is a hard link to that earlier entry. */
#pragma once
#include <stdbool.h>

extern bool with_nanoseconds; /* as a sixth number */

/* Prints the tree at `path`, with `name` in the place of that path. */
int dump(const char *path, const char *name, bool follow);

/* Makes stdin's entries in `folder`, which ends in a slash. `forced` is "uid gid mode",
 * where -1 is the entry's own. Folders that exist stay as they are. A failed entry's name is printed. */
int fill(char *folder, const char *forced);
