"""Groups of real rank processes, compared with one rank. A group is slow to start, so each test checks much."""

import random
from dataclasses import replace

import pytest
import torch

from headrace import LLM, LoadError, SamplingParams
from headrace.cache.files import CacheFiles
from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.service.loading import Loader
from standins import TOY, dialogues
from standins.media import data_url, image_file
from tests.models.support import noise, shown
from tests.support import FLOAT32, counter, random_tokens, ranks, scored

PROMPTS = [random_tokens(601), random_tokens(45, 1), random_tokens(1, 2)]
LONGER = PROMPTS[0] + random_tokens(70, 3)


def image_chat(color):
    image = {"type": "image_url", "image_url": data_url(image_file(color))}
    return [{"role": "user", "content": [image, {"type": "text", "text": "What colour is this?"}]}]


def exercise(llm):
    """Runs a batch with draft tokens, then a request that hits the prefix cache, then one with an image."""
    outputs = llm.generate_batch(PROMPTS, scored())
    outputs += [llm.generate(LONGER, scored(prompt_logprobs=None)), llm.chat(image_chat("red"), scored())]
    assert outputs[3].cached_tokens > 550
    assert counter(llm._service.metrics.registry, "vllm:spec_decode_num_draft_tokens_total")
    return outputs


def all_logprobs(outputs):
    return torch.tensor([entry.logprob for output in outputs for entry in output.prompt_logprobs + output.logprobs])


def assert_close(got, expected):
    assert [output.token_ids for output in got] == [output.token_ids for output in expected]
    torch.testing.assert_close(all_logprobs(got), all_logprobs(expected), rtol=0, atol=2e-3)


@pytest.fixture
def any_ranks_restore(monkeypatch):
    """Lets any layout of ranks read another's disk cache, to show that all of them store a prefix in one format."""
    monkeypatch.setattr(Loader, "disk_identities", lambda loader, whole: (loader.identity(whole), None))
    monkeypatch.setattr(
        "headrace.service.engine_service.CacheFiles", lambda folder, limit, makers: CacheFiles(folder, limit)
    )


@pytest.fixture(scope="module")
def alone(small):
    with LLM(small, speculate="mtp", **FLOAT32) as llm:
        return exercise(llm)


@pytest.mark.parametrize("layout", [ranks(3), ranks(4), ranks(1, 4, True), ranks(2, 2), ranks(2, 1, True)], ids=str)
def test_a_group_matches_one_rank_and_its_stored_prefixes_restore_there(
    small, alone, layout, tmp_path, any_ranks_restore
):
    options = dict(speculate="mtp", cache_dir=tmp_path, **FLOAT32)
    with LLM(small, **options, **layout) as llm:
        assert_close(exercise(llm), alone)
    with LLM(small, **options) as llm:
        restored = llm.generate(LONGER, scored(prompt_logprobs=None))
    assert restored.cached_tokens > 650
    assert_close([restored], alone[3:4])


@pytest.mark.parametrize(("name", "layout"), [("qwen", ranks(2)), ("qwen4", ranks(2, 2, True))], ids=["dense", "qwen4"])
def test_qwen_matches_one_rank_and_its_stored_prefixes_restore_there(
    request, name, layout, tmp_path, any_ranks_restore
):
    """The dense model has fewer KV heads than ranks. The image is long enough to be split between context ranks."""
    folder = request.getfixturevalue(name)
    options = dict(speculate="mtp", **FLOAT32)
    chat = shown(noise(400, 300), "What is this? " * 5)
    with LLM(folder, **options) as llm:
        expected = [*llm.generate_batch(PROMPTS[1:], scored()), llm.chat(chat, scored())]
    with LLM(folder, cache_dir=tmp_path, **options, **layout) as llm:
        assert_close([*llm.generate_batch(PROMPTS[1:], scored()), llm.chat(chat, scored())], expected)
    with LLM(folder, cache_dir=tmp_path, **options) as llm:
        restored = llm.chat(chat, scored(prompt_logprobs=None))
    assert restored.cached_tokens > 120
    assert_close([restored], [replace(expected[-1], prompt_logprobs=restored.prompt_logprobs)])


