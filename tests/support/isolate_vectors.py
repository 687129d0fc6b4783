"""Plays a vector on wasmtime. isolate_vectors.mjs does the same on the JavaScript hosts."""

import asyncio
import json
import math
from datetime import datetime
from functools import partial

from msgspec import structs, to_builtins

from sandroom import Function, FunctionError, Isolate, Limits, SandroomError


def raising(kind, message):
    def call():
        raise kind(message)

    return call


async def refuse_later():
    raise FunctionError("Not now")


released = set()


async def held(name):
    while name not in released:
        await asyncio.sleep(0.01)
    released.remove(name)
    return name


HOST_FUNCTIONS = {
    "echo": lambda *values: values,
    "later": lambda seconds, value: asyncio.sleep(seconds, value),
    "held": held,
    "release": lambda name: released.add(name),
    "refuse": raising(FunctionError, "No é 😀"),
    "refuse_later": refuse_later,
    "leak": raising(TypeError, "canary"),
    "opaque": object,
    "awkward": lambda: {
        "b": [0.1, 1e-4, 1e-7, 1e21, -0.0, 2.0, math.nan, -math.inf, 2**64, -(2**53), 2**53 - 1],
        "10": '\0\x1f\x7f\u2028"\\/é😀\ud800',
        "2": b"\0\xff",
        "__proto__": {"$sandroom": ["bytes", ""]},
        "4294967295": None,
    },
}


def portable(value):
    """What JSON would lose gets a tag."""
    match value:
        case bytes():
            return {"bytes": value.hex()}
        case list() | tuple():
            return [portable(item) for item in value]
        case datetime():
            return {"date": round(value.timestamp() * 1000)}
        case set():
            return {"set": portable(sorted(value))}
        case dict() if not all(isinstance(key, str) for key in value):
            return {"map": portable(list(value.items()))}
        case dict():
            return {key: portable(item) for key, item in value.items()}
        case int() if abs(value) >= 2**53:
            return {"bigint": str(value)}
        case float() if str(value) == "-0.0" or not math.isfinite(value):
            return {"number": json.dumps(value).removesuffix(".0")}
    return value


def grant(use, **limits):
    return Function(HOST_FUNCTIONS[use], **limits)


def options_of(given):
    options = dict(given)
    if "limits" in given:
        options["limits"] = Limits(**given["limits"])
    if "functions" in given:
        options["functions"] = {name: grant(**spec) for name, spec in given["functions"].items()}
    return options


def run(work):
    streamed = [], []
    cell = work(on_stdout=streamed[0].append, on_stderr=streamed[1].append)
    fields = structs.asdict(cell) | {"error": to_builtins(cell.error)}
    fields["pending"] = [[call.name, call.arguments] for call in cell.pending]
    fields |= {"ok": cell.ok, "stdout": cell.stdout, "stderr": cell.stderr}
    del fields["seconds"]
    assert (fields.pop("order"), fields.pop("background")) == (None, [])  # only in Linux rooms
    return portable(fields) | {"streamed": ["".join(parts) for parts in streamed]}


def perform(isolates, step):
    match step:
        case {"create": options}:
            isolates.append(Isolate(**options_of(options)))
        case {"fork": options}:
            isolates.append(isolates[-1].fork(**options_of(options)))
        case {"restore": data}:
            options = options_of(step.get("options", {}))
            isolates.append(Isolate(snapshot=bytes.fromhex(data), **options))
        case {"snapshot": options}:
            return {"data": isolates[-1].snapshot(**options).hex()}
        case {"close": _}:
            isolates[-1].close()
        case {"leave": _}:
            isolates.pop().close()
        case {"write": path, "data": data}:
            isolates[-1].write_file(path, data * step.get("times", 1))
        case {"read": path}:
            return {"data": portable(isolates[-1].read_file(path))}
        case {"list": path}:
            return {"files": to_builtins(isolates[-1].list_files(path, recursive=True))}
        case {"interrupt": _}:
            isolates[-1].interrupt()
        case {"resume": list(answers)}:  # for each pending call in turn: true, or a reason
            given = list(zip((call.id for call in isolates[-1].pending()), answers, strict=False))
            approve = [call for call, answer in given if answer is True]
            deny = {call: answer for call, answer in given if answer is not True}
            return run(partial(isolates[-1].resume, approve=approve, deny=deny))
        case _:
            options = {name: step.get(name) for name in ("timeout", "language")}
            return run(partial(isolates[-1].run, step["run"], **options))
    return {}


def play(steps):
    isolates, results = [], []
    for step in steps:
        try:
            results.append(perform(isolates, step))
        except SandroomError as error:
            results.append({"raised": error.code, "message": error.message, "hint": error.hint})
    for isolate in isolates:
        isolate.close()
    return results
