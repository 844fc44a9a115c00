"""Compares the MTP layer, which transformers lacks, with one that is put together from transformers' modules."""

import copy
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from headrace import LLM, LoadError, SamplingParams
from standins import TOY, dialogues
from tests.models.support import first_drafts
from tests.support import FLOAT32, counter, random_tokens, scored


def plain_draft_logprobs(folder, tokens, draft_tokens):
    """Returns the log-probabilities of successive draft passes: after `tokens`, and after each of `draft_tokens`."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    target = model.model.language_model
    prefix = f"model.language_model.layers.{len(target.layers)}."
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    w = {name.removeprefix(prefix): tensor.float() for name, tensor in stored.items() if name.startswith(prefix)}
    layer = copy.deepcopy(target.layers[-1])
    experts = range(model.config.text_config.n_routed_experts)
    gate, up, down = (
        torch.stack([w[f"mlp.experts.{e}.{x}_proj.weight"] for e in experts]) for x in ("gate", "up", "down")
    )
    fused = {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
    assert all("_hc." in name for name in layer.load_state_dict(w | fused, strict=False).missing_keys)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], w[f"{name}.weight"], 1e-5)

    hidden = target(torch.tensor([tokens[:-1]])).last_hidden_state
    logprobs = []
    for depth in range(len(draft_tokens) + 1):
        embedded = target.embed_tokens(torch.tensor([tokens[1:] + draft_tokens[:depth]]))
        u = torch.cat([norm(embedded, "enorm"), norm(hidden, "hnorm")], -1) @ w["eh_proj.weight"].T
        counts = torch.arange(u.shape[1] + 1)[None]  # transformers' indexer takes running counts as its mask.
        u = u + layer.self_attn(layer.input_layernorm(u), attention_mask=counts)[0]
        output = norm(u + layer.mlp(layer.post_attention_layernorm(u)), "shared_head.norm")[:, -1:]
        logprobs.append(model.lm_head(output)[0, 0].log_softmax(0))
        hidden = torch.cat([hidden, output], 1)
    return logprobs


@pytest.mark.parametrize(("model", "backend"), [("tiny", "native"), ("glm", "torch")])
@pytest.mark.parametrize("length", [1, 127, 130])  # The top-k budget is 32 tokens, and a page ends at 128.
@torch.no_grad()
def test_logits_match_a_plain_reference(request, model, backend, length, monkeypatch):
    folder = request.getfixturevalue(model)
    prompt = random_tokens(length)
    with LLM(folder, speculate="mtp", backend=backend, **FLOAT32) as llm:
        output, drafts = first_drafts(llm, prompt, monkeypatch)
    expected = plain_draft_logprobs(folder, prompt + output.token_ids[:1], [draft.token for draft in drafts[:2]])
    for draft, logprobs in zip(drafts, expected, strict=True):
        assert max(abs(logprobs[token] - logprob) for token, logprob in draft.top) < 2e-3


def test_logits_are_equal_warm_and_cold(tiny, monkeypatch):
    # Its snapshot falls on a page's end. Without the lag, the page's last entry would depend on the next token.
    prompt = list(range(100, 236))
    with LLM(tiny, speculate="mtp") as cold, LLM(tiny, speculate="mtp") as warm:
        warm.generate(prompt[:128] + [999] * 8, scored())
        output, drafts = first_drafts(warm, prompt, monkeypatch)
        expected = first_drafts(cold, prompt, monkeypatch)
    assert output.cached_tokens == 128
    assert (output, drafts) == expected


def test_the_toy_accepts_its_first_drafts():
    random.seed(0)
    with LLM(TOY, speculate="mtp") as llm:
        for task in [dialogues.repeat, dialogues.count, dialogues.recall, dialogues.greet] * 10:
            llm.chat(task()[:-1], SamplingParams(temperature=0, max_tokens=200))
        registry = llm._service.metrics.registry
    first = counter(registry, "vllm:spec_decode_num_accepted_tokens_per_pos_total", position="0")
    assert first > 0.95 * counter(registry, "vllm:spec_decode_num_drafts_total") > 100


def test_a_model_without_the_layer_refuses_mtp(smollm):
    with pytest.raises(LoadError, match="needs a draft layer"):
        LLM(smollm, speculate="mtp")
