// QuickJS, and the few things that need its private structures.
#include "freestanding.h"
#include "shim.h"

#include <quickjs.c>

void interrupt_at_next_poll(JSContext *ctx) { ctx->interrupt_counter = 0; }

void collect_soon(JSContext *ctx) { ctx->rt->malloc_gc_threshold = 0; }

void forget_lexical(JSContext *ctx, JSValueConst name) {
    JSAtom atom = JS_ValueToAtom(ctx, name);
    delete_property(ctx, JS_VALUE_GET_OBJ(ctx->global_var_obj), atom);
    JS_FreeAtom(ctx, atom);
}

void drop_jobs(JSContext *ctx) {
    while (!list_empty(&ctx->rt->job_list)) {
        JSJobEntry *job = list_entry(ctx->rt->job_list.next, JSJobEntry, link);
        list_del(&job->link);
        for (int i = 0; i < job->argc; i++) JS_FreeValue(ctx, job->argv[i]);
        js_free(ctx, job);
    }
}
