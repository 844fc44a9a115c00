import functools
import gc
import os
import re
import shutil

# Before torch loads. Its idle threads otherwise spin, on cores that another test process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["TRITON_INTERPRET"] = "1"  # before transformers imports Triton

import pytest
import torch
from hypothesis import settings
from safetensors.torch import load_file, save_file

from benchmarks.models import model_folder
from headrace import LLM
from headrace.core.imports import gc_paused_for_imports
from standins import TOY
from standins.generate import SIZES, generate
from standins.gguf import convert
from tests.support import edit_json

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-emulators", action="store_true", help="fail without QEMU, a sanitizer or Chromium")
    parser.addoption("--sanitize", action="store_true", help="use the sanitizers on every instruction set and format")
    parser.addoption("--thorough", action="store_true", help="use whole models, and run the agent's long repair")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "emulated_formats(*formats): without --thorough, QEMU and Triton's interpreter run only these formats",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with gc_paused_for_imports():
        return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.scheduling import ByFileOrBackend

    return ByFileOrBackend(config, log)


@pytest.fixture(autouse=True, scope="module")
def survivors_frozen():
    """Closing a model collects garbage, which would otherwise walk all that earlier tests have imported or cached."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_packed_copies(tmp_path_factory):
    """The user's own packed copies are neither used nor added to."""
    folder = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder)
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return generate(SIZES["tiny"], tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """`tiny` with half the layers and the toy's vocabulary: it has every mechanism, and is checked in seconds."""
    size = SIZES["tiny"] | dict(layers=4)
    return generate(size, tmp_path_factory.mktemp("small"), tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="session")
def glm(request):
    """For tests of equality, which need every mechanism but not depth."""
    return request.getfixturevalue("tiny" if request.config.getoption("--thorough") else "small")


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return generate(SIZES["qwen-tiny"], tmp_path_factory.mktemp("qwen"), tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="session")
def qwen_moe(tmp_path_factory):
    return generate(SIZES["qwen-tiny-moe"], tmp_path_factory.mktemp("moe"), tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="session")
def qwen4(tmp_path_factory):
    return generate(SIZES["qwen4-tiny"], tmp_path_factory.mktemp("qwen4"), tokenizer_file=TOY / "tokenizer.json")


@pytest.fixture(scope="session")
def smollm():
    return model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def llama(smollm, tmp_path_factory, request):
    """SmolLM2's first three layers, for tests of equality, which need its shapes and weights but not its sense."""
    if request.config.getoption("--thorough"):
        return smollm
    folder = tmp_path_factory.mktemp("llama")
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm / name, folder / name)
    edit_json(folder / "config.json", lambda fields: fields.update(num_hidden_layers=3))
    tensors = load_file(smollm / "model.safetensors")
    save_file(
        {k: v for k, v in tensors.items() if not re.search(r"layers\.([3-9]|\d\d)", k)}, folder / "model.safetensors"
    )
    return folder


@pytest.fixture(scope="session")
def small_llama(llama, tmp_path_factory, request):
    """`llama` with the toy's vocabulary, for tests that start it many times. Most of a start goes to the vocabulary."""
    if request.config.getoption("--thorough"):
        return llama
    folder = tmp_path_factory.mktemp("small-llama")
    shutil.copyfile(llama / "config.json", folder / "config.json")
    shutil.copyfile(TOY / "tokenizer.json", folder / "tokenizer.json")
    edit_json(folder / "config.json", lambda fields: fields.update(vocab_size=512))
    tensors = load_file(llama / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:512].clone()
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def as_gguf(tmp_path_factory):
    """Returns a function that takes `standins.gguf.convert`'s arguments but the path. It converts each model once."""

    @functools.cache
    def converted(folder, *types, **options):
        return convert(folder, tmp_path_factory.mktemp("gguf") / f"{folder.name}.gguf", *types, **options)

    return converted


@pytest.fixture(scope="session")
def toy_llm():
    with LLM(TOY) as llm:
        yield llm


@pytest.fixture
def toy_copy(tmp_path):
    """A toy that the test may damage."""
    return shutil.copytree(TOY, tmp_path / "toy")
