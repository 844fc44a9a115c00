"""Which stage runs a layer must not change a bit."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GraniteMoeConfig, GraniteMoeForCausalLM

from headrace import LLM
from headrace.ops.gguf_matrix import GgufType
from headrace.worker.runner import ModelRunner
from standins import TOY
from tests.models.support import noise, shown
from tests.models.test_granite import CONFIG as GRANITE
from tests.models.test_granite import save
from tests.offload.support import caching_experts
from tests.pipeline.support import stage_objects
from tests.support import counter, edit_json, limit_pool, random_tokens, scored

pytestmark = pytest.mark.usefixtures("quick_stages")

PROMPTS = [random_tokens(length, seed=length) for length in (330, 1, 63, 126, 7)]
PARAMS = [
    scored(max_tokens=20, temperature=0.9, top_p=0.9, seed=2**70, prompt_logprobs=None),
    scored(max_tokens=9, logit_bias=dict.fromkeys(range(300), -1.0)),
    scored(max_tokens=20, temperature=1.2, top_k=2**70, seed=-2, repetition_penalty=1.2, frequency_penalty=0.5),
    scored(max_tokens=12, min_tokens=3, ignore_eos=False),
    scored(max_tokens=5, temperature=1, seed=3, logprobs=7),
]
CHATS = [shown("Look:", noise(280, 224), noise(70, 70, seed=1), "What colour is this?"), shown("Count to 12.")]
CHAT_PARAMS = scored(max_tokens=10, prompt_logprobs=None)


@pytest.fixture(scope="module")
def toy():
    return TOY


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    torch.manual_seed(0)
    config = GraniteMoeConfig(**GRANITE | dict(num_hidden_layers=4, initializer_range=0.2))
    return save(GraniteMoeForCausalLM(config), tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="module", params=["glm", "toy", "granite", "qwen_moe", "qwen4"])
def model(request):
    folder = request.getfixturevalue(request.param)
    with LLM(folder, prefix_cache=False, speculate="off") as llm:
        return folder, [llm.generate(*each) for each in zip(PROMPTS, PARAMS, strict=True)]


def bits(outputs):
    return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in outputs]


def metric(llm, name):
    return counter(llm._service.metrics.registry, name)


@pytest.mark.parametrize("num_stages", [2, 3, 4])
def test_cold_warm_drafting_and_crowded(model, num_stages):
    folder, expected = model
    speculate = "lookup" if "granite" in folder.name else "mtp"
    with LLM(folder, pipeline_parallel_size=num_stages, speculate=speculate) as llm:
        assert bits([llm.generate(PROMPTS[0], PARAMS[0])]) == bits(expected[:1])
        warm = llm.generate(PROMPTS[0], PARAMS[0])
        assert bits([warm]) == bits(expected[:1]) and warm.cached_tokens > 300
        assert bits(llm.generate_batch(PROMPTS * 2, PARAMS * 2)) == bits(expected * 2)
        assert metric(llm, "vllm:spec_decode_num_draft_tokens_total") > 0


def test_after_preemption(model):
    folder, expected = model
    with LLM(folder, pipeline_parallel_size=2, prefix_cache=False) as llm:
        limit_pool(llm, tokens=4 * 64, slots=2)  # Both prompts are admitted, and then outgrow the block pool.
        assert bits(llm.generate_batch(PROMPTS[2:4], PARAMS[2:4])) == bits(expected[2:4])
        assert llm._service.engine.scheduler.preemptions > 0


@pytest.mark.parametrize("name", ["toy", "qwen4"])
def test_images_and_a_disk_cache_that_one_process_shares(name, request, tmp_path):
    folder = request.getfixturevalue(name)

    def chat(cache_dir, **options):
        with LLM(folder, cache_dir=tmp_path / cache_dir, max_num_batched_tokens=32, **options) as llm:
            return [llm.chat(messages, CHAT_PARAMS) for messages in CHATS]

    expected = chat("alone")
    assert bits(chat("stages", pipeline_parallel_size=3)) == bits(expected)
    files = [{path.name: path.read_bytes() for path in (tmp_path / each).iterdir()} for each in ("alone", "stages")]
    assert files[0].keys() == files[1].keys()
    for warm in (chat("stages"), chat("alone", pipeline_parallel_size=2)):
        assert bits(warm) == bits(expected) and warm[0].cached_tokens > 64


def test_a_gguf_file_whose_head_is_its_embedding_table(llama, as_gguf):
    path = as_gguf(llama, GgufType.BF16)
    outputs = []
    for num_stages in (1, 3):
        with LLM(path, pipeline_parallel_size=num_stages) as llm:
            outputs.append(llm.generate(PROMPTS[2], PARAMS[4]))
    assert outputs[0] == outputs[1]


def test_stages_that_stream_experts(small, stages_in_threads):
    with LLM(small) as llm:
        expected = llm.generate_batch(PROMPTS, PARAMS)
    with caching_experts(0.25), LLM(small, pipeline_parallel_size=2) as llm:
        assert llm.generate_batch(PROMPTS, PARAMS) == expected
        read_bytes = [runner.expert_stats().read_bytes for runner in stage_objects(llm, ModelRunner)]
        assert all(read_bytes) and metric(llm, "headrace:expert_read_bytes_total") >= read_bytes[-1]


def test_stages_that_are_tensor_groups():
    outputs = []
    for num_stages in (1, 2):
        with LLM(TOY, tensor_parallel_size=2, pipeline_parallel_size=num_stages, speculate="mtp") as llm:
            outputs.append([llm.chat(CHATS[0], CHAT_PARAMS) for _ in range(2)])
    assert bits(outputs[0]) == bits(outputs[1])


def test_layers_that_share_an_indexer_stay_in_one_stage(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", lambda fields: fields["text_config"]["indexer_types"].__setitem__(7, "shared"))
    for path in folder.glob("*.safetensors"):
        save_file({name: each for name, each in load_file(path).items() if ".7.self_attn.indexer" not in name}, path)
    with LLM(folder) as llm:
        expected = llm.generate(PROMPTS[0], PARAMS[0])
    with LLM(folder, pipeline_parallel_size=2) as llm:
        assert llm.generate(PROMPTS[0], PARAMS[0]) == expected
        assert [stage["layers"] for stage in llm._service.workers()[0]["stages"]] == [[0, 2], [3, 7]]
