"""Builds a Dockerfile by translating each stage into the engine's build steps."""

import io
import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sandroom.api import images as model
from sandroom.api.errors import InvalidRequestError, naming, suggestion
from sandroom.api.images import AnyStep, ImageInfo
from sandroom.api.specs import WORKSPACE, Network
from sandroom.images.dockerfile import syntax, words
from sandroom.images.dockerfile.context import Context
from sandroom.images.dockerfile.healthcheck import parse_healthcheck
from sandroom.images.dockerfile.syntax import Instruction
from sandroom.images.dockerfile.words import Malformed
from sandroom.images.oci import is_native
from sandroom.images.references import is_official
from sandroom.images.signals import signal_number
from sandroom.sdk.host_paths import host_errors
from sandroom.sdk.image.copies import Copies
from sandroom.sdk.image.session import BuildSession

_FROM = re.compile(r"(\S+)(?:\s+as\s+([a-z][a-z0-9_.-]*))?", re.IGNORECASE)
_MAX_STAGE_DEPTH = 100
# Docker takes these with no ARG. They have no effect here, where a step has its room's proxy.
_PREDEFINED_ARG = re.compile(r"(?i:(?:https?|ftp|no|all)_proxy)|BUILDKIT_\w+")


def _check_step(step: model.Configure) -> None:
    """A constructor checks no field, and an image with a bad one could be stored but not read."""
    try:
        msgspec.json.decode(msgspec.json.encode(step), type=model.Configure)
    except (msgspec.ValidationError, UnicodeError) as error:
        if "length <=" in str(error):
            cause = "an argument is longer than 128 KiB"
            raise Malformed(cause, "Put it in a file, and COPY that.") from None
        raise Malformed(f"an argument cannot be used ({error})") from None


