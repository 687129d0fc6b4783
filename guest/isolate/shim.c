// The guest's entry points. They carry messages between the host and prelude/core.js.
#include "freestanding.h"
#include "shim.h"

JSContext *context;
JSValue hooks;  // what core.js exports
bool unwinding;

// Below the limit of cells there is stack for call_vital_hook, and then for C that does not check.
enum { HOOK_STACK = STACK_BYTES - 16384, CELL_STACK = HOOK_STACK - 8192 };

static JSValue call_hook(const char *name, int count, JSValueConst *arguments) {
    JSValue hook = JS_GetPropertyStr(context, hooks, name);
    JSValue result = JS_Call(context, hook, JS_UNDEFINED, count, arguments);
    JS_FreeValue(context, hook);
    return result;
}

// For a hook whose caller cannot throw, and which must work even when a cell has filled the stack.
static JSValue call_vital_hook(const char *name, int count, JSValueConst *arguments) {
    JS_SetMaxStackSize(JS_GetRuntime(context), HOOK_STACK);
    JSValue result = call_hook(name, count, arguments);
    JS_SetMaxStackSize(JS_GetRuntime(context), CELL_STACK);
    return result;
}

// From now on every call and jump throws what no code can catch, until `enter` is reached.
void unwind(void) {
    unwinding = true;
    interrupt_at_next_poll(context);
}

static int is_interrupted(JSRuntime *, void *) {
    if (unwinding) interrupt_at_next_poll(context);
    return unwinding;
}

JSValue receive_text(void) {
    uint32_t size = mailbox.size;
    char *data = mailbox.data = js_malloc(context, size + 1);
    call_host(READS);
    JSValue text = JS_NewStringLen(context, data, size);
    js_free(context, data);
    return text;
}

static void send_text(JSValueConst text) {
    size_t size = 0;
    const char *data = JS_ToCStringLen(context, &size, text);
    mailbox.data = (char *)data;
    mailbox.size = size;
    call_host(WRITES);
    JS_FreeCString(context, data);
}

JSValue exchange(JSValueConst message) {
    if (!unwinding) send_text(message);
    return unwinding ? JS_ThrowInternalError(context, "stopped") : receive_text();
}

// For Date.
int granted_time(struct timeval *time) {
    double now = 0;
    if (context) JS_ToFloat64(context, &now, call_vital_hook("now", 0, NULL));
    *time = (struct timeval){(int64_t)now / 1000, (int64_t)now % 1000 * 1000};
    return 0;
}

static void track_rejection(JSContext *, JSValueConst promise, JSValueConst, bool handled, void *) {
    JSValue arguments[] = {promise, JS_NewBool(context, handled)};
    JS_FreeValue(context, call_vital_hook("rejected", 2, arguments));
}

static char *resolve_module(JSContext *, const char *base, const char *name, void *) {
    JSValue arguments[] = {JS_NewString(context, name), JS_NewString(context, base)};
    JSValue resolved = call_hook("resolve", 2, arguments);
    const char *text = JS_IsException(resolved) ? NULL : JS_ToCString(context, resolved);
    char *copy = text ? js_strdup(context, text) : NULL;
    JS_FreeCString(context, text);
    JS_FreeValue(context, resolved);
    JS_FreeValue(context, arguments[0]);
    JS_FreeValue(context, arguments[1]);
    return copy;
}

static JSModuleDef *load_module(JSContext *, const char *name, void *) {
    JSValue argument = JS_NewString(context, name), module = call_hook("compile", 1, &argument);
    JS_FreeValue(context, argument);
    JS_FreeValue(context, module);  // the context's list of modules keeps it
    return JS_IsModule(module) ? JS_VALUE_GET_PTR(module) : NULL;
}

// Reads a message, and writes core.js's answer unless the host stopped it.
EXPORT(enter) void enter(void) {
    meter_begin();
    JSValue message = receive_text(), answer = call_hook("receive", 1, &message);
    JS_FreeValue(context, message);
    if (!unwinding && JS_IsString(answer)) send_text(answer);
    JS_FreeValue(context, answer);
    JS_FreeValue(context, JS_GetException(context));
    drop_jobs(context);
    unwinding = false;
    meter_end();
}

// Only the build calls the rest. This runs a script that gives a function of the natives.
EXPORT(initialise) void initialise(void) {
    meter_begin();
    JSRuntime *runtime = JS_NewRuntime2(&heap_functions, NULL);
    JS_SetMaxStackSize(runtime, CELL_STACK);
    JS_SetInterruptHandler(runtime, is_interrupted, NULL);
    JS_SetHostPromiseRejectionTracker(runtime, track_rejection, NULL);
    JS_SetModuleLoaderFunc(runtime, resolve_module, load_module, NULL);
    context = JS_NewContext(runtime);
    size_t size;
    JSValue text = receive_text(), natives = new_natives();
    const char *script = JS_ToCStringLen(context, &size, text);
    JSValue start = JS_Eval(context, script, size, "build", 0);
    hooks = JS_Call(context, start, JS_UNDEFINED, 1, &natives);
    if (JS_IsException(hooks)) send_text(JS_GetException(context));
    JS_FreeValue(context, start);
    JS_FreeCString(context, script);
    JS_FreeValue(context, text);
    JS_RunGC(runtime);
    heap_seal();
}
