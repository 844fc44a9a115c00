"""Batches, the async forms and pydantic classes in the Python interface."""

import asyncio
import base64
import gc
import io
import itertools
import weakref
from typing import Literal

import pytest
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, field_validator

from headrace import (
    LLM,
    BatchError,
    EngineError,
    Output,
    ParseError,
    RequestError,
    SamplingParams,
    StructuredOutputs,
)
from headrace.service.batch_results import BatchResults
from standins import TOY
from tests.api.support import eventually
from tests.support import random_tokens, scored

ENDLESS = SamplingParams(max_tokens=500_000, ignore_eos=True)
PROMPTS = [random_tokens(3 + index % 7, seed=index) for index in range(30)]
PARAMS = [scored(max_tokens=1 + index % 4, temperature=2, seed=index) for index in range(30)]
CONVERSATIONS = [[{"role": "user", "content": f"Count to {count}."}] for count in range(2, 7)]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]


class Owner(BaseModel):
    age: int = Field(ge=0, le=99, alias="Age")
    pets: list[Pet] = Field(max_length=2)


@pytest.fixture(scope="module")
def llm():
    """A model whose queue takes far fewer than a batch's prompts."""
    with LLM(TOY, max_num_seqs=3) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(toy_llm):
    return [toy_llm.generate(*pair) for pair in zip(PROMPTS, PARAMS, strict=True)]


@pytest.fixture
def added(llm, monkeypatch):
    """For each request that reaches the engine, its call and how many were there before it."""
    engine = llm._service.engine
    add_request = engine.add_request
    added = []

    def note(request, times):
        added.append((request.parent_id, engine.scheduler.load().requests))
        return add_request(request, times)

    monkeypatch.setattr(engine, "add_request", note)
    return added


def becomes_idle(llm):
    eventually(lambda: not llm._service.thread.between_steps(lambda: llm._service.engine.has_requests).result())


def test_a_large_batch_is_queued_in_parts_as_one_call_and_equals_its_prompts_alone(llm, alone, added):
    assert llm.generate_batch(iter(PROMPTS), PARAMS) == alone
    calls, queue_lengths = zip(*added, strict=True)
    assert len(set(calls)) == 1 and max(queue_lengths) < 2 * 3
    assert llm.generate_batch([]) == llm.chat_batch([]) == []


def test_conversations_in_a_batch_equal_those_alone(llm):
    fields = dict(enable_thinking=False)
    expected = [llm.chat(conversation, scored(), **fields) for conversation in CONVERSATIONS]
    assert llm.chat_batch(CONVERSATIONS, scored(), **fields) == expected
    assert asyncio.run(llm.achat_batch(CONVERSATIONS, scored(), **fields)) == expected


@pytest.mark.parametrize("is_async", [False, True])
def test_bad_prompts_are_named_and_cost_no_other(llm, alone, caplog, is_async):
    bad_prompts = {0: [], 4: [10**6], 5: None, 29: "x" * 10**8}
    prompts = [bad_prompts.get(index, prompt) for index, prompt in enumerate(PROMPTS)]
    params = [*PARAMS[:17], SamplingParams(logit_bias={10**6: 1}), *PARAMS[18:]]  # The service refuses this one.
    with pytest.raises(RequestError, match=r"(?s)5 of 30 prompts failed.*prompt 4: prompt holds 1000000") as raised:
        asyncio.run(llm.agenerate_batch(prompts, params)) if is_async else llm.generate_batch(prompts, params)
    error = raised.value
    assert isinstance(error, BatchError) and error.param == "prompt"
    assert list(error.errors) == [0, 4, 5, 17, 29] and error.errors[17].param == "logit_bias"
    assert error.outputs == [None if index in error.errors else output for index, output in enumerate(alone)]
    assert "Prompt 0 failed: the prompt must not be empty" in caplog.text


def test_a_bad_conversation_is_named(llm):
    with pytest.raises(BatchError, match=r"prompt 1: messages\.0") as raised:
        llm.chat_batch([CONVERSATIONS[0], [{"role": "nobody"}]], scored())
    assert raised.value.outputs == [llm.chat(CONVERSATIONS[0], scored()), None]


def test_a_batch_holds_only_a_few_decoded_images_and_its_errors_hold_none(llm, added, monkeypatch):
    png = io.BytesIO()
    Image.new("RGB", (56, 56), "red").save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    conversation = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    processor = llm._service.input_processor
    process_chat = processor.process_chat
    prompts = weakref.WeakSet()

    def note(conversation):
        prompt = process_chat(conversation)
        prompts.add(prompt)
        return prompt

    monkeypatch.setattr(processor, "process_chat", note)
    with pytest.raises(BatchError) as raised:
        llm.chat_batch([conversation, [{"role": "nobody"}], conversation] * 3, scored(max_tokens=2))
    gc.collect()
    assert not prompts

    monkeypatch.setattr("headrace.service.job_runner.MAX_IMAGE_BYTES", 1)
    added.clear()
    assert llm.chat_batch([conversation] * 4, scored(max_tokens=2)) == raised.value.outputs[:1] * 4
    assert [num_earlier for _, num_earlier in added] == [0] * 4


