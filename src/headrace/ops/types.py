"""Bundles of tensors that pass between layers and ops."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from headrace.ops.batch import Batch

STREAMS = 4
STREAM_GATES = 2 * STREAMS + STREAMS**2


class Activation(IntEnum):
    """The values are those of `Activation` in native/kernels/activations.h."""

    NONE = 0
    GELU = 1
    TANH_GELU = 2


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    name: str = ""


@dataclass(frozen=True)
class Decay:
    """The delta rule keeps exp(lower_bound * sigmoid(exp(log_rate) * (forget + bias))) of each key channel.

    Without a lower bound, it keeps exp(-exp(log_rate) * softplus(forget + bias)) of each whole head.
    """

    log_rate: Tensor  # [heads]
    bias: Tensor  # as wide as `forget`: [heads * dim], or [heads]
    lower_bound: float | None


@dataclass(frozen=True)
class StreamGates:
    """What turns a hyper-connection's projection into its gates."""

    scale: Tensor  # [3]: for pre, post and the mixing matrix
    base: Tensor  # [STREAM_GATES]
    iterations: int
    eps: float


@dataclass(frozen=True)
class Router:
    """Choose `chosen` experts by sigmoid(logit) + bias, and add the `shared` ones that are stored after them.

    With `softmax`, they are chosen by logit + bias and weighed by a softmax over the chosen. One more logit follows
    theirs, and its sigmoid weighs the shared ones.
    """

    bias: Tensor  # [routed experts]
    chosen: int
    shared: int
    normalized: bool
    scale: float
    softmax: bool = False


@dataclass(frozen=True)
class Routing:
    experts: Tensor  # int32 [rows, chosen + shared]
    weights: Tensor


@dataclass(frozen=True)
class Selection:
    """The pools that each row attends to, in position order, beside the tokens of its unfinished pool.

    A row with no more complete pools than the budget attends to everything, and its entries mean nothing.
    """

    pools: Tensor  # int32 [rows, budget]
    pool_size: int


@dataclass(frozen=True)
class Staged:
    """A forward pass that is ready to run. Its output is valid until it runs again."""

    run: Callable[[Batch], Tensor]
    scratch_bytes: int
