/* Frame parsing, free of I/O so that it can run under sanitizers. */
#include "wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

long parse_frame(char *bytes, size_t size, struct frame *frame) {
    if (size < HEADER_SIZE) return 0;
    memcpy(&frame->size, bytes, 4);
    memcpy(&frame->stream, bytes + 4, 4);
    frame->kind = (uint8_t)bytes[8];
    frame->argument = (uint8_t)bytes[9];
    frame->payload = bytes + HEADER_SIZE;
    if (frame->size > MAX_PAYLOAD) return -1;
    return size - HEADER_SIZE < frame->size ? 0 : HEADER_SIZE + (long)frame->size;
}

uint32_t frame_word(const struct frame *frame, size_t index) {
    uint32_t word = 0;
    if (index < frame->size / 4) memcpy(&word, frame->payload + index * 4, 4);
    return word;
}

static char *take_string(char **cursor, char *end) {
    char *start = *cursor, *nul = memchr(start, 0, (size_t)(end - start));
    if (!nul) return NULL;
    *cursor = nul + 1;
    return start;
}

/* Seven words (flags, uid, gid, rows, columns, argc, envc), then cwd, argv and envp as C strings,
 * and then any script. */
int parse_spawn(const struct frame *frame, struct spawn *spawn) {
    size_t argc = frame_word(frame, 5), envc = frame_word(frame, 6);
    if (frame->size < 28 || argc == 0 || argc + envc > frame->size) return EINVAL;
    char *cursor = frame->payload + 28, *end = frame->payload + frame->size;
    *spawn = (struct spawn){
        .flags = frame_word(frame, 0), .uid = frame_word(frame, 1), .gid = frame_word(frame, 2),
        .rows = frame_word(frame, 3), .columns = frame_word(frame, 4),
        .cwd = take_string(&cursor, end),
    };
    if (!spawn->cwd) return EINVAL;
    if (!(spawn->argv = calloc(argc + envc + 2, sizeof(char *)))) return ENOMEM;
    spawn->envp = spawn->argv + argc + 1;
    for (size_t i = 0; i < argc + envc + 1; i++) {
        if (i != argc && !(spawn->argv[i] = take_string(&cursor, end))) {
            free(spawn->argv);
            return EINVAL;
        }
    }
    spawn->script = cursor;
    spawn->script_size = (size_t)(end - cursor);
    return 0;
}
