"""Writes the bash code that drives a session's shell. Does no I/O.

The shell is interactive, since only then can SIGINT abandon a command and leave the shell alive.
Its stdin is a socket to the host, which sends two lines for each command. The first sources a
script that runs the command, and the second reports the exit code on that socket. So a command's
output is never searched for a marker.

The script and the command's own pipes are descriptors of a `roomd hold` process
(guest/roomd/script.c). All of this code has to work under `set -eu`, and whatever aliases and
functions the user has defined.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

OPTIONS = ("--norc", "--noediting", "+H", "+o", "history", "-E", "-i")
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
STOPPED = 137  # the exit code of a command that was stopped, as for `exec`
_NOTES, _SCRIPT = 8, 9  # the holder's descriptors. The first is an empty pipe.
_STDIN, _STDOUT, _STDERR = (
    f'{n}{way}"/proc/$__sandroom_holder/fd/{n}"' for n, way in enumerate("<>>")
)


def quote(text: str) -> str:
    """Quotes text as one word. With single quotes, bash takes quadratic time for many of them."""
    for character in '\\"$`':  # the backslash first, since the others add some
        text = text.replace(character, f"\\{character}")
    return f'"{text}"'


def _one_line(code: str) -> str:
    return " ".join(code.split())


# SIGINT unwinds every loop and function, unless the user traps it. The report puts that trap back.
_ABANDON = rf"""
    \builtin trap -p INT >>"/proc/$__sandroom_holder/fd/{_NOTES}" || ((1));
    __sandroom_undo+="\builtin . /proc/$__sandroom_holder/fd/{_NOTES};";
    \builtin trap - INT; \builtin kill -INT "$$"; ((1))
"""
_ON_STOP = _one_line(rf"""{{ case ${{BASH_SOURCE[0]:+sourcing}}:${{__sandroom_holder-}} in
    sourcing:?*) __sandroom_was_stopped=1; {_ABANDON};; esac; }} 2>/dev/null""")
# Under `set -e`, this runs just before bash would exit, and ends only the command.
_ON_ERROR = _one_line(rf"""{{ case $-:${{BASHPID-}}:${{__sandroom_holder-}} in
    *e*:$$:?*) __sandroom_status=$?; {_ABANDON};; esac; }} 2>/dev/null""")
# Under `set -e`, bash still exits at an error such as an unset variable, or if the trap above does
# not run: the user may have replaced it, and bash never runs it again once a stop has cut it short.
# The shell then leaves its state in the notes, for the next shell to source.
# In the first case the command's stdin is still in place. The second looks like `exit` from here,
# so it counts only if the command lacks that word.
_ON_EXIT = _one_line(rf"""{{ case $?:$-:${{__sandroom_holder-}}:${{BASH_COMMAND-}} in
    0:* | *:exit | *:exit\ *) ;;
    *:*e*:[0-9]*:*)
        __sandroom_options="\builtin set -o ${{SHELLOPTS//:/ -o }}"; \builtin set +eu;
        [[ ! -S /proc/$$/fd/0 ||
            ! $__sandroom_may_exit &&
            ($__sandroom_was_stopped || $(\builtin trap -p ERR) != *__sandroom*) ]] &&
        __sandroom_state=$(
            \builtin unset BASH_ARGV0 BASH_COMMAND BASH_SUBSHELL BASHPID LINENO RANDOM
                __sandroom_was_stopped;
            \builtin echo 'unset $(compgen -e); trap - ERR; __sandroom_flags=H';
            \builtin printf 'cd -- %q\n' "$(\builtin pwd)";
            \builtin shopt -p; \builtin declare -p; \builtin umask -p; \builtin trap -p;
            \builtin alias -p; \builtin declare -f; ((1))) &&
        {{ \builtin printf '%s\n' "$__sandroom_state" "$__sandroom_options" &
        }} >>"/proc/$__sandroom_holder/fd/{_NOTES}";;
    esac; }} 2>/dev/null""")


class Report(NamedTuple):
    number: int
    exit_code: int
    took_over: bool = False  # this shell has the state of one that ended
    lost_output: bool = False  # the command killed the holder of its pipes


def parse_report(line: bytes) -> Report | None:
    if found := re.fullmatch(rb"(\d{1,18}) (\d{1,3}) (H?)(L?)", line):
        return Report(int(found[1]), int(found[2]) % 256, bool(found[3]), bool(found[4]))
    return None


def report(number: int) -> str:
    """Gives the line that cleans up after a command, however it ended, and reports its exit code.

    It can be repeated. If `builtin` turns out to be a function, POSIX mode can still remove that.
    """
    line = rf"""
        __sandroom_status=${{__sandroom_status-$?}} __sandroom_text=;
        \builtin unset __sandroom_text || ((1));
        [[ ! ${{__sandroom_text+set}} ]] ||
            {{ POSIXLY_CORRECT=1; \unset -f builtin; \unset POSIXLY_CORRECT __sandroom_text; }};
        \builtin eval "${{__sandroom_undo-}} ${{__sandroom_errexit:+\\builtin set -e;}} ((1))";
        \builtin kill -KILL "${{__sandroom_holder-}}" || __sandroom_flags+=L;
        \builtin printf '\n%s\n' "{number} $__sandroom_status ${{__sandroom_flags-}}" >&0;
        \builtin unset __sandroom_{{status,undo,errexit,flags,holder,options,may_exit}}
    """
    return f"{_one_line(line)}\n"


def set_up(notes_holder: int = 0) -> str:
    """Gives a new shell's first lines. `notes_holder` may have the state of the last shell."""
    lines = [
        "exec >/dev/null 2>&1; unset HISTFILE MAILCHECK; shopt -u promptvars",
        f"trap 'set +e; exit 143' TERM; trap -- {quote(_ON_STOP)} URG",
        f"trap -- {quote(_ON_ERROR)} ERR; trap -- {quote(_ON_EXIT)} EXIT",
        '[[ ! ${BASH_ENV-} ]] || . "$BASH_ENV"',  # as `bash -c` does
    ]
    if notes_holder:
        lines.append(rf"\builtin . /proc/{notes_holder}/fd/{_NOTES}")
    return "\n".join([*lines, ""])


