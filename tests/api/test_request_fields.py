"""The fields of OpenAI, vLLM and llama.cpp: each is honoured, or refused by name."""

import pytest

from headrace import RequestError, SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
WILD = {"prompt": "a", "temperature": 50, "top_p": 1, "ignore_eos": True, "max_tokens": 12, "return_token_ids": True}


def choices(http, route, **body):
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


def sampled(http, **fields):
    return [tuple(choice["token_ids"]) for choice in choices(http, COMPLETIONS, **WILD | fields)]


def test_a_seed_of_minus_one_is_random(http):
    assert len({*sampled(http, seed=-1, n=3), *sampled(http, seed=-1, n=3)}) == 6
    assert SamplingParams(seed=-1).seed is None


def test_other_negative_seeds_are_fixed_for_every_choice(http):
    assert sampled(http, seed=-2, n=3) == [*sampled(http, seed=-2), *sampled(http, seed=2**64 - 1, n=2)]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_limit_of_minus_one_is_no_limit(http, name):
    (choice,) = choices(http, CHAT, messages=HELLO, temperature=0, **{name: -1})
    assert choice["finish_reason"] == "stop"
    assert http.post(CHAT, json={"messages": HELLO, name: -2}).status_code == 400


def test_a_limit_of_minus_one_lifts_the_default_of_completions(http):
    (choice,) = choices(http, COMPLETIONS, prompt="a", max_tokens=-1, min_tokens=20, logit_bias={"70": 50},
                        stop_token_ids=[70], return_token_ids=True)  # fmt: skip
    assert len(choice["token_ids"]) == 21
    assert SamplingParams(max_tokens=-1).max_tokens is None
    with pytest.raises(RequestError, match="max_tokens"):
        SamplingParams(max_tokens=-2)
