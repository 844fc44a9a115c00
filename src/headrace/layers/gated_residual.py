"""Gated residual streams, which replace both the one residual stream and the norms before each sublayer."""

from dataclasses import dataclass, replace

from torch import Tensor

from headrace.layers.build_context import BuildContext
from headrace.layers.decoder_layer import Sublayer
from headrace.ops.batch import Batch
from headrace.ops.types import Norm


class GatedResidual:
    """Mixes the streams into a sublayer's input, and adds the sublayer's output to each of them.

    With n streams, and x for the streams after `norm`:

        input = mean over the streams of sigmoid(up(silu(down(x) / n))) * x
        streams[s] += 2 * sigmoid(inject(x)[s] / n) * output

    The mixer before the LM head has no `inject`, and is used only through `read`.
    """

    def __init__(self, ctx: BuildContext, norm: Norm, num_streams: int, *, has_inject: bool = True) -> None:
        self.ops = ctx.ops
        self.num_streams = num_streams
        # Dividing x by n makes all three divisions at once.
        self.norm = replace(norm, weight=norm.weight / num_streams)
        self.rank = ctx.weights.shape("input_mix_weight_down.weight")[0]
        inject = ["block_inject_weight.weight"] if has_inject else []
        self.down_inject_proj = ctx.weights.matrix("down", "input_mix_weight_down.weight", *inject)
        self.up_proj = ctx.weights.matrix("up", "input_mix_weight_up.weight")

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Takes [tokens, n * hidden]. Returns the input, [tokens, hidden], and `inject`'s gates, [tokens, n]."""
        x = self.ops.grouped_rms_norm(streams, self.norm, self.num_streams)
        projected = self.ops.linear(x, self.down_inject_proj)
        low_rank = projected[:, : self.rank]
        low_rank = self.ops.sigmoid_gate(low_rank, low_rank)  # This is SiLU.
        gates = self.ops.linear(low_rank, self.up_proj)
        return self.ops.mix_streams(x, gates, self.num_streams), projected[:, self.rank :]

    def __call__(self, streams: Tensor, sublayer: Sublayer, batch: Batch) -> None:
        """Runs the sublayer, and updates `streams` in place."""
        x, inject_gates = self.read(streams)
        self.ops.add_to_streams(streams, sublayer(x, batch), inject_gates)


@dataclass(frozen=True)
class GatedResidualLayer:
    """A decoder layer: attention and then an MLP, each with its own connection to the streams."""

    attn_hyper_connection: GatedResidual
    self_attn: Sublayer
    mlp_hyper_connection: GatedResidual
    mlp: Sublayer

    def __call__(self, streams: Tensor, batch: Batch) -> None:
        self.attn_hyper_connection(streams, self.self_attn, batch)
        self.mlp_hyper_connection(streams, self.mlp, batch)
