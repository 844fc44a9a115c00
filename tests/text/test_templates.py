"""Conversations through the released templates."""

import json

import pytest
from transformers import AutoTokenizer

from headrace.text.chat import render_chat
from headrace.text.messages import ChatFields
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from standins.templates import toy_with_template

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Sums é", "parameters": {"type": "object"}}}]


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "add", "arguments": arguments}}


def loop(first, second, results=("3", "7")):
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Add."},
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "So.",
            "tool_calls": [call("a", first), call("b", second)],
        },
        {"role": "tool", "tool_call_id": "b", "content": results[1]},
        {"role": "tool", "tool_call_id": "a", "content": results[0]},
    ]


@pytest.fixture
def rendered(tmp_path):
    def rendered(name, messages, **fields):
        folder = toy_with_template(name, tmp_path)
        conversation = ChatFields.model_validate({"messages": messages} | fields).conversation()
        tokenizer = Tokenizer(folder)
        result = render_chat(conversation, ChatTemplate(folder), tokenizer)
        return tokenizer.decode(tokenizer.encode(result.text)), result.media

    return rendered


@pytest.mark.parametrize("name", ["glm5_3_flash", "qwen3_5_think", "qwen3"])
def test_a_tool_loop_is_rendered_as_transformers_does(rendered, tmp_path, name):
    arguments = {"a": 1, "b": "é"}, {"c": [True]}
    ours, _ = rendered(name, loop(*map(json.dumps, arguments)), tools=TOOLS)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert ours == tokenizer.apply_chat_template(loop(*arguments), TOOLS, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("name", ["glm5_3_flash", "qwen3_5_think", "qwen3", "smollm2"])
def test_broken_arguments_and_late_system_messages_keep_their_places(rendered, name):
    messages = [
        {"role": "developer", "content": "First."},
        *loop('{"a": "cut', ""),
        {"role": "system", "content": "Last."},
    ]
    text, _ = rendered(name, messages, tools=TOOLS)
    places = [text.index(words) for words in ("First.", "Be brief.", "Add.", "cut", "7", "Last.")]
    assert places == sorted(places) and "Sums é" in text


@pytest.mark.parametrize("name", ["glm5_3_flash", "qwen3_5_think"])
def test_a_message_to_continue_is_written_as_the_template_writes_a_whole_one(rendered, tmp_path, name):
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Well", "reasoning_content": "So."}]
    ours, _ = rendered(name, chat, continue_final_message=True, add_generation_prompt=False)
    assert AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, tokenize=False).startswith(ours)
    assert ours.endswith("Well")


def test_images_follow_their_results_when_the_template_sorts_those(rendered):
    results = [[{"type": "image_url", "image_url": {"url": name}}] for name in ("for a", "for b")]
    text, media = rendered("glm5_3_flash", loop("{}", "{}", results))
    assert [each.url for each in media] == ["for a", "for b"]
    assert text.count("<tool_response><|begin_of_image|><|image|><|end_of_image|></tool_response>") == 2


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("glm5_3_flash", {}, "Effort: Max"),
        ("glm5_3_flash", {"chat_template_kwargs": {"enable_thinking": False}}, "Effort: Low"),
        ("glm5_3_flash", {"reasoning_effort": "medium"}, "Effort: High"),
        ("glm5_3_flash", {"chat_template_kwargs": {"reasoning_effort": "minimal"}}, "Effort: Low"),
        ("qwen3_5_think", {"reasoning_effort": "none"}, "<think>\n\n</think>\n\n"),
        ("qwen3_5_nothink", {"reasoning_effort": "high"}, "assistant\n<think>\n$"),
    ],
)
def test_efforts(rendered, name, fields, words):
    assert words in rendered(name, [{"role": "user", "content": "?"}], **fields)[0] + "$"
