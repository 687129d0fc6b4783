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
    mask: int = 0xFFFFFFFF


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
                (_AND, 0, 0, condition.mask),
                (_IF_EQUAL, 0, len(case), condition.value),
            ]
        program += case
    return [*program, (_RETURN, 0, 0, rule.otherwise)]


def _search(ranges: list[tuple[int, Rule]]) -> _Program:
    """A binary search over (first number, rule). A short filter is quicker for a room to load."""
    if len(ranges) == 1:
        return _compile_rule(ranges[0][1])
    middle = len(ranges) // 2
    below, above = _search(ranges[:middle]), _search(ranges[middle:])
    if len(below) < 256:
        return [(_IF_AT_LEAST, len(below), 0, ranges[middle][0]), *below, *above]
    return [(_IF_AT_LEAST, 0, 1, ranges[middle][0]), (_JUMP, 0, 0, len(below)), *below, *above]


_UNKNOWN = fail(errno.ENOSYS)


def compile_filter(
    machine: str, rules: Mapping[int, Rule], otherwise: int = _UNKNOWN, foreign: int = KILL
) -> bytes:
    """Numbers without a rule, x32 ones included, get `otherwise`. Other ABIs get `foreign`."""
    ranges: list[tuple[int, Rule]] = []
    for number in range(max(rules) + 2):
        rule = rules.get(number, Rule(otherwise))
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
