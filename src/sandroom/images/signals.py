"""Reads an image's STOPSIGNAL. The numbers are Linux's, whatever system the caller has."""

_NAMES = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS"""
_RTMIN, _RTMAX = 34, 64
_NUMBERS = {
    **{name: number for number, name in enumerate(_NAMES.split(), start=1)},
    "IOT": 6,
    "CLD": 17,
    "POLL": 29,
    "RTMIN": _RTMIN,
    "RTMAX": _RTMAX,
    **{f"RTMIN+{offset}": _RTMIN + offset for offset in range(1, 16)},
    **{f"RTMAX-{offset}": _RTMAX - offset for offset in range(1, 15)},
    **{str(number): number for number in range(1, _RTMAX + 1)},
}


def signal_number(text: str) -> int | None:
    """Takes a number, or a name with or without SIG. Gives None if there is no such signal."""
    return _NUMBERS.get(text.upper().removeprefix("SIG"))
