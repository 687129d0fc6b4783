// Gas and the memory cap. Both live in WebAssembly globals, which no write to memory can reach,
// so they hold even if the engine is corrupted or a snapshot is forged.
#include "shim.h"

__asm__(".globaltype fuel, i32\n.globl fuel\nfuel:\n"
        ".globaltype page_limit, i32\npage_limit:\n");

#define GET(global, into) __asm__ volatile("global.get " #global "\nlocal.set %0" : "=r"(into))
#define SET(global, value) __asm__ volatile("local.get %0\nglobal.set " #global ::"r"(value))

__attribute__((import_module("sandroom"), import_name("host"))) void host(void);

// The other variables that a cell writes follow this one. Aligned, they all share one page.
alignas(4096) volatile struct mailbox mailbox = {.build = "the build puts its own id here."};

EXPORT(mailbox) volatile struct mailbox *mailbox_address(void) { return &mailbox; }

void meter_begin(void) {
    SET(fuel, mailbox.fuel);
    SET(page_limit, mailbox.pages);
}

void meter_end(void) {
    int32_t left;
    GET(fuel, left);
    mailbox.fuel = left;
}

EXPORT(call_host) __attribute__((noinline)) void call_host(int kind) {
    meter_end();
    mailbox.kind = kind;
    mailbox.stop = TRAP;  // unless the host says otherwise
    host();
    if (mailbox.stop == TRAP) __builtin_trap();
    SET(fuel, mailbox.fuel);
    if (mailbox.stop == UNWIND) unwind();
}

// The build puts a call to this wherever the fuel can run out.
EXPORT(refuel) void refuel(void) { call_host(WANTS_FUEL); }

uint32_t memory_limit(void) {
    uint32_t pages;
    GET(page_limit, pages);
    return pages << 16;
}

// The module's only memory.grow, which the build checks.
__attribute__((noinline)) void grow_memory(uint32_t least, uint32_t wanted) {
    uint32_t limit, have = __builtin_wasm_memory_size(0);
    GET(page_limit, limit);
    uint32_t spare = limit > have ? limit - have : 0;
    uint32_t pages = wanted < spare / 2 ? wanted : spare / 2;
    if (pages < least) pages = least;
    if (pages > spare || __builtin_wasm_memory_grow(0, pages) == (size_t)-1) {
        call_host(OUT_OF_MEMORY);
        __builtin_trap();
    }
    if (pages < wanted && context) collect_soon(context);  // near the limit, cycles must not wait
}