def test_closing_the_model_keeps_what_a_batch_had_finished(alone):
    async def close_meanwhile(llm):
        task = asyncio.create_task(llm.agenerate_batch(PROMPTS, [PARAMS[0]] + [ENDLESS] * 29))
        await llm.agenerate(PROMPTS[0], scored(max_tokens=50))
        llm.close()
        await task

    with pytest.raises(EngineError, match="29 of 30 prompts failed") as raised:
        asyncio.run(close_meanwhile(LLM(TOY, max_num_seqs=3)))
    assert raised.value.outputs == [alone[0]] + [None] * 29


def test_a_mistake_in_the_call_itself_runs_nothing(llm, added):
    with pytest.raises(TypeError, match="use chat for one"):
        llm.chat_batch(CONVERSATIONS[0])
    with pytest.raises(TypeError, match="pass SamplingParams"):
        llm.chat_batch(CONVERSATIONS, max_tokens=1)
    with pytest.raises(ValueError, match="2 sets of sampling parameters for 30 prompts"):
        llm.generate_batch(PROMPTS, PARAMS[:2])
    with pytest.raises(TypeError, match="must be a SamplingParams"):
        llm.generate_batch(PROMPTS, dict(max_tokens=1))
    assert not added


def test_ctrl_c_aborts_a_batch(llm, added, monkeypatch):
    def interrupt(self, event):
        raise KeyboardInterrupt

    monkeypatch.setattr(BatchResults, "add", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        llm.generate_batch(PROMPTS, ENDLESS)
    becomes_idle(llm)
    assert raised.tb and len(added) == 2 * 3  # A notebook keeps the traceback, and so the batch's generators, alive.


def test_concurrent_tasks_and_async_streams_equal_the_plain_forms(llm, alone):
    async def join(deltas):
        output = Output()
        async for delta in deltas:
            output.extend(delta)
        return output

    async def main():
        return await asyncio.gather(
            *map(llm.agenerate, PROMPTS, PARAMS),
            join(llm.astream(PROMPTS[3], PARAMS[3], return_progress=True)),
            llm.achat(CONVERSATIONS[0], scored()),
            join(llm.astream_chat(CONVERSATIONS[0], scored())),
        )

    assert asyncio.run(main()) == [*alone, alone[3], *[llm.chat(CONVERSATIONS[0], scored())] * 2]
    with pytest.raises(RequestError, match=r"^the prompt must not be empty"):
        asyncio.run(llm.agenerate([]))


@pytest.mark.parametrize("when", ["running", "starting"])
@pytest.mark.parametrize("is_batch", [False, True])
def test_cancelling_a_task_aborts_its_requests(llm, added, monkeypatch, when, is_batch):
    service = llm._service
    start = service.start

    async def main():
        task = asyncio.create_task(llm.agenerate_batch(PROMPTS, ENDLESS) if is_batch else llm.agenerate([1], ENDLESS))

        def start_after_the_cancellation(*arguments):
            task.get_loop().call_soon_threadsafe(task.cancel)
            eventually(task.done)
            return start(*arguments)

        if when == "starting":
            monkeypatch.setattr(service, "start", start_after_the_cancellation)
        else:
            await asyncio.to_thread(eventually, lambda: added)
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    becomes_idle(llm)
    assert added


def test_a_terminal_shows_the_progress_and_nothing_else_does(llm, capsys, monkeypatch):
    def printed(**keywords):
        llm.generate_batch(PROMPTS[:4], PARAMS[:4], **keywords)
        out, err = capsys.readouterr()
        assert not out
        return err

    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert not printed()
    monkeypatch.setenv("FORCE_COLOR", "1")  # For rich, this makes any stream a terminal.
    assert "4/4" in printed() and not printed(progress=False)


def test_a_pydantic_class_is_a_schema_and_parses_the_answer(llm):
    params = [
        SamplingParams(temperature=20, top_p=1, seed=seed, max_tokens=400, thinking_token_budget=3) for seed in range(5)
    ]
    outputs = llm.chat_batch(CONVERSATIONS, params, response_format=Owner)
    owners = [output.parse(Owner) for output in outputs]
    assert all(isinstance(pet, Pet) for pet in itertools.chain(*(owner.pets for owner in owners)))
    assert len({owner.age for owner in owners}) > 1
    by_params = params[0].with_checked(structured_outputs=StructuredOutputs(json=Owner))
    assert llm.chat(CONVERSATIONS[0], by_params) == outputs[0]
    assert llm.chat(CONVERSATIONS[0], params[0], response_format=Owner) == outputs[0]

    class Immortal(Owner):
        @field_validator("age")
        @classmethod
        def refuse(cls, age):
            raise ValueError("too young")

    with pytest.raises(ParseError, match="not a valid Immortal: Age: too young"):
        outputs[0].parse(Immortal)
    with pytest.raises(ParseError, match="cut it off after 2 tokens"):
        llm.chat(CONVERSATIONS[0], by_params.with_checked(max_tokens=2)).parse(Owner)


def test_a_class_forbids_extra_keys_unless_it_keeps_them_and_must_have_a_schema():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        pet: Pet

    class Opaque(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        llm: LLM

    schema = StructuredOutputs(json=Open).json
    assert (schema["additionalProperties"], schema["$defs"]["Pet"]["additionalProperties"]) == (True, False)
    for model, reason in ((int, "derives from pydantic"), (Opaque, "Opaque has none")):
        with pytest.raises(RequestError, match=reason):
            StructuredOutputs(json=model)
