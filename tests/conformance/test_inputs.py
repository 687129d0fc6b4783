"""`inputs=` makes data a cell's variables, with no quoting."""

import dataclasses
import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from sandroom import InvalidRequestError, Room

AWKWARD = "a'b\"c\\ `d` $(echo e) ${f} !g\n\u2028é //# sourceURL=h\n"
MOMENT = datetime(2024, 2, 29, 1, 2, 3, 456789, UTC)


@dataclasses.dataclass
class Line:
    price: Decimal
    at: datetime


LINES = [Line(Decimal("1.10"), MOMENT)]
AS_TEXT = [{"price": "1.10", "at": "2024-02-29T01:02:03.456789+00:00"}]


def test_in_python_and_bash():
    with Room() as room:
        cell = room.run(
            "text, lines, raw", inputs={"text": AWKWARD, "lines": LINES, "raw": b"\xff"}
        )
        assert cell.value == [AWKWARD, [{"price": Decimal("1.10"), "at": MOMENT}], b"\xff"]
        assert room.run("text").value == AWKWARD

        def bash(code, **inputs):
            return room.run(code, language="bash", inputs=inputs)

        assert bash('printf %s "$text"', text=AWKWARD).stdout == AWKWARD
        assert json.loads(bash('echo "$lines"', lines=LINES).stdout) == AS_TEXT
        assert bash("/bin/echo ${#long}", long="x" * 200_000).stdout == "200000\n"
        bash("declare -i count; readonly fixed=1")
        assert bash('echo "$count"', count="1+1").stdout == "1+1\n"
        refused = bash("echo ran", fixed=2)
        assert (refused.exit_code, refused.stdout) == (126, "") and "readonly" in refused.stderr

        for language, name in [("python", "a b"), ("python", "host"), ("bash", "UID")]:
            with pytest.raises(InvalidRequestError, match="cannot name an input"):
                room.run("1", language=language, inputs={name: 1})
        with pytest.raises(InvalidRequestError, match="'door' cannot be passed"):
            room.run("1", inputs={"fine": 1, "door": object()})


@pytest.mark.backends("container", "remote")
@pytest.mark.family("isolate")
def test_in_an_isolate():
    data = {"__proto__": 1, "$sandroom": ["bytes", ""], "n": [-(2**70), 1e-9, b"\xff"]}
    with Room(wall="isolate") as room:
        room.run("const text = 1")
        cell = room.run(
            "[text, lines, data]", inputs={"text": AWKWARD, "lines": LINES, "data": data}
        )
        assert cell.value == [AWKWARD, AS_TEXT, data]
        assert room.run("const lines = 2; [lines, text]").value == [2, AWKWARD]
        for name in ("a=1,b", "class", "host", ""):
            with pytest.raises(InvalidRequestError, match="cannot name an input"):
                room.run("1", inputs={name: 1})
