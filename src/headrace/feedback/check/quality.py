"""The `quality` and `layers` stages: how far quantisation moves the model from float32, and which layers cause that."""

import math
from collections import defaultdict
from collections.abc import Callable, Container
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from headrace.core.plan import DEFAULT_STEP_TOKENS
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.checked_model import CheckedModel, LoadedMatrix, SkippedError, StreamedExperts
from headrace.feedback.check.rank_runs import run_steps, start_ranks
from headrace.feedback.check.replay import ReplayRequest, ReplayRunner
from headrace.feedback.places import layer_of
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.ops.batch import single_span_batch
from headrace.ops.matrix import Matrix
from headrace.scheduler.config import SchedulerConfig

DECODE_TOKENS = 48  # This many tokens at the end of each text are decoded one by one, and the rest are prefilled.
LOGIT_CHUNK_ROWS = 64  # Logits are computed for this many tokens at a time, to bound their memory.
LAYERS_STAGE_TOKENS = 96  # The `layers` stage runs the model once for each layer, so its text is short.
MAX_EXPONENT = 700  # `math.exp` overflows a little above this.


def check_quality(checked: CheckedModel, report: Report, length: int) -> str:
    """Compares the engine's log-probabilities with those in float32, over `length` tokens of each text."""
    float32_model = checked.float32_model
    if float32_model is checked:
        raise SkippedError("nothing is rounded with these flags")
    length = min(length + 1, checked.max_model_len)  # The last token is only predicted, and never an input.
    kinds = [kind for kind, texts in checked.texts.items() for _ in texts]
    texts = [checked.encode(text, length) for texts in checked.texts.values() for text in texts]
    if checked.target.options.ranks > 1:
        hidden_states = _hidden_states_on_ranks(checked, texts)
    else:
        hidden_states = hidden_states_of(checked, texts, DECODE_TOKENS)
    float32_hidden_states = hidden_states_of(float32_model, texts, 1)

    metrics = defaultdict(list)
    for kind, tokens, hidden, float32_hidden in zip(kinds, texts, hidden_states, float32_hidden_states, strict=True):
        for first in range(0, len(hidden), LOGIT_CHUNK_ROWS):
            rows = slice(first, first + LOGIT_CHUNK_ROWS)
            actual = logprobs_of(checked, hidden[rows])
            expected = logprobs_of(float32_model, float32_hidden[rows])
            metrics[kind].append(_token_metrics(actual, expected, next_tokens=torch.tensor(tokens[1:][rows])))
    metrics["all"] = [chunk for chunks in metrics.values() for chunk in chunks]
    report.tables["quality"] = [_quality_row(kind, torch.cat(chunks)) for kind, chunks in metrics.items()]
    overall = report.tables["quality"][-1]
    baseline = "the file's own weights in float32" if checked.is_gguf else "float32"
    return f"mean KL {overall['kl']:.4f} from {baseline} over {overall['tokens']:,} tokens"


