/* A small archive format that moves a whole tree in one call, even in an image that has no tar.
 *
 * An entry is "mode size mtime uid gid", its name and a link's target, each ended by NUL, and then
 * `size` bytes. A sixth number may give the nanoseconds of the time.
 * A regular file with a target is a hard link to that earlier entry.
 * Each function returns 0 or an errno. */
#pragma once
#include <stdbool.h>

/* Prints the tree at `path`, with `name` in the place of that path. */
int write_archive(const char *path, const char *name, bool follow);

/* Extracts stdin into `folder`, which ends in a slash. `overrides` is "uid gid mode", where -1 keeps
 * the entry's own. Folders that exist stay as they are, unless a fourth number is 1. If it is 2, every folder,
 * "." too, also ends up with exactly its entry's mode and time. The name of an entry that fails is printed. */
int extract_archive(char *folder, const char *overrides);
