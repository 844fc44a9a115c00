"""How far apart two right answers may be, from the number formats alone."""

import math

import torch
from torch import Tensor

from headrace.core.state import Format, PerToken
from headrace.feedback.calls import OpCall
from headrace.ops.costs import activation_arguments

# The most that rounding moves a value, as a share of it; for INT8, one step as a share of the row's largest value.
ROUNDOFF = {Format.FLOAT32: 2.0**-24, Format.BFLOAT16: 2.0**-8, Format.INT8: 1 / 127, Format.FP8: 2.0**-4}
# Results that lie several ops apart, and were reached by different algorithms, must share half of float32's digits.
HALF_THE_DIGITS = ROUNDOFF[Format.FLOAT32] ** 0.5
# An error is a random walk of roundings. This many times its typical size is not chance.
MARGIN = 8


def row_errors(got: Tensor, wanted: Tensor) -> Tensor:
    """Each row's distance, as a share of its length. It is infinite where only one side is a number."""
    got, wanted = got.double().cpu(), wanted.double().cpu()
    difference = torch.where((got == wanted) | (got.isnan() & wanted.isnan()), 0, got - wanted)
    length = wanted.nan_to_num(0, 0, 0).norm(dim=1).clamp(min=1e-30)
    return torch.nan_to_num(difference.norm(dim=1) / length, math.inf, math.inf)


def working_format(call: OpCall) -> Format:
    """The coarsest that the op may round its operands to. INT8 is not one: the reference fixes that rounding."""
    reads_pages = call.op in ("attention", "attend_stripe", "select_pools")
    rounds = reads_pages and all(spec.format is not Format.FLOAT32 for spec in call.states)
    rounds |= any(matrix.shape.precision is Format.BFLOAT16 for matrix in call.matrices.values())
    return Format.BFLOAT16 if rounds else Format.FLOAT32


def tolerance(call: OpCall) -> float:
    """For a row that is well conditioned."""
    terms = max((tensor.shape[1] for tensor in activation_arguments(call.arguments).values()), default=1)
    allowed = MARGIN / 2 * ROUNDOFF[Format.FLOAT32] * math.sqrt(max(terms, 64))
    if working_format(call) is Format.BFLOAT16:
        allowed += MARGIN / 2 * ROUNDOFF[Format.BFLOAT16]
    # These two round a value that they computed, and its last bit can tip that rounding the other way.
    if call.op == "experts":
        allowed += ROUNDOFF[call.arguments["down"].shape.precision]
    if call.op == "pool_keys":
        allowed += max(ROUNDOFF[spec.format] for spec in call.states if isinstance(spec, PerToken))
    return allowed
