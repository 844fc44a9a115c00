"""Small bundles of tensors and settings that layers and ops pass to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from headrace.ops.batch import Batch

STREAMS = 4  # Hyper-connections (mHC) keep this many residual streams.
STREAM_GATES = 2 * STREAMS + STREAMS**2  # The gates are the pre weights, the post weights and the mixing matrix.


class Activation(IntEnum):
    """An activation function. The values are those of `Activation` in native/kernels/activations.h."""

    NONE = 0
    GELU = 1
    TANH_GELU = 2


@dataclass(frozen=True)
class Norm:
    """The weight, [width], and the epsilon of an RMSNorm or a LayerNorm."""

    weight: Tensor
    eps: float
    name: str = ""


@dataclass(frozen=True)
class Decay:
    """The parameters of the delta rule's forget gate, which multiplies the recurrent state at every token.

    With a lower bound, each key channel decays by exp(lower_bound * sigmoid(exp(log_rate) * (forget + bias))).
    Without one, each whole head decays by exp(-exp(log_rate) * softplus(forget + bias)).
    """

    log_rate: Tensor  # [heads]
    bias: Tensor  # It is as wide as `forget`: [heads * dim] with a lower bound, and [heads] without.
    lower_bound: float | None


@dataclass(frozen=True)
class StreamGates:
    """The parameters that turn a hyper-connection's projection into its gates."""

    scale: Tensor  # [3]: one each for the pre weights, the post weights and the mixing matrix.
    base: Tensor  # [STREAM_GATES]
    iterations: int  # The number of Sinkhorn iterations.
    eps: float


@dataclass(frozen=True)
class Router:
    """How an MoE layer turns its router logits into experts and weights.

    It picks the top `chosen` routed experts by sigmoid(logit) + bias, and weights them by sigmoid(logit). It then
    appends the `shared` experts, which are stored after the routed ones.

    With `softmax`, experts are picked by logit + bias, and weighted by a softmax over those picked. If there are
    shared experts, one more logit then follows the routed experts' logits, and its sigmoid weights them.
    """

    bias: Tensor  # [routed experts]
    chosen: int
    shared: int
    normalized: bool  # If set, the routed experts' weights are divided by their sum.
    scale: float  # The routed experts' weights are finally multiplied by this.
    softmax: bool = False

    @property
    def has_shared_gate(self) -> bool:
        return self.softmax and self.shared > 0


@dataclass(frozen=True)
class Routing:
    """Each row's experts and their weights."""

    experts: Tensor  # int32 [rows, chosen + shared]
    weights: Tensor  # float32 [rows, chosen + shared]
    # The experts that the next MoE layer will probably choose, like `experts`. It is a hint for prefetching.
    predicted: Tensor | None = None


@dataclass(frozen=True)
class Selection:
    """The pools of `pool_size` consecutive tokens that the indexer selected for each row, in position order.

    A row attends to these pools and to the tokens of its own incomplete pool. A row with no more complete pools than
    the budget attends to every earlier token, and its entries in `pools` mean nothing.
    """

    pools: Tensor  # int32 [rows, budget]
    pool_size: int


class EmbeddingLookup(Protocol):
    """An embedding table that stays on disk. Its embedding of a token depends only on that token's row of `keys`."""

    name: str
    width: int

    def prefetch(self, keys: NDArray[np.float32], /) -> None:
        """Starts the reads that `read` needs for these keys, and does not wait for them."""

    def read(self, keys: NDArray[np.float32], out: NDArray[np.float32], /) -> None:
        """Fills `out`, [tokens, width]."""


@dataclass(frozen=True)
class Staged:
    """A forward pass that a back end has prepared. The tensor that `run` returns is valid until it is called again."""

    run: Callable[[Batch], Tensor]
    scratch_bytes: int
