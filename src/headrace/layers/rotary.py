"""Rotary positions. The angles are worked out once a pass, and every attention layer turns its heads by them."""

import torch
from torch import Tensor

from headrace.core.state import Format
from headrace.layers.build_context import BuildContext
from headrace.ops.batch import MROPE_AXES, Batch
from headrace.ops.matrix import STRIP


class Rotary:
    def __init__(self, kit: BuildContext, frequencies: Tensor) -> None:
        self.ops, self.frequencies = kit.ops, frequencies.to(kit.ops.device)

    def begin(self, batch: Batch) -> None:
        self.angles = self.ops.rotary_angles(self.frequencies, batch)


class AxialRotary(Rotary):
    """M-RoPE: each frequency follows time, height or width, which differ only inside a picture.

    A picture moves the count on by its longer side and not by its tokens, so the count is state. It is kept in a
    window, and so is cached and handed on with the rest.
    """

    def __init__(self, kit: BuildContext, frequencies: Tensor, axes: Tensor) -> None:
        super().__init__(kit, frequencies * (axes == torch.arange(MROPE_AXES)[:, None]))
        self.window = kit.window("places", range(1), STRIP, reach=1, format=Format.FLOAT32)

    def begin(self, batch: Batch) -> None:
        self.angles = self.ops.axial_angles(self.ops.place_tokens(self.window, batch), self.frequencies)
