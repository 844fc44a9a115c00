"""The fields of OpenAI, vLLM and llama.cpp: each is honoured, or refused by name."""

import contextlib
import math

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from headrace import RequestError, SamplingParams, StructuredOutputs
from headrace.api.openai.bodies import CompletionBody
from headrace.scheduler.sampling_state import SamplingState
from headrace.service.chat_keywords import parse_chat_keywords
from headrace.service.service import GenerationJob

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
    stop_after_20 = dict(min_tokens=20, logit_bias={"70": 50}, stop_token_ids=[70])
    (choice,) = choices(http, COMPLETIONS, prompt="a", max_tokens=-1, return_token_ids=True, **stop_after_20)
    assert len(choice["token_ids"]) == 21
    assert SamplingParams(max_tokens=-1).max_tokens is None
    with pytest.raises(RequestError, match="max_tokens"):
        SamplingParams(max_tokens=-2)


SCHEMA = {"enum": [{"a": 1}]}
FORMATS = [
    {"grammar": 'root ::= "{\\"a\\": " [1] "}"'},
    {"guided_grammar": 'root ::= "{\\"a\\": 1}"'},
    {"json_schema": SCHEMA, "grammar": ""},
    {"response_format": {"type": "json_object", "schema": SCHEMA}},
    {"response_format": {"type": "json_schema", "schema": SCHEMA}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
]


@pytest.mark.parametrize("fields", FORMATS, ids=str)
def test_every_spelling_of_a_format_is_honoured(http, toy_llm, fields):
    (choice,) = choices(http, CHAT, messages=HELLO, temperature=0, **fields)
    assert choice["message"]["content"] == '{"a": 1}'
    assert choices(http, COMPLETIONS, prompt="a", **fields)[0]["text"] == '{"a": 1}'
    greedy = SamplingParams(temperature=0)
    assert toy_llm.chat(HELLO, greedy, **fields).text == '{"a": 1}'
    assert "".join(piece.text for piece in toy_llm.stream_chat(HELLO, greedy, **fields)) == '{"a": 1}'


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"repeat_penalty": 0.01, "repeat_last_n": -1}, {"repetition_penalty": 0.01}),
        ({"logit_bias": [[70, 100], [71, False]]}, {"logit_bias": {"70": 100, "71": -100}}),
    ],
    ids=str,
)
def test_llama_cpps_spellings_mean_the_same(http, theirs, ours):
    fixed = {"seed": 1, "temperature": 5}
    assert sampled(http, **fixed, **theirs) == sampled(http, **fixed, **ours) != sampled(http, **fixed)


def test_llama_cpps_limits_hold_in_a_chat(http):
    body = {"messages": HELLO, "temperature": 0, "return_token_ids": True}
    assert len(choices(http, CHAT, **body, n_predict=2, max_completion_tokens=9)[0]["token_ids"]) == 2
    assert "reasoning_content" not in choices(http, CHAT, **body, reasoning_budget_tokens=0, max_tokens=5)[0]["message"]
    assert choices(http, CHAT, **body, reasoning_budget_tokens=-1)[0]["message"]["reasoning_content"]


def test_llama_cpps_default_settings_change_nothing(http):
    defaults = {
        "dynatemp_range": 0.0,
        "dynatemp_exponent": 1.0,
        "typical_p": 1.0,
        "top_n_sigma": -1.0,
        "xtc_probability": 0.0,
        "xtc_threshold": 0.1,
        "repeat_last_n": 64,
        "repeat_penalty": 1.0,
        "dry_multiplier": 0.0,
        "dry_base": 1.75,
        "mirostat": 0,
        "mirostat_tau": 5.0,
        "n_probs": 0,
        "min_keep": 0,
        "grammar": "",
        "logit_bias": [],
        "lora": [],
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        "cache_prompt": True,
        "reasoning_format": "auto",
    }
    assert sampled(http, seed=1, **defaults) == sampled(http, seed=1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mirostat", 2),
        ("dry_multiplier", 0.8),
        ("xtc_probability", 0.5),
        ("typical_p", 0.9),
        ("dynatemp_range", 0.5),
        ("repeat_last_n", 8),
        ("samplers", ["temperature", "top_k"]),
        ("grammar_lazy", True),
        ("echo", True),
        ("include_reasoning", False),
        ("verbosity", "low"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(http, toy_llm, name, value):
    response = http.post(CHAT, json={"messages": HELLO, "repeat_penalty": 1.1, name: value})
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    with pytest.raises(RequestError, match=name):
        toy_llm.chat(HELLO, **{name: value})


def test_api_keywords_never_become_template_variables():
    keywords = {"model": "a", "user": "b", "n": 1, "stream": False, "mine": 1, "chat_template_kwargs": {"other": 2}}
    conversation, _ = parse_chat_keywords(HELLO, SamplingParams(), keywords, is_streamed=False)
    assert conversation.template_kwargs == {"mine": 1, "other": 2}
    with pytest.raises(TypeError, match=r"SamplingParams\(max_tokens="):
        parse_chat_keywords(HELLO, SamplingParams(), {"max_completion_tokens": 1}, is_streamed=False)
    with pytest.raises(RequestError, match="n is not supported"):
        parse_chat_keywords(HELLO, SamplingParams(), {"n": 2}, is_streamed=False)


def test_every_chat_field_of_openais_sdk_is_known():
    for name in CompletionCreateParamsBase.__annotations__.keys() - {"messages"}:
        with contextlib.suppress(TypeError, RequestError):
            conversation, _ = parse_chat_keywords(HELLO, SamplingParams(), {name: "x"}, is_streamed=False)
            assert not conversation.template_kwargs


def test_half_an_emoji_is_replaced_in_pythons_fields(toy_llm):
    assert SamplingParams(stop=["a\ud83d"]).stop_strings == ["a\ufffd"]
    forms = [{"choice": ["a\ud83d"]}, {"regex": "a\ud83d"}, {"grammar": 'root ::= "a\ud83d"'}]
    for form in [*forms, {"json": {"const": "a\ud83d"}}]:
        output = toy_llm.generate("a", SamplingParams(structured_outputs=StructuredOutputs(**form)))
        assert output.text.strip('"') == "a\ufffd"


def test_choices_share_their_large_fields(service, monkeypatch):
    requests = []
    monkeypatch.setattr(service, "_submit", requests.extend)
    fields = {"logit_bias": dict.fromkeys(range(512), 1), "stop_token_ids": list(range(400)), "min_tokens": 1}
    body = CompletionBody(prompt="a", n=3, seed=1, repetition_penalty=2, **fields)
    prompt = service.input_processor.process_prompt("a")
    service.start([GenerationJob(prompt, params) for params in body.params_per_choice()], print)
    sampling_states = [SamplingState(request) for request in requests]
    metadata = [sampling_state.metadata() for sampling_state in sampling_states]
    assert len({id(request.params.logit_bias) for request in requests}) == 1
    assert len({id(request.stop_tokens) for request in requests}) == 1
    assert (
        len({id(entry.offsets.values) for entry in metadata}) == len({id(entry.penalised) for entry in metadata}) == 1
    )
    assert dict(metadata[0].offsets) == fields["logit_bias"] | dict.fromkeys(requests[0].stop_tokens, -math.inf)
