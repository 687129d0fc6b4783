// What the prelude needs and JavaScript cannot do. Users' code never gets these.
#include "shim.h"

#define NATIVE(name) static JSValue name(JSContext *ctx, JSValueConst, int, JSValueConst *argv)

// The prelude's bytecode is a passive data segment, so it takes no memory until it is used. The
// build replaces this body with a memory.init.
EXPORT(copy_prelude) __attribute__((noinline, weak)) void copy_prelude(void *, int, int) {}

// (message) -> the host's reply
NATIVE(ask) { return (void)ctx, exchange(argv[0]); }

// (message) -> the host's reply, which is not JSON. shim.c's `exchange` does the same for text.
NATIVE(ask_for_bytes) {
    size_t size = 0;
    const char *message = unwinding ? NULL : JS_ToCStringLen(ctx, &size, argv[0]);
    if (message) {
        mailbox.data = (char *)message;
        mailbox.size = size;
        call_host(WRITES);
        JS_FreeCString(ctx, message);
    }
    if (unwinding || !message) return JS_ThrowInternalError(ctx, "stopped");
    size = mailbox.size;
    char *data = mailbox.data = js_malloc(ctx, size + 1);
    call_host(READS);
    JSValue bytes = unwinding ? JS_ThrowInternalError(ctx, "stopped")
                              : JS_NewUint8ArrayCopy(ctx, (const uint8_t *)data, size);
    js_free(ctx, data);
    return bytes;
}

// (source, file name, flags) -> compiled code
NATIVE(compile) {
    size_t size;
    int32_t flags = 0;
    JS_ToInt32(ctx, &flags, argv[2]);
    const char *source = JS_ToCStringLen(ctx, &size, argv[0]), *name = JS_ToCString(ctx, argv[1]);
    JSValue code = JS_EXCEPTION;
    if (source && name) code = JS_Eval(ctx, source, size, name, flags | JS_EVAL_FLAG_COMPILE_ONLY);
    JS_FreeCString(ctx, source);
    JS_FreeCString(ctx, name);
    return code;
}

static bool is_script(JSValueConst code) {
    return JS_VALUE_GET_TAG(code) == JS_TAG_FUNCTION_BYTECODE;
}

NATIVE(execute) {
    return is_script(argv[0]) ? JS_EvalFunction(ctx, JS_DupValue(ctx, argv[0])) : JS_UNDEFINED;
}

// (compiled module) -> a promise, which is settled already unless the module waits
NATIVE(evaluate_module) {
    return JS_IsModule(argv[0]) ? JS_EvalFunction(ctx, JS_DupValue(ctx, argv[0])) : JS_UNDEFINED;
}

NATIVE(namespace) {
    if (!JS_IsModule(argv[0])) return JS_UNDEFINED;
    return JS_GetModuleNamespace(ctx, JS_VALUE_GET_PTR(argv[0]));
}

NATIVE(needs_loading) {
    return JS_NewBool(ctx, JS_IsModule(argv[0]) && needs_loading_module(JS_VALUE_GET_PTR(argv[0])));
}

// (name) removes a top-level `let`, `const` or `class`.
NATIVE(forget) { return forget_lexical(ctx, argv[0]), JS_UNDEFINED; }

NATIVE(forget_modules) { return (void)argv, forget_unfinished_modules(ctx), JS_UNDEFINED; }

// (compiled code) -> bytecode, for the build
NATIVE(serialise) {
    size_t size;
    int flags = JS_WRITE_OBJ_BYTECODE | JS_WRITE_OBJ_STRIP_SOURCE | JS_WRITE_OBJ_STRIP_DEBUG;
    uint8_t *data = JS_WriteObject(ctx, &size, argv[0], flags);
    JSValue bytes = data ? JS_NewUint8ArrayCopy(ctx, data, size) : JS_EXCEPTION;
    js_free(ctx, data);
    return bytes;
}

// (bytecode of a bundle) -> compiled code
NATIVE(deserialise) {
    size_t size;
    const uint8_t *data = JS_GetUint8Array(ctx, &size, argv[0]);
    return data ? JS_ReadObject(ctx, data, size, JS_READ_OBJ_BYTECODE) : JS_EXCEPTION;
}

