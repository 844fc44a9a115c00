"""INT4 weights, which are a compressed form of INT8 weights. native/kernels/int4.h has the layout.

In each quantisation group, INT8 weight = zero point + scale * code. All three are integers.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.matrix import hadamard_size

MAX_CODE = 15
MAX_GROUP_SCALE = 16


def quantize_int4(weights: Tensor) -> Tensor:
    """Quantises rows of integers in [-127, 127]. Each row becomes its codes, and then its scales and zero points.

    Each group gets whichever of nine candidates has the least squared error, and the first on a tie. The candidate
    scales are the one that just spans the group's values, and the two below it. Each is tried with its range centred on
    the values, and moved a third of the scale to either side.
    """
    groups = weights.unflatten(1, (-1, hadamard_size(weights.shape[1])))
    low, high = groups.aminmax(dim=2, keepdim=True)
    shrink, side = torch.cartesian_prod(torch.arange(3), torch.arange(-1, 2)).T
    scales = ((high - low + MAX_CODE - 1) // MAX_CODE - shrink).clamp(1, MAX_GROUP_SCALE)
    zero_points = low + (high - low - MAX_CODE * scales) // 2 + side * ((scales + 1) // 3)
    zero_points = zero_points.clamp(min=-127).minimum(127 - MAX_CODE * scales)

    def codes_of(scale: Tensor, zero_point: Tensor) -> Tensor:
        return torch.round((groups - zero_point) * scale.reciprocal()).clamp(0, MAX_CODE)

    candidates = zip(scales.split(1, 2), zero_points.split(1, 2), strict=True)
    errors = [
        (codes_of(scale, zero_point) * scale + zero_point - groups).square().sum(2) for scale, zero_point in candidates
    ]
    best = torch.stack(errors, 2).argmin(2, keepdim=True)
    scale = scales.gather(2, best)
    zero_point = zero_points.gather(2, best)
    codes = codes_of(scale, zero_point).to(torch.uint8)
    # Of every eight columns, the first four go in the low halves of four bytes, and the others in the high halves.
    first, second = codes.view(len(groups), -1, 2, 4).unbind(2)
    # An odd number of groups is padded, so that a row ends on a whole 4-byte word.
    group_params = F.pad(torch.cat([scale, zero_point], 2).flatten(1), (0, groups.shape[1] % 2 * 2))
    return torch.cat([(first | second << 4).flatten(1).view(torch.int8), group_params.to(torch.int8)], 1)


def dequantize_int4(rows: Tensor, columns: int) -> Tensor:
    """Returns the INT8 weights that rows from `quantize_int4` stand for, as float32 [rows, columns]."""
    words = rows[:, : columns // 2].unflatten(1, (-1, 4))
    num_groups = columns // hadamard_size(columns)
    codes = torch.stack([words & 15, words >> 4 & 15], 2).view(len(rows), num_groups, -1).float()
    group_params = rows[:, columns // 2 :][:, : 2 * num_groups]
    scale, zero_point = group_params.unflatten(1, (num_groups, 2)).split(1, 2)
    return torch.flatten(codes * scale + zero_point, 1)
