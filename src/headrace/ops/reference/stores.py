"""How the reference ops read and write pages and windows."""

import torch
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import PerToken, PerWindow
from headrace.ops.batch import StatePool
from headrace.ops.memory import DTYPES


def read_entries(pool: StatePool, spec: PerToken, span: Span, indices: Tensor) -> Tensor:
    """[*indices.shape, parts, width]."""
    pages = torch.tensor(span.pages, device=indices.device)[indices // spec.entries]
    return pool.pages(spec)[pages, :, indices % spec.entries].float()


def write_entries(pool: StatePool, spec: PerToken, span: Span, first: int, entries: Tensor) -> None:
    """`entries` is [count, parts * width]."""
    indices = torch.arange(first, first + len(entries), device=entries.device)
    pages = torch.tensor(span.pages, device=entries.device)[indices // spec.entries]
    stored = entries.unflatten(1, (spec.parts, spec.width)).to(DTYPES[spec.format])
    pool.pages(spec)[pages, :, indices % spec.entries] = stored


def slide_window(pool: StatePool, window: PerWindow, span: Span, x: Tensor, back: int) -> Tensor:
    """The `back` rows before the span (zero before position 0) and then its own, all as the window stores them."""
    parts = pool.parts(window, span.slot)
    ring = torch.cat(parts, 1)
    positions = torch.arange(span.start - back, span.end, device=x.device)
    past = ring[positions[:back] % window.entries].masked_fill(positions[:back, None] < 0, 0)
    kept = min(len(x), window.entries)
    ring[positions[-kept:] % window.entries] = x[-kept:].to(ring.dtype)
    for part, columns in zip(parts, ring.split(window.width, 1), strict=True):
        part.copy_(columns)
    return torch.cat([past, x.to(ring.dtype)]).float()
