"""Ops that choose the best few of many. Two right answers differ where the scores nearly tie."""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.feedback.calls import OpCall
from headrace.ops.reference.attention import indexer_scores
from headrace.ops.reference.matrices import expert_scores

CHOOSING_OPS = ("route", "select_pools")


def regrets(call: OpCall, chosen: Tensor) -> Tensor:
    """For each row, how much better the best choice's worst member scores than this one's, against the largest."""
    out = torch.zeros(len(chosen), dtype=torch.float64)
    for row, scores, count in _contests(call):
        own = chosen[row, :count].long()
        in_order = call.op == "route" or bool((own.diff() > 0).all())
        is_valid = in_order and len(own.unique()) == count and 0 <= own.min() <= own.max() < len(scores)
        out[row] = _share(scores.topk(count).values[-1] - scores[own].min(), scores) if is_valid else torch.inf
    return out


def margins(call: OpCall) -> Tensor:
    """For each row, by how much the last that is chosen beats the first that is not, against the largest score."""
    out = torch.full((call.rows,), torch.inf)
    for row, scores, count in _contests(call):
        if len(scores) > count:
            last, next_best = scores.topk(count + 1).values[-2:]
            out[row] = _share(last - next_best, scores)
    return out


def _contests(call: OpCall) -> Iterator[tuple[int, Tensor, int]]:
    """Each row that has a choice to make, with its candidates' scores and how many it takes."""
    a = call.arguments
    if call.op == "route":
        for row, scores in enumerate(expert_scores(a["logits"], a["router"])):
            yield row, scores.cpu(), a["router"].chosen
    else:
        for row, scores in indexer_scores(*a.values()):
            yield row, scores.cpu(), a["budget"]


def _share(gap: Tensor, scores: Tensor) -> Tensor:
    return (gap / scores.abs().max().clamp(min=1e-30)).nan_to_num(0)
