/* Parses seeded mutations of the frame on stdin, and prints how many were accepted and refused. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "wire.h"

int main(void) {
    char seed[256];
    size_t seed_size = fread(seed, 1, sizeof seed, stdin), accepted = 0, refused = 0, text = 0;
    srand(1);
    for (int round = 0; round < 300000; round++) {
        size_t size = rand() % 4 ? seed_size : (size_t)rand() % seed_size + 1;
        char *bytes = memcpy(malloc(size), seed, size); /* exact, so that an overrun is caught */
        for (int flips = rand() % 4; flips; flips--) bytes[(size_t)rand() % size] = (char)(rand() % 2 ? rand() : rand() % 4);
        struct frame frame;
        struct spawn spawn;
        if (parse_frame(bytes, size, &frame) > 0 && !parse_spawn(&frame, &spawn)) {
            text += strlen(spawn.cwd);
            for (char **word = spawn.argv; *word; word++) text += strlen(*word);
            for (char **word = spawn.envp; *word; word++) text += strlen(*word);
            free(spawn.argv);
            accepted++;
        } else {
            refused++;
        }
        free(bytes);
    }
    printf("%zu %zu\n", accepted, refused);
    return !text;
}
