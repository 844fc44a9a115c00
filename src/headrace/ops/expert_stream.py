"""How the `experts` op gets the weights of experts that are streamed from disk. headrace/offload implements it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

# These two values stand in place of a record's address. native/kernels/experts.h has them too.
NOT_ARRIVED = 0
SKIPPED = 1  # The expert will not arrive, and the rows that chose it will be thrown away.


class ExpertStream(Protocol):
    """One MoE layer's experts, when they are not all in memory.

    An expert is a record: its gate_up matrix and then its down matrix, each laid out like a matrix with one group.
    With a `GgufShape`, each segment has its own offset in the record.
    The op calls `begin`, then `wait` whenever the lowest expert that it still needs has not arrived, and at last
    `wait` with the number of experts. Only those calls change `addresses`.
    """

    addresses: NDArray[np.int64]  # For each expert, routed or shared, the address of its record.

    def begin(self, chosen: NDArray[np.int32], predicted: NDArray[np.int32] | None) -> None:
        """Starts to fetch the experts in `chosen`, [rows, experts of a row].

        `predicted` has those that the next MoE layer will probably choose, in the same shape and the likeliest first.
        """

    def wait(self, first_unfinished: int) -> None:
        """Releases the experts below this one. If this one has not arrived, it waits until some expert does."""

    def record(self, expert: int) -> Tensor:
        """Returns the bytes of an expert that has arrived."""

    def load(self, expert: int) -> Tensor:
        """Reads one record into new memory, apart from any step. It is for the instruments."""
