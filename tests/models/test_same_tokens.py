"""Log-probabilities must be bit-identical however a request is batched, chunked, threaded or preempted."""

import pytest

from headrace import LLM
from headrace.scheduler.config import SchedulerConfig
from tests.support import FLOAT32, limit_pool, random_tokens, scored

PROMPTS = [random_tokens(length, seed=length) for length in (190, 1, 63, 126, 7)]
PARAMS = [
    scored(max_tokens=70, temperature=0.9, top_p=0.9, seed=1),
    scored(max_tokens=9),
    scored(max_tokens=70, temperature=1.2, top_k=30, seed=2, repetition_penalty=1.2, frequency_penalty=0.5),
    scored(max_tokens=12, prompt_logprobs=None),
    scored(max_tokens=5, temperature=1, seed=3, logprobs=7),
]


@pytest.fixture(
    scope="module",
    params=[
        ("glm", {}),
        ("glm", dict(quantization="none")),
        ("glm", FLOAT32),
        ("llama", {}),
        ("qwen", {}),
        ("qwen_moe", dict(quantization="w4a8")),
        ("qwen4", {}),
    ],
    ids=["glm-w8a8", "glm-bf16", "glm-float32", "llama-w8a8", "qwen-w8a8", "qwen-moe-w4a8", "qwen4-w8a8"],
)
def setup(request):
    model, options = request.param
    return request.getfixturevalue(model), options


@pytest.fixture(scope="module")
def llm(setup):
    folder, options = setup
    with LLM(folder, threads=2, prefix_cache=False, speculate="off", **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    return [llm.generate(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def test_in_one_batch(llm, alone):
    batched = llm.generate_batch(PROMPTS * 2, PARAMS * 2)
    assert batched == alone * 2


@pytest.mark.parametrize("chunk", [1, 5, 67])
def test_in_any_chunks(llm, alone, chunk, monkeypatch):
    monkeypatch.setattr(llm._service.engine.scheduler, "config", SchedulerConfig(max_num_batched_tokens=chunk))
    assert llm.generate_batch(PROMPTS, PARAMS) == alone


@pytest.mark.parametrize("threads", [1, 7])
def test_on_any_number_of_threads(setup, alone, threads):
    folder, options = setup
    with LLM(folder, threads=threads, **options) as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == alone


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_after_preemption(setup, alone, prefix_cache):
    folder, options = setup
    with LLM(folder, prefix_cache=prefix_cache, **options) as llm:
        limit_pool(llm, tokens=5 * 64, slots=2)  # Both prompts are admitted, and then outgrow the block pool.
        assert llm.generate_batch([PROMPTS[0], PROMPTS[2]], [PARAMS[0], PARAMS[2]]) == [alone[0], alone[2]]
        scheduler = llm._service.engine.scheduler
        assert scheduler.preemptions > 0 == scheduler.cache.num_used_blocks


def test_decoding_a_reply_equals_reading_it_as_a_prompt(llm, alone):
    reply = alone[0]
    read = llm.generate(reply.prompt_token_ids + reply.token_ids, scored(max_tokens=0))
    assert read.prompt_logprobs == reply.prompt_logprobs + reply.logprobs
