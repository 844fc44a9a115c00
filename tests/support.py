"""Helpers that tests in several folders share."""

import json
import random

from headrace import LLM, SamplingParams

FLOAT32 = dict(quantization="none", dtype="float32", kv_cache_dtype="float32")


def random_tokens(count, seed=0, vocabulary=480):
    return random.Random(seed).choices(range(vocabulary), k=count)


def scored(**fields):
    """Greedy, with the log-probability of every token of the prompt and the reply."""
    defaults = dict(max_tokens=8, temperature=0, ignore_eos=True, logprobs=2, prompt_logprobs=2)
    return SamplingParams(**(defaults | fields))


def fingerprint(folder, **options):
    """An output that changes with any weight."""
    with LLM(folder, **options) as llm:
        return llm.generate(random_tokens(40), scored())


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))
