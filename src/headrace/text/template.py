"""Loads a model's Jinja chat template, and finds out what it supports by rendering small test conversations."""

import logging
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

log = logging.getLogger(__name__)

EFFORTS: tuple[Effort, ...] = get_args(Effort)
# A message that some templates skip. Put before tool results, it keeps such a template from matching them to calls.
SEPARATOR: Json = {"role": "separator", "content": ""}
REASONING_KWARGS = ("enable_thinking", "reasoning_effort")
# These are arguments of transformers' renderer itself, and so cannot be set as variables of the template.
RESERVED_KWARGS = {
    "messages",
    "conversations",
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}
_QUESTION: Json = {"role": "user", "content": "?"}


class ChatTemplate:
    """The template of the model in `folder`, or `source` in its place.

    `default_kwargs` are the operator's variables, for requests that do not set them.
    """

    def __init__(self, folder: Path, source: str | None = None, default_kwargs: Json | None = None) -> None:
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        self._location = "--chat-template" if source else f"the chat template in {folder}"
        self.special_tokens = _read_special_tokens(folder, settings)
        self.source = source or _read_source(folder, settings)
        self.default_kwargs = default_kwargs or {}
        self.tool_call_format = detect_tool_call_format(self.source)  # None if the template does not support tools.
        self.supported_efforts = self._find_supported_efforts()
        self.sorts_tool_results = self._probe_sorts_tool_results()
        self.supports_late_system_messages = self._probe_late_system_messages()
        self.needs_content_parts = self._probe_needs_content_parts()
        self._check_default_kwargs()
        if source:
            self._check_writes_messages()

    def render(self, messages: list[Json], kwargs: Mapping[str, Any]) -> str:
        """Returns the prompt for the assistant's next turn. `kwargs` are the template's variables."""
        if not self.source:
            raise RequestError("this model has no chat template; send it plain prompts", "messages")
        try:
            return self._render(messages, kwargs)
        except Exception as error:  # A template is a program, and can raise anything.
            refusal = "the model's chat template refused the messages"
            raise RequestError(refusal, "messages", detail=str(error)) from error

    def nearest_effort(self, effort: Effort) -> Effort:
        """Returns the supported reasoning effort that is nearest to this one. The higher of two wins a tie."""
        wanted = EFFORTS.index(effort)
        highest_first = reversed(self.supported_efforts)
        return min(highest_first, key=lambda candidate: abs(EFFORTS.index(candidate) - wanted), default=effort)

    def drops_reasoning(self, kwargs: Mapping[str, Any]) -> bool:
        """Returns whether a user message makes the template leave out the reasoning of the tool loop before it."""
        tool_loop = [_QUESTION, _tool_call_message("a") | {"reasoning_content": "pondered"}, _tool_result_message("a")]
        writes_reasoning = "pondered" in self._probe(tool_loop, kwargs)
        return writes_reasoning and "pondered" not in self._probe([*tool_loop, _QUESTION], kwargs)

    def _check_default_kwargs(self) -> None:
        flag = "--default-chat-template-kwargs"
        kwargs = self.default_kwargs
        reserved = RESERVED_KWARGS.intersection(kwargs)
        if reserved:
            raise LoadError(f"{flag} cannot set {min(reserved)}")
        if not isinstance(kwargs.get("enable_thinking", True), bool):
            raise LoadError(f"{flag}: enable_thinking must be true or false")
        effort = kwargs.get("reasoning_effort", "none")
        is_templates_own = effort in re.findall(r"""['"](\w+)['"]""", self.source)
        if effort not in EFFORTS and not is_templates_own:
            raise LoadError(f"{flag}: reasoning_effort must be one of {', '.join(EFFORTS)}")
        for name in kwargs:
            # Either variable about reasoning is translated into the other.
            spellings = REASONING_KWARGS if name in REASONING_KWARGS else (name,)
            if not any(spelling in self.source for spelling in spellings):
                log.warning("%s sets %s, which the chat template does not read", flag, name)

    def _check_writes_messages(self) -> None:
        """Refuses a template that would fail every chat, or show the model none of it."""
        content = [{"type": "text", "text": "first"}] if self.needs_content_parts else "first"
        question = {"role": "user", "content": content}
        if "first" in self._probe([{"role": "system", "content": "?"}, question], self.default_kwargs):
            return
        try:
            prompt = self._render([question], self.default_kwargs)
        except Exception as error:
            raise LoadError(f"{self._location} fails on a single user message: {error}") from error
        if "first" not in prompt:
            raise LoadError(f"{self._location} does not write the `content` of its `messages`")

    def _find_supported_efforts(self) -> list[Effort]:
        """An effort is supported if its prompt names it, or differs from the prompt for a meaningless effort."""
        prompts = {
            effort: self._probe([_QUESTION], {"reasoning_effort": effort, "enable_thinking": True})
            for effort in (*EFFORTS, "meaningless")
        }
        supported = set()
        for effort in EFFORTS:
            prompt = prompts[effort]
            if prompt and (prompt != prompts["meaningless"] or re.search(rf"(?i)\b{effort}\b", prompt)):
                supported.add(effort)
        # A template that has instructions for other efforts may write the middle one as no instruction.
        if supported and prompts["medium"] and not re.search(rf"(?i)\b({'|'.join(EFFORTS)})\b", prompts["medium"]):
            supported.add("medium")
        return [effort for effort in EFFORTS if effort in supported]

    def _probe_sorts_tool_results(self) -> bool:
        """Returns whether the template puts tool results in the order of their calls, and skips a SEPARATOR."""
        opening = [_QUESTION, _tool_call_message("a", "b")]
        result_a = _tool_result_message("a")
        result_b = _tool_result_message("b")
        from_unsorted = self._probe([*opening, result_b, result_a])
        from_sorted = self._probe([*opening, SEPARATOR, result_a, result_b])
        return bool(from_sorted) and from_unsorted == from_sorted

    def _probe_late_system_messages(self) -> bool:
        """Returns whether a system message in the middle of a conversation is written in its place."""
        reply = {"role": "assistant", "content": "first"}
        system = {"role": "system", "content": "second"}
        return bool(re.search("(?s)first.*second", self._probe([_QUESTION, reply, system, _QUESTION])))

    def _probe_needs_content_parts(self) -> bool:
        """Returns whether content must be a list of parts. Some multimodal templates find no text in a string."""
        as_string = {"role": "user", "content": "first"}
        as_parts = {"role": "user", "content": [{"type": "text", "text": "first"}]}
        return "first" not in self._probe([as_string]) and "first" in self._probe([as_parts])

    def _render(self, messages: list[Json], kwargs: Mapping[str, Any]) -> str:
        variables = self.special_tokens | dict(kwargs)
        prompts, _ = render_jinja_template(
            [messages], chat_template=self.source, add_generation_prompt=True, **variables
        )
        return str(prompts[0])

    def _probe(self, messages: list[Json], kwargs: Mapping[str, Any] | None = None) -> str:
        """Renders a test conversation. Returns an empty string if the template refuses it, as it may."""
        try:
            return self._render(messages, kwargs or {})
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"{self._location} has an error at line {error.lineno}: {error}") from error
        except Exception:
            return ""


def _tool_call_message(*ids: str) -> Json:
    calls = [{"id": id, "type": "function", "function": {"name": "tool", "arguments": {}}} for id in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _tool_result_message(id: str) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": f"result {id}"}


def _read_special_tokens(folder: Path, settings: Json) -> Json:
    """Returns the text of `bos_token`, `eos_token` and the like, which templates read as variables."""
    tokens = {}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = settings.get(name)
        if not token:
            continue
        if isinstance(token, dict):  # transformers saves an AddedToken as an object.
            token = token.get("content")
        if not isinstance(token, str):
            raise LoadError(f"{name} in {folder / 'tokenizer_config.json'} must be the token's text")
        tokens[name] = token
    return tokens


def _read_source(folder: Path, settings: Json) -> str:
    """Returns the template's Jinja source, or an empty string if the model has none."""
    path = folder / "chat_template.jinja"
    if path.exists():
        return read_text(path)
    template = (settings | read_json(folder / "chat_template.json", optional=True)).get("chat_template")
    if isinstance(template, list):  # The model has several named templates.
        defaults = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
        template = next(defaults, {}).get("template")
    return template if isinstance(template, str) else ""
