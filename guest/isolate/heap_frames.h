// Deep calls between JavaScript functions, which take none of the host's stack.
//
// QuickJS's interpreter calls itself for each call, and V8's stack holds only about 1,200 of those.
// So once the C stack is a little deep, a call gets a frame on the heap, and the interpreter that
// is running carries on in it. When there may be no more such frames the interpreter calls itself
// again, until QuickJS's own check of the C stack throws the RangeError.
//
// build/quickjs.py includes this just before the interpreter, whose variables the macros use.

enum {
    SHALLOW_BYTES = 32 << 10,  // of C stack, within which calls are made in the usual, faster way
    MOST_FRAMES = 10000,
    MOST_FRAME_BYTES = 4 << 20,  // so that a stopped cell can unwind them within its free gas
};

typedef struct HeapFrame {
    JSStackFrame frame;  // must be first
    struct HeapFrame *outer;
    // The caller's variables.
    JSValue this_obj, new_target, *argv, *local_buf, *sp;
    int argc;
    int operands;  // how many values the call takes from the caller's stack
    bool is_tail_call;
    JSValue values[];
} HeapFrame;

static HeapFrame *innermost_frame;
static size_t frame_count, frame_bytes;

// Sets a frame up as JS_CallInternal does. Returns NULL if the call must be made in the usual way.
__attribute__((noinline)) static HeapFrame *push_frame(JSRuntime *rt, int argc, JSValue *argv) {
    if (unwinding || JS_GetClassID(argv[-1]) != JS_CLASS_BYTECODE_FUNCTION) return NULL;
    JSFunctionBytecode *code = JS_VALUE_GET_OBJ(argv[-1])->u.func.function_bytecode;
    int copied = argc < code->arg_count ? code->arg_count : 0;
    int values = copied + code->var_count + code->stack_size;
    size_t size = sizeof(HeapFrame) + sizeof(JSValue) * values + sizeof(JSVarRef *) * code->var_ref_count;
    // Runaway recursion must not reach the memory limit, which would lose the variables.
    size_t most = min_uint32(MOST_FRAME_BYTES, heap_spare(rt->malloc_state.malloc_size));
    if (frame_count == MOST_FRAMES || frame_bytes + size > most) return NULL;

    HeapFrame *new = js_malloc_rt(rt, size);
    new->outer = innermost_frame;
    new->frame = (JSStackFrame){
        .prev_frame = rt->current_stack_frame,
        .cur_func = argv[-1],
        .arg_buf = copied ? new->values : argv,
        .var_buf = new->values + copied,
        .var_refs = (JSVarRef **)(new->values + values),
        .cur_pc = code->byte_code_buf,
        .var_ref_count = code->var_ref_count,
        .arg_count = copied ? copied : argc,
        .is_strict_mode = code->is_strict_mode,
    };
    for (int i = 0; i < copied + code->var_count; i++)
        new->values[i] = i < copied && i < argc ? js_dup(argv[i]) : JS_UNDEFINED;
    for (int i = 0; i < code->var_ref_count; i++) new->frame.var_refs[i] = NULL;
    frame_count++;
    frame_bytes += js_malloc_usable_size_rt(rt, new);
    rt->current_stack_frame = &new->frame;
    return innermost_frame = new;
}

__attribute__((noinline)) static void pop_frame(JSRuntime *rt) {
    HeapFrame *old = innermost_frame;
    innermost_frame = old->outer;
    frame_count--;
    frame_bytes -= js_malloc_usable_size_rt(rt, old);
    js_free_rt(rt, old);
}

#define LOAD_CURRENT_FRAME()                     \
    sf = rt->current_stack_frame;                \
    p = JS_VALUE_GET_OBJ(sf->cur_func);          \
    b = p->u.func.function_bytecode;             \
    var_refs = p->u.func.var_refs;               \
    arg_buf = sf->arg_buf;                       \
    var_buf = sf->var_buf;                       \
    stack_buf = var_buf + b->var_count;          \
    pc = sf->cur_pc

// The C stack starts at STACK_BYTES and grows down. There is one realm, so `ctx` never changes.
#define CALL_IN_HEAP_FRAME_IF_DEEP(is_method, is_tail)                 \
    if (unlikely((uintptr_t)&sf_s < STACK_BYTES - SHALLOW_BYTES)) {    \
        HeapFrame *callee = push_frame(rt, call_argc, call_argv);      \
        if (callee) {                                                  \
            callee->this_obj = this_obj;                               \
            callee->new_target = new_target;                           \
            callee->argc = argc;                                       \
            callee->argv = argv;                                       \
            callee->local_buf = local_buf;                             \
            callee->sp = sp;                                           \
            callee->operands = call_argc + 1 + is_method;              \
            callee->is_tail_call = is_tail;                            \
            this_obj = is_method ? call_argv[-2] : JS_UNDEFINED;       \
            new_target = JS_UNDEFINED;                                 \
            argc = call_argc;                                          \
            argv = call_argv;                                          \
            local_buf = callee->values;                                \
            LOAD_CURRENT_FRAME();                                      \
            sp = stack_buf;                                            \
            goto restart;                                              \
        }                                                              \
    }

// Does what follows a call in the interpreter, if the frame that has ended was on the heap.
#define RETURN_FROM_HEAP_FRAME()                                       \
    if (unlikely(sf == (JSStackFrame *)innermost_frame)) {             \
        int operands = innermost_frame->operands;                      \
        bool is_tail_call = innermost_frame->is_tail_call;             \
        this_obj = innermost_frame->this_obj;                          \
        new_target = innermost_frame->new_target;                      \
        argc = innermost_frame->argc;                                  \
        argv = innermost_frame->argv;                                  \
        local_buf = innermost_frame->local_buf;                        \
        sp = innermost_frame->sp;                                      \
        pop_frame(rt);                                                 \
        LOAD_CURRENT_FRAME();                                          \
        if (JS_IsException(ret_val)) goto exception;                   \
        if (is_tail_call) goto done;                                   \
        while (operands--) JS_FreeValue(ctx, *--sp);                   \
        *sp++ = ret_val;                                               \
        goto restart;                                                  \
    }
