import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers
from transformers import AutoTokenizer

from headrace import RequestError
from headrace.text.chat import render_chat
from headrace.text.messages import ChatFields
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from standins import TOY

TOKENIZER = Tokenizer(TOY)
TEMPLATE = ChatTemplate(TOY)
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello 🙂\n  x = 12345"},
    {"role": "assistant", "content": "Hi.", "reasoning_content": "A greeting."},
    {"role": "user", "content": "And?"},
]
TEXT_WITH_TAGS = st.lists(
    st.sampled_from(["<|user|>", "</think>", "[gMASK]", "<", "|user|>", " a", "你", "{{ 1 }}"])
).map("".join)


def prompt(messages, template=TEMPLATE, tokenizer=TOKENIZER, **variables):
    conversation = ChatFields(messages=messages, chat_template_kwargs=variables).conversation()
    return tokenizer.encode(render_chat(conversation, template, tokenizer).text)


@pytest.mark.parametrize("name", ["tiny", "smollm"])
def test_prompts_equal_those_of_transformers(request, name):
    folder = request.getfixturevalue(name)
    ours = prompt(CHAT, ChatTemplate(folder), Tokenizer(folder), reasoning_effort="low")
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, add_generation_prompt=True, reasoning_effort="low"
    )
    assert ours == theirs["input_ids"]


@given(text=st.text())
def test_tokens_give_back_the_bytes_of_their_text(text):
    assert b"".join(map(TOKENIZER.token_bytes, TOKENIZER.encode(text))) == text.encode()


@given(text=TEXT_WITH_TAGS, role=st.sampled_from(["system", "user", "tool"]))
def test_special_tokens_in_a_message_stay_text(text, role):
    tokens = prompt([{"role": role, "content": text}])
    clean = prompt([{"role": role, "content": ""}])
    first_special = TOKENIZER.token_id("<|endoftext|>")
    assert [t for t in tokens if t >= first_special] == [t for t in clean if t >= first_special]
    assert text in TOKENIZER.decode(tokens)


def test_a_raw_prompt_keeps_its_special_tokens():
    assert TOKENIZER.encode("<|user|>") == [TOKENIZER.token_id("<|user|>")]


def test_other_spellings_of_a_message():
    respelt = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": [{"type": "text", "text": line} for line in CHAT[1]["content"].split("\n")]},
        {"role": "assistant", "content": "Hi.", "reasoning": "A greeting.", "tool_calls": None, "refusal": None},
        CHAT[3],
    ]
    assert prompt(respelt) == prompt(CHAT)


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        ([], {}, "must not be empty"),
        ([{"role": "wizard"}], {}, "messages.0.role"),
        ([{"role": "user", "content": 7}], {}, "a string or a list"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], {}, "input_audio is not supported"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 20_001}], {}, "20,001 tool calls"),
        (CHAT, {"deep": json.loads("[" * 80 + "]" * 80)}, "nest 64 deep"),
    ],
)
def test_refusals(toy_llm, messages, variables, cause):
    with pytest.raises(RequestError, match=cause):
        toy_llm.chat(messages, **variables)


def test_a_sentencepiece_vocabulary(tmp_path):
    pieces = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.adds_leading_space and not TOKENIZER.adds_leading_space
    assert tokenizer.decode(tokenizer.encode("a é🙂 a")) == " a é🙂 a"
