// QuickJS, and the few things that need its private structures.
#include "freestanding.h"
#include "shim.h"

struct JSMapRecord;
static void free_weak_record(JSRuntime *rt, struct JSMapRecord *record);

#include <quickjs.c>

// Its value can be the key of another, and so on. A queue, since freeing cannot throw.
static void free_weak_record(JSRuntime *rt, JSMapRecord *record) {
    static struct list_head *waiting;
    static bool busy;
    record->link.next = waiting;
    waiting = &record->link;
    if (busy) return;
    for (busy = true; waiting; js_free_rt(rt, record)) {
        record = list_entry(waiting, JSMapRecord, link);
        waiting = waiting->next;
        JS_FreeValueRT(rt, record->value);
    }
    busy = false;
}

void interrupt_at_next_poll(JSContext *ctx) { ctx->interrupt_counter = 0; }

void collect_soon(JSContext *ctx) { ctx->rt->malloc_gc_threshold = 0; }

void forget_lexical(JSContext *ctx, JSValueConst name) {
    JSAtom atom = JS_ValueToAtom(ctx, name);
    delete_property(ctx, JS_VALUE_GET_OBJ(ctx->global_var_obj), atom);
    JS_FreeAtom(ctx, atom);
}

// Without its name, a module is not found again, and the next import loads it anew.
void forget_unfinished_modules(JSContext *ctx) {
    struct list_head *link;
    list_for_each(link, &ctx->loaded_modules) {
        JSModuleDef *module = list_entry(link, JSModuleDef, link);
        if (module->status == JS_MODULE_STATUS_EVALUATED && !module->eval_has_exception) continue;
        JS_FreeAtom(ctx, module->module_name);
        module->module_name = JS_ATOM_empty_string;
    }
}

// Linking sets a module's index anew, so until then it can mark those that a search has seen.
static bool reaches_loading_module(JSModuleDef *module, int mark) {
    if (!module || module->status == JS_MODULE_STATUS_EVALUATING) return true;
    if (module->status > JS_MODULE_STATUS_EVALUATING || module->dfs_index == mark) return false;
    module->dfs_index = mark;
    for (int i = 0; i < module->req_module_entries_count; i++)
        if (reaches_loading_module(module->req_module_entries[i].module, mark)) return true;
    return false;
}

// Whether it imports a module that is being loaded or run. QuickJS cannot enter one of those again.
bool needs_loading_module(JSModuleDef *module) {
    static int mark;
    return reaches_loading_module(module, --mark);
}

void drop_jobs(JSContext *ctx) {
    while (!list_empty(&ctx->rt->job_list)) {
        JSJobEntry *job = list_entry(ctx->rt->job_list.next, JSJobEntry, link);
        list_del(&job->link);
        for (int i = 0; i < job->argc; i++) JS_FreeValue(ctx, job->argv[i]);
        js_free(ctx, job);
    }
}
