"""Reference matrix products and experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.state import Format
from headrace.ops.matrix import STRIP, Matrix, rotation_of
from headrace.ops.memory import DTYPES
from headrace.ops.reference.nibbles import expand, shorten
from headrace.ops.types import Router, Routing

WIDENED_VALUES = 1 << 24  # INT8 weights are turned into floats this many at a time


class MatrixOps:
    device: torch.device

    def allocate(self, size: int) -> Tensor:
        """Zeroed host bytes to pack weights into."""
        return torch.zeros(size, dtype=torch.uint8)

    def pack_rows(self, matrix: Matrix, group: int, channels: Tensor, rows: Tensor) -> None:
        """Stores float32 or BF16 `rows` as these channels. Every back end must produce the same bytes."""
        if matrix.scales is not None and matrix.sums is not None:
            rows, scales = quantize(rows.float())
            # Both sides of the product are rotated, which multiplies it by the block's width.
            matrix.scales[group, channels] = scales[:, 0] / rotation_of(matrix.shape.columns)
            if matrix.shape.storage is Format.INT4:
                rows = shorten(rows)
            matrix.sums[group, channels] = _whole_numbers(rows, matrix).sum(1).int()
        words = rows.to(matrix.data.dtype).unflatten(1, (-1, matrix.data.shape[-1]))
        matrix.data[group, channels // STRIP, :, channels % STRIP] = words

    def place(self, matrix: Matrix) -> Matrix:
        """A packed matrix on this back end's device and in its layout: here [groups, channels, a row as stored]."""
        shape = matrix.shape
        data = matrix.data.to(self.device).transpose(2, 3).reshape(shape.groups, shape.channels, -1).contiguous()
        scales = None if matrix.scales is None else matrix.scales.to(self.device, copy=True)
        return Matrix(shape, data, scales, None, matrix.name)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """[rows, groups * columns] -> [rows, groups * channels]; one group's padding is cut off."""
        shape = matrix.shape
        out = torch.cat([multiply(piece, matrix, g) for g, piece in enumerate(x.split(shape.columns, 1))], 1)
        return out[:, : shape.rows] if shape.groups == 1 else out

    def swiglu(self, x: Tensor, gate_up: Matrix, limit: float) -> Tensor:
        """SiLU(min(gate x, limit)) * clip(up x, -limit, limit)."""
        return activate(multiply(x, gate_up, 0), limit)

    def route(self, logits: Tensor, router: Router) -> Routing:
        """Of equal scores the earliest expert wins."""
        experts = expert_scores(logits, router).argsort(dim=1, descending=True, stable=True)[:, : router.chosen]
        own, count = logits.gather(1, experts), len(router.bias)
        weights = own.softmax(1) if router.softmax else own.sigmoid()
        if router.normalized:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        shared = (count + torch.arange(router.shared, device=self.device)).expand(len(logits), -1)
        opening = logits[:, count:].sigmoid() if router.softmax else logits.new_ones(1)
        weights = torch.cat([weights * router.scale, opening.expand(shared.shape)], 1)
        return Routing(torch.cat([experts, shared], 1).int(), weights)

    def experts(self, x: Tensor, routing: Routing, gate_up: Matrix, down: Matrix, limit: float) -> Tensor:
        """The weighted sum of each row's experts."""
        out = x.new_zeros(len(x), down.shape.rows)
        for expert in routing.experts.unique().tolist():
            rows, places = torch.where(routing.experts == expert)
            hidden = activate(multiply(x[rows], gate_up, expert), limit)
            out[rows] += routing.weights[rows, places, None] * multiply(hidden, down, expert)
        return out


def expert_scores(logits: Tensor, router: Router) -> Tensor:
    return (logits[:, :-1] if router.softmax else logits.sigmoid()) + router.bias


def multiply(x: Tensor, matrix: Matrix, group: int) -> Tensor:
    weight, precision = matrix.data[group], matrix.shape.precision
    if precision is Format.INT8 and matrix.scales is not None:
        integers, scales = quantize(x)
        pieces = weight.split(max(1, WIDENED_VALUES // matrix.shape.columns))
        return (
            torch.cat([F.linear(integers, _whole_numbers(piece, matrix)) for piece in pieces], 1)
            * scales
            * matrix.scales[group]
        )
    return F.linear(x.to(DTYPES[precision]), weight.to(DTYPES[precision])).float()


def _whole_numbers(rows: Tensor, matrix: Matrix) -> Tensor:
    return expand(rows, matrix.shape.columns) if matrix.shape.storage is Format.INT4 else rows.float()


def activate(strips: Tensor, limit: float) -> Tensor:
    gate, up = strips.view(len(strips), -1, 2, STRIP).unbind(2)
    return clamped_swiglu(gate, up, limit).flatten(1)


def clamped_swiglu(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates rows and rounds them to whole numbers within 127. Returns those, and a scale a row."""
    rotated = hadamard(x, rotation_of(x.shape[1]))
    peak = rotated.abs().amax(1, keepdim=True).clamp(min=1e-30)
    # Dividing by a Python number, or dividing one, may become a product with a reciprocal, which rounds twice.
    limit = torch.full_like(peak, 127.0)
    return (rotated * (limit / peak)).round(), peak / limit


def hadamard(x: Tensor, block: int) -> Tensor:
    """Multiplies each `block` columns by the unnormalised Hadamard matrix of that size."""
    distance = 1
    while distance < block:
        low, high = x.unflatten(1, (-1, 2, distance)).unbind(2)
        x = torch.stack([low + high, low - high], 2).flatten(1)
        distance *= 2
    return x
