"""Rearranges a conversation's messages into what a chat template can write, and write quickly."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from headrace.core.fields import Json
from headrace.text.conversation import Message
from headrace.text.template import SEPARATOR, ChatTemplate

MAX_SORTED_BY_TEMPLATE = 4  # The results of a turn with more tool calls or results than this are sorted here.


def split_off_reasoning(message: Message) -> Message:
    """Moves a leading <think> block from an assistant's text to its `reasoning`. Some clients store it in the text."""
    if message.role != "assistant" or not message.content:
        return message
    first, *rest = message.content
    if not isinstance(first, str) or not first.lstrip().startswith("<think>"):
        return message
    tagged_text, closing_tag, answer = first.lstrip().removeprefix("<think>").partition("</think>")
    if not closing_tag:
        return message
    if not message.reasoning:
        reasoning = tagged_text
    elif tagged_text.strip() in ("", message.reasoning.strip()):
        reasoning = message.reasoning
    else:
        reasoning = f"{message.reasoning}\n{tagged_text}"
    answer = answer.lstrip("\n")
    return replace(message, reasoning=reasoning, content=[answer, *rest] if answer else rest)


def place_injected_messages(
    messages: Sequence[Message], template: ChatTemplate, template_kwargs: Mapping[str, Any]
) -> list[Message]:
    """Chooses a role for each injected message, and each system message in the middle of the conversation.

    They stay in their places, because moving them to the top would invalidate the cached prefix. A late system message
    becomes a user message if the template cannot write it. But at a user message, some templates drop the reasoning of
    the tool loop before it. For those, an injected message within a tool loop becomes one more tool result.
    """
    if not template.supports_late_system_messages:
        messages = list(_demote_late_system_messages(messages))
    if not any(message.is_injected for message in messages) or not template.drops_reasoning(template_kwargs):
        return list(messages)
    placed: list[Message] = []
    has_user_message = False
    for message in messages:
        if message.is_injected and has_user_message and (placed[-1].role == "tool" or placed[-1].tool_calls):
            message = Message("tool", message.content)
        if message.role == "user":
            has_user_message = True
        placed.append(message)
    return placed


def _demote_late_system_messages(messages: Sequence[Message]) -> Iterator[Message]:
    """Merges the leading system messages into one, and turns each later run of them into an injected user message."""
    for index, (role, group) in enumerate(groupby(messages, lambda message: message.role)):
        if role != "system":
            yield from group
            continue
        content = [part for message in group for part in message.content]
        if index == 0:
            yield Message("system", content)
        else:
            yield Message("user", content, is_injected=True)


def sort_tool_results(messages: list[Json]) -> list[Json]:
    """Puts the tool results of a turn with many calls in the order of those calls, as the template itself would.

    Some of GLM's templates compare every call with every result, which takes 45 seconds for a thousand. A SEPARATOR
    before the sorted results keeps the template from doing that.
    """
    arranged: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        calls = arranged[-1].get("tool_calls", []) if arranged and role == "tool" else []
        if calls and max(len(calls), len(run)) > MAX_SORTED_BY_TEMPLATE:
            arranged.append(SEPARATOR)
            run = _sort_by_calls(calls, run)
        arranged += run
    return arranged


def _sort_by_calls(calls: list[Json], results: list[Json]) -> list[Json]:
    """Sorts results by their calls. As in GLM's templates, it does so only if each result answers a different call."""
    positions = {call["id"]: position for position, call in enumerate(calls) if call["id"]}
    answered = {result.get("tool_call_id") for result in results}
    if len(positions) < len(calls) or len(answered) < len(results) or not answered <= positions.keys():
        return results
    return sorted(results, key=lambda result: positions[result["tool_call_id"]])
