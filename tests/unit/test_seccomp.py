"""The compiled filter, read by a small BPF interpreter. test_wall has it in the real kernel."""

import errno
import platform
import random
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest

from sandroom.linux import syscalls
from sandroom.linux.programs import syscall_numbers
from sandroom.linux.seccomp import ALLOW, KILL, Argument, Rule, compile_filter, fail
from sandroom.walls.container import driver
from sandroom.walls.driver import LaunchConfig, PackerFolder

X86_64, I386, AARCH64, ARM = 0xC000003E, 0x40000003, 0xC00000B7, 0x40000028
RULES = syscalls.room_rules(syscall_numbers(), writes_to_host=True)


def verdict(program, architecture, number, *arguments):
    data = struct.pack("<IIQ6Q", number, architecture, 0, *(*arguments, *[0] * 6)[:6])
    position = accumulator = 0
    while True:
        code, if_true, if_false, constant = struct.unpack_from("<HBBI", program, position * 8)
        position += 1
        if code == 0x06:
            return constant
        if code == 0x20:
            (accumulator,) = struct.unpack_from("<I", data, constant)
        elif code == 0x54:
            accumulator &= constant
        elif code == 0x05:
            position += constant
        else:
            holds = {0x15: accumulator == constant, 0x35: accumulator >= constant}[code]
            position += if_true if holds else if_false


@pytest.mark.parametrize(
    ("machine", "native", "foreign"), [("x86_64", X86_64, I386), ("aarch64", AARCH64, ARM)]
)
def test_foreign_abis_are_refused(machine, native, foreign):
    program, read = compile_filter(machine, RULES), syscall_numbers()["read"]
    assert verdict(program, native, read) == ALLOW
    assert verdict(program, foreign, read) == KILL
    assert verdict(program, native, 0x40000000 | read) == fail(errno.ENOSYS)  # x32


@pytest.mark.parametrize("argument", [0, 1, 2, 0o4755, 0x5412, 0x10000000, 2**64 - 1])
def test_every_number_gets_its_rules_verdict(argument):
    program = compile_filter("x86_64", RULES)
    for number in range(1024):
        expected = fail(errno.ENOSYS)
        if rule := RULES.get(number):
            holding = (
                action
                for conditions, action in rule.cases
                if all(argument & c.mask == c.value for c in conditions)
            )
            expected = next(holding, rule.otherwise)
        assert verdict(program, X86_64, number, *[argument] * 6) == expected, number


@pytest.mark.parametrize("count", [1, 2, 3, 100, 130, 255, 256, 700])
def test_filters_of_any_length_keep_their_verdicts(count):
    """Past 255 instructions, a conditional jump cannot reach a rule that is shared."""
    chance = random.Random(count)
    errors = {number: chance.sample(range(1, 3 + count // 4), 2) for number in range(count)}
    rules = {
        number: Rule(fail(usual), (((Argument(0, 7),), fail(special)),))
        for number, (usual, special) in errors.items()
    }
    program = compile_filter("x86_64", rules, otherwise=ALLOW)
    for number, (usual, special) in errors.items():
        assert verdict(program, X86_64, number, 0) == fail(usual)
        assert verdict(program, X86_64, number, 7) == fail(special)
    assert verdict(program, X86_64, count) == ALLOW


@pytest.mark.parametrize("name", ["ptrace", "process_vm_writev", "pidfd_open", "chroot"])
def test_the_packer_has_none_of_the_calls_that_are_for_programs(name):
    host = SimpleNamespace(controllers={"cpu"}, cores=(0,), cores_of=lambda _: (0,))
    native = X86_64 if platform.machine() == "x86_64" else AARCH64

    def is_allowed(**options):
        config = LaunchConfig(**dict.fromkeys(LaunchConfig.LIMITS), **options)
        return verdict(driver._filter_for(host, config), native, syscall_numbers()[name]) == ALLOW

    assert is_allowed() and not is_allowed(packer_folder=PackerFolder(Path("/any"), True))
