"""4-bit weights, as a short way of writing INT8 ones. native/kernels/nibbles.h has the layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.matrix import rotation_of

LAST_CODE, WIDEST_STEP = 15, 16


def shorten(weights: Tensor) -> Tensor:
    """Rows of whole numbers within 127, as their codes and then their rulers.

    Each run gets the ruler of least squared error among nine: the step that spans it and the two below, each centred
    on it or a third of a step to either side. The first wins a tie.
    """
    runs = weights.unflatten(1, (-1, rotation_of(weights.shape[1])))
    low, high = runs.aminmax(dim=2, keepdim=True)
    narrower, side = torch.cartesian_prod(torch.arange(3), torch.arange(-1, 2)).T
    steps = ((high - low + LAST_CODE - 1) // LAST_CODE - narrower).clamp(1, WIDEST_STEP)
    leasts = low + (high - low - LAST_CODE * steps) // 2 + side * ((steps + 1) // 3)
    leasts = leasts.clamp(min=-127).minimum(127 - LAST_CODE * steps)

    def codes_of(step: Tensor, least: Tensor) -> Tensor:
        return torch.round((runs - least) * step.reciprocal()).clamp(0, LAST_CODE)

    rulers = zip(steps.split(1, 2), leasts.split(1, 2), strict=True)
    errors = [(codes_of(step, least) * step + least - runs).square().sum(2) for step, least in rulers]
    best = torch.stack(errors, 2).argmin(2, keepdim=True)
    step, least = steps.gather(2, best), leasts.gather(2, best)
    first, second = codes_of(step, least).to(torch.uint8).view(len(runs), -1, 2, 4).unbind(2)
    pairs = F.pad(torch.cat([step, least], 2).flatten(1), (0, runs.shape[1] % 2 * 2))
    return torch.cat([(first | second << 4).flatten(1).view(torch.int8), pairs.to(torch.int8)], 1)


def expand(rows: Tensor, columns: int) -> Tensor:
    """The INT8 weights that shortened rows stand for, as floats."""
    words, runs = rows[:, : columns // 2].unflatten(1, (-1, 4)), columns // rotation_of(columns)
    codes = torch.stack([words & 15, words >> 4 & 15], 2).view(len(rows), runs, -1).float()
    step, least = rows[:, columns // 2 :][:, : 2 * runs].unflatten(1, (runs, 2)).split(1, 2)
    return torch.flatten(codes * step + least, 1)
