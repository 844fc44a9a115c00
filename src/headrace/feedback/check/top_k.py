"""Compares the results of top-k ops: the MoE router and the sparse-attention indexer.

Where two scores nearly tie, two right implementations may choose differently. So choices are compared by their scores.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.feedback.calls import OpCall
from headrace.ops.reference.attention import indexer_scores
from headrace.ops.reference.matrices import expert_scores

TOP_K_OPS = ("route", "select_pools")


def choice_errors(call: OpCall, chosen: Tensor) -> Tensor:
    """Returns, for each row, how far the lowest score among `chosen` falls below the true k-th best score.

    The gap is relative to the row's largest score. It is infinite for an invalid choice, such as one with duplicates.
    """
    errors = torch.zeros(len(chosen), dtype=torch.float64)
    for row, scores, k in _scores_by_row(call):
        indices = chosen[row, :k].long()
        # The indexer must list its choices in position order. The router may list them in any order.
        is_ordered = call.op == "route" or bool((indices.diff() > 0).all())
        is_valid = is_ordered and len(indices.unique()) == k and 0 <= indices.min() <= indices.max() < len(scores)
        if is_valid:
            errors[row] = _relative_gap(scores.topk(k).values[-1] - scores[indices].min(), scores)
        else:
            errors[row] = torch.inf
    return errors


def tie_margins(call: OpCall) -> Tensor:
    """Returns, for each row, the gap between the k-th best score and the next, relative to the largest score."""
    margins = torch.full((call.rows,), torch.inf)
    for row, scores, k in _scores_by_row(call):
        if len(scores) > k:
            last_chosen, first_rejected = scores.topk(k + 1).values[-2:]
            margins[row] = _relative_gap(last_chosen - first_rejected, scores)
    return margins


def _scores_by_row(call: OpCall) -> Iterator[tuple[int, Tensor, int]]:
    """Yields each row that has a choice to make, with the reference's scores of its candidates and its k."""
    arguments = call.arguments
    if call.op == "route":
        for row, scores in enumerate(expert_scores(arguments["logits"], arguments["router"])):
            yield row, scores.cpu(), arguments["router"].chosen
    else:
        for row, scores in indexer_scores(*arguments.values()):
            yield row, scores.cpu(), arguments["budget"]


def _relative_gap(gap: Tensor, scores: Tensor) -> Tensor:
    return (gap / scores.abs().max().clamp(min=1e-30)).nan_to_num(0)