def run(holder: int, command: str) -> str:
    """Gives the line that sources a command's script.

    At `exit`, bash undoes the script's redirections before it runs the user's EXIT trap. Those of
    this line stay.
    """
    source = rf"__sandroom_holder={holder}; \builtin . /proc/{holder}/fd/{_SCRIPT}"
    if re.search(r"\bexit\b", command):
        return f"__sandroom_may_exit=1 {source} {_STDOUT} {_STDERR}\n"
    return f"{source}\n"


def script(
    command: str,
    *,
    last_exit_code: int,
    exports: Mapping[str, str | None],
    variables: Mapping[str, str],
    env: Mapping[str, str],
    cwd: str | None,
) -> str:
    """Gives the script that runs one command.

    `exports` are lasting changes to variables, where None removes one. `variables` last too, but
    are not exported. `env` and `cwd` are for this command only.

    The command runs as one group, so that an error such as an unset variable ends all of it, as
    in a script. If it does not parse as a whole, or may use an alias that it defines, bash takes
    it line by line. Under `set -e` another bash first reports a syntax error, which is fatal.
    """
    lines = []
    for name, value in exports.items():
        change = f"unset -v {name}" if value is None else f"export {name}={quote(value)}"
        lines.append(rf"\builtin {change} || ((1))")
    for name, value in variables.items():
        # An earlier `declare -i` or `-n` would make bash evaluate the value, so those go first.
        lines += [
            rf"{{ \builtin unset -n {name} && \builtin unset -v {name}; }} {_STDERR} ||"
            r" { __sandroom_status=126; \builtin return 0; }",
            f"{name}={quote(value)}",
        ]
    if cwd is not None:
        lines += [
            r"\builtin printf -v __sandroom_undo '\\builtin cd -- %q && OLDPWD=%q;'"
            ' "${PWD-}" "${OLDPWD-}"',
            rf"\builtin cd -- {quote(cwd)} {_STDERR} ||"
            r" { __sandroom_status=126; \builtin return 0; }",
        ]
    assignments = "".join(f"{name}={quote(value)} " for name, value in env.items())
    evaluate = rf"{assignments}\builtin command eval" if env else r"\builtin eval"
    begin, end = (
        r"{ \__sandroom_begin && ((1)); { ",
        f"\n\n}} {_STDIN} {_STDOUT} {_STDERR}; }}\n\n__sandroom_status=$?",
    )
    by_lines = r'\builtin eval -- "$__sandroom_text"'
    check = f'"$BASH" -O extglob -n <<<"$__sandroom_text" {_STDERR}'
    may_be_group = 0 if re.search(r"\balias\b", command) else 1
    # After an unclosed quote, bash 5.2 misreads the next line that it parses. So the script is one
    # group, which is parsed first, and an empty line follows whatever can fail to parse.
    lines += [
        rf"__sandroom_text={quote(command)} __sandroom_parsed=; \builtin export -n __sandroom_text",
        r"__sandroom_begin() { \builtin unset __sandroom_parsed"
        r' ${__sandroom_parsed:+"__sandroom_text"};'
        rf" \builtin unset -f __sandroom_begin; \builtin return {last_exit_code}; }}",
        r"[[ $- != *e* ]] || { __sandroom_errexit=1; \builtin set +e; }",
        rf"(({may_be_group})) && \builtin eval"
        r""" "if ((0)); then { $__sandroom_text"$'\n\n}; fi'"""
        r" && __sandroom_parsed=1 || \builtin eval $'\n\n((1))'",
        r"[[ ! ${__sandroom_errexit-} ]] || { \builtin set -e; __sandroom_errexit=; }",
        "if [[ $__sandroom_parsed ]]",
        f'then {evaluate} {quote(begin)}"$__sandroom_text"{quote(end)}',
        f"elif [[ $- != *e* ]] || {check}",
        f"then {evaluate} {quote(begin + by_lines + end)}",
        "else __sandroom_status=2; fi",
    ]
    return "\n".join(["{", *lines, "} 2>/dev/null\n\n"])
