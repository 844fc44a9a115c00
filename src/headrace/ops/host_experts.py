"""Runs an MoE layer's routed experts on the CPU, for a model whose other weights are on a GPU.

The device routes, and the host waits for the result. The host then computes the routed experts while the device
computes the shared ones. In a long step, each expert has so many rows that it is quicker to copy it to the device.

Every copy is an ordinary blocking one, on the stream that the kernels use. So no buffer can change while it is read.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.matrix import Matrix, load_experts
from headrace.ops.native.library import THREAD_SCRATCH_BYTES
from headrace.ops.reference import Ops
from headrace.ops.types import Routing

# A long step sends a layer's experts to the device in pieces of at most this size, and in at least this many.
MAX_UPLOAD_BYTES = 128 << 20
MIN_UPLOAD_PIECES = 8
FLOAT32_BYTES = 4
ROW_OVERHEAD_BYTES = 256  # This covers a row's padding, scales and routing.


@dataclass(frozen=True)
class ExpertHost:
    """The CPU's back end, and the MoE layers whose routed experts it runs."""

    ops: Ops
    layer_names: frozenset[str]
    min_upload_tokens: int | None  # A step of at least this many tokens sends those experts to the device.


class HostExperts:
    """Takes the place of one layer's `experts` op. `ops` is the device's, and the two matrices are the host's."""

    def __init__(self, ops: Ops, host: ExpertHost, gate_up: Matrix, down: Matrix, num_shared: int) -> None:
        self._ops = ops
        self._host = host
        self._gate_up = gate_up
        self._down = down
        self._num_shared = num_shared
        self._num_routed = gate_up.shape.groups - num_shared
        self._shared = self._place(range(self._num_routed, gate_up.shape.groups)) if num_shared else None

    def __call__(self, x: Tensor, routing: Routing, limit: float) -> Tensor:
        num_chosen = routing.experts.shape[1] - self._num_shared
        to_host = self._ops.to_host
        chosen = to_host(routing.experts)[:, :num_chosen]
        min_upload_tokens = self._host.min_upload_tokens
        if min_upload_tokens is not None and len(x) >= min_upload_tokens:
            return self._run_on_device(x, routing, chosen, limit)

        # All that the host needs is fetched first, because a later copy would wait for the shared experts.
        host_x = to_host(x)
        predicted = None if routing.predicted is None else to_host(routing.predicted)[:, :num_chosen]
        host_routing = Routing(chosen, to_host(routing.weights)[:, :num_chosen], predicted)
        shared_output = self._run_shared(x, routing, limit)
        output = self._host.ops.experts(host_x, host_routing, self._gate_up, self._down, limit).to(x.device)
        return output if shared_output is None else output + shared_output

    def _run_shared(self, x: Tensor, routing: Routing, limit: float) -> Tensor | None:
        if self._shared is None:
            return None
        columns = slice(-self._num_shared, None)
        shared_routing = Routing(routing.experts[:, columns] - self._num_routed, routing.weights[:, columns])
        return self._ops.experts(x, shared_routing, *self._shared, limit)

    def _run_on_device(self, x: Tensor, routing: Routing, chosen: Tensor, limit: float) -> Tensor:
        """Sends the routed experts in pieces. Each (row, expert) pair becomes a row that has only that expert."""
        output = self._run_shared(x, routing, limit)
        if output is None:
            output = x.new_zeros(len(x), self._down.shape.rows)
        num_chosen = chosen.shape[1]
        sorted_experts, order = chosen.flatten().sort(stable=True)
        first_pairs = [0, *torch.bincount(sorted_experts, minlength=self._num_routed).cumsum(0).tolist()]
        order = order.to(x.device)
        rows = order // num_chosen
        experts = sorted_experts.to(x.device)[:, None]
        weights = routing.weights[:, :num_chosen].flatten()[order][:, None]

        def add_piece(piece: range, pairs: range) -> None:
            matrices = self._place(piece)
            # No call has more rows than the step, whatever the router has chosen, which bounds the scratch memory.
            for first in pairs[:: len(x)]:
                part = slice(first, min(first + len(x), pairs.stop))
                own_routing = Routing(experts[part] - piece.start, weights[part])
                results = self._ops.experts(x[rows[part]], own_routing, *matrices, limit)
                output.index_put_((rows[part],), results, accumulate=True)  # `index_add_` would add in any order.

        routed_bytes = sum(matrix.shape.group_bytes(0) for matrix in (self._gate_up, self._down)) * self._num_routed
        piece_size = experts_per_upload(self._num_routed, routed_bytes)
        for start in range(0, self._num_routed, piece_size):
            stop = min(start + piece_size, self._num_routed)
            pairs = range(first_pairs[start], first_pairs[stop])
            if pairs:
                add_piece(range(start, stop), pairs)
        return output

    def _place(self, experts: range) -> tuple[Matrix, Matrix]:
        """Copies these experts to the device."""
        gate_up = self._gate_up
        down = self._down
        if gate_up.stream:
            gate_up, down = load_experts(gate_up, down, experts)
            experts = range(len(experts))
        return self._ops.place(gate_up.select_groups(experts)), self._ops.place(down.select_groups(experts))


def experts_per_upload(num_routed: int, routed_bytes: int) -> int:
    return max(1, min(MAX_UPLOAD_BYTES * num_routed // routed_bytes, num_routed // MIN_UPLOAD_PIECES))


def upload_scratch_bytes(num_routed: int, routed_bytes: int, hidden_size: int, num_tokens: int) -> int:
    """Returns the device's memory for a piece, as it arrives and in the device's layout, and for its rows."""
    piece_bytes = experts_per_upload(num_routed, routed_bytes) * (routed_bytes // num_routed)
    return 2 * piece_bytes + num_tokens * (3 * FLOAT32_BYTES * hidden_size + ROW_OVERHEAD_BYTES)


def host_scratch_bytes(
    num_tokens: int, hidden_size: int, intermediate_size: int, experts_per_token: int, threads: int
) -> int:
    """Returns the host's memory for a step's activations. The kernel's workspace counts twice, as it may be growing."""
    token_bytes = 4 * FLOAT32_BYTES * hidden_size + ROW_OVERHEAD_BYTES
    token_bytes += experts_per_token * (3 * FLOAT32_BYTES * intermediate_size + ROW_OVERHEAD_BYTES)
    return num_tokens * token_bytes + threads * THREAD_SCRATCH_BYTES
