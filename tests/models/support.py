"""Comparing a model's outputs with transformers'."""

import functools
import json
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from headrace import LLM
from standins.media import data_url, encode_image
from tests.support import scored

TOLERANCE = 2e-3


@functools.cache
def oracle(folder):
    has_tower = "vision_config" in json.loads((folder / "config.json").read_text())
    model_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return model_class.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def errors(folder, prompt, decoded, **options):
    """Returns each position's largest error against transformers, over its own token and the five likeliest."""
    with LLM(folder, **options) as llm:
        output = llm.generate(prompt, scored(max_tokens=decoded, temperature=1, seed=0, logprobs=5, prompt_logprobs=5))
    tokens = output.prompt_token_ids + output.token_ids
    exact = oracle(folder)(torch.tensor([tokens[:-1]])).logits[0].log_softmax(1)
    entries = output.prompt_logprobs + output.logprobs
    assert [entry.token for entry in entries] == tokens[1:]
    assert len(output.logprobs) == decoded
    listed = torch.tensor([[(entry.token, entry.logprob), *entry.top] for entry in entries])
    listed_errors = (exact.gather(1, listed[..., 0].long()) - listed[..., 1]).abs().amax(1)
    return listed_errors.maximum((exact.topk(5).values - listed[:, 1:, 1]).abs().amax(1))


def noise(width, height, seed=0):
    """Returns an image of smooth random colours."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 5 + 1, width // 5 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def shown(*content):
    """Returns a chat of one user message. Its parts are strings, Pillow images, or the bytes of image or MP4 files."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        kind = "video_url" if isinstance(each, bytes) and b"ftyp" in each[:12] else "image_url"
        return {"type": kind, kind: {"url": data_url(each if isinstance(each, bytes) else encode_image(each, "PNG"))}}

    return [{"role": "user", "content": [*map(part, content)]}]


@torch.no_grad()
def error_with_pixels(folder, output, prompt, **pixels):
    """Returns the largest error of any token's log-probability, against transformers with these pixel inputs."""
    assert output.prompt_token_ids == prompt
    tokens = torch.tensor([prompt + output.token_ids])
    exact = oracle(folder)(tokens[:, :-1], **pixels).logits[0].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    return (exact - torch.tensor([entry.logprob for entry in output.prompt_logprobs + output.logprobs])).abs().max()


def prompt_of(folder, content):
    chat = [{"role": "user", "content": content}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def first_drafts(llm, prompt, monkeypatch):
    """Returns the output, and the 20 likeliest tokens of each of the first step's three draft passes."""
    engine = llm._service.engine
    engine.speculator._min_draft_tokens = 3
    run = engine.executor.runner.run
    draft_logprobs = []

    def record_drafts(plan):
        if not plan.drafting:
            return run(plan)
        spans = tuple(replace(span, draws=(replace(span.draws[0], logprobs=20),)) for span in plan.spans)
        results = run(replace(plan, spans=spans))
        draft_logprobs.append(results[0].logprobs[0])
        return results

    with monkeypatch.context() as patch:
        patch.setattr(engine.executor.runner, "run", record_drafts)
        return llm.generate(prompt, scored(max_tokens=6, prompt_logprobs=None)), draft_logprobs[:3]
