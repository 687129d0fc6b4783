"""Codex, with `exec --json`."""

import json
from typing import Any

from sandroom.api.agents import AgentUsage, Setup
from sandroom.workloads.agents.adapter import AgentAdapter, count, summarise_call


class Codex(AgentAdapter):
    counts_earlier_runs = True

    @staticmethod
    def environment(setup: Setup) -> dict[str, str]:
        return {}

    @staticmethod
    def command(setup: Setup, conversation: str | None) -> list[str]:
        base_url = setup.site.url() if setup.site.path else f"{setup.site.url()}/v1"
        settings = {
            "model_provider": "sandroom",  # it ignores OPENAI_BASE_URL
            "model_providers.sandroom.name": "sandroom",
            "model_providers.sandroom.base_url": base_url,
            "model_providers.sandroom.env_key": setup.provider.key_variable,
            "model_providers.sandroom.wire_api": "responses",
            "sandbox_mode": "danger-full-access",  # its own cannot start in a room
            "approval_policy": "never",
            "allow_login_shell": False,  # /etc/profile would reset the image's PATH
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "features.plugins": False,
            **({"model": setup.model} if setup.model else {}),
        }
        argv = ["codex", "exec", "--json", "--skip-git-repo-check"]
        for name, value in settings.items():
            argv += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]
        return [*argv, *(["resume", conversation] if conversation else []), "-"]

    def _read(self, message: Any) -> None:
        match message:
            case {"type": "thread.started", "thread_id": str(conversation)}:
                self._begin(conversation)
            case {"type": "item.started", "item": item}:
                self._read_start(item)
            case {"type": "item.completed", "item": item}:
                self._read_end(item)
            case {"type": "turn.completed", "usage": usage}:
                self.is_finished = True
                self.usage = AgentUsage(
                    input_tokens=count(usage, "input_tokens"),
                    cached_tokens=count(usage, "cached_input_tokens"),
                    output_tokens=count(usage, "output_tokens"),
                )
            case {"type": "turn.failed", "error": {"message": str(why)}}:
                self._fail(why)
            case {"type": "error", "message": str(why)} if "unexpected status 401 " in why[:80]:
                self.abort("The model's server refused the API key, with status 401.")
            case {"type": "error", "message": str(why)}:  # it may yet recover
                self._add("notice", why)

    def _read_start(self, item: Any) -> None:
        match item:
            case {"type": "file_change" as tool, "changes": list(changes)}:
                self._add("tool", _paths(changes), tool)
            case {"type": "mcp_tool_call" | "collab_tool_call", "tool": str(tool)}:
                self._add("tool", summarise_call(item.get("arguments") or item), tool)
            case {"type": "command_execution" | "web_search" as tool}:
                self._add("tool", summarise_call(item), tool)

    def _read_end(self, item: Any) -> None:
        match item:
            case {"type": "agent_message", "text": str(text)}:
                self._add("text", text)
            case {"type": "file_change" as tool, "status": "failed", "changes": list(changes)}:
                self._add("denial", f"Could not write {_paths(changes)}.", tool)
            case {"type": str(tool), "status": "declined"}:
                self._add("denial", summarise_call(item), tool)
            case {"type": "command_execution" as tool, "aggregated_output": str(output)}:
                self._add("output", output, tool)
            case {"type": "mcp_tool_call", "tool": str(tool)}:
                self._add("output", summarise_call(item.get("error") or item.get("result")), tool)
            case {"type": "error", "message": str(why)}:
                self._add("notice", why)


def _paths(changes: list[Any]) -> str:
    return ", ".join(str(change.get("path")) for change in changes if isinstance(change, dict))
