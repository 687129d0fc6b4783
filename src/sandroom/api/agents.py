"""Coding agents: what a caller may ask of them, and what they give back. No I/O."""

import re
from typing import Literal, NamedTuple, cast, get_args
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from sandroom.api.errors import InvalidRequestError, SandroomError, UnsupportedError, suggestion
from sandroom.api.results import Denial, Enforced, State, StoppedBy
from sandroom.api.rules import (
    HOST_LOOPBACK,
    WEB_PORTS,
    is_plain_path,
    join_authority,
    normalise_host,
    split_authority,
)
from sandroom.api.specs import Secret

AgentName = Literal["claude-code", "codex", "opencode"]
PermissionMode = Literal["bypassPermissions", "acceptEdits", "default", "plan"]
EventType = Literal["text", "tool", "output", "denial", "notice"]
GIT_TOKEN = "SANDROOM_GIT_TOKEN"  # the secret's name
MAX_PROMPT = 4 << 20
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_URL_PATH = re.compile(r"[\w./~%+@:,=-]{0,1000}", re.ASCII)
_WORD = re.compile(r"\w[\w./:@+\[\]-]{0,254}")


class RepositoryError(SandroomError):
    """An agent's repository cannot be reached, read, or put in the room."""

    code = "repository_unusable"
    default_hint = "Check its URL. A private one needs git_token=."


class AgentInfo(Struct, frozen=True, kw_only=True):
    id: str  # also that of its room
    name: AgentName
    version: str
    model: str | None  # None is the CLI's default
    permission_mode: PermissionMode
    state: State
    created: float
    enforced: Enforced


class AgentEvent(Struct, frozen=True):
    """One step of an agent's run.

    Attributes:
        type: What it is: the agent's `"text"`, its call of a `"tool"`, that tool's `"output"`, a
            `"denial"` of a tool, or a `"notice"`.
        text: Its content.
        tool: The agent's own name for the tool, if it concerns one.
    """

    type: EventType
    text: str
    tool: str | None = None


class AgentUsage(Struct, frozen=True, kw_only=True):
    """What one run used, as the agent reports it.

    Attributes:
        input_tokens: The tokens that were sent to the model, including cached ones.
        cached_tokens: Those of them that were cached.
        output_tokens: The tokens that the model produced, including its reasoning.
        cost: The cost in US dollars by the agent's own price list, or `None` if it reports none.
    """

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None


class AgentResult(Struct, frozen=True, kw_only=True):
    """What an agent did in one run.

    Attributes:
        ok: Whether the agent finished, no tool was denied, and the diff was made. It does not mean
            that the work is right.
        error: Why the run is not `ok`.
        text: The agent's last message.
        diff: All changes since the repository was put in the room, as text that `git apply` takes.
        usage: The tokens and cost of this run.
        denials: The uses of tools that were refused, as by the permission mode.
        network_denials: What the room's network refused. That does not affect `ok`.
        events: The steps of the run, up to 4 MiB.
        truncated: Whether events were dropped.
        conversation: The id with which `Agent.run` can resume this conversation.
        stopped_by: The limit that stopped the run, if one did.
        seconds: How long it took.
    """

    ok: bool
    error: str | None
    text: str
    diff: str
    usage: AgentUsage
    denials: list[AgentEvent]
    network_denials: list[Denial] = []
    events: list[AgentEvent]
    truncated: bool
    conversation: str | None
    stopped_by: StoppedBy | None
    seconds: float


class Provider(NamedTuple):
    name: str
    url: str

    @property
    def key_variable(self) -> str:
        return f"{self.name.upper()}_API_KEY"

    @property
    def url_variable(self) -> str:
        return f"{self.name.upper()}_BASE_URL"


ANTHROPIC = Provider("anthropic", "https://api.anthropic.com")
OPENAI = Provider("openai", "https://api.openai.com/v1")


class Site(NamedTuple):
    """A URL as a room reaches it, without its login."""

    scheme: str
    host: str
    port: int
    path: str  # with no slash at its end

    @property
    def rule(self) -> str:
        return join_authority(self.host, self.port)

    def url(self, login: str = "") -> str:
        authority = self.rule.removesuffix(f":{WEB_PORTS[self.scheme]}")
        if login:
            authority = f"{login}@{authority}"
        return f"{self.scheme}://{authority}{self.path}"

    def secret(self, what: str, value: str, hosts: list[str]) -> Secret:
        if self.scheme == "http" and self.host != HOST_LOOPBACK:
            raise InvalidRequestError(
                f"The {what} would go to {self.host} unencrypted.", "Use an https:// URL."
            )
        return Secret(value.strip(), hosts)


def read_url(what: str, url: str) -> tuple[Site, str]:
    """Returns the site and the login. No error repeats the URL, which may hold a token."""
    try:
        parts = urlsplit(url.strip())
        login, _, authority = parts.netloc.rpartition("@")
        name, port = split_authority(authority)
        host = normalise_host(name)
        number = int(port or WEB_PORTS[parts.scheme])
        is_plain = _URL_PATH.fullmatch(parts.path) and is_plain_path(parts.path)
        if parts.scheme not in ("http", "https") or parts.query or parts.fragment or not is_plain:
            raise ValueError
    except (ValueError, KeyError):
        raise InvalidRequestError(
            f"The {what} is not an http:// or https:// URL of a host and a plain path.",
            "Write it as https://example.com/path. A room cannot use SSH.",
        ) from None
    host = HOST_LOOPBACK if host in _LOOPBACK else host
    return Site(parts.scheme, host, number, parts.path.rstrip("/")), login