// (offset, size) in the prelude -> compiled code
NATIVE(library) {
    int size = JS_VALUE_GET_INT(argv[1]);
    uint8_t *data = js_malloc(ctx, size);
    copy_prelude(data, JS_VALUE_GET_INT(argv[0]), size);
    JSValue code = JS_ReadObject(ctx, data, size, JS_READ_OBJ_BYTECODE);
    js_free(ctx, data);
    return code;
}

// Runs promise jobs until there are none.
NATIVE(drain) {
    int ran;
    JSContext *owner;
    while ((ran = JS_ExecutePendingJob(JS_GetRuntime(ctx), &owner)) > 0) {}
    return (void)argv, ran ? JS_EXCEPTION : JS_UNDEFINED;
}

// (value) -> [state, result], where the state of what is no promise is -1
NATIVE(peek) {
    int state = JS_PromiseState(ctx, argv[0]);
    JSValue pair[] = {JS_NewInt32(ctx, state),
                      state > 0 ? JS_PromiseResult(ctx, argv[0]) : JS_UNDEFINED};
    return JS_NewArrayFrom(ctx, 2, pair);
}

NATIVE(class_name) {
    if (!JS_IsObject(argv[0])) return JS_NewString(ctx, "");
    JSAtom name = JS_GetClassName(JS_GetRuntime(ctx), JS_GetClassID(argv[0]));
    JSValue text = JS_AtomToString(ctx, name);
    JS_FreeAtom(ctx, name);
    return text;
}

// Null for a revoked proxy, and undefined for what is no proxy.
NATIVE(proxy_target) {
    JSValue target = JS_IsProxy(argv[0]) ? JS_GetProxyTarget(ctx, argv[0]) : JS_UNDEFINED;
    if (!JS_IsException(target)) return target;
    JS_FreeValue(ctx, JS_GetException(ctx));
    return JS_NULL;
}

NATIVE(encode) {
    size_t size;
    const char *text = JS_ToCStringLen(ctx, &size, argv[0]);
    JSValue bytes = text ? JS_NewUint8ArrayCopy(ctx, (const uint8_t *)text, size) : JS_EXCEPTION;
    JS_FreeCString(ctx, text);
    return bytes;
}

// Right only for valid UTF-8.
NATIVE(decode) {
    size_t size;
    const uint8_t *data = JS_GetUint8Array(ctx, &size, argv[0]);
    return data ? JS_NewStringLen(ctx, (const char *)data, size) : JS_EXCEPTION;
}

JSValue new_natives(void) {
    static const JSCFunctionListEntry table[] = {
        JS_CFUNC_DEF("ask", 1, ask),
        JS_CFUNC_DEF("askForBytes", 1, ask_for_bytes),
        JS_CFUNC_DEF("compile", 3, compile),
        JS_CFUNC_DEF("execute", 1, execute),
        JS_CFUNC_DEF("evaluateModule", 1, evaluate_module),
        JS_CFUNC_DEF("namespace", 1, namespace),
        JS_CFUNC_DEF("needsLoadingModule", 1, needs_loading),
        JS_CFUNC_DEF("forget", 1, forget),
        JS_CFUNC_DEF("forgetUnfinishedModules", 0, forget_modules),
        JS_CFUNC_DEF("serialise", 1, serialise),
        JS_CFUNC_DEF("deserialise", 1, deserialise),
        JS_CFUNC_DEF("library", 2, library),
        JS_CFUNC_DEF("drain", 0, drain),
        JS_CFUNC_DEF("peek", 1, peek),
        JS_CFUNC_DEF("className", 1, class_name),
        JS_CFUNC_DEF("proxyTarget", 1, proxy_target),
        JS_CFUNC_DEF("encode", 1, encode),
        JS_CFUNC_DEF("decode", 1, decode),
    };
    JSValue natives = JS_NewObjectProto(context, JS_NULL);
    JS_SetPropertyFunctionList(context, natives, table, sizeof table / sizeof *table);
    return natives;
}
