"""Manifold-constrained hyper-connections (mHC): a sublayer between four residual streams."""

import math

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import Sublayer
from headrace.ops.batch import Batch
from headrace.ops.types import Norm, StreamGates
from headrace.weights.weights import WeightSlice

# The gates' projection has 24 rows, too few to share among threads, so it is cut along its columns instead.
WIDEST_PIECE = 512


class HyperConnection:
    def __init__(self, kit: BuildContext, site: str, norm: Norm, *, iterations: int, eps: float) -> None:
        self.ops, self.norm, weights = kit.ops, norm, kit.weights
        columns = weights.shape(f"{site}_fn")[1]
        width = math.gcd(columns, WIDEST_PIECE)
        pieces = [
            [WeightSlice(f"{site}_fn", columns=range(start, start + width))] for start in range(0, columns, width)
        ]
        self.projection = weights.grouped(f"{site}_fn", pieces, exact=True)
        self.gates = StreamGates(weights.floats(f"{site}_scale"), weights.floats(f"{site}_base"), iterations, eps)

    def __call__(self, streams: Tensor, sublayer: Sublayer, batch: Batch) -> None:
        """Updates `streams`, [rows, 4 * hidden], in place."""
        x, mix = self.ops.read_streams(streams, self.ops.linear(streams, self.projection), self.gates, self.norm)
        self.ops.write_streams(streams, sublayer(x, batch), mix)
