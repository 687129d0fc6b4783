"""The interpreters of JavaScript, TypeScript and R. guest/node and guest/r are the other ends."""

import json
import re

from sandroom.api import inputs
from sandroom.api.errors import InvalidRequestError, UnsupportedError
from sandroom.api.operations.contexts import LANGUAGES
from sandroom.api.operations.rooms import RunCell
from sandroom.images.bare_root import NODE_RUNNER, R_RUNNER
from sandroom.protocol.stream import Stream
from sandroom.rooms.features import r_code
from sandroom.rooms.features.cells import Interpreter


class _ImageInterpreter(Interpreter):
    """One whose program the room may lack."""

    needs_sigint = True
    command: str
    if_missing: tuple[str, str]  # the error's message and hint

    async def _start(self) -> Stream:
        workdir = self.context.cwd if self.context else self._room.exec_defaults.workdir
        return self._spawn(["/bin/sh", "-c", f"exec {self.command}"], workdir)

    def _explain_not_found(self) -> str:
        self._stream = None  # it had no variables to lose
        raise UnsupportedError(*self.if_missing)


class NodeInterpreter(_ImageInterpreter):
    # Node cannot move a descriptor itself, and a cell's stdin must not be the host's socket.
    command = f"node --experimental-vm-modules {NODE_RUNNER}/main.cjs 3<&0 </dev/null"
    if_missing = (
        "JavaScript and TypeScript cells need Node 18 or later, and the room has none.",
        'Pass image=Image().conda("nodejs"), or install Node under /usr on the host. '
        'wall="isolate" needs no Node.',
    )

    def _write_inputs(self, op: RunCell) -> object:
        from sandroom.walls.isolate.inputs import declaration

        return declaration(inputs.read(op, "javascript"))

    def _encode(self, request: dict[str, object], op: RunCell) -> bytes:
        language = op.language or (self.context.language if self.context else "javascript")
        is_typescript = LANGUAGES[language.lower()] == "typescript"
        return json.dumps({**request, "typescript": is_typescript}).encode()


def _check_r_text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise InvalidRequestError("R cannot hold a NUL or a lone surrogate, in code or in inputs.")
    return text


class RInterpreter(_ImageInterpreter):
    command = f"Rscript {R_RUNNER}/main.R"
    if_missing = (
        "R cells need R, and the room has none.",
        'Pass image=Image().apt("r-base-core") or Image().conda("r-base").',
    )

    def _check(self, op: RunCell) -> None:
        _check_r_text(op.code)

    def _write_inputs(self, op: RunCell) -> object:
        lines = []
        for name, value in inputs.read(op, "r").items():
            try:
                lines.append(f"{name} <- evalq({r_code.literal(inputs.as_json(value))}, baseenv())")
            except (TypeError, ValueError) as error:
                raise inputs.cannot_cross(name, error) from None
        return _check_r_text("\n".join(lines))

    def _encode(self, request: dict[str, object], op: RunCell) -> bytes:
        return r_code.literal(request).encode(errors="replace")


INTERPRETERS = {"node": NodeInterpreter, "r": RInterpreter}
