"""Obtains QuickJS-NG's sources, from the source package of its Python binding, and patches them."""

import hashlib
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

VERSION = "0.17.0.2"
SHA256 = "43d2e48272208721a7aaea8e3f02d4b9318f12ef20cc4f5421b59d9a470706ef"
ARCHIVE = f"quickjs_ng-{VERSION}.tar.gz"

_INTERPRETER = "static JSValue JS_CallInternal("
_PLAIN_CALL = "\n                ret_val = JS_CallInternal(ctx, call_argv[-1], JS_UNDEFINED,"
_METHOD_CALL = "\n                ret_val = JS_CallInternal(ctx, call_argv[-1], call_argv[-2],"
_RETURN = "\n    return ret_val;\n}\n\nJSValue JS_Call("
# Each patch is a text in quickjs.c and its replacement.
_PATCHES = (
    # Its arenas would give each size of block a page of its own in every isolate.
    ("#define JS_ARENA_LARGE_BLOCKS_ONLY 0", "#define JS_ARENA_LARGE_BLOCKS_ONLY 1"),
    # Cycles are collected more often near the memory limit, since reaching that is final.
    (
        "(rt->malloc_state.malloc_size >> 1);",
        "heap_collection_interval(rt->malloc_state.malloc_size);",
    ),
    # Deep calls get their frames on the heap.
    (
        "/* argv[] is modified if (flags & JS_CALL_FLAG_COPY_ARGV) = 0. */\n" + _INTERPRETER,
        '#include "../heap_frames.h"\n' + _INTERPRETER,
    ),
    (_PLAIN_CALL, "CALL_IN_HEAP_FRAME_IF_DEEP(false, opcode == OP_tail_call)" + _PLAIN_CALL),
    (
        _METHOD_CALL,
        "CALL_IN_HEAP_FRAME_IF_DEEP(true, opcode == OP_tail_call_method)" + _METHOD_CALL,
    ),
    (_RETURN, "RETURN_FROM_HEAP_FRAME()" + _RETURN),
    # A regular expression that overflows the stack throws what any other overflow does.
    (
        'JS_ThrowSyntaxError(ctx, "%s", error_msg);',
        'if (!strcmp(error_msg, "stack overflow")) return JS_ThrowStackOverflow(ctx);'
        ' JS_ThrowSyntaxError(ctx, "%s", error_msg);',
    ),
    # The parser ignores errors when it looks ahead, and would then misread the code.
    ("} JSParseState;", "bool overflowed; } JSParseState;"),
    (
        "    bool ident_has_escape;\n    JSAtom atom;\n\n    if (js_check_stack_overflow(",
        "bool ident_has_escape; JSAtom atom; if (s->overflowed |= js_check_stack_overflow(",
    ),
    (
        "    va_start(ap, fmt);\n    JS_ThrowError2(ctx, JS_SYNTAX_ERROR, false, fmt, ap);",
        "if (s->overflowed) return JS_ThrowStackOverflow(ctx), -1;"
        " va_start(ap, fmt); JS_ThrowError2(ctx, JS_SYNTAX_ERROR, false, fmt, ap);",
    ),
    # While a cell is being stopped no error can be caught, not even one that replaced the first.
    (
        "bool JS_IsUncatchableError(JSValueConst val)\n{",
        "bool JS_IsUncatchableError(JSValueConst val) { return unwinding; }"
        " static bool is_marked_uncatchable(JSValueConst val)\n{",
    ),
    # These recursed without a look at the stack.
    (
        "            func = p->u.cfunc.c_function;\n",
        "if (js_check_stack_overflow(ctx->rt, 0)) { JS_ThrowStackOverflow(ctx); goto fail; }"
        " func = p->u.cfunc.c_function;\n",
    ),
    (
        "return JS_IsInstanceOf(ctx, val, s->func_obj);",
        "if (js_check_stack_overflow(ctx->rt, 0)) return JS_ThrowStackOverflow(ctx), -1;"
        " return JS_IsInstanceOf(ctx, val, s->func_obj);",
    ),
    (
        "            JS_FreeValueRT(rt, mr->value);\n            js_free_rt(rt, mr);",
        "\nfree_weak_record(rt, mr);",
    ),
    # Without this, an error in a declaration or a loop's head gets the line of an earlier one.
    ("    /* specific label handling */", "emit_source_loc(s);"),
    # A later cell may declare a name again, in any way.
    (
        "    if (prs) {\n    fail_redeclaration:",
        "    if (prs) { return -(delete_property(ctx, p, prop) < 0);\n    fail_redeclaration:",
    ),
    (
        "JS_PROP_CONFIGURABLE))\n            goto fail_redeclaration;",
        "(JS_PROP_CONFIGURABLE | JS_PROP_WRITABLE)))\n goto fail_redeclaration;",
    ),
)
_TRAPS = """call_constructor define_own_property delete_property get get_own_property
    get_own_property_names getPrototypeOf has isExtensible preventExtensions set setPrototypeOf"""
