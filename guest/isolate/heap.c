// The allocator. It packs new blocks densely, because an isolate costs the pages that it writes,
// and it merges free ones, so that memory stays flat. It never fails: the run is stopped instead.
#include <string.h>

#include "shim.h"

enum { FREE = 1, AFTER_FREE = 2, DEAD = 4, FLAGS = 7 };
enum { HEADER = 4, SMALLEST = 16, QUICK = 512, PAGE = 65536 };

// A free block also ends with its size. Headers sit at 4 modulo 8, which aligns what follows.
struct block {
    uint32_t header;
    struct block *next, *previous;
};

extern char __heap_base;
static char *top;                          // the first address that is in no block
static struct block *quick[QUICK / 8 + 1]; // by size; still marked as used, and so not merged
static struct block *bins[32];             // by the size's highest bit
static uint32_t filled_bins;
// Until the heap is sealed no block is used twice, and build/layout.py may say where each goes.
static bool sealed;
static char **plan, *planned_top;

static uint32_t size_of(const struct block *block) { return block->header & ~FLAGS; }
static struct block *at(const void *base, int32_t offset) { return (void *)((char *)base + offset); }
static int bin_for(uint32_t size) { return 31 - __builtin_clz(size); }

static uint32_t block_size(size_t wanted) {
    if (wanted >= INT32_MAX) grow_memory(UINT32_MAX, 0);
    return wanted < SMALLEST - HEADER ? SMALLEST : (wanted + HEADER + 7) & ~7;
}

static void take_from_bin(struct block *block) {
    int bin = bin_for(size_of(block));
    *(block->previous ? &block->previous->next : &bins[bin]) = block->next;
    if (block->next) block->next->previous = block->previous;
    if (!bins[bin]) filled_bins &= ~(1u << bin);
    block->header &= ~FREE;
    at(block, size_of(block))->header &= ~AFTER_FREE;
}

static void release(struct block *block) {
    uint32_t size = size_of(block);
    if (block->header & AFTER_FREE) {
        block = at(block, -at(block, -HEADER)->header);
        take_from_bin(block);
        size += size_of(block);
    }
    struct block *following = at(block, size);
    if ((char *)following == top) {
        top = (char *)block;
        return;
    }
    if (following->header & FREE) {
        take_from_bin(following);
        size += size_of(following);
    }
    int bin = bin_for(size);
    *block = (struct block){size | FREE, bins[bin], NULL};
    if (bins[bin]) bins[bin]->previous = block;
    bins[bin] = block;
    filled_bins |= 1u << bin;
    at(block, size - HEADER)->header = size;
    at(block, size)->header |= AFTER_FREE;
}

static bool merge_quick_blocks(void) {
    bool any = false;
    for (int i = 0; i <= QUICK / 8; i++)
        for (struct block *block; (block = quick[i]); any = true) {
            quick[i] = block->next;
            release(block);
        }
    return any;
}

static void *trim(struct block *block, uint32_t size) {
    uint32_t rest = size_of(block) - size;
    if (rest >= SMALLEST) {
        block->header -= rest;
        at(block, size)->header = rest;
        release(at(block, size));
    }
    return at(block, HEADER);
}

static uint32_t space_at_top(void) { return __builtin_wasm_memory_size(0) * PAGE - (uintptr_t)top; }

static void raise_top(uint32_t size) {
    if (size > space_at_top())
        grow_memory((size - space_at_top() - 1) / PAGE + 1, __builtin_wasm_memory_size(0) / 8);
    top += size;
}

static struct block *first_that_fits(uint32_t size) {
    struct block *block = bins[bin_for(size)];
    for (int tries = 8; block && tries--; block = block->next)
        if (size_of(block) >= size) return block;
    uint32_t larger = filled_bins & ~1u << bin_for(size);
    return larger ? bins[__builtin_ctz(larger)] : NULL;
}

__attribute__((noinline)) static void *carve(uint32_t size) {
    struct block *block = first_that_fits(size);
    if (!block && size > space_at_top() && merge_quick_blocks()) block = first_that_fits(size);
    if (block) {
        take_from_bin(block);
        return trim(block, size);
    }
    if (!plan || !(block = (struct block *)*plan++)) {
        block = (struct block *)top;
        raise_top(size);
    }
    block->header = size;
    return at(block, HEADER);
}

static void *allocate(void *, size_t wanted) {
    uint32_t size = block_size(wanted);
    struct block *block = size <= QUICK ? quick[size / 8] : NULL;
    if (!block) return carve(size);
    quick[size / 8] = block->next;
    return at(block, HEADER);
}

static void *allocate_zeroed(void *, size_t count, size_t size) {
    return memset(allocate(NULL, count * size), 0, count * size);  // QuickJS checks the product
}

void heap_free(void *, void *data) {
    if (!data) return;
    struct block *block = at(data, -HEADER);
    if (!sealed) {
        block->header |= DEAD;
    } else if (size_of(block) > QUICK) {
        release(block);
    } else {
        block->next = quick[size_of(block) / 8];
        quick[size_of(block) / 8] = block;
    }
}

static size_t usable_size(const void *data) {
    return data ? size_of(at(data, -HEADER)) - HEADER : 0;
}

// The memory must not grow while there is room further down.
static bool is_best_left_at_top(uint32_t size, uint32_t growth) {
    if (growth <= space_at_top()) return true;
    merge_quick_blocks();
    return !first_that_fits(size);
}

static void *move(void *data, size_t wanted) {
    size_t had = usable_size(data);
    void *moved = memcpy(allocate(NULL, wanted), data, had < wanted ? had : wanted);
    heap_free(NULL, data);
    return moved;
}

void *heap_realloc(void *, void *data, size_t wanted) {
    if (!data) return allocate(NULL, wanted);
    if (!sealed) return move(data, wanted);
    struct block *block = at(data, -HEADER), *following = at(block, size_of(block));
    uint32_t size = block_size(wanted), had = size_of(block);
    bool is_last = (char *)following == top;
    uint32_t free_after = !is_last && following->header & FREE ? size_of(following) : 0;
    if (size > had && is_last && is_best_left_at_top(size, size - had)) {
        raise_top(size - had);
        block->header += size - had;
    } else if (size > had && had + free_after >= size) {
        take_from_bin(following);
        block->header += free_after;
    } else if (size > had) {
        return move(data, wanted);
    }
    return trim(block, size);
}

// What the memory limit leaves, when this many bytes are in use.
size_t heap_spare(size_t live) {
    size_t most = memory_limit() - (uintptr_t)&__heap_base;
    return most > live ? most - live : 0;
}

// How much to allocate before cycles are next collected: never most of what the limit leaves.
size_t heap_collection_interval(size_t live) {
    size_t spare = heap_spare(live) > PAGE ? heap_spare(live) : PAGE;
    return (live < spare ? live : spare) / 2;
}

const JSMallocFunctions heap_functions = {allocate_zeroed, allocate, heap_free, heap_realloc,
                                          usable_size};

// For the build. Gives the first block's address.
EXPORT(heap_begin) char *heap_begin(char **addresses) {
    meter_begin();
    top = &__heap_base + HEADER;
    if (addresses) {
        planned_top = *addresses;
        plan = addresses + 1;
        raise_top(planned_top - top);
    }
    return &__heap_base + HEADER;
}

void heap_seal(void) {
    if (plan) top = planned_top;
    plan = NULL;
    sealed = true;
    memset(top, 0, space_at_top());
}
