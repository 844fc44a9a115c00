"""How far the number formats take the model from float32, and which layers account for it."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from headrace.core.plan import MAX_NUM_BATCHED_TOKENS
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.group import play, started
from headrace.feedback.check.replay import Part, Rehearsal
from headrace.feedback.places import layer_of
from headrace.feedback.report import Finding, Place, Report, Row
from headrace.ops.batch import single_span_batch
from headrace.ops.matrix import Matrix
from headrace.scheduler.scheduler import SchedulerConfig

DECODED = 48  # of each text's last tokens
LOGIT_CHUNK_ROWS = 64
TOKENS_FOR_LAYERS = 96


def check_quality(subject: CheckedModel, report: Report, length: int) -> str:
    if subject.twin is subject:
        raise SkippedError("nothing is rounded with these flags")
    length = min(length + 1, subject.context)
    named = [(kind, subject.encode(text, length)) for kind, texts in subject.texts.items() for text in texts]
    texts = [tokens for _, tokens in named]
    got = (
        _outputs_of_ranks(subject, texts)
        if subject.target.options.ranks > 1
        else hidden_states_of(subject, texts, DECODED)
    )
    wanted = hidden_states_of(subject.twin, texts, 1)
    scores = defaultdict(list)
    for (kind, tokens), ours, exact in zip(named, got, wanted, strict=True):
        for first in range(0, len(ours), LOGIT_CHUNK_ROWS):
            rows = slice(first, first + LOGIT_CHUNK_ROWS)
            logprobs = logprobs_of(subject, ours[rows]), logprobs_of(subject.twin, exact[rows])
            scores[kind].append(_scores(*logprobs, torch.tensor(tokens[1:][rows])))
    scores["all"] = [rows for own in scores.values() for rows in own]
    table = report.tables["quality"] = [_summary(kind, torch.cat(rows)) for kind, rows in scores.items()]
    return f"mean KL {table[-1]['kl']:.4f} from float32 over {table[-1]['tokens']:,} tokens"


def check_layers(subject: CheckedModel, report: Report) -> str:
    """Rounds one part of the float32 model at a time, so that a share counts all that its error does further on."""
    if (twin := subject.twin) is subject:
        raise SkippedError("nothing is rounded with these flags")
    texts = [own[0] for own in subject.texts.values()]
    tokens = tuple(token for text in texts for token in subject.encode(text, TOKENS_FOR_LAYERS // len(texts)))
    rounded, exact = (_matrices(each) for each in (subject, twin))
    trunk = [each.call for each in subject.calls]
    _, *of_drafts = (index for index, call in enumerate(trunk) if call.op == "embed")
    trunk = trunk[: min(of_drafts, default=None)]
    hidden = _forward(twin, tokens, exact, ())
    wanted = logprobs_of(twin, hidden)

    def divergence(model: CheckedModel, hidden: Tensor) -> float:
        return float(_scores(logprobs_of(model, hidden), wanted, torch.tensor(tokens))[:, 0].mean())

    layers = dict.fromkeys(layer_of(matrix.name) for call in trunk for matrix in call.matrices.values())
    errors = {layer: divergence(twin, _forward(twin, tokens, rounded, {layer})) for layer in layers}
    errors["head"] = divergence(subject, hidden)
    errors["caches"] = divergence(twin, _forward(subject, tokens, exact, layers))
    total = sum(errors.values()) or 1.0
    report.tables["layer_errors"] = [dict(layer=name, kl=kl, share=kl / total) for name, kl in errors.items()]
    worst = max(errors, key=errors.__getitem__)
    report.findings.append(
        Finding(
            severity="note",
            kind="quantisation",
            title=f"{worst} has the largest share of the quantisation error: {errors[worst] / total:.0%}",
            place=Place(layer=worst),
            evidence=f"Rounded alone, it gives a mean KL of {errors[worst]:.1e} from float32. "
            f"The {len(errors)} parts' own figures add up to {total:.1e}.",
            limits=f"It rests on {len(tokens)} tokens, so one flipped expert can decide it. "
            "On random weights it means nothing.",
            next=subject.target.command("check", "--only", "quality", "--text-length", 2048),
        )
    )
    return f"{len(errors)} parts rounded one at a time"


def hidden_states_of(subject: CheckedModel, texts: list[list[int]], decoded: int) -> list[Tensor]:
    rehearsal = Rehearsal(subject, texts)
    parts = (Part(index, max(1, len(text) - decoded), len(text)) for index, text in enumerate(texts))
    rehearsal.perform(rehearsal.start(SchedulerConfig()), *parts)
    return rehearsal.outputs


def _outputs_of_ranks(subject: CheckedModel, texts: list[list[int]]) -> list[Tensor]:
    def steps(end: int) -> Iterator[range]:
        prompt = max(1, end - DECODED)
        return (range(*pair) for pair in pairwise([*range(0, prompt, MAX_NUM_BATCHED_TOKENS), *range(prompt, end + 1)]))

    with started(subject, max(map(len, texts))) as leader:
        return [play(leader, text, steps(len(text) - 1))["output"] for text in texts]


def logprobs_of(subject: CheckedModel, hidden: Tensor) -> Tensor:
    return subject.ops.linear(hidden.to(subject.ops.device), subject.model.lm_head).log_softmax(1).cpu()


def _scores(got: Tensor, wanted: Tensor, following: Tensor) -> Tensor:
    """For each row: the KL divergence, each side's loss on the token that follows, and whether the likeliest agree."""
    losses = (-rows.gather(1, following[:, None])[:, 0] for rows in (got, wanted))
    return torch.stack([(wanted.exp() * (wanted - got)).sum(1), *losses, got.argmax(1) == wanted.argmax(1)], 1)


def _summary(kind: str, scores: Tensor) -> Row:
    kl, loss, exact_loss, agreement = scores.double().mean(0).tolist()
    figures = dict(kl=kl, same_top_token_share=agreement, perplexity=math.exp(min(loss, 700)))
    return {
        "text": kind,
        "tokens": len(scores),
        **figures,
        "perplexity_rise_share": math.expm1(min(loss - exact_loss, 700)),
    }


def _matrices(subject: CheckedModel) -> dict[str, Matrix]:
    return {made.name: made for _, made in subject.made if isinstance(made, Matrix)}


def _forward(
    subject: CheckedModel, tokens: tuple[int, ...], others: dict[str, Matrix], layers: Container[str]
) -> Tensor:
    """With the other model's matrices in these layers."""

    def swap(call: OpCall, run: Callable[..., Any]) -> Any:
        swapped = {name: others[m.name] for name, m in call.matrices.items() if layer_of(m.name) in layers}
        return run(*(call.arguments | swapped).values())

    with intercept(subject.ops, swap):
        return subject.model(single_span_batch(subject.layout, tokens, subject.ops.device))
