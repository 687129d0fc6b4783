"""Claude Code, with `--output-format stream-json`."""

from typing import Any

from sandroom.api.agents import AgentUsage, Setup
from sandroom.workloads.agents.adapter import (
    MAX_TEXT,
    AgentAdapter,
    count,
    is_not_writable,
    price,
    summarise_call,
    truncate,
)

_EDITORS = ("Edit", "Write", "NotebookEdit")
_INPUT = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")
_REMEMBERED_CALLS = 1000


def _text_of(content: object) -> str:
    blocks = content if isinstance(content, list) else [{"text": content}]
    texts = (block.get("text") for block in blocks if isinstance(block, dict))
    return "\n".join(text for text in texts if isinstance(text, str))


class ClaudeCode(AgentAdapter):
    counts_earlier_runs = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tools: dict[str, str] = {}  # of the calls under way

    @staticmethod
    def environment(setup: Setup) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": setup.site.url().removesuffix("/v1"),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "IS_SANDBOX": "1",  # or it refuses bypassPermissions to an image's root
        }

    @staticmethod
    def command(setup: Setup, conversation: str | None) -> list[str]:
        argv = ["claude", "-p", "--output-format", "stream-json", "--verbose"]
        argv += ["--permission-mode", setup.mode]
        # A repository can ask for its own sandbox, which cannot start in a room.
        argv += ["--settings", '{"sandbox": {"enabled": false}}']
        argv += ["--model", setup.model] if setup.model else []
        return argv + (["--resume", conversation] if conversation else [])

    def _read(self, message: Any) -> None:
        match message:
            case {"subtype": "init", "session_id": str(conversation)}:
                self._begin(conversation)
            case {"subtype": "api_retry", "error_status": 401}:  # it would retry for minutes
                self.abort("The model's server refused the API key, with status 401.")
            case {"subtype": "api_retry", "error_status": int() | None as status}:
                self._add("notice", f"Retrying a request that got {status or 'no answer'}.")
            case {"subtype": "permission_denied", "tool_name": str(tool), "message": str(why)}:
                self._add("denial", why, tool)
                self._tools.pop(str(message.get("tool_use_id")), None)
            case {"type": "assistant", "error": str(), "message": {"content": content}}:
                self._add("notice", _text_of(content))  # the CLI's words, in the model's name
            case {"type": "assistant" | "user" as role, "message": {"content": list(blocks)}}:
                for block in blocks:
                    self._read_block(role, block)
            case {"type": "result"}:
                self._read_result(message)

    def _read_block(self, role: str, block: Any) -> None:
        match block:
            case {"type": "text", "text": str(text)} if role == "assistant":
                self._add("text", text)
            case {"type": "tool_use", "id": str(call), "name": str(tool), "input": arguments}:
                if len(self._tools) >= _REMEMBERED_CALLS:
                    self._tools.clear()
                self._tools[call[:200]] = tool[:200]
                self._add("tool", summarise_call(arguments), tool)
            case {"type": "tool_result", "tool_use_id": str(call)} if call in self._tools:
                tool, text = self._tools.pop(call), _text_of(block.get("content"))
                is_denied = block.get("is_error") and tool in _EDITORS and is_not_writable(text)
                self._add("denial" if is_denied else "output", text, tool)

    def _read_result(self, result: dict[str, Any]) -> None:
        by_model = result.get("modelUsage")  # `usage` leaves out subagents
        models = list(by_model.values()) if isinstance(by_model, dict) else []
        self.usage = AgentUsage(
            input_tokens=sum(count(model, *_INPUT) for model in models),
            cached_tokens=sum(count(model, "cacheReadInputTokens") for model in models),
            output_tokens=sum(count(model, "outputTokens") for model in models),
            cost=price(result.get("total_cost_usd")),
        )
        match result.get("permission_denials"):
            case [{"tool_name": str(tool)} as denial, *_] if not self.denials:
                self._add("denial", summarise_call(denial.get("tool_input")), tool)
        match result:
            case {"subtype": "success", "is_error": False, "result": str(text)}:
                self.text, self.is_finished = truncate(text, MAX_TEXT), True
            case {"errors": [str(why), *_]} | {"result": str(why)} | {"subtype": str(why)}:
                self._fail(why)  # an error of the API's has the subtype "success"
