/* Errors, strings and lists. The program is short-lived, so nothing is freed. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sudo.h"

_Noreturn void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("sudo: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(1);
}

char *text(const char *format, ...) {
    char *made;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&made, format, arguments) < 0) die("out of memory");
    va_end(arguments);
    return made;
}

void *resize(void *memory, size_t size) {
    if (!(memory = realloc(memory, size ? size : 1))) die("out of memory");
    return memory;
}

size_t length_of(char **list) {
    size_t length = 0;
    while (list && list[length]) length++;
    return length;
}

void append(char ***list, char *item) {
    size_t length = length_of(*list);
    *list = resize(*list, (length + 2) * sizeof item);
    (*list)[length] = item;
    (*list)[length + 1] = NULL;
}

char *joined(char **words) {
    size_t size = 1;
    for (char **word = words; *word; word++) size += strlen(*word) + 1;
    char *line = resize(NULL, size), *end = line;
    *end = 0;
    for (char **word = words; *word; word++) end = stpcpy(stpcpy(end, word == words ? "" : " "), *word);
    return line;
}
