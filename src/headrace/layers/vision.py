"""What vision towers share: a transformer over a picture's patches, which runs a short piece at a time.

Everything is done by ops, so an embedding's bits are no more changed by the number of threads than a token's are.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.multimodal import ImageInput
from headrace.core.sizes import round_up
from headrace.core.state import PerToken, StateLayout
from headrace.layers.build_context import BuildContext
from headrace.ops.batch import Batch, single_span_batch
from headrace.ops.matrix import STRIP
from headrace.ops.types import Activation, Norm
from headrace.weights.weights import WeightSlice

PIECE_PATCHES = 256

AddNorm = Callable[[Tensor, Tensor], Tensor]  # adds to the residual in place, and returns its norm
Pieces = Generator[None, None, list[Tensor]]  # yields wherever other work may go first


class Affine:
    """A matrix with its bias, if it has one; only then can it take an activation.

    A convolution's kernel is flattened, and padded to whole strips.
    """

    def __init__(self, kit: BuildContext, name: str, rows: range | None = None, exact: bool = False) -> None:
        self.ops, weights = kit.ops, kit.weights
        whole = weights.resolve(f"{name}.weight")
        rows, self.columns = rows or whole.rows, round_up(len(whole.columns), STRIP)
        part = WeightSlice(f"{name}.weight", rows, range(self.columns))
        self.matrix = weights.matrix(f"{name}.{rows.start}", part, exact=exact)
        self.bias = weights.floats(f"{name}.bias")[rows.start : rows.stop] if weights.holds(f"{name}.bias") else None

    def __call__(self, x: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        y = self.ops.linear(x, self.matrix)
        return y if self.bias is None else self.ops.activate(y, self.bias, activation)


def add_layer_norm(kit: BuildContext, name: str, eps: float) -> AddNorm:
    norm, bias = kit.norm(name, eps), kit.weights.floats(f"{name}.bias")
    return lambda residual, update: kit.ops.add_layer_norm(residual, update, norm, bias)


def add_rms_norm(kit: BuildContext, name: str, eps: float) -> AddNorm:
    norm = kit.norm(name, eps)
    return lambda residual, update: kit.ops.add_rms_norm(residual, update, norm)


@dataclass(frozen=True)
class PatchBlock:
    attention_norm: AddNorm
    query: Affine
    key: Affine
    value: Affine
    out: Affine
    mlp_norm: AddNorm
    mlp: Callable[[Tensor], Tensor]
    query_norm: Norm | None = None  # this and the next: of each head
    key_norm: Norm | None = None


class PatchTransformer:
    def __init__(
        self, kit: BuildContext, embed: Affine, blocks: Sequence[PatchBlock], norm: AddNorm, heads: int, merge: int
    ) -> None:
        self.ops, self.embed, self.blocks, self.heads = kit.ops, embed, blocks, heads
        self.norms = [*(block.attention_norm for block in blocks), norm]
        hidden, format = embed.matrix.shape.rows, kit.weights.dtype
        self.dim, padded = hidden // heads, round_up(hidden // heads, STRIP)  # attention takes whole strips
        self.keys, self.values = (PerToken(name, heads, padded, format) for name in ("keys", "values"))
        self.piece = max(1, PIECE_PATCHES // merge**2) * merge**2  # whole tokens
        self.scratch_bytes_per_token = (
            merge**2 * 2 * (4 * hidden + heads * padded * format.bytes)
        )  # residual, norm, keys, values

    def __call__(self, image: ImageInput, frames: int, positions: Tensor | None, angles: Tensor | None) -> Pieces:
        """The patches' final states. `positions` are added to them at the start, and `angles` turn their heads."""
        patches = image.patches.reshape(-1, *image.patches.shape[-3:])
        pieces = [slice(start, start + self.piece) for start in range(0, len(patches), self.piece)]
        room = single_span_batch(StateLayout([self.keys, self.values]), (0,), self.ops.device, room=len(patches))
        residuals, normed = [], []
        for rows in pieces:
            x = self.embed(self._scaled(patches[rows], image, frames))
            residuals.append(torch.zeros_like(x) if positions is None else positions[rows].clone())
            normed.append(self.norms[0](residuals[-1], x))
            yield
        turns = [None if angles is None else angles[rows] for rows in pieces]
        for block, next_norm in zip(self.blocks, self.norms[1:], strict=True):
            for x, rows, turn in zip(normed, pieces, turns, strict=True):
                batch = _at(room, rows.start, len(x))
                self.ops.store_entries(self._heads(block.key(x), block.key_norm, turn), self.keys, batch)
                self.ops.store_entries(self._heads(block.value(x), None, None), self.values, batch)
                yield
            for index, (residual, turn) in enumerate(zip(residuals, turns, strict=True)):
                q = self._heads(block.query(normed[index]), block.query_norm, turn)
                x = block.mlp_norm(residual, block.out(self._attend(q, _at(room, len(patches) - 1, 1))))
                normed[index] = next_norm(residual, block.mlp(x))
                yield
        return normed

    def axial_angles(self, image: ImageInput, theta: float) -> Tensor:
        """Half of a head's pairs turn with the patch's row, and half with its column: [patches, cosines then sines]."""
        pairs = self.dim // 4
        angles = np.hstack([axis[:, None] * theta ** (-np.arange(pairs) / pairs) for axis in patch_places(image)])
        return torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)).to(self.ops.device)

    def _scaled(self, patches: np.ndarray, image: ImageInput, frames: int) -> Tensor:
        """A still picture fills every frame that the tower takes."""
        mean, deviation = (np.array(values, np.float32)[:, None, None] for values in (image.mean, image.deviation))
        values = ((patches / np.float32(255) - mean) / deviation).repeat(frames // patches.shape[2], 2)
        rows = values.reshape(len(patches), -1)
        return torch.from_numpy(np.pad(rows, ((0, 0), (0, self.embed.columns - rows.shape[1])))).to(self.ops.device)

    def _heads(self, x: Tensor, norm: Norm | None, angles: Tensor | None) -> Tensor:
        x = self.ops.rms_norm(x, norm) if norm else x
        if angles is not None:
            self.ops.rotate(x, angles)
        padding = self.keys.width - self.dim
        return F.pad(x.unflatten(1, (self.heads, -1)), (0, padding)).flatten(1) if padding else x

    def _attend(self, q: Tensor, last: Batch) -> Tensor:
        """Every patch sees all the others. So the rows' queries go in as that many more heads of the last position."""
        dim = self.keys.width
        by_head = self._transposed(q.reshape(-1, dim), len(q)).view(1, -1)
        out = self.ops.attention(by_head, self.keys, self.values, self.dim**-0.5, None, last)
        return self._transposed(out.reshape(-1, dim), self.heads)[:, : self.dim].reshape(len(q), -1)

    def _transposed(self, x: Tensor, outer: int) -> Tensor:
        """Rows in the order [outer, inner], as [inner, outer]."""
        return self.ops.take_rows(x, np.arange(len(x)).reshape(outer, -1).T.ravel().tolist())


def patch_places(image: ImageInput) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each patch's row and column. Patches come square by square."""
    row, column, inner_row, inner_column = np.indices(image.patches.shape[:4]).reshape(4, -1)
    merge = image.patches.shape[2]
    return row * merge + inner_row, column * merge + inner_column


def _at(room: Batch, start: int, rows: int) -> Batch:
    return room.tables.fill([replace(room.spans[0], start=start, tokens=(0,) * rows)], room.pool)
