"""Reading request bodies, and writing large responses."""

import gzip
import json
import re
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import RequestError
from headrace.api.json_output import dump_json, iter_json
from headrace.core import json_input

HALF = "cut \ud83d"
REPLACED = "cut \ufffd"
TEXTS = st.lists(st.sampled_from(["\ud83d", "\ude42", "\\", "ud83d", '"', "[", ",", "1", "é"]), max_size=8).map("".join)
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=12
)


def nodes(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(nodes, value.values()))
    return 1 + sum(map(nodes, value)) if isinstance(value, list) else int(isinstance(value, str))


@given(VALUES)
def test_lone_surrogates_are_replaced_and_nothing_else_changes(value):
    text = json.dumps(value)
    expected = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(json.loads(text), ensure_ascii=False))
    assert json_input.parse_json(text.encode()) == json.loads(expected)


@given(VALUES, st.integers(1, 7))
def test_values_are_counted_exactly_wherever_the_pieces_are_cut(value, piece_bytes):
    document = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "PIECE_BYTES", piece_bytes)
        patch.setattr(json_input, "MAX_NODES", nodes(value))
        json_input.check_json_size([document], "it")
        patch.setattr(json_input, "MAX_NODES", nodes(value) - 1)
        with pytest.raises(RequestError, match="strings, keys, objects and arrays"):
            json_input.check_json_size([document], "it")


@given(st.lists(st.integers(0, 99), max_size=600), st.text())
def test_json_in_pieces_equals_the_whole(numbers, text):
    def value(lazy):
        return {text: [{"a": lazy(numbers), "b": {}}, []], "ids": array("i", numbers), "nan": float("nan")}

    assert b"".join(iter_json(value(iter))) == dump_json(value(list)) == dump_json(value(iter))
    assert json.loads(dump_json(value(list)))["ids"] == numbers


def history(text):
    call = {"id": "1", "function": {"name": "echo", "arguments": json.dumps({"text": text})}}
    return [
        {"role": "user", "content": text},
        {"role": "assistant", "reasoning_content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text},
    ]


def test_half_an_emoji_reads_as_the_replacement_character(http, toy_llm):
    def tokens(text):
        tools = [{"function": {"name": "echo", "description": text}}]
        return http.post("/tokenize", content=json.dumps({"messages": history(text), "tools": tools})).json()["tokens"]

    assert tokens(HALF) == tokens(REPLACED)
    assert toy_llm.chat(history(HALF)).prompt_token_ids == toy_llm.chat(history(REPLACED)).prompt_token_ids


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"])
def test_half_an_emoji_is_answered_in_every_api(http, route):
    body = {"messages": [{"role": "user", "content": HALF}], "input": HALF, "instructions": HALF}
    body |= {"prompt": HALF} if route == "/v1/completions" else {}
    body |= {"stop": [HALF], "cache_salt": HALF, HALF: HALF, "max_tokens": 1, "max_output_tokens": 1}
    assert http.post(route, content=json.dumps(body)).status_code == 200


def test_a_compressed_body_gets_a_415(http):
    response = http.post("/tokenize", content=gzip.compress(b'{"prompt": "a"}'), headers={"Content-Encoding": "gzip"})
    assert (response.status_code, response.headers["accept-encoding"]) == (415, "identity")


@pytest.mark.parametrize(
    ("item", "count", "cause"),
    [
        ("[]", 400_000, "400,000 JSON strings"),
        ("{}", 100_000, "100,000 JSON objects"),
        ("0", 2_100_001, "2,100,000 JSON values"),
        ("9" * 4000, 4001, "digits"),
        ('"' + "\\n" * 1001 + '"', 4000, "backslashes"),
    ],
    ids=["arrays", "objects", "numbers", "digits", "escapes"],
)
def test_too_many_values_are_refused_unparsed(http, monkeypatch, item, count, cause):
    items = f"[{','.join([item] * count)}]"
    call = {"function": {"name": "a", "arguments": f'{{"a": {items}}}'}}
    in_arguments = http.post("/tokenize", json={"messages": [{"role": "assistant", "tool_calls": [call]}]})
    assert in_arguments.status_code == 400
    monkeypatch.setattr(json_input, "from_json", None)
    in_body = http.post("/v1/completions", content=f'{{"prompt": "a", "unknown": {items}}}')
    assert in_body.status_code == 400 and cause in in_body.text


def test_only_ascii_may_fill_a_body(http):
    text = "a" * 4_000_001
    assert http.post("/tokenize", json={"prompt": "a", "unknown": [text, {"key": text}]}).status_code == 200
    response = http.post("/tokenize", json={"prompt": "a", "unknown": [text + "🙂", {"key": text + "é"}]})
    assert response.status_code == 400 and "8,000,000 characters" in response.text


def test_brackets_in_text_are_not_values(http):
    assert http.post("/tokenize", json={"prompt": "a", "unknown": '[],"\\' * 600_000}).status_code == 200


@pytest.mark.parametrize("field", ["reasoning_content", "name", "tool_call_id"])
def test_too_much_text_in_any_field_is_refused_unrendered(http, service, monkeypatch, field):
    monkeypatch.setattr(service.input_processor.template, "render", None)
    message = {"role": "assistant", field: "<" * 200_001 * service.tokenizer.max_token_length}
    response = http.post("/v1/chat/completions", json={"messages": [message]})
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_large_response_comes_in_chunks_and_equals_a_small_one(http, monkeypatch):
    body = {"prompt": "a 你 cat " * 60, "echo": True, "logprobs": 2, "prompt_logprobs": 1, "max_tokens": 3, "seed": 1}
    whole = http.post("/v1/completions", json=body)
    for module in ("http", "json_output"):
        monkeypatch.setattr(f"headrace.api.{module}.CHUNK_BYTES", 100)
    chunked = http.post("/v1/completions", json=body)
    assert "content-length" in whole.headers and "content-length" not in chunked.headers
    assert chunked.json()["choices"] == whole.json()["choices"]


def test_token_ids_cannot_ask_for_unbounded_text(http, service, monkeypatch):
    monkeypatch.setattr("headrace.api.tokens.MAX_DETOKENIZED_BYTES", 100)
    tokens = service.tokenizer.encode("<|endoftext|>") * 5
    assert http.post("/detokenize", json={"tokens": tokens}).status_code == 200
    assert "130 bytes" in http.post("/detokenize", json={"tokens": tokens * 2}).text
    assert "130 bytes" in http.post("/v1/completions", json={"prompt": tokens, "echo": True, "n": 2}).text