# The guest measures its own stack, and these take far more of the host's than of that. Padded,
# they reach the guest's limit first, and at the same depth on every host.
_PADDING = {
    "js_get_stack_pointer": 128,  # inlined into each function that checks the stack
    "JS_FlattenIntoArray": 128,
    "JS_OrdinaryIsInstanceOf": 128,
    "js_parse_assign_expr2": 640,
    "js_parse_destructuring_element": 256,
    "js_parse_expr_binary": 64,
    "js_parse_postfix_expr": 128,
    "js_parse_statement_or_decl": 192,
    "js_parse_unary": 128,
    "js_resolve_module": 256,
    "re_parse_disjunction": 384,
    "re_parse_nested_class": 384,
    **{f"js_iterator_{kind}_next": 256 for kind in ("concat", "helper", "wrap")},
    **{f"js_proxy_{trap}": 384 for trap in _TRAPS.split()},
}


def fetch(folder: Path) -> Path:
    """Our own source package holds the archive. A checkout gets it from pip's index."""
    archive = folder / ARCHIVE
    if not archive.exists():
        with tempfile.TemporaryDirectory() as scratch:
            wanted = Path(scratch, "wanted.txt")
            wanted.write_text(f"quickjs-ng=={VERSION} --hash=sha256:{SHA256}\n")
            download = ["download", "-q", "--no-deps", "--no-binary", "quickjs-ng", "-r", wanted]
            subprocess.run([sys.executable, "-m", "pip", *download, "-d", scratch], check=True)
            folder.mkdir(exist_ok=True)
            shutil.move(Path(scratch, ARCHIVE), archive)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
        raise RuntimeError(f"{archive} does not have the pinned hash. Remove it and build again.")
    return archive


def sources(archive: Path) -> dict[str, bytes]:
    with tarfile.open(archive) as package:
        files = {
            Path(member.name).name: package.extractfile(member).read()
            for member in package
            if member.isfile() and Path(member.name).parent.name == "upstream-quickjs"
        }
    for old, new in _PATCHES:
        if files["quickjs.c"].count(old.encode()) != 1:
            raise RuntimeError(f"This patch does not fit QuickJS: {old}")
        files["quickjs.c"] = files["quickjs.c"].replace(old.encode(), new.encode())
    for function, size in _PADDING.items():
        name = "libregexp.c" if function.startswith("re_") else "quickjs.c"
        head = rb"(?m)^static [^;{(]*\b%b\([^;{]*\)\n\{" % function.encode()
        pad = b' char padding[%d]; __asm__ volatile("" :: "r"(padding));' % size
        files[name], count = re.subn(head, rb"\g<0>" + pad, files[name])
        if count != 1:
            raise RuntimeError(f"QuickJS does not have one {function}.")
    return files


def licence(files: dict[str, bytes]) -> bytes:
    return files["quickjs.c"].partition(b"*/")[0] + b"*/\n"