class Build:
    """One build of a Dockerfile. The constructor blocks to read the file.

    Only the stages that the target needs are built. `inline` takes the place of the file's text.
    A file that is not trusted gets the host's logins only if `network` says so, and cannot choose
    a host by way of an image's package sources.
    """

    def __init__(
        self,
        path: Path,
        context: Path,
        args: Mapping[str, str],
        network: Network,
        inline: str | None = None,
        *,
        is_trusted: bool = True,
    ) -> None:
        with host_errors():
            with path.open("rb") if inline is None else io.BytesIO(inline.encode()) as file:
                self.file = syntax.parse(file.read(syntax.MAX_SIZE + 1), path.name)
            self.context = Context(context, path)
        self.args = args
        self.network = replace(network, registries=network.registries or is_trusted or "anonymous")
        self._is_trusted = is_trusted
        self._official: set[str] = set()  # the ids of images whose base the file cannot have made
        self.globals: dict[str, str] = {}
        self._names: list[str] = []
        self._built: dict[int, tuple[ImageInfo, dict[str, str]]] = {}
        self._external_images: dict[str, ImageInfo] = {}
        self._caches: dict[str, str] = {}  # as in BuildImage
        self._depth = 0

    @contextmanager
    def errors_at(self, instruction: Instruction) -> Iterator[None]:
        """Adds the instruction's file and line to an error that is raised in the block."""
        try:
            with host_errors():
                yield
        except Malformed as error:
            raise syntax.line_error(self.file.name, instruction.line, error) from None

    def declare_args(self, text: str, into: dict[str, str], known: Mapping[str, str]) -> None:
        """Applies an ARG instruction to `into`. Its defaults may use the variables in `known`."""
        for word in words.split(text, self.file.escape):
            name, has_default, default = word.partition("=")
            if not name:
                raise Malformed("ARG needs a name")
            if name in self.args:
                into[name] = self.args[name]
            elif has_default:
                into[name] = words.expand(default, {**known, **into}, self.file.escape)
            elif name in self.globals:
                into[name] = self.globals[name]

    def _read_from_lines(self, architecture: str, target: str | None) -> None:
        for from_line, *_ in self.file.stages:
            with self.errors_at(from_line):
                if not (found := _FROM.fullmatch(from_line.text)):
                    raise Malformed("FROM takes IMAGE, and perhaps AS NAME")
                name = (found[2] or "").lower()
                if name and name in self._names:
                    raise Malformed(f"two stages are called {name}")
                self._names.append(name)
        platform = {"PLATFORM": f"linux/{architecture}", "OS": "linux", "ARCH": architecture}
        platform |= {"VARIANT": "", "OSVERSION": ""}
        self.globals = {side + k: v for side in ("BUILD", "TARGET") for k, v in platform.items()}
        self.globals["TARGETSTAGE"] = target or self._names[-1] or "default"
        for instruction in self.file.arguments:
            with self.errors_at(instruction):
                self.declare_args(instruction.text, self.globals, {})

    def _image_sources(self, base: ImageInfo) -> model.ImageSources:
        if self._is_trusted:
            return msgspec.UNSET
        return "base" if base.id in self._official else "none"

    def check_args(self) -> None:
        """Refuses a build argument that no ARG declares, so that a typo is not ignored."""
        declared = set()
        for instruction in itertools.chain(self.file.arguments, *self.file.stages):
            if instruction.name == "arg":
                for word in words.split(instruction.text, self.file.escape):
                    declared.add(word.partition("=")[0])
        for name in itertools.filterfalse(
            _PREDEFINED_ARG.fullmatch, sorted(self.args.keys() - declared)
        ):
            raise InvalidRequestError(
                f"{self.file.name} has no ARG {name!r:.80}.",
                f"It has: {', '.join(sorted(declared)) or 'none'}.",
            )

    async def run(self, session: BuildSession, target: str | None) -> ImageInfo:
        self._read_from_lines(await session.architecture(), target)
        if target is None:
            return (await self._stage(session, len(self._names) - 1))[0]
        if not target or target.lower() not in self._names:
            raise InvalidRequestError(
                f"{self.file.name} has no stage {target!r:.80}.",
                suggestion(target, filter(None, self._names)),
            )
        return (await self._stage(session, self._names.index(target.lower())))[0]

    async def find(
        self, session: BuildSession, name: str, before: int, instruction: Instruction
    ) -> tuple[ImageInfo, dict[str, str]]:
        """Resolves a name in FROM or COPY --from to an image, and the ARG values that it passes on.

        It tries the stages before number `before`, then the stored images, and then a registry.
        """
        if not name:
            raise Malformed("the image's name is empty", "Give its ARG a value.")
        if name.isdecimal() and len(name) < 6:
            if int(name) >= before:
                raise Malformed(f"no stage {name} comes before this one")
            return await self._stage(session, int(name))
        if name.lower() in self._names[:before]:
            return await self._stage(session, self._names.index(name.lower()))
        if instruction.name != "from" and name.lower() in self._names[before + 1 :]:
            raise Malformed(f"the stage {name:.80} comes after this one", "Move it up.")
        if name not in self._external_images:
            with naming(f"{self.file.name}, line {instruction.line}"):
                self._external_images[name] = await session.find(name)
            # A stored image with such a name is the caller's. An id can be of any that was pulled.
            if is_official(name) and not model.is_image_id(name):
                self._official.add(self._external_images[name].id)
        return self._external_images[name], {}

    async def _stage(self, session: BuildSession, number: int) -> tuple[ImageInfo, dict[str, str]]:
        if number in self._built:
            return self._built[number]
        from_line, *body = self.file.stages[number]
        self._depth += 1
        with self.errors_at(from_line):
            if self._depth > _MAX_STAGE_DEPTH:
                raise Malformed(f"over {_MAX_STAGE_DEPTH} stages depend on one another")
            native = self.globals["TARGETPLATFORM"]
            wanted = words.expand(from_line.flags.get("platform", native), self.globals)
            if not is_native(wanted, native.partition("/")[2]):
                raise Malformed(f"rooms here are {native}, not {wanted:.40}", "Drop --platform.")
            name = words.expand(from_line.text.split()[0], self.globals, self.file.escape)
            base, inherited = await self.find(session, name, number, from_line)
            if triggers := base.config.on_build:
                cause = f"{name:.80} has ONBUILD {triggers[0]:.80}, and ONBUILD is not supported"
                raise Malformed(cause, "Start from its own base, and write those steps here.")
        sources = self._image_sources(base)
        # As in Docker, there is always a PATH to add to.
        base = await session.build(base.id, [model.Configure(env={"PATH": "$PATH"}, extends=True)])
        stage = _Stage(self, session, number, base, inherited, sources)
        for instruction in body:
            with self.errors_at(instruction):
                await stage.add(instruction)
        image = await session.build(base.id, stage.steps, caches=self._caches)
        self._built[number] = image, stage.arguments
        if sources == "base":
            self._official.add(self._built[number][0].id)
        self._depth -= 1
        return self._built[number]


