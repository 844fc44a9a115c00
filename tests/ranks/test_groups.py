"""Real groups of processes against one rank. Starting one is slow, so each test asks much of it."""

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


def image(colour):
    shown = {"type": "image_url", "image_url": data_url(image_file(colour))}
    return [{"role": "user", "content": [shown, {"type": "text", "text": "What colour is this?"}]}]


def exercise(llm):
    """A crowd with drafts, a hit in the prefix cache, and a picture."""
    outputs = llm.generate_batch(PROMPTS, scored())
    outputs += [llm.generate(LONGER, scored(prompt_logprobs=None)), llm.chat(image("red"), scored())]
    assert outputs[3].cached_tokens > 550
    assert counter(llm._service.metrics.registry, "vllm:spec_decode_num_draft_tokens_total")
    return outputs


def assert_close(got, wanted):
    assert [output.token_ids for output in got] == [output.token_ids for output in wanted]
    got, wanted = ([entry.logprob for o in each for entry in o.prompt_logprobs + o.logprobs] for each in (got, wanted))
    torch.testing.assert_close(torch.tensor(got), torch.tensor(wanted), rtol=0, atol=2e-3)


@pytest.fixture
def any_ranks_restore(monkeypatch):
    """Lets a disk cache pass between layouts, to show that a snapshot is laid out alike whatever ranks held it."""
    monkeypatch.setattr(Loader, "disk_identities", lambda loader, whole: (loader.identity(whole), None))
    monkeypatch.setattr("headrace.service.local.CacheFiles", lambda folder, limit, makers: CacheFiles(folder, limit))


@pytest.fixture(scope="module")
def alone(small):
    with LLM(small, speculate="mtp", **FLOAT32) as llm:
        return exercise(llm)


@pytest.mark.parametrize("layout", [ranks(3), ranks(4), ranks(1, 4, True), ranks(2, 2), ranks(2, 1, True)], ids=str)
def test_a_group_matches_one_rank_and_its_snapshots_restore_there(small, alone, layout, tmp_path, any_ranks_restore):
    options = dict(speculate="mtp", cache_dir=tmp_path, **FLOAT32)
    with LLM(small, **options, **layout) as llm:
        assert_close(exercise(llm), alone)
    with LLM(small, **options) as llm:
        restored = llm.generate(LONGER, scored(prompt_logprobs=None))
    assert restored.cached_tokens > 650
    assert_close([restored], alone[3:4])


@pytest.mark.parametrize(("name", "layout"), [("qwen", ranks(2)), ("qwen_moe", ranks(2, 2))], ids=["dense", "moe"])
def test_qwen_matches_one_rank_and_its_snapshots_restore_there(request, name, layout, tmp_path, any_ranks_restore):
    """The dense one has fewer key heads than ranks. The picture is long enough to be cut between context ranks."""
    folder = request.getfixturevalue(name)
    options, chat = dict(speculate="mtp", **FLOAT32), shown(noise(400, 300), "What is this? " * 5)
    with LLM(folder, **options) as llm:
        wanted = [*llm.generate_batch(PROMPTS[1:], scored()), llm.chat(chat, scored())]
    with LLM(folder, cache_dir=tmp_path, **options, **layout) as llm:
        assert_close([*llm.generate_batch(PROMPTS[1:], scored()), llm.chat(chat, scored())], wanted)
    with LLM(folder, cache_dir=tmp_path, **options) as llm:
        restored = llm.chat(chat, scored(prompt_logprobs=None))
    assert restored.cached_tokens > 120
    assert_close([restored], [replace(wanted[-1], prompt_logprobs=restored.prompt_logprobs)])


def test_the_torch_back_end_restores_one_ranks_snapshot_and_goes_on_over_gloo(small, tmp_path, any_ranks_restore):
    options, prompt = dict(backend="torch", cache_dir=tmp_path, speculate="off", **FLOAT32), random_tokens(120)
    with LLM(small, **options) as llm:
        llm.generate(prompt[:70], scored(max_tokens=1))
    with LLM(small, **FLOAT32) as llm:
        wanted = llm.generate(prompt, scored(prompt_logprobs=None))
    with LLM(small, **options, **ranks(2, 2, True)) as llm:
        got = llm.generate(prompt, scored(prompt_logprobs=None))
    assert got.cached_tokens == 70
    assert_close([got], [wanted])


def test_a_disk_cache_serves_only_the_layout_of_ranks_that_wrote_it(tmp_path):
    def reply(layout):
        with LLM(TOY, cache_dir=tmp_path, **layout) as llm:
            return llm.generate(random_tokens(100), scored(prompt_logprobs=None))

    one, two, one_again, two_again = (reply(layout) for layout in [ranks(1), ranks(2)] * 2)
    assert one.cached_tokens == two.cached_tokens == 0
    assert one_again.cached_tokens > 60 and two_again.cached_tokens > 60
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
    """From a packed copy, under W8A8, with a quantised cache."""
    copy = Loader(TOY, Options(tensor_parallel_size=2)).store_packed(tmp_path / "packed")
    with pytest.raises(LoadError, match="was packed with --tensor-parallel-size 2"):
        LLM(copy)
    random.seed(0)
    chats = [task()[:-1] for task in (dialogues.greet, dialogues.repeat, dialogues.count, dialogues.far_recall) * 5]
    sampled, apart = (scored(max_tokens=70, temperature=1.0, seed=5, prompt_logprobs=None, cache_salt=s) for s in "ab")
    with LLM(copy, kv_cache_dtype="int8", **ranks(2)) as llm:
        for messages in (*chats, image("green")):
            got, wanted = (
                each.chat(messages, SamplingParams(temperature=0, max_tokens=200)) for each in (llm, toy_llm)
            )
            assert (got.reasoning, got.text) == (wanted.reasoning, wanted.text)
        cold, cached = (llm.generate(PROMPTS[0], sampled) for _ in range(2))
        crowded = llm.generate_batch([random_tokens(60, 7), random_tokens(50, 8), PROMPTS[0]], apart)[2]
        registry = llm._service.metrics.registry
    assert cached.cached_tokens and cold.logprobs == cached.logprobs == crowded.logprobs
    assert not crowded.cached_tokens and counter(registry, "vllm:spec_decode_num_accepted_tokens_total")
    assert (
        counter(registry, "headrace:weight_bytes", rank="0") > counter(registry, "headrace:weight_bytes", rank="1") > 0
    )
    assert counter(registry, "headrace:cache_bytes_per_token", rank="1") == pytest.approx(
        3 * (132 + 68 / 4) / 2, rel=0.01
    )
