"""Works out whom an image's sudoers lets become root. No I/O.

Sandroom's sudo gives a user all of root or nothing. So only a rule for every command with no
password can be honoured, and any other that the user could make use of has to be reported.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_INCLUDE = re.compile(r"[#@]include(dir)?\s+\"?(.+?)\"?")
_COMMENT = re.compile(r"#(?!\d).*")  # with a digit, it is an id
_RULE = re.compile(r"((?:[^\s,]+\s*,\s*)*[^\s,]+)\s+(\S.*)")  # the users, and their rights
_EVERYTHING = re.compile(r"ALL=(\((ALL|root)(:\w+)?\))?((NO)?(PASSWD|SETENV):)*ALL")
# With these, a rule that asks for a password may need none, or another user's.
_OTHER_AUTHENTICATION = re.compile(r"!\s*authenticate|exempt_group")
_ROOTS_PASSWORD = re.compile(r"(?<![!\w])(rootpw|targetpw|runaspw)")
_MAX_LINE = 4096  # of a list of users, which is matched by backtracking


class Include(NamedTuple):
    path: str
    is_folder: bool


class Account(NamedTuple):
    name: str
    uid: int
    names: frozenset[str]  # all that stands for it in a rule
    has_password: bool  # one that can be given, even if it is empty


class Rights(NamedTuple):
    """`partial` has, by user name, a rule that grants something other than all of root."""

    uids: list[int]
    partial: dict[str, str]


def lines_of(text: str) -> Iterator[str | Include]:
    for line in text.replace("\\\n", " ").splitlines():
        if included := _INCLUDE.fullmatch(line.strip()[:_MAX_LINE]):
            yield Include(included[2], bool(included[1]))
        elif line := _COMMENT.sub("", line).strip():
            yield line


def is_included(name: str) -> bool:
    """Whether sudo reads a file of that name in an included folder."""
    return "." not in name and not name.endswith("~")


def _rows(table: str, width: int) -> list[list[str]]:
    return [row for line in table.splitlines() if len(row := line.split(":")) >= width]


def accounts(passwd: str, group: str, shadow: str) -> list[Account]:
    hashes = {row[0]: row[1] for row in _rows(shadow, 2)}
    groups: dict[str, list[str]] = {}  # by a member's name, or by ":" and a primary group's id
    for name, _, gid, members, *_ in _rows(group, 4):
        for key in (f":{gid}", *members.split(",")):
            groups.setdefault(key, []).extend([f"%{name}", f"%#{gid}"])
    found = []
    for name, password, uid, gid, *_ in _rows(passwd, 7):
        if re.fullmatch("[0-9]{1,9}", uid):
            names = {"ALL", name, f"#{uid}", *groups.get(name, ()), *groups.get(f":{gid}", ())}
            hashed = hashes.get(name, "*") if password == "x" else password
            found.append(Account(name, int(uid), frozenset(names), hashed[:1] not in ("*", "!")))
    return found


def _matches(users: str, names: Mapping[str, bool]) -> bool | None:
    """The last item that is about the user decides. `names` has the verdict on each such item."""
    verdict = None
    for item in users.split(","):
        name = item.strip().lstrip("!").strip('"')
        if name in names:
            verdict = names[name] != item.count("!") % 2
    return verdict


def _rules_for(account: Account, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each line that is about the account, and its rights without spaces."""
    names = dict.fromkeys(account.names, True)
    for line in lines:
        if line.startswith("User_Alias"):
            for definition in line.removeprefix("User_Alias").split(":"):
                alias, _, users = definition.partition("=")
                if (verdict := _matches(users, names)) is not None:
                    names[alias.strip()] = verdict
    for line in lines:
        rule = _RULE.match(line[:_MAX_LINE])
        if rule and not line.startswith("Defaults") and _matches(rule[1], names):
            yield line, "".join(line[rule.start(2) :].split())


def rights(lines: list[str], users: Iterable[Account]) -> Rights:
    users = list(users)
    defaults = "\n".join(line for line in lines if line.startswith("Defaults"))
    anyone_can = bool(_OTHER_AUTHENTICATION.search(defaults)) or (
        bool(_ROOTS_PASSWORD.search(defaults)) and any(u.has_password for u in users if not u.uid)
    )
    found = Rights([], {})
    for account in (user for user in users if user.uid):
        can_authenticate = anyone_can or account.has_password
        has_all, partial = False, ""
        for line, granted in _rules_for(account, lines):  # as in sudo, the last match wins
            is_free = "NOPASSWD:" in granted
            takes_back = "!" in granted or re.search(r"(?<!NO)PASSWD:", granted) or not is_free
            if _EVERYTHING.fullmatch(granted):
                has_all = not takes_back
                partial = line if takes_back and can_authenticate else ""
            elif takes_back if has_all else is_free or can_authenticate:
                has_all, partial = False, line
        if has_all:
            found.uids.append(account.uid)
        elif partial:
            found.partial[account.name] = partial
    return found
