"""OpenCode, with `run --format json`. It has no last event: the last step's reason tells."""

import json
import re
from typing import Any

from sandroom.api.agents import OPENAI, AgentUsage, Setup
from sandroom.workloads.agents.adapter import (
    AgentAdapter,
    count,
    is_not_writable,
    price,
    summarise_call,
)

_QUIET = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
# Nobody is there to ask, so to ask is to refuse.
_PERMISSIONS = {
    "bypassPermissions": {"*": "allow"},
    "acceptEdits": {"bash": "ask", "webfetch": "ask"},
    "default": {"edit": "ask", "bash": "ask", "webfetch": "ask"},
    "plan": {"edit": "ask", "bash": "ask", "webfetch": "ask"},
}
_EDITORS = ("edit", "write", "apply_patch")
_REFUSED = re.compile(r"The user (rejected permission|has specified a rule)")


def _model_of(setup: Setup) -> str | None:
    return setup.model and setup.model.removeprefix(f"{setup.provider.name}/")


class OpenCode(AgentAdapter):
    programs = (*AgentAdapter.programs, "rg")  # for its searches; it would try to download it

    @staticmethod
    def environment(setup: Setup) -> dict[str, str]:
        url, model = setup.site.url(), _model_of(setup)
        if not (setup.provider == OPENAI and setup.site.path):
            url = f"{url.removesuffix('/v1')}/v1"
        provider = {"options": {"baseURL": url}, "models": {model: {}} if model else {}}
        config = {
            "enabled_providers": [setup.provider.name],
            "provider": {setup.provider.name: provider},
            "permission": _PERMISSIONS[setup.mode],
            "share": "disabled",
            "snapshot": False,  # a copy of the repository, for an undo that nobody can ask for
        }
        quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in _QUIET}
        return {"OPENCODE_CONFIG_CONTENT": json.dumps(config), **quiet}

    @staticmethod
    def command(setup: Setup, conversation: str | None) -> list[str]:
        argv = ["opencode", "run", "--format", "json", "--title", "task"]  # or it asks for one
        argv += ["--agent", "plan"] if setup.mode == "plan" else []
        argv += ["--model", f"{setup.provider.name}/{_model_of(setup)}"] if setup.model else []
        return argv + (["--session", conversation] if conversation else [])

    def _read(self, message: Any) -> None:
        match message:
            case {"type": "step_start", "sessionID": str(conversation)}:
                self._begin(conversation)
                self.is_finished, self.was_answered = False, True
            case {"type": "text", "part": {"text": str(text)}}:
                self._add("text", text)
            case {"type": "tool_use", "part": {"tool": str(tool), "state": dict(state)}}:
                self._read_call(tool, state)
            case {"type": "step_finish", "part": {"tokens": dict(tokens)} as step}:
                self.is_finished = step.get("reason") == "stop"
                self._count(tokens, price(step.get("cost")))
            case {"type": "error", "error": {"data": {"statusCode": 401}}}:
                self._fail("The model's server refused the API key, with status 401.")
            case {"type": "error", "error": {"data": {"message": str(why)}}}:
                self._fail(why)
            case {"type": "error"}:
                self._fail(summarise_call(message.get("error")))

    def _read_call(self, tool: str, state: dict[str, Any]) -> None:
        self._add("tool", summarise_call(state.get("input")), tool)
        match state:
            case {"error": str(why)}:
                is_denied = _REFUSED.match(why) or (tool in _EDITORS and is_not_writable(why))
                self._add("denial" if is_denied else "output", why, tool)
            case {"input": {"tool": str(wanted)}, "output": str(why)} if tool == "invalid":
                # A mode takes away the tools that it forbids.
                self._add("denial" if wanted in _EDITORS else "output", why, wanted)
            case {"output": str(output)}:
                self._add("output", output, tool)

    def _count(self, tokens: dict[str, Any], cost: float | None) -> None:
        usage, cache = self.usage, tokens.get("cache")
        self.usage = AgentUsage(
            input_tokens=usage.input_tokens
            + count(tokens, "input")
            + count(cache, "read", "write"),
            cached_tokens=usage.cached_tokens + count(cache, "read"),
            output_tokens=usage.output_tokens + count(tokens, "output", "reasoning"),
            cost=(usage.cost or 0) + cost if cost else usage.cost,  # 0 if it knows no price
        )
