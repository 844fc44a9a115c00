"""A model's chat template, and what it turns out to be able to say."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.core.errors import LoadError, RequestError
from headrace.core.fields import Json
from headrace.core.files import read_json, read_text
from headrace.text.conversation import Effort
from headrace.text.tools.formats import detect_tool_call_format

EFFORTS: tuple[Effort, ...] = get_args(Effort)
_ASKED: Json = {"role": "user", "content": "?"}
# A message that some templates skip. Put before tool results, it keeps such a template from matching them to calls.
SEPARATOR: Json = {"role": "separator", "content": ""}


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        named = {name: settings.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        spelt = {name: t.get("content", t) if isinstance(t, dict) else t for name, t in named.items() if t}
        if wrong := [name for name, token in spelt.items() if not isinstance(token, str)]:
            raise LoadError(f"{wrong[0]} in {folder / 'tokenizer_config.json'} must be the token's text")
        self.special_tokens: dict[str, Any] = spelt
        self._folder, self.source = folder, _find_source(folder, settings)
        self.tool_call_format = detect_tool_call_format(self.source)  # None if it has no way of its own to call tools

        self.efforts = self._find_efforts()
        self.sorts_tool_results = self._find_whether_it_sorts_results()
        late = [_ASKED, {"role": "assistant", "content": "first"}, {"role": "system", "content": "second"}, _ASKED]
        self.supports_late_system_messages = bool(re.search("(?s)first.*second", self._probe(late)))
        # Some templates for pictures go through any content part by part, and would find no text in a string.
        as_parts = [{"role": "user", "content": [{"type": "text", "text": "first"}]}]
        self.needs_content_parts = "first" not in self._probe(
            [_ASKED | {"content": "first"}]
        ) and "first" in self._probe(as_parts)

    def render(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        """The prompt for the assistant's next turn."""
        if not self.source:
            raise RequestError("this model has no chat template; send it plain prompts", "messages")
        try:
            return self._render(messages, variables)
        except Exception as error:  # a template is a program, and fails as it likes
            raise RequestError(f"the model's chat template refused the messages: {error}", "messages") from error

    def nearest_effort(self, effort: Effort) -> Effort:
        """Of two that are as near, the higher."""
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda own: abs(EFFORTS.index(own) - wanted), default=effort)

    def drops_reasoning(self, variables: Mapping[str, Any]) -> bool:
        """Whether a user's message makes it leave out the reasoning of the tool loop before."""
        loop = [_ASKED, _calling("a") | {"reasoning_content": "pondered"}, _result("a")]
        is_written = "pondered" in self._probe(loop, variables)
        return is_written and "pondered" not in self._probe([*loop, _ASKED], variables)

    def _find_efforts(self) -> list[Effort]:
        """An effort is the template's own if the prompt names it, or differs from the prompt for a meaningless one."""
        prompts = {
            effort: self._probe([_ASKED], {"reasoning_effort": effort, "enable_thinking": True})
            for effort in (*EFFORTS, "meaningless")
        }
        own = set()
        for effort in EFFORTS:
            prompt = prompts[effort]
            if prompt and (prompt != prompts["meaningless"] or re.search(rf"(?i)\b{effort}\b", prompt)):
                own.add(effort)
        # A template that has instructions for other efforts may write the middle one as no instruction.
        if own and prompts["medium"] and not re.search(rf"(?i)\b({'|'.join(EFFORTS)})\b", prompts["medium"]):
            own.add("medium")
        return [effort for effort in EFFORTS if effort in own]

    def _find_whether_it_sorts_results(self) -> bool:
        """Whether it puts tool results in the order of their calls, and writes nothing for a SEPARATOR."""
        opening = [_ASKED, _calling("a", "b")]
        sorted_by_template = self._probe([*opening, _result("b"), _result("a")])
        sorted_before = self._probe([*opening, SEPARATOR, _result("a"), _result("b")])
        return bool(sorted_before) and sorted_by_template == sorted_before

    def _render(self, messages: list[Json], variables: Mapping[str, Any]) -> str:
        prompts, _ = render_jinja_template(
            [messages], chat_template=self.source, add_generation_prompt=True, **self.special_tokens | dict(variables)
        )
        return str(prompts[0])

    def _probe(self, messages: list[Json], variables: Mapping[str, Any] | None = None) -> str:
        try:
            return self._render(messages, variables or {})
        except jinja2.TemplateSyntaxError as error:
            place = f"the chat template in {self._folder}"
            raise LoadError(f"{place} has an error at line {error.lineno}: {error}") from error
        except Exception:
            return ""  # a template may refuse this conversation and still take others


def _calling(*ids: str) -> Json:
    calls = [{"id": id, "type": "function", "function": {"name": "tool", "arguments": {}}} for id in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(id: str) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": f"result {id}"}


def _find_source(folder: Path, settings: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = (settings | read_json(folder / "chat_template.json", optional=True)).get("chat_template")
    if isinstance(template, list):  # of named templates
        named = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(named, {}).get("template")
    return template if isinstance(template, str) else ""
