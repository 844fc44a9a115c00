"""How the reference ops read and write pages and windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import Format, PerSequence, PerToken, PerWindow
from headrace.ops.batch import StatePool
from headrace.ops.matrix import rotation_of
from headrace.ops.memory import DTYPES
from headrace.ops.reference.matrices import hadamard, quantize

FP8_LARGEST = 448.0


def read_entries(pool: StatePool, spec: PerToken, span: Span, indices: Tensor) -> Tensor:
    """[*indices.shape, parts, width], in the cache's own basis."""
    pages, within = _locate(spec, span, indices)
    raw = pool.pages(spec)[pages, :, within]
    values = raw[..., : spec.width * spec.format.bytes].view(DTYPES[spec.format]).float()
    return values * raw[..., spec.width :].contiguous().view(torch.float32) if spec.format.bytes == 1 else values


def write_entries(pool: StatePool, spec: PerToken, span: Span, first: int, entries: Tensor) -> None:
    """`entries` is [count, parts * width]. An 8-bit entry has its own scale, and an INT8 one is stored rotated."""
    kept = slice((spec.first_kept - first) % spec.stripes, None, spec.stripes)
    indices, entries = torch.arange(first, first + len(entries), device=entries.device)[kept], entries[kept]
    values = entries.reshape(-1, spec.width)
    scales: list[Tensor] = []
    if spec.format is Format.INT8:
        values, *scales = quantize(values)
    elif spec.format is Format.FP8:
        peak = values.abs().amax(1, keepdim=True).clamp(min=1e-30)
        largest = torch.full_like(peak, FP8_LARGEST)
        values, scales = values * (largest / peak), [peak / largest]
    raw = torch.cat([piece.contiguous().view(torch.uint8) for piece in (values.to(DTYPES[spec.format]), *scales)], 1)
    pages, within = _locate(spec, span, indices)
    pool.pages(spec)[pages, :, within] = raw.view(len(entries), spec.parts, raw.shape[1])


def change_basis(x: Tensor, spec: PerToken) -> Tensor:
    """Takes queries into a cache's basis, or outputs out of it: the same matrix does both."""
    block = rotation_of(spec.width)
    return hadamard(x.flatten(1), block).view(x.shape) / block if spec.format is Format.INT8 else x


def read_slot(pool: StatePool, spec: PerSequence, slot: Sequence[int]) -> Tensor:
    """A copy, with the parts side by side: [entries, parts * width]."""
    candidates, places = pool.parts(spec, slot)
    return candidates.index_select(0, places).transpose(0, 1).flatten(1)


def write_slot(pool: StatePool, spec: PerSequence, slot: Sequence[int], values: Tensor) -> None:
    candidates, places = pool.parts(spec, slot)
    candidates.index_copy_(0, places, values.unflatten(1, (-1, spec.width)).transpose(0, 1).to(candidates.dtype))


def recent_rows(pool: StatePool, window: PerWindow, span: Span, x: Tensor, back: int) -> Tensor:
    """The `back` rows before the span (zero before position 0) and then `x`, all as the window stores them."""
    ring, positions = read_slot(pool, window, span.slot), torch.arange(span.start - back, span.start, device=x.device)
    past = ring[positions % window.entries].masked_fill(positions[:, None] < 0, 0)
    return torch.cat([past, x.to(ring.dtype)]).float()


def remember_rows(pool: StatePool, window: PerWindow, span: Span, x: Tensor) -> None:
    before = read_slot(pool, window, span.slot)
    for end, slot in (*((save.position, save.blocks) for save in span.saves), (span.end, span.slot)):
        ring, positions = before.clone(), torch.arange(max(span.start, end - window.entries), end, device=x.device)
        ring[positions % window.entries] = x[positions - span.start].to(ring.dtype)
        write_slot(pool, window, slot, ring)


def _locate(spec: PerToken, span: Span, indices: Tensor) -> tuple[Tensor, Tensor]:
    stored = (indices + spec.lag) // spec.stripes
    return torch.tensor(span.pages, device=indices.device)[stored // spec.entries], stored % spec.entries