def test_the_torch_back_end_restores_one_ranks_stored_prefix_and_goes_on_over_gloo(small, tmp_path, any_ranks_restore):
    options = dict(backend="torch", cache_dir=tmp_path, speculate="off", **FLOAT32)
    prompt = random_tokens(120)
    with LLM(small, **options) as llm:
        llm.generate(prompt[:70], scored(max_tokens=1))
    with LLM(small, **FLOAT32) as llm:
        expected = llm.generate(prompt, scored(prompt_logprobs=None))
    with LLM(small, **options, **ranks(2, 2, True)) as llm:
        got = llm.generate(prompt, scored(prompt_logprobs=None))
    assert got.cached_tokens == 70
    assert_close([got], [expected])


def test_a_disk_cache_serves_only_the_layout_of_ranks_that_wrote_it(tmp_path):
    def reply(layout):
        with LLM(TOY, cache_dir=tmp_path, **layout) as llm:
            return llm.generate(random_tokens(100), scored(prompt_logprobs=None))

    one, two, one_again, two_again = (reply(layout) for layout in [ranks(1), ranks(2)] * 2)
    assert one.cached_tokens == two.cached_tokens == 0
    assert one_again.cached_tokens > 60
    assert two_again.cached_tokens > 60
    assert one.logprobs == one_again.logprobs != two.logprobs == two_again.logprobs


def test_every_layout_of_ranks_has_its_own_identity_on_disk():
    layouts = [ranks(1), ranks(2), ranks(1, 2), ranks(1, 2, True), ranks(2, 1, True)]
    identities = {Loader(TOY, Options(**layout)).disk_identities(StateLayout([]))[0] for layout in layouts}
    assert len(identities) == len(layouts)


def test_llama_with_uneven_heads_matches_one_rank(llama):
    outputs = []
    for layout in (ranks(1), ranks(2, 2, True)):
        with LLM(llama, **FLOAT32, **layout) as llm:
            outputs.append(
                [llm.generate(random_tokens(n), scored(max_tokens=3, prompt_logprobs=None)) for n in (33, 70)]
            )
    assert_close(*outputs)


def test_two_tensor_ranks_keep_the_toys_answers_and_the_same_tokens(toy_llm, tmp_path):
    """The model is loaded from a packed copy, and runs under W8A8 with a quantised KV cache."""
    copy = Loader(TOY, Options(tensor_parallel_size=2)).store_packed(tmp_path / "packed")
    with pytest.raises(LoadError, match="was packed with --tensor-parallel-size 2"):
        LLM(copy, tensor_parallel_size=1)
    random.seed(0)
    chats = [task()[:-1] for task in (dialogues.greet, dialogues.repeat, dialogues.count, dialogues.far_recall) * 5]
    sampling = dict(max_tokens=70, temperature=1.0, seed=5, prompt_logprobs=None)
    greedy = SamplingParams(temperature=0, max_tokens=200)
    with LLM(copy, kv_cache_dtype="int8", **ranks(2)) as llm:
        for messages in (*chats, image_chat("green")):
            got = llm.chat(messages, greedy)
            expected = toy_llm.chat(messages, greedy)
            assert (got.reasoning, got.text) == (expected.reasoning, expected.text)
        cold = llm.generate(PROMPTS[0], scored(**sampling, cache_salt="a"))
        cached = llm.generate(PROMPTS[0], scored(**sampling, cache_salt="a"))
        batch = [random_tokens(60, 7), random_tokens(50, 8), PROMPTS[0]]
        batched = llm.generate_batch(batch, scored(**sampling, cache_salt="b"))[2]
        registry = llm._service.metrics.registry
    assert cached.cached_tokens
    assert not batched.cached_tokens
    assert cold.logprobs == cached.logprobs == batched.logprobs
    assert counter(registry, "vllm:spec_decode_num_accepted_tokens_total")
    driver_bytes = counter(registry, "headrace:weight_bytes", rank="0")
    follower_bytes = counter(registry, "headrace:weight_bytes", rank="1")
    assert driver_bytes > follower_bytes > 0
    cache_bytes = counter(registry, "headrace:cache_bytes_per_token", rank="1")
    assert cache_bytes == pytest.approx(3 * (132 + 68 / 4) / 2, rel=0.01)