def check_layers(checked: CheckedModel, report: Report) -> str:
    """Quantises one part of the float32 model at a time, and measures the KL divergence of the final output.

    A part's share therefore includes all that its error causes in later layers.
    """
    float32_model = checked.float32_model
    if float32_model is checked:
        raise SkippedError("nothing is rounded with these flags")
    texts = [texts_of_kind[0] for texts_of_kind in checked.texts.values()]
    tokens = tuple(token for text in texts for token in checked.encode(text, LAYERS_STAGE_TOKENS // len(texts)))
    quantized_matrices = _matrices_by_name(checked)
    float32_matrices = _matrices_by_name(float32_model)
    float32_hidden = _forward_with_swaps(float32_model, tokens, float32_matrices, layers=())
    expected = logprobs_of(float32_model, float32_hidden)

    def mean_kl(head_of: CheckedModel, hidden: Tensor) -> float:
        return float(_token_metrics(logprobs_of(head_of, hidden), expected, torch.tensor(tokens))[:, 0].mean())

    layers = _layer_names(checked)
    errors = {
        layer: mean_kl(float32_model, _forward_with_swaps(float32_model, tokens, quantized_matrices, {layer}))
        for layer in layers
    }
    errors["head"] = mean_kl(checked, float32_hidden)
    # With float32 weights in every layer, the only rounding left in the quantised model is that of its caches.
    errors["caches"] = mean_kl(float32_model, _forward_with_swaps(checked, tokens, float32_matrices, layers))

    total = sum(errors.values()) or 1.0
    report.tables["layer_errors"] = [dict(layer=name, kl=kl, share=kl / total) for name, kl in errors.items()]
    worst = max(errors, key=lambda name: errors[name])
    limits = f"It rests on {len(tokens)} tokens, so one flipped expert can decide it. "
    limits += "On random weights it means nothing."
    if checked.is_gguf:
        limits += " Only activations and caches are rounded here, so it does not show what the GGUF file has lost."
    report.findings.append(
        Finding(
            severity="note",
            kind="quantisation",
            title=f"{worst} has the largest share of the quantisation error: {errors[worst] / total:.0%}",
            place=Place(layer=worst),
            evidence=f"Rounded alone, it gives a mean KL of {errors[worst]:.1e} from float32. "
            f"The {len(errors)} parts' own figures add up to {total:.1e}.",
            limits=limits,
            next=checked.target.command("check", "--only", "quality", "--text-length", 2048),
        )
    )
    return f"{len(errors)} parts rounded one at a time"


def hidden_states_of(checked: CheckedModel, texts: list[list[int]], decoded: int) -> list[Tensor]:
    """Runs the texts through the real engine, decoding the last `decoded` tokens of each and prefilling the rest.

    Returns each text's final hidden states: [tokens - 1, hidden size].
    """
    runner = ReplayRunner(checked, texts)
    requests = [ReplayRequest(index, max(1, len(text) - decoded), len(text)) for index, text in enumerate(texts)]
    runner.run_requests(runner.new_engine(SchedulerConfig()), *requests)
    return runner.hidden_states


def logprobs_of(checked: CheckedModel, hidden: Tensor) -> Tensor:
    """Applies the LM head: [tokens, hidden size] -> [tokens, vocabulary] log-probabilities on the CPU."""
    return checked.ops.linear(hidden.to(checked.ops.device), checked.model.lm_head).log_softmax(1).cpu()


def _hidden_states_on_ranks(checked: CheckedModel, texts: list[list[int]]) -> list[Tensor]:
    """Does what `hidden_states_of` does, on several ranks and without a scheduler."""
    hidden_states = []
    with start_ranks(checked, max(map(len, texts))) as driver:
        for text in texts:
            num_inputs = len(text) - 1
            prompt_length = max(1, num_inputs - DECODE_TOKENS)
            boundaries = [*range(0, prompt_length, DEFAULT_STEP_TOKENS), *range(prompt_length, num_inputs + 1)]
            steps = [range(start, end) for start, end in pairwise(boundaries)]
            hidden_states.append(run_steps(driver, text, steps)["output"])
    return hidden_states


def _token_metrics(actual: Tensor, expected: Tensor, next_tokens: Tensor) -> Tensor:
    """Compares two [tokens, vocabulary] tables of log-probabilities.

    Returns [tokens, 4]: the KL divergence, the actual and the expected loss, and 1 where the top tokens agree.
    """
    kl = (expected.exp() * (expected - actual)).sum(1)
    actual_loss = -actual.gather(1, next_tokens[:, None])[:, 0]
    expected_loss = -expected.gather(1, next_tokens[:, None])[:, 0]
    same_top_token = (actual.argmax(1) == expected.argmax(1)).float()
    return torch.stack([kl, actual_loss, expected_loss, same_top_token], 1)


def _quality_row(kind: str, metrics: Tensor) -> Row:
    kl, loss, float32_loss, agreement = metrics.double().mean(0).tolist()
    return dict(
        text=kind,
        tokens=len(metrics),
        kl=kl,
        same_top_token_share=agreement,
        perplexity=math.exp(min(loss, MAX_EXPONENT)),
        perplexity_rise_share=math.expm1(min(loss - float32_loss, MAX_EXPONENT)),
    )


def _layer_names(checked: CheckedModel) -> list[str]:
    """Lists the decoder layers in order. The MTP layer, whose calls begin at the second `embed`, is left out."""
    calls = [listed.call for listed in checked.calls]
    embed_indices = [index for index, call in enumerate(calls) if call.op == "embed"]
    if len(embed_indices) > 1:
        calls = calls[: embed_indices[1]]
    return list(dict.fromkeys(layer_of(matrix.name) for call in calls for matrix in call.matrices.values()))


def _matrices_by_name(checked: CheckedModel) -> dict[str, Matrix]:
    matrices = [loaded.matrix for loaded in checked.loaded_weights if isinstance(loaded, LoadedMatrix)]
    for loaded in checked.loaded_weights:
        if isinstance(loaded, StreamedExperts):
            matrices += [loaded.gate_up, loaded.down]
    return {matrix.name: matrix for matrix in matrices}


def _forward_with_swaps(
    checked: CheckedModel, tokens: tuple[int, ...], replacements: dict[str, Matrix], layers: Container[str]
) -> Tensor:
    """Runs the model on a prompt, but takes the matrices of these layers from `replacements`."""

    def swap_matrices(call: OpCall, run: Callable[..., Any]) -> Any:
        arguments = dict(call.arguments)
        for name, matrix in call.matrices.items():
            if layer_of(matrix.name) in layers:
                arguments[name] = replacements[matrix.name]
        return run(*arguments.values())

    with intercept(checked.ops, swap_matrices):
        return checked.model(single_span_batch(checked.layout, tokens, checked.ops.device))
