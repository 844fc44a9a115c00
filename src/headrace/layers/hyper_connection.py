"""Manifold-constrained hyper-connections (mHC), which replace the one residual stream with four."""

import math

from torch import Tensor

from headrace.layers.build_context import BuildContext, nth_range
from headrace.layers.decoder_layer import Sublayer
from headrace.ops.batch import Batch
from headrace.ops.types import Norm, StreamGates
from headrace.weights.checkpoint import WeightSlice

# The projection to the gates has 24 rows, too few to divide among threads. So it is cut into slices of at most this
# many columns, whose partial sums `read_streams` adds up.
MAX_SLICE_COLUMNS = 512


class HyperConnection:
    """Connects one sublayer to the residual streams, with gates that it computes from each token's streams.

    The gates mix the streams into the sublayer's input, mix the streams with each other, and share the sublayer's
    output among them. `name` is the prefix of the checkpoint's tensors, and `norm` is the sublayer's input norm.
    """

    def __init__(self, ctx: BuildContext, name: str, norm: Norm, *, sinkhorn_iters: int, eps: float) -> None:
        self.ops = ctx.ops
        self.norm = norm
        weights = ctx.weights
        num_columns = weights.shape(f"{name}_fn")[1]
        slice_columns = math.gcd(num_columns, MAX_SLICE_COLUMNS)
        slices = [
            [WeightSlice(f"{name}_fn", columns=nth_range(index, slice_columns))]
            for index in range(num_columns // slice_columns)
        ]
        self.fn = weights.grouped(f"{name}_fn", slices, float32=True)
        self.gates = StreamGates(
            scale=weights.floats(f"{name}_scale"),
            base=weights.floats(f"{name}_base"),
            iterations=sinkhorn_iters,
            eps=eps,
        )

    def __call__(self, streams: Tensor, sublayer: Sublayer, batch: Batch) -> None:
        """Runs the sublayer, and updates `streams`, [tokens, 4 * hidden], in place."""
        partial_sums = self.ops.linear(streams, self.fn)
        x, mix = self.ops.read_streams(streams, partial_sums, self.gates, self.norm)  # x: [tokens, hidden]
        self.ops.write_streams(streams, sublayer(x, batch), mix)
