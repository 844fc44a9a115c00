"""Same tokens with the cache and with drafts, in every combination. Each test shows that its feature was at work."""

import contextlib

import pytest

from headrace import LLM
from headrace.core.state import REPLAY_BUFFER_TOKENS
from headrace.scheduler.config import SchedulerConfig
from standins import TOY
from tests.support import counter, limit_pool, random_tokens, scored

GLM_PROPOSERS = ("off", "lookup", "mtp")
PLAIN_PROPOSERS = ("off", "lookup")
SETUPS = [
    *(("glm", "auto", proposer) for proposer in GLM_PROPOSERS),
    *(("toy", cache, proposer) for cache in ("auto", "mixed") for proposer in GLM_PROPOSERS),
    *(("small_llama", "auto", proposer) for proposer in PLAIN_PROPOSERS),
    ("glm", "int8", "mtp"),
    ("glm", "fp8", "lookup"),
    ("small_llama", "int8", "lookup"),
]
# Random weights follow no pattern. A bias towards two tokens makes both proposers right about half the time.
TWO_TOKEN_BIAS = {"logit_bias": {5: 60, 6: 60}}
PROMPT = random_tokens(150) + [5, 6, 6, 5, 5, 6] * 3
CONVERSATION = [
    scored(max_tokens=30, prompt_logprobs=None, **TWO_TOKEN_BIAS),
    scored(
        max_tokens=45, prompt_logprobs=None, temperature=5, top_p=1, seed=1, frequency_penalty=0.3, **TWO_TOKEN_BIAS
    ),
]


def converse(llm, between=lambda llm: llm):
    """Runs two turns, and then the first again. The second has the first's output, so it restores decoded state."""
    outputs = [llm.generate(PROMPT, CONVERSATION[0])]
    for prompt, params in (
        (PROMPT + outputs[0].token_ids + random_tokens(9), CONVERSATION[1]),
        (PROMPT, CONVERSATION[0]),
    ):
        llm = between(llm)
        outputs.append(llm.generate(prompt, params))
    return outputs


@pytest.fixture(scope="module", params=SETUPS, ids="-".join)
def setup(request):
    name, cache, proposer = request.param
    return TOY if name == "toy" else request.getfixturevalue(name), cache, proposer


@pytest.fixture(scope="module")
def plain(setup):
    """The expected outputs, made with no prefix cache, no drafts, and the recurrent state committed at every step."""
    folder, cache, _ = setup
    with LLM(folder, kv_cache_dtype=cache, prefix_cache=False, speculate="off") as llm:
        llm._service.engine.scheduler.config = SchedulerConfig(replay_tokens=0)
        return converse(llm)


@pytest.fixture
def start(setup):
    """Starts models with the setup's proposer, and at the end checks that its drafts were accepted and rejected."""
    folder, cache, proposer = setup
    with contextlib.ExitStack() as stack:
        registries = []

        def start(**options):
            llm = stack.enter_context(LLM(folder, kv_cache_dtype=cache, speculate=proposer, **options))
            llm._service.engine.scheduler.config = SchedulerConfig(replay_tokens=REPLAY_BUFFER_TOKENS)
            registries.append(llm._service.metrics.registry)
            return llm

        yield start
        drafted, accepted = (
            sum(counter(registry, f"vllm:spec_decode_num_{kind}_tokens_total") for registry in registries)
            for kind in ("draft", "accepted")
        )
        assert drafted == 0 if proposer == "off" else 0 < accepted < drafted


def assert_hits(outputs):
    assert [output.cached_tokens for output in outputs[:2]] == [0, len(PROMPT) + 29]
    assert outputs[2].cached_tokens >= 128


def test_cold_and_warm(start, plain):
    outputs = converse(start())
    assert outputs == plain
    assert_hits(outputs)


def test_from_disk_after_a_restart(start, plain, tmp_path):
    def restart(llm):
        llm.close()
        return start(cache_dir=tmp_path)

    outputs = converse(start(cache_dir=tmp_path), restart)
    assert outputs == plain
    assert_hits(outputs)


@pytest.mark.parametrize("disk", [False, True], ids=["lost", "spilled"])
def test_after_eviction(start, plain, tmp_path, disk):
    llm = start(cache_dir=tmp_path if disk else None)
    limit_pool(llm, tokens=320)

    def evict(llm):
        llm.generate(
            [481, *random_tokens(300, seed=7)], scored(max_tokens=0, prompt_logprobs=0)
        )  # It takes every block.
        return llm

    outputs = converse(llm, evict)
    assert outputs == plain
    assert [output.cached_tokens for output in outputs[:2]] == [0, len(PROMPT) + 29 if disk else 0]


def test_arriving_together_in_small_steps(start, plain):
    llm = start(threads=3)
    llm._service.engine.scheduler.config = SchedulerConfig(max_num_batched_tokens=50)
    outputs = llm.generate_batch([output.prompt_token_ids for output in plain], [*CONVERSATION, CONVERSATION[0]])
    assert outputs == plain
    assert min(output.cached_tokens for output in outputs[1:]) >= len(PROMPT) - 1