def check_word(what: str, text: str) -> str:
    """Checks text that goes on a command line, where it must not pass for a flag."""
    if not _WORD.fullmatch(text):
        raise InvalidRequestError(f"{text!r:.80} cannot name a {what}.")
    return text


def check_ref(ref: str | None) -> None:
    if ref is not None:
        check_word("branch, tag or commit", ref)


def _choose(what: str, text: str, choices: tuple[str, ...]) -> str:
    for choice in choices:
        if re.sub(r"[-_ ]", "", text).lower() == choice.replace("-", "").lower():
            return choice
    raise InvalidRequestError(f"There is no {what} {text!r:.80}.", suggestion(text[:80], choices))


def agent_name(text: str) -> AgentName:
    return cast(AgentName, _choose("agent", text, get_args(AgentName)))


def provider_of(name: AgentName, model: str | None) -> Provider:
    if name != "opencode":
        return OPENAI if name == "codex" else ANTHROPIC
    if re.match(r"openai/|gpt-|o\d", model or ""):
        return OPENAI
    if "/" in (model or "") and not re.match("anthropic/", model or ""):
        raise UnsupportedError(
            f"OpenCode is set up for Anthropic's and OpenAI's APIs only, not for {model!r:.80}.",
            'Write model="anthropic/NAME" or "openai/NAME", with base_url= for another server.',
        )
    return ANTHROPIC


class Setup(NamedTuple):
    """A request for an agent, checked."""

    name: AgentName
    provider: Provider
    site: Site
    key: Secret
    model: str | None
    mode: PermissionMode

    @classmethod
    def of(
        cls, name: str, api_key: str, base_url: str | None, model: str | None, mode: str | None
    ) -> "Setup":
        name = agent_name(name)
        provider = provider_of(name, None if model is None else check_word("model", model))
        modes = get_args(PermissionMode)
        mode = _choose("permission mode", modes[0] if mode is None else mode, modes)
        if name == "codex" and mode != modes[0]:
            raise UnsupportedError(
                f"Codex has no permission mode {mode!r} here: its sandbox cannot start in a room.",
                "Leave permission_mode out. The room still contains it.",
            )
        site, login = read_url("base_url", provider.url if base_url is None else base_url)
        if login:
            raise InvalidRequestError("The base_url holds a login.", "Pass the key as api_key.")
        if not api_key.strip():
            raise InvalidRequestError(
                f"{name} needs an API key.",
                f"Pass api_key=, or set {provider.key_variable} where the SDK or the command runs.",
            )
        key = site.secret("API key", api_key, [site.rule])
        return cls(name, provider, site, key, model, cast(PermissionMode, mode))


class Remote(NamedTuple):
    """A repository's URL, checked."""

    site: Site
    user: str  # as in a URL. Empty if the token stands in its place.
    token: Secret | None

    @classmethod
    def of(cls, url: str, token: str | None) -> "Remote":
        site, login = read_url("repository", url)
        user, _, password = login.partition(":")
        if token is None and not password:
            user, password = "", user  # as in https://TOKEN@example.com
        elif not re.fullmatch(r"[\w.%+~-]*", user, re.ASCII):
            raise InvalidRequestError("The user in the repository's URL needs percent-encoding.")
        else:
            user = user or "x-access-token"
        value = unquote(password) if token is None else token
        if token is None and not value:
            return cls(site, "", None)
        hosts = [f"{site.rule}{path}/*" for path in _spellings(site.path)]
        return cls(site, user, site.secret("git token", value, hosts))

    @property
    def rules(self) -> list[str]:
        """The network rules that allow fetching this repository, but no push and no other one."""
        folders = [f"{self.site.rule}{path}" for path in _spellings(self.site.path)]
        rules = []
        for folder in folders:
            rules += [f"GET,HEAD {folder}/*", f"POST {folder}/git-upload-pack"]
        return rules

    def login(self, placeholder: str) -> str:
        if not self.token:
            return ""
        return f"{self.user}:{placeholder}" if self.user else f"{placeholder}:"


def _spellings(path: str) -> list[str]:
    """Returns the path with and without ".git", since servers redirect between the two."""
    bare = path.removesuffix(".git").rstrip("/")
    return [*dict.fromkeys([path, f"{bare}.git"] if bare else [path])]


def is_url(repository: str) -> bool:
    """Whether a repository is a URL, not a path. As in git, `user@host:path` is a URL."""
    return bool(re.match(r"\s*+(?!file:)([a-z+]+://|[^/@:]+@[^/@:]+:)", repository, re.IGNORECASE))


def check_prompt(prompt: str) -> bytes:
    if not prompt.lstrip("\ufeff").strip():
        raise InvalidRequestError("The prompt is empty.", "Say what the agent should do.")
    try:
        data = prompt.encode()
    except UnicodeError as error:
        raise InvalidRequestError(f"The prompt is not valid Unicode: {error}.") from None
    if len(data) > MAX_PROMPT:
        raise InvalidRequestError(
            f"The prompt is larger than {MAX_PROMPT >> 20} MiB.", "Put it in a file in the room."
        )
    return data
