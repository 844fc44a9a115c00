"""Conversations to prompts, through the model's own template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.core.errors import LoadError, RequestError
from headrace.core.files import read_json, read_text
from headrace.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_NESTING = 64
# Arguments of the renderer itself, which a request's template variables must not reach.
_RESERVED = {
    "messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt",
    "continue_final_message", "return_assistant_tokens_mask",
}  # fmt: skip


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        named = {name: settings.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        spelt = {name: t.get("content", t) if isinstance(t, dict) else t for name, t in named.items() if t}
        if wrong := [name for name, token in spelt.items() if not isinstance(token, str)]:
            raise LoadError(f"{wrong[0]} in {folder / 'tokenizer_config.json'} must be the token's text")
        self.special_tokens: dict[str, Any] = spelt
        self._source = _find_template(folder, settings)
        try:
            self._render([{"role": "user", "content": ""}], {})
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(f"the chat template in {folder} has an error at line {error.lineno}: {error}") from error
        except Exception:
            pass  # a template may refuse this conversation and still take others

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """The prompt for the assistant's next turn. Whatever the messages spell is guarded, so it stays text."""
        if not self._source:
            raise RequestError("this model has no chat template; send it plain prompts", "messages")
        if not messages:
            raise RequestError("messages must not be empty", "messages")
        if reserved := _RESERVED.intersection(variables or {}):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        conversation = self._guarded([_plain_message(message, index) for index, message in enumerate(messages)])
        guarded_variables = self._guarded(variables or {})
        try:
            return self._render(conversation, guarded_variables)
        except Exception as error:  # a template is a program, and fails as it likes
            raise RequestError(f"the model's chat template refused the messages: {error}", "messages") from error

    def _render(self, conversation: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        variables = self.special_tokens | variables
        prompts, _ = render_jinja_template(
            [conversation], chat_template=self._source, add_generation_prompt=True, **variables
        )
        return str(prompts[0])

    def _guarded(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise RequestError(f"messages and template variables may nest {MAX_NESTING} deep", "messages")
        if isinstance(value, str):
            return self._tokenizer.guard(value)
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._guarded(item, depth + 1) for item in value]
        return value


def _find_template(folder: Path, settings: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = read_json(folder / "chat_template.json", optional=True).get("chat_template") or settings.get(
        "chat_template"
    )
    if isinstance(template, list):  # of named templates
        template = {entry.get("name"): entry.get("template") for entry in template}.get("default")
    return template if isinstance(template, str) else ""


def _plain_message(message: Message, index: int) -> dict[str, Any]:
    """A message as every template reads it: a role that it knows, and content as one string."""
    place = f"messages.{index}"
    if not isinstance(message, Mapping) or message.get("role") not in ROLES:
        raise RequestError(f"{place}.role must be one of {', '.join(ROLES)}", f"{place}.role")
    if message.get("tool_calls"):
        raise RequestError(f"{place}.tool_calls: tools are not supported", f"{place}.tool_calls")
    # Templates silently drop the developer role.
    plain = {"role": "system" if message["role"] == "developer" else message["role"]}
    plain["content"] = _text_of(message.get("content"), f"{place}.content")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        plain["reasoning_content"] = _text_of(reasoning, f"{place}.reasoning_content")
    return plain | {key: message[key] for key in ("name", "tool_call_id") if isinstance(message.get(key), str)}


def _text_of(content: Any, place: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(f"{place} must be a string or a list of parts", place)
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise RequestError(f"{place} has a part of type {kind!r} without text; only text is supported", place)
    return "\n".join(part["text"] for part in content)
