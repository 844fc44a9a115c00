"""Where an expert lives, and when its read ends, must not change a bit."""

import random
import time

import pytest

from headrace import LLM
from headrace.offload.reader import DirectFile
from standins import TOY
from tests.models.support import noise, shown
from tests.offload.support import cache_of, streamed
from tests.support import FLOAT32, counter, random_tokens, ranks, scored

PROMPTS = [random_tokens(length, seed=length) for length in (150, 1, 63, 7)]
PARAMS = [scored(max_tokens=12, temperature=0.9, seed=seed) for seed in range(len(PROMPTS))]


@pytest.fixture(
    scope="module",
    params=[("glm", {}), ("glm", FLOAT32), ("qwen4", dict(quantization="w4a8"))],
    ids=["glm-w8a8", "glm-float32", "qwen4-w4a8"],
)
def model(request):
    name, options = request.param
    folder = request.getfixturevalue(name)
    with LLM(folder, **options) as llm:
        return folder, options, llm.generate_batch(PROMPTS, PARAMS)


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.5])
def test_alone_and_in_a_crowd(model, fraction):
    folder, options, resident = model
    with streamed(folder, fraction, prefix_cache=False, **options) as llm:
        assert [llm.generate(prompt, params) for prompt, params in zip(PROMPTS, PARAMS, strict=True)] == resident
        assert llm.generate_batch(PROMPTS * 2, PARAMS * 2) == resident * 2
        registry = llm._service.metrics.registry
        queries = counter(registry, "headrace:expert_cache_queries_total")
        hits = counter(registry, "headrace:expert_cache_hits_total")
        record_bytes = cache_of(llm).layers[0].records[0].padded_size
        assert 0 <= hits < queries
        assert counter(registry, "headrace:expert_read_bytes_total") >= (queries - hits) * record_bytes


def test_whatever_order_the_reads_end_in(model, monkeypatch):
    folder, options, resident = model
    read = DirectFile.read
    delays = random.Random(0)

    def read_late(file, offset, buffer):
        time.sleep(delays.choice([0, 0, 0.002]))
        read(file, offset, buffer)

    monkeypatch.setattr(DirectFile, "read", read_late)
    with streamed(folder, 0.5, **options) as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == resident


def test_with_drafts_images_and_the_disk_cache(tmp_path):
    chats = [shown(noise(70, 70), "What colour is this?"), [{"role": "user", "content": "Count to 12."}]]
    params = scored(max_tokens=25, prompt_logprobs=None)
    with LLM(TOY, speculate="off") as llm:
        resident = [llm.chat(chat, params) for chat in chats]
    for has_cached_state in (False, True):
        with streamed(TOY, 0.25, speculate="mtp", cache_dir=tmp_path) as llm:
            outputs = [llm.chat(chat, params) for chat in chats]
            assert counter(llm._service.metrics.registry, "vllm:spec_decode_num_accepted_tokens_total") > 0
        assert [output.logprobs for output in outputs] == [output.logprobs for output in resident]
        assert (outputs[0].cached_tokens > 0) == has_cached_state


@pytest.mark.parametrize("layout", [ranks(2), ranks(1, 2, layer_split=True)], ids=["tensor", "context"])
def test_on_ranks(glm, layout):
    with LLM(glm, threads=1, **layout) as llm:
        resident = llm.generate_batch(PROMPTS, PARAMS)
    with streamed(glm, 0.25, threads=1, **layout) as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == resident
        own_queries = cache_of(llm).stats.queries
        assert counter(llm._service.metrics.registry, "headrace:expert_cache_queries_total") > own_queries > 0


def test_on_the_torch_back_end(glm):
    with LLM(glm, backend="torch", speculate="off") as llm:
        resident = llm.generate(PROMPTS[2], PARAMS[2])
    with streamed(glm, 0.25, backend="torch", speculate="off") as llm:
        assert llm.generate(PROMPTS[2], PARAMS[2]) == resident
        assert cache_of(llm).stats.read_bytes > 0
