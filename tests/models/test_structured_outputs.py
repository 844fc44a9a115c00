"""Tests structured output on a model that samples almost at random, so that only the grammar shapes its output."""

import json
import re
from itertools import cycle

import pytest
from pydantic import BaseModel, ConfigDict, Field

from headrace import LLM, RequestError, SamplingParams, StructuredOutputs
from headrace.text.structured_output_manager import StructuredOutputMatcher
from standins import TOY
from standins.templates import toy_with_template
from tests.support import counter


class Inner(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    flag: bool | None


class Form(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    count: int = Field(ge=-5, le=500)
    kind: str = Field(json_schema_extra={"enum": ['a "b"', "é"]})
    items: list[Inner] = Field(max_length=2)


HELLO = [{"role": "user", "content": "Count to 20."}]
CHOICES = ["yes", 'no" | /.*/', "<|user|>", "</think>", "你好"]
CONSTRAINTS = {
    "schema": (dict(json=Form.model_json_schema()), Form.model_validate_json),
    "regex": (dict(regex=r"\n(\d\d?/){3}[a-c]"), re.compile(r"\n(\d\d?/){3}[a-c]").fullmatch),
    "choice": (dict(choice=CHOICES), CHOICES.__contains__),
}


def near_random_params(seed, **fields):
    return SamplingParams(temperature=20, top_p=1, seed=seed, max_tokens=400, thinking_token_budget=3, **fields)


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_every_output_obeys_the_constraint(toy_llm, name):
    fields, accepts = CONSTRAINTS[name]
    for seed in range(15):
        params = near_random_params(seed, structured_outputs=StructuredOutputs(**fields))
        for output in (toy_llm.chat(HELLO, params), toy_llm.generate("a", params)):
            assert output.finish_reason == "stop" and accepts(output.text)


def test_a_json_object(toy_llm):
    closers = {token: 100 for token in range(488) if toy_llm._service.tokenizer.token_bytes(token) in (b'"', b"}")}
    for seed in range(5):
        params = near_random_params(seed, logit_bias=closers, structured_outputs=StructuredOutputs(json_object=True))
        assert isinstance(json.loads(toy_llm.chat(HELLO, params).text), dict)


@pytest.mark.parametrize("proposer", ["mtp", "lookup"])
def test_same_tokens_with_drafts_and_the_cache(proposer):
    chat = [{"role": "user", "content": "Repeat: the cat 123 the cat 456"}]
    constraint = StructuredOutputs(regex=r"([a-z]+ ){2}\d\d,([a-z0-9 ]){12}")
    each = [
        SamplingParams(temperature=t, seed=1, logprobs=1, structured_outputs=constraint, max_tokens=99)
        for t in (0, 3, 0)
    ]
    with LLM(TOY, speculate="off", prefix_cache=False) as plain, LLM(TOY, speculate=proposer) as llm:
        outputs = [llm.chat(chat, params) for params in each]
        assert outputs == [plain.chat(chat, params) for params in each] and outputs[2].cached_tokens
        drafted, accepted = (
            counter(llm._service.metrics.registry, f"vllm:spec_decode_num_{x}_tokens_total")
            for x in ("draft", "accepted")
        )
    assert 0 < accepted < drafted


@pytest.mark.parametrize("template", ["glm5_3_flash", "qwen3_5_think", "qwen3", "smollm2"])
def test_a_forced_call_fits_its_schema_in_every_format(tmp_path, template):
    tools = [{"function": {"name": "fill", "parameters": Form.model_json_schema()}}, {"function": {"name": "other"}}]
    with LLM(toy_with_template(template, tmp_path)) as llm:
        for seed in range(10):
            output = llm.chat(HELLO, near_random_params(seed), tools=tools, tool_choice={"function": {"name": "fill"}})
            (call,) = output.tool_calls
            assert (call.name, output.text, output.finish_reason) == ("fill", "", "tool_calls")
            Form.model_validate_json(call.arguments)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(regex="(a"), "cannot be enforced"),
        (dict(regex="a(?=b)"), "look-around"),
        (dict(json={"type": "nothing"}), "cannot be enforced"),
        (dict(json={"$ref": "https://example.test/schema"}), "cannot be enforced"),
        (dict(json={"type": "integer", "minimum": 3, "maximum": 2}), "cannot be enforced"),
        (dict(json={"title": "x" * 300_000}), "at most 256,000 characters"),
        (dict(json={"enum": json.loads("[" * 70 + "]" * 70)}), "nest 64 deep"),
        (dict(choice=[]), "at least one choice"),
        (dict(regex="a", choice=["a"]), "exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_that_cannot_be_enforced_is_refused(toy_llm, fields, cause):
    with pytest.raises(RequestError, match=cause):
        toy_llm.chat(HELLO, SamplingParams(structured_outputs=StructuredOutputs(**fields)))


def test_same_tokens_when_masks_are_late(monkeypatch):
    chat = [{"role": "user", "content": "Repeat: the cat 123 the cat 456"}]
    params = SamplingParams(temperature=0, logprobs=1, structured_outputs=StructuredOutputs(regex="[a-z0-9 ]{23}"))
    with LLM(TOY, speculate="mtp") as llm:
        expected = llm.chat(chat, params)
        verdicts = cycle([True, True, False, True, False])
        monkeypatch.setattr(StructuredOutputMatcher, "prepare", lambda grammar_matcher, drafts: next(verdicts))
        assert llm.chat(chat, params).logprobs == expected.logprobs
