"""A GGUF model from end to end: the same tokens however it is run or stored, on two ranks, and over HTTP."""

import contextlib

import openai
import pytest
import torch

from benchmarks.hosting import serve_in_thread
from headrace import LLM
from headrace.core.options import Options
from headrace.service.local import LocalService
from standins import TOY_GGUF
from standins.media import data_url, image_file
from tests.support import counter, random_tokens, ranks, scored
from tests.weights.gguf_files import TOY_MMPROJ, place, rewrite

PROMPTS = [random_tokens(length, seed=length) for length in (190, 1, 63, 7)]
PARAMS = [scored(max_tokens=30, temperature=0.9, seed=1), scored(), scored(max_tokens=20), scored(logprobs=7)]
LONGER = PROMPTS[0] + random_tokens(20)
UNSCORED_PROMPT = scored(prompt_logprobs=None)


@pytest.fixture(scope="module")
def alone():
    """The outputs for PROMPTS, and then the one for LONGER."""
    with LLM(TOY_GGUF, threads=1, prefix_cache=False, speculate="off") as llm:
        return [*map(llm.generate, PROMPTS, PARAMS), llm.generate(LONGER, UNSCORED_PROMPT)]


def test_the_same_tokens_in_a_batch_in_chunks_with_drafts_and_from_the_prefix_cache(alone):
    with LLM(TOY_GGUF, threads=3, speculate="mtp", max_num_batched_tokens=37) as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == alone[:-1]
        assert counter(llm._service.metrics.registry, "vllm:spec_decode_num_draft_tokens_total")
        cached = llm.generate(LONGER, UNSCORED_PROMPT)
    assert cached.cached_tokens >= 128
    assert cached.logprobs == alone[-1].logprobs


def test_a_set_of_splits_gives_the_same_tokens_and_finds_its_disk_cache_again(alone, tmp_path):
    """It has no mmproj, which must not change a text's tokens either."""
    splits = rewrite(TOY_GGUF, tmp_path / "toy.gguf", split_max_tensors=60, small_first_shard=True)
    with LLM(splits[0], cache_dir=tmp_path / "cache") as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == alone[:-1]
    with LLM(tmp_path, cache_dir=tmp_path / "cache") as llm:
        restored = llm.generate(LONGER, UNSCORED_PROMPT)
    assert restored.cached_tokens >= 128
    assert restored.logprobs == alone[-1].logprobs


def prompt_logprobs(outputs):
    return torch.tensor([entry.logprob for output in outputs for entry in output.prompt_logprobs])


def test_two_ranks_agree_with_one_and_keep_the_same_tokens(alone):
    params = scored(max_tokens=2)
    with LLM(TOY_GGUF, prefix_cache=False, speculate="off", **ranks(2)) as llm:
        batched = llm.generate_batch(PROMPTS, params)
        assert llm.generate(PROMPTS[0], params) == batched[0]
    # The ranks add in another order, so some activations are rounded the other way.
    differences = (prompt_logprobs(batched) - prompt_logprobs(alone[:-1])).abs()
    assert differences.mean() < 0.03
    assert differences.max() < 0.3


def test_a_client_gets_reasoning_and_an_answer_about_an_image(tmp_path, caplog):
    model = place(tmp_path / "toy-Q8_0.gguf")
    place(tmp_path / "mmproj-F16.gguf", TOY_MMPROJ)
    image = {"type": "image_url", "image_url": data_url(image_file("red"))}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": "What colour is this?"}]}]
    with (
        caplog.at_level("INFO", "headrace"),
        contextlib.closing(LocalService(str(model), Options())) as service,
        serve_in_thread(service) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        (listed,) = client.models.list()
        choice = client.chat.completions.create(model=listed.id, messages=messages, temperature=0).choices[0]
    assert listed.id == str(model)
    assert "red" in choice.message.content.lower()
    assert choice.message.reasoning_content
    assert choice.finish_reason == "stop"
    assert "toy-Q8_0.gguf: 2.6 MB, 11.47 bits a weight (Q8_0 56.7%, BF16 22.3%, F32 21.0%); images from" in caplog.text
