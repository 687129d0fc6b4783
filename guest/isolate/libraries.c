// QuickJS's libraries. As system headers, they are spared the warnings that our own code gets.
#include "freestanding.h"

#include <dtoa.c>
#include <libregexp.c>
#include <libunicode.c>
