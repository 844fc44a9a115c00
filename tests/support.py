"""Helpers that tests in several folders share."""

import json
import random

import pytest

from headrace import LLM, SamplingParams

FLOAT32 = dict(quantization="none", dtype="float32", kv_cache_dtype="float32")


def give_up(config, missing):
    """Skips a test that lacks a tool. With --require-emulators, as in CI, it fails the test instead."""
    stop = pytest.fail if config.getoption("--require-emulators") else pytest.skip
    stop(f"needs {missing}: see docs/development.md")


def random_tokens(count, seed=0, vocabulary=480):
    return random.Random(seed).choices(range(vocabulary), k=count)


def ranks(tensor, context=1, layer_split=False):
    return dict(tensor_parallel_size=tensor, context_parallel_size=context, layer_split=layer_split)


def scored(**fields):
    """Returns greedy sampling parameters that ask for the log-probability of every prompt and output token."""
    defaults = dict(max_tokens=8, temperature=0, ignore_eos=True, logprobs=2, prompt_logprobs=2)
    return SamplingParams(**(defaults | fields))


def fingerprint(folder, **options):
    """Returns an output of the model that would change if any weight did."""
    with LLM(folder, **options) as llm:
        return llm.generate(random_tokens(40), scored())


def counter(registry, name, **labels):
    """Returns the sum of a Prometheus metric's samples that have these labels."""
    samples = (sample for family in registry.collect() for sample in family.samples)
    return sum(sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items())


def limit_pool(llm, tokens, slots=1):
    """Shrinks an idle model's block pool to just enough blocks for this many state slots and tokens."""
    service = llm._service
    cache = service.engine.scheduler.cache
    num_blocks = cache.layout.blocks_for(tokens) + (slots - 1) * cache.layout.slot_blocks
    saves_to_disk = service.options.cache_dir is not None
    # The manager is reset in place, because the connectors hold it too.
    cache.__init__(cache.layout, num_blocks, cache.storage, cache.enable_prefix_caching, saves_to_disk)


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))
