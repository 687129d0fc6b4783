"""Compiles system-call rules to a classic BPF program."""

import errno
import struct
from collections.abc import Mapping
from typing import NamedTuple

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
KILL = 0x80000000
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _AND, _JUMP, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x05, 0x15, 0x35, 0x06
_WHOLE_WORD = 0xFFFFFFFF
_LONGEST_SKIP = 255  # of a conditional jump

_Program = list[tuple[int, int, int, int]]  # code, skip if true, skip if false, constant


def fail(number: int) -> int:
    """Returns the action that makes a call fail with this errno."""
    return 0x00050000 | number


class Argument(NamedTuple):
    """Holds if the low 32 bits of an argument, masked, equal a value.

    Only the low half counts, because the kernel ignores the high half of an int.
    """

    position: int
    value: int
    mask: int = _WHOLE_WORD


class Rule(NamedTuple):
    otherwise: int
    cases: tuple[tuple[tuple[Argument, ...], int], ...] = ()  # the first that holds decides


def _compile_rule(rule: Rule) -> _Program:
    program: _Program = []
    for conditions, action in rule.cases:
        case: _Program = [(_RETURN, 0, 0, action)]
        for condition in reversed(conditions):
            case[:0] = [
                (_LOAD, 0, 0, 16 + 8 * condition.position),
                *([] if condition.mask == _WHOLE_WORD else [(_AND, 0, 0, condition.mask)]),
                (_IF_EQUAL, 0, len(case), condition.value),
            ]
        program += case
    return [*program, (_RETURN, 0, 0, rule.otherwise)]


def _comparisons(ranges: list[tuple[int, Rule]], at: int, starts: Mapping[Rule, int]) -> _Program:
    """A binary search that begins at position `at`, and jumps to the start of a rule's code."""
    if len(ranges) == 1:
        return []
    middle = len(ranges) // 2
    below, above = ranges[:middle], ranges[middle:]
    to_below = at + 1 if len(below) > 1 else starts[below[0][1]]
    to_above = at + middle if len(above) > 1 else starts[above[0][1]]
    return [
        (_IF_AT_LEAST, to_above - at - 1, to_below - at - 1, above[0][0]),
        *_comparisons(below, to_below, starts),
        *_comparisons(above, to_above, starts),
    ]


def _search(ranges: list[tuple[int, Rule]]) -> _Program:
    """A binary search over (first number, rule).

    A short filter is quicker for a room to load, so ranges share a rule's code as far as a jump
    can reach.
    """
    code: _Program = []
    starts = {}
    for rule in dict.fromkeys(rule for _, rule in ranges):
        starts[rule] = len(ranges) - 1 + len(code)
        code += _compile_rule(rule)
    if max(starts.values()) <= _LONGEST_SKIP:
        return [*_comparisons(ranges, 0, starts), *code]
    middle = len(ranges) // 2
    below, above = _search(ranges[:middle]), _search(ranges[middle:])
    if len(below) <= _LONGEST_SKIP:
        return [(_IF_AT_LEAST, len(below), 0, ranges[middle][0]), *below, *above]
    return [(_IF_AT_LEAST, 0, 1, ranges[middle][0]), (_JUMP, 0, 0, len(below)), *below, *above]


_UNKNOWN = fail(errno.ENOSYS)


def compile_filter(
    machine: str, rules: Mapping[int, Rule], otherwise: int = _UNKNOWN, foreign: int = KILL
) -> bytes:
    """Numbers without a rule, x32 ones included, get `otherwise`. Other ABIs get `foreign`."""
    ranges: list[tuple[int, Rule]] = []
    default = Rule(otherwise)
    for number in range(max(rules) + 2):
        rule = rules.get(number, default)
        if not ranges or ranges[-1][1] != rule:
            ranges.append((number, rule))
    program = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]),
        (_RETURN, 0, 0, foreign),
        (_LOAD, 0, 0, 0),
        *_search(ranges),
    ]
    return b"".join(struct.pack("<HBBI", *instruction) for instruction in program)
