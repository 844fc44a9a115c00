"""Reference matrix products, quantisation and mixture of experts (MoE)."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.state import Format
from headrace.ops.expert_stream import NOT_ARRIVED, SKIPPED
from headrace.ops.gguf_matrix import GgufShape
from headrace.ops.matrix import STRIP, Matrix, hadamard_size, matrices_of_records
from headrace.ops.memory import DTYPES, HUGE_PAGE, reserve
from headrace.ops.reference.gguf import multiply_gguf
from headrace.ops.reference.int4 import dequantize_int4, quantize_int4
from headrace.ops.types import Router, Routing

MAX_DEQUANTIZED_VALUES = 1 << 24  # Integer weights are converted to floats this many at a time, to bound the memory.
MAX_PLACED_BYTES = 32 << 20  # Weights go to the device in pieces of this size, so that it never holds a matrix twice.


class MatrixOps:
    device: torch.device
    numa_nodes: frozenset[int] = frozenset()  # The NUMA nodes to interleave weights over, if there are several.

    def allocate(self, size: int) -> Tensor:
        """Returns `size` zeroed bytes of host memory, to pack weights into."""
        if size >= 4 * HUGE_PAGE:  # These may be experts that stay on the host, whose kernels want huge pages.
            return reserve(size, nodes=self.numa_nodes)
        return torch.zeros(size, dtype=torch.uint8)

    def pack_rows(self, matrix: Matrix, group: int, channels: Tensor, rows: Tensor) -> None:
        """Quantises float32 or BF16 `rows`, and stores them as these `channels` of one group of the matrix.

        Every back end must produce the same bytes.
        """
        if matrix.scales is not None and matrix.sums is not None:
            rows, scales = quantize(rows.float())
            # Weights and activations are both rotated, which multiplies their product by the Hadamard size.
            matrix.scales[group, channels] = scales[:, 0] / hadamard_size(matrix.shape.columns)
            if matrix.shape.storage is Format.INT4:
                rows = quantize_int4(rows)
            matrix.sums[group, channels] = _integer_weights(rows, matrix).sum(1).int()
        words = rows.to(matrix.data.dtype).unflatten(1, (-1, matrix.data.shape[-1]))
        matrix.data[group, channels // STRIP, :, channels % STRIP] = words

    def place(self, matrix: Matrix) -> Matrix:
        """Returns a packed matrix on this back end's device and in its layout. Here that is [groups, channels, row]."""
        shape = matrix.shape
        if isinstance(shape, GgufShape):
            return replace(matrix, data=matrix.data.to(self.device))
        strips = matrix.data.flatten(0, 1)
        num_strips, lines, _, word = strips.shape
        data = torch.empty(num_strips, STRIP, lines, word, dtype=strips.dtype, device=self.device)
        piece_strips = max(1, MAX_PLACED_BYTES // (STRIP * shape.row_bytes))
        for source, target in zip(strips.split(piece_strips), data.split(piece_strips), strict=True):
            target.copy_(source.to(self.device).transpose(1, 2))
        scales = None if matrix.scales is None else matrix.scales.to(self.device, copy=True)
        return Matrix(shape, data.view(shape.groups, shape.channels, -1), scales, None, matrix.name)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Multiplies each group's columns of x by that group: [rows, groups * columns] -> [rows, groups * channels].

        If the matrix has one group, the channels that only pad it are cut off.
        """
        shape = matrix.shape
        out = torch.cat([multiply(piece, matrix, g) for g, piece in enumerate(x.split(shape.columns, 1))], 1)
        return out[:, : shape.rows] if shape.groups == 1 else out

    def swiglu(self, x: Tensor, gate_up: Matrix, limit: float) -> Tensor:
        """Returns SiLU(min(gate(x), limit)) * clip(up(x), -limit, limit), for a fused gate and up projection."""
        return swiglu_of_strips(multiply(x, gate_up, 0), limit)

    def route(self, logits: Tensor, router: Router) -> Routing:
        """Chooses each row's experts and their weights, as `Router` describes. The lowest index wins a tie."""
        experts = expert_scores(logits, router).argsort(dim=1, descending=True, stable=True)[:, : router.chosen]
        chosen_logits = logits.gather(1, experts)
        num_routed = len(router.bias)
        weights = chosen_logits.softmax(1) if router.softmax else chosen_logits.sigmoid()
        if router.normalized:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        shared = (num_routed + torch.arange(router.shared, device=self.device)).expand(len(logits), -1)
        shared_weights = logits[:, num_routed:].sigmoid() if router.has_shared_gate else logits.new_ones(1)
        weights = torch.cat([weights * router.scale, shared_weights.expand(shared.shape)], 1)
        return Routing(torch.cat([experts, shared], 1).int(), weights)

    def experts(self, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix, limit: float) -> Tensor:
        """Returns the weighted sum of each row's experts. Each is a SwiGLU MLP, stored as one group of the matrices."""
        out = x.new_zeros(len(x), down.shape.rows)
        for expert, own_gate_up, own_down, group in self._chosen_experts(routing, gate_up, down):
            rows, choices = torch.where(routing.experts == expert)
            hidden = swiglu_of_strips(multiply(x[rows], own_gate_up, group), limit)
            out[rows] += routing.weights[rows, choices, None] * multiply(hidden, own_down, group)
        return out

    def _chosen_experts(
        self, routing: Routing, gate_up: Matrix, down: Matrix
    ) -> Iterator[tuple[int, Matrix, Matrix, int]]:
        """Yields the chosen experts in ascending order, each with two matrices that hold it, and its group in those."""
        experts = routing.experts.unique().tolist()
        stream = gate_up.stream
        if stream is None:
            for expert in experts:
                yield expert, gate_up, down, expert
            return
        predicted = None if routing.predicted is None else routing.predicted.cpu().numpy()
        stream.begin(routing.experts.cpu().numpy(), predicted)
        for expert in experts:
            while stream.addresses[expert] == NOT_ARRIVED:
                stream.wait(expert)
            if stream.addresses[expert] != SKIPPED:
                records = [stream.record(expert)]
                own_gate_up, own_down = matrices_of_records(records, [expert], gate_up.shape, down.shape)
                yield expert, self.place(own_gate_up), self.place(own_down), 0
        stream.wait(gate_up.shape.groups)


def expert_scores(logits: Tensor, router: Router) -> Tensor:
    """Returns the scores by which routed experts are chosen: [rows, routed experts]."""
    routed_logits = logits[:, : len(router.bias)]
    return (routed_logits if router.softmax else routed_logits.sigmoid()) + router.bias


def multiply(x: Tensor, matrix: Matrix, group: int) -> Tensor:
    """Multiplies x by one group of a placed matrix, after rounding x to the matrix's precision."""
    if isinstance(matrix.shape, GgufShape):
        return multiply_gguf(x, matrix.data, matrix.shape, group)
    weight = matrix.data[group]
    precision = matrix.shape.precision
    if precision is Format.INT8 and matrix.scales is not None:
        integers, scales = quantize(x)
        pieces = weight.split(max(1, MAX_DEQUANTIZED_VALUES // matrix.shape.columns))
        products = torch.cat([F.linear(integers, _integer_weights(piece, matrix)) for piece in pieces], 1)
        return products * scales * matrix.scales[group]
    return F.linear(x.to(DTYPES[precision]), weight.to(DTYPES[precision])).float()


def _integer_weights(rows: Tensor, matrix: Matrix) -> Tensor:
    """Returns stored INT8 or INT4 rows as the INT8 weights that they stand for, in float32."""
    return dequantize_int4(rows, matrix.shape.columns) if matrix.shape.storage is Format.INT4 else rows.float()


def swiglu_of_strips(strips: Tensor, limit: float) -> Tensor:
    """Applies SwiGLU to the output of a gated matrix, in which strips of gate and up alternate."""
    gate, up = strips.view(len(strips), -1, 2, STRIP).unbind(2)
    return clamped_swiglu(gate, up, limit).flatten(1)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates rows and rounds them to integers in [-127, 127]. Returns those, as floats, and the scales, [rows, 1]."""
    rotated = hadamard(x, hadamard_size(x.shape[1]))
    max_abs = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30)
    # Both operands of a division must be tensors. With a Python number, torch may multiply by a reciprocal instead,
    # which rounds twice.
    limit = torch.full_like(max_abs, 127.0)
    return (rotated * (limit / max_abs)).round(), max_abs / limit


def hadamard(x: Tensor, size: int) -> Tensor:
    """Multiplies each group of `size` columns by the unnormalised Hadamard matrix of that size."""
    distance = 1
    while distance < size:
        low, high = x.unflatten(1, (-1, 2, distance)).unbind(2)
        x = torch.stack([low + high, low - high], 2).flatten(1)
        distance *= 2
    return x
