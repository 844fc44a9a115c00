"""Tolerances: how far apart two right answers may be, derived from the number formats alone."""

import math

import torch
from torch import Tensor

from headrace.core.state import Format, PerToken
from headrace.feedback.calls import OpCall
from headrace.ops.costs import activation_arguments

# The largest relative error of rounding a value to each format. For INT8, it is one quantisation step, relative to the
# row's largest value.
ROUNDOFF = {Format.FLOAT32: 2.0**-24, Format.BFLOAT16: 2.0**-8, Format.INT8: 1 / 127, Format.FP8: 2.0**-4}
# Float32 results that different algorithms reach through several ops must agree in half of their digits.
FLOAT32_MODULE_TOLERANCE = math.sqrt(ROUNDOFF[Format.FLOAT32])
# Rounding errors add up like a random walk. An error of this many times their typical sum is not chance.
MARGIN = 8


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Returns each row's relative error, |actual - expected| / |expected| in the L2 norm: [rows, width] -> [rows].

    Equal infinities and NaNs match. A row's error is infinite if only one side has such a value.
    """
    actual = actual.double().cpu()
    expected = expected.double().cpu()
    is_equal = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = torch.where(is_equal, 0, actual - expected)
    expected_norm = expected.nan_to_num(0, 0, 0).norm(dim=1).clamp(min=1e-30)
    return torch.nan_to_num(difference.norm(dim=1) / expected_norm, math.inf, math.inf)


def working_format(call: OpCall) -> Format:
    """Returns the coarsest format that an implementation of this call may round its operands to.

    That is never INT8, because the reference defines exactly how activations are quantised.
    """
    reads_kv_cache = call.op in ("attention", "attend_stripe", "select_pools")
    if reads_kv_cache and all(spec.format is not Format.FLOAT32 for spec in call.states):
        return Format.BFLOAT16
    if any(matrix.shape.precision is Format.BFLOAT16 for matrix in call.matrices.values()):
        return Format.BFLOAT16
    return Format.FLOAT32


def tolerance(call: OpCall) -> float:
    """Returns the relative error that a well-conditioned row of this call may have."""
    num_terms = max((tensor.shape[1] for tensor in activation_arguments(call.arguments).values()), default=1)
    allowed = MARGIN / 2 * ROUNDOFF[Format.FLOAT32] * math.sqrt(max(num_terms, 64))
    if working_format(call) is Format.BFLOAT16:
        allowed += MARGIN / 2 * ROUNDOFF[Format.BFLOAT16]
    # These ops round a value that they have computed, and its last bit can tip that rounding the other way.
    if call.op == "experts":
        allowed += ROUNDOFF[call.arguments["down"].shape.precision]
    if call.op in ("pool_keys", "pool_mean_keys"):
        allowed += max(ROUNDOFF[spec.format] for spec in call.states if isinstance(spec, PerToken))
    return allowed
