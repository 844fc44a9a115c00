"""How the reference ops read and write the block pool: paged KV caches, state slots and windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import Format, PerSequence, PerToken, PerWindow
from headrace.ops.batch import StatePool
from headrace.ops.matrix import hadamard_size
from headrace.ops.memory import DTYPES
from headrace.ops.reference.matrices import hadamard, quantize

FP8_MAX = 448.0


def read_entries(pool: StatePool, spec: PerToken, span: Span, indices: Tensor) -> Tensor:
    """Returns a span's cache entries at `indices`, as float32 [*indices.shape, parts, width].

    INT8 ones stay rotated.
    """
    pages, within = _locate(spec, span, indices)
    raw = pool.pages(spec)[pages, :, within]
    values = raw[..., : spec.width * spec.format.bytes].view(DTYPES[spec.format]).float()
    if spec.format.bytes > 1:
        return values
    scales = raw[..., spec.width :].contiguous().view(torch.float32)
    return values * scales


def write_entries(pool: StatePool, spec: PerToken, span: Span, first: int, entries: Tensor) -> None:
    """Stores `entries`, [count, parts * width], in a span's cache from index `first` on, if this rank owns them.

    An 8-bit entry has its own scale, and an INT8 entry is stored rotated.
    """
    owned = slice((spec.first_kept - first) % spec.stripes, None, spec.stripes)
    indices = torch.arange(first, first + len(entries), device=entries.device)[owned]
    entries = entries[owned]
    values = entries.reshape(-1, spec.width)
    scales: list[Tensor] = []
    if spec.format is Format.INT8:
        values, *scales = quantize(values)
    elif spec.format is Format.FP8:
        max_abs = values.abs().amax(1, keepdim=True).clamp(min=1e-30)
        fp8_max = torch.full_like(max_abs, FP8_MAX)
        values = values * (fp8_max / max_abs)
        scales = [max_abs / fp8_max]
    raw = torch.cat([piece.contiguous().view(torch.uint8) for piece in (values.to(DTYPES[spec.format]), *scales)], 1)
    pages, within = _locate(spec, span, indices)
    pool.pages(spec)[pages, :, within] = raw.view(len(entries), spec.parts, raw.shape[1])


def change_basis(x: Tensor, spec: PerToken) -> Tensor:
    """Rotates queries into the Hadamard basis of an INT8 cache, or outputs out of it. The same matrix does both."""
    size = hadamard_size(spec.width)
    return hadamard(x.flatten(1), size).view(x.shape) / size if spec.format is Format.INT8 else x


def read_slot(pool: StatePool, spec: PerSequence, slot: Sequence[int]) -> Tensor:
    """Returns a copy of a fixed-size state from a slot, with its parts side by side: [entries, parts * width]."""
    view, indices = pool.parts(spec, slot)
    return view.index_select(0, indices).transpose(0, 1).flatten(1)


def write_slot(pool: StatePool, spec: PerSequence, slot: Sequence[int], values: Tensor) -> None:
    """Stores `values`, [entries, parts * width], as a fixed-size state in a slot."""
    view, indices = pool.parts(spec, slot)
    view.index_copy_(0, indices, values.unflatten(1, (-1, spec.width)).transpose(0, 1).to(view.dtype))


def read_window(pool: StatePool, window: PerWindow, span: Span, x: Tensor, back: int) -> Tensor:
    """Returns the `back` rows before the span and then `x`, all rounded to the window's format.

    Rows before position 0 are zeros.
    """
    stored = read_slot(pool, window, span.slot)
    positions = torch.arange(span.start - back, span.start, device=x.device)
    past = stored[positions % window.entries].masked_fill(positions[:, None] < 0, 0)
    return torch.cat([past, x.to(stored.dtype)]).float()


def update_window(pool: StatePool, window: PerWindow, span: Span, x: Tensor) -> None:
    """Stores the last rows of `x` in the span's window. Each snapshot gets the rows before its own position."""
    before = read_slot(pool, window, span.slot)
    targets = [(snapshot.position, snapshot.blocks) for snapshot in span.saves]
    targets.append((span.end, span.slot))
    for end, slot in targets:
        stored = before.clone()
        positions = torch.arange(max(span.start, end - window.entries), end, device=x.device)
        stored[positions % window.entries] = x[positions - span.start].to(stored.dtype)
        write_slot(pool, window, slot, stored)


def _locate(spec: PerToken, span: Span, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Looks entries up in the span's block table. Returns each one's block, and its index within that page."""
    stored = (indices + spec.lag) // spec.stripes
    return torch.tensor(span.pages, device=indices.device)[stored // spec.entries], stored % spec.entries
