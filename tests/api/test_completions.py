"""Completions through the official SDK."""

import json

import pytest

from tests.support import random_tokens, scored

HELLO = "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Hello<|assistant|><think>"


def complete(client, prompt, extra=None, **fields):
    extra = {"return_token_ids": True} | (extra or {})
    return client.completions.create(model="toy", prompt=prompt, extra_body=extra, **({"temperature": 0} | fields))


def test_every_form_of_prompt(client, service):
    ids = service.tokenizer.encode(HELLO)
    for prompt, count in ((HELLO, 1), (ids, 1), ([HELLO] * 2, 2), ([ids] * 3, 3)):
        reply = complete(client, prompt, max_tokens=50, n=2)
        assert [choice.index for choice in reply.choices] == list(range(2 * count))
        assert {choice.text for choice in reply.choices} == {"A greeting.</think>Hello! 🙂 你好"}
        assert all(choice.prompt_token_ids == ids for choice in reply.choices)
        assert reply.usage.prompt_tokens == count * len(ids)


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_every_token_but_the_first(client, toy_llm, max_tokens, stream):
    prompt = random_tokens(600)
    wanted = toy_llm.generate(prompt, scored(max_tokens=max_tokens))
    reply = complete(client, prompt, {"ignore_eos": True}, echo=True, logprobs=2, max_tokens=max_tokens, stream=stream)
    pieces = [chunk.choices[0].logprobs for chunk in (reply if stream else [reply])]
    logprobs = [logprob for piece in pieces for logprob in piece.token_logprobs]
    tops = [top for piece in pieces for top in piece.top_logprobs]
    entries = wanted.prompt_logprobs + wanted.logprobs
    assert logprobs == [None, *(entry.logprob for entry in entries)]
    assert [top and max(top.values()) for top in tops] == [None, *(entry.top[0][1] for entry in entries)]


def test_unicodes_line_separators_do_not_break_an_event_in_two(client):
    text = "a\x85b\u2028c\u2029"
    asked = dict(model="toy", prompt=text, echo=True, max_tokens=0, stream=True)
    with client.completions.with_streaming_response.create(**asked) as response:
        assert json.loads(next(response.iter_lines()).removeprefix("data: "))["choices"][0]["text"] == text


def test_offsets_point_at_the_tokens(client):
    choice = complete(client, "你 the cat 12", echo=True, logprobs=0, max_tokens=0).choices[0]
    assert choice.text == "你 the cat 12"
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[3:]:
        assert choice.text[offset:].startswith(token)


def test_prompt_logprobs_in_vllms_form(client):
    choice = complete(client, [5, 6, 7], {"prompt_logprobs": 2}, max_tokens=1).choices[0]
    first, *others = choice.prompt_logprobs
    assert first is None and "6" in others[0] and "7" in others[1]
    assert all({1, 2} <= {entry["rank"] for entry in position.values()} for position in others)


def test_where_a_output_ends(client):
    natural = complete(client, HELLO, max_tokens=50).choices[0].token_ids

    def ending(extra=None, **fields):
        choice = complete(client, HELLO, extra, **fields).choices[0]
        return len(choice.token_ids), choice.finish_reason

    assert ending() == (16, "length")
    assert ending(max_tokens=10**12) == (len(natural), "stop")
    assert ending({"ignore_eos": True}, max_tokens=40) == (40, "length")
    assert ending({"stop_token_ids": [natural[2]]}) == (3, "stop")
    assert ending({"min_tokens": 30}, max_tokens=50)[0] > 30


def test_bias_and_penalties_change_the_choice_and_not_the_logprobs(client):
    forced = complete(client, HELLO, logit_bias={"70": 100}, max_tokens=3, logprobs=0).choices[0]
    assert forced.token_ids == [70] * 3 and forced.logprobs.token_logprobs[0] < -5
    response = complete(client, HELLO, {"repetition_penalty": 100}, logit_bias={"70": 5}, frequency_penalty=2)
    penalized = response.choices[0]
    assert len(set(penalized.token_ids)) == len(penalized.token_ids)
