// What the parts of the isolate's guest share.
#pragma once

#include <stdint.h>

#include "quickjs.h"

#define EXPORT(name) __attribute__((export_name(#name)))

enum { WANTS_FUEL = 1, READS, WRITES, OUT_OF_MEMORY };  // mailbox.kind
enum { GO_ON, UNWIND, TRAP };                           // mailbox.stop

// The host's one import takes no arguments: both sides use this.
struct mailbox {
    int32_t kind;
    int32_t fuel;   // what is left, and then what the host grants
    int32_t stop;   // the host's answer
    uint32_t size;  // of the message at `data`, or of the one that waits to be read
    char *data;
    uint32_t pages;     // the most that the memory may grow to
    uint8_t build[32];  // names this build in snapshots
};

// meter.c
extern volatile struct mailbox mailbox;
void meter_begin(void);
void meter_end(void);
void call_host(int kind);
uint32_t memory_limit(void);
void grow_memory(uint32_t least, uint32_t wanted);

// heap.c
extern const JSMallocFunctions heap_functions;
size_t heap_spare(size_t live);
size_t heap_collection_interval(size_t live);
void heap_seal(void);

// shim.c
extern JSContext *context;
extern JSValue hooks;
extern bool unwinding;
void unwind(void);
JSValue receive_text(void);
JSValue exchange(JSValueConst message);

// natives.c
JSValue new_natives(void);

// engine.c
void interrupt_at_next_poll(JSContext *ctx);
void collect_soon(JSContext *ctx);
void forget_lexical(JSContext *ctx, JSValueConst name);
void forget_unfinished_modules(JSContext *ctx);
bool needs_loading_module(JSModuleDef *module);
void drop_jobs(JSContext *ctx);