class _Stage:
    """Collects the steps of one stage, and tracks the variables, user and folder between them."""

    def __init__(
        self,
        build: Build,
        session: BuildSession,
        number: int,
        base: ImageInfo,
        arguments: dict[str, str],
        sources: model.ImageSources,
    ) -> None:
        self._sources = sources
        self.steps: list[AnyStep] = []
        self.arguments = dict(arguments)  # as in BuildKit, the later of an ARG and an ENV counts
        self._build = build
        self._session = session
        self._number = number
        self._escape = build.file.escape
        self._env = dict(base.config.env)
        self._user = base.config.user or "root"
        self._cwd = base.config.workdir or (WORKSPACE if base.base == "host" else "/")
        self._shell = base.config.shell or ("/bin/sh", "-c")
        self._has_cmd = False

    def _expand(self, text: str) -> str:
        return words.expand(text, self._env | self.arguments, self._escape)

    def _label(self, instruction: Instruction) -> str:
        return f"{self._build.file.name}, line {instruction.line}: {instruction}"

    def _argv(self, instruction: Instruction) -> tuple[str, ...]:
        listed = instruction.as_list
        return (*self._shell, instruction.text) if listed is None else tuple(listed)

    async def add(self, instruction: Instruction) -> None:
        count = len(self.steps)
        await self._translate(instruction)
        for step in self.steps[count:]:
            if isinstance(step, model.Configure):
                _check_step(step)

    async def _translate(self, instruction: Instruction) -> None:
        text, steps = instruction.text, self.steps
        match instruction.name:
            case "arg":
                self._build.declare_args(text, self.arguments, self._env)
            case "env":
                stated = self._variables(text)
                self._env |= stated
                for name in stated:
                    self.arguments.pop(name, None)
                steps.append(model.Configure(env=stated))
            case "user":
                self._user = self._expand(text) or "root"
                steps.append(model.Configure(user=self._user))
            case "workdir":
                self._cwd = model.absolute(posixpath.join(self._cwd, self._expand(text)))
                label = self._label(instruction)
                steps.append(model.Workdir(label=label, path=self._cwd, owner=self._user))
            case "shell":
                self._shell = self._argv(instruction)
                steps.append(model.Configure(shell=self._shell))
            case "cmd":
                self._has_cmd = True
                steps.append(model.Configure(cmd=self._argv(instruction)))
            case "entrypoint":
                cmd = None if self._has_cmd else ()
                steps.append(model.Configure(entrypoint=self._argv(instruction), cmd=cmd))
            case "healthcheck":
                steps.append(model.Configure(healthcheck=parse_healthcheck(instruction)))
            case "stopsignal":
                if not signal_number(name := self._expand(text)):
                    raise Malformed(f"there is no signal {name!r:.40}", "Write SIGTERM, or 15.")
                steps.append(model.Configure(stop_signal=name))
            case "run":
                mounts = await self._copies(instruction).mounts(self._user)
                steps.append(self._run(instruction, mounts))
            case "copy" | "add":
                steps += await self._copies(instruction).steps()

    def _variables(self, text: str) -> dict[str, str]:
        stated = words.split(text, self._escape)
        pairs = [word.split("=", 1) for word in stated]
        if "=" not in stated[0]:  # the older form, in which the rest of the line is the value
            pairs = [text.split(None, 1)]
        found = {self._expand(pair[0]): self._expand(pair[1]) for pair in pairs if len(pair) == 2}
        if any(len(pair) != 2 for pair in pairs) or any(not n or "=" in n for n in found):
            raise Malformed("ENV takes NAME=VALUE", "Quote a value that has spaces.")
        return found

    def _run(self, instruction: Instruction, mounts: list[model.AnyMount]) -> model.Run:
        command: str | tuple[str, ...] = self._argv(instruction)
        if documents := instruction.heredocs:
            first, *others = syntax.split_arguments(instruction.text, self._escape)
            if not others and syntax.heredoc_name(first):  # the whole command is the document
                script = documents[0].text
            else:
                script = instruction.text + "".join(f"\n{d.text}{d.name}" for d in documents)
            command = script if script.startswith("#!") else (*self._shell, script)
        if not command:
            raise Malformed("RUN needs a command")
        is_offline = instruction.flags.get("network", "").lower() == "none"
        return model.Run(
            label=self._label(instruction),
            command=command,
            user=self._user,
            cwd=self._cwd,
            env=dict(self.arguments),
            network=Network() if is_offline else self._build.network,
            image_sources=self._sources,
            mounts=tuple(mounts) or msgspec.UNSET,
        )

    def _copies(self, instruction: Instruction) -> Copies:
        async def find_image(name: str) -> str:
            return (await self._build.find(self._session, name, self._number, instruction))[0].id

        return Copies(
            instruction=instruction,
            label=self._label(instruction),
            cwd=self._cwd,
            variables=self._env | self.arguments,
            escape=self._escape,
            session=self._session,
            context=self._build.context,
            network=self._build.network,
            find_image=find_image,
        )
