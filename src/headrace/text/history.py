"""Rearranges a conversation's messages into what a chat template can write, and write quickly."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from headrace.core.fields import Json
from headrace.text.conversation import Message
from headrace.text.template import SEPARATOR, ChatTemplate

MAX_SORTED_BY_TEMPLATE = 4  # Calls or results of one turn.


def split_off_reasoning(message: Message) -> Message:
    """Some clients keep reasoning in the assistant's text, between think tags at its start."""
    if message.role != "assistant" or not message.content:
        return message
    first, *rest = message.content
    if not isinstance(first, str) or not first.lstrip().startswith("<think>"):
        return message
    thought, closing_tag, answer = first.lstrip().removeprefix("<think>").partition("</think>")
    if not closing_tag:
        return message
    if not message.reasoning:
        reasoning = thought
    elif thought.strip() in ("", message.reasoning.strip()):
        reasoning = message.reasoning
    else:
        reasoning = f"{message.reasoning}\n{thought}"
    answer = answer.lstrip("\n")
    return replace(message, reasoning=reasoning, content=[answer, *rest] if answer else rest)


def place_injected_messages(
    messages: Sequence[Message], template: ChatTemplate, variables: Mapping[str, Any]
) -> list[Message]:
    """Finds a role for each late system message and aside. Moved to the top, they would spoil the cache.

    They are the user's where the template takes no late system message. But at a user's message some templates drop
    the reasoning of the tool loop before it. Within a loop they then become one more tool result.
    """
    if not template.supports_late_system_messages:
        messages = list(_with_one_system(messages))
    if not any(message.is_injected for message in messages) or not template.drops_reasoning(variables):
        return list(messages)
    placed: list[Message] = []
    has_question = False
    for message in messages:
        if message.is_injected and has_question and (placed[-1].role == "tool" or placed[-1].tool_calls):
            message = Message("tool", message.content)
        has_question |= message.role == "user"
        placed.append(message)
    return placed


def _with_one_system(messages: Sequence[Message]) -> Iterator[Message]:
    for index, (role, group) in enumerate(groupby(messages, lambda message: message.role)):
        if role != "system":
            yield from group
            continue
        content = [part for message in group for part in message.content]
        yield Message("user", content, is_injected=True) if index else Message("system", content)


def sort_tool_results(messages: list[Json]) -> list[Json]:
    """Does the work of a template that puts results in the order of their calls, where a turn has many.

    Some of GLM's compare every call with every result, which takes 45 seconds for a thousand.
    """
    arranged: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        calls = arranged[-1].get("tool_calls", []) if arranged and role == "tool" else []
        if calls and max(len(calls), len(run)) > MAX_SORTED_BY_TEMPLATE:
            arranged.append(SEPARATOR)
            run = _in_order_of(calls, run)
        arranged += run
    return arranged


def _in_order_of(calls: list[Json], results: list[Json]) -> list[Json]:
    """As in those templates, the results stay as they are unless each answers a call of its own."""
    positions = {call["id"]: position for position, call in enumerate(calls) if call["id"]}
    answered = {result.get("tool_call_id") for result in results}
    if len(positions) < len(calls) or len(answered) < len(results) or not answered <= positions.keys():
        return results
    return sorted(results, key=lambda result: positions[result["tool_call_id"]])
