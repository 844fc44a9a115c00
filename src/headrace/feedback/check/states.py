"""A sequence's state as plain rows, wherever its blocks are and whatever waits in its rings."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import MAX_UNCOMMITTED_TOKENS, PerToken, PerWindow, ReplayBuffer, StateSpec
from headrace.ops.batch import StatePool
from headrace.ops.reference.recurrent import replay_state
from headrace.ops.reference.state_access import read_entries, read_slot


def state_after(pool: StatePool, spec: StateSpec, span: Span) -> Tensor | None:
    """A row for each entry, recent token or head. None for a recurrent state, which is read through its ring."""
    device = pool.memory.device
    if isinstance(spec, PerToken):
        entries = torch.arange((span.end - spec.lag) // spec.tokens_per_entry, device=device)
        return read_entries(pool, spec, span, entries).flatten(1).cpu()
    if isinstance(spec, PerWindow):
        # Older entries may hold rejected drafts, and no layer reads them.
        positions = torch.arange(max(0, span.end - spec.entries + MAX_UNCOMMITTED_TOKENS), span.end, device=device)
        return read_slot(pool, spec, span.slot)[positions % spec.entries].float().cpu()
    if isinstance(spec, ReplayBuffer):
        return replay_state(pool, spec, replace(span, start=span.end, pending=span.unsettled)).flatten(1).cpu()
    return None


def all_states_after(pool: StatePool, span: Span) -> dict[str, Tensor]:
    states = {name_of(spec): state_after(pool, spec, span) for spec in pool.layout.specs}
    return {name: rows for name, rows in states.items() if rows is not None}


def name_of(spec: StateSpec) -> str:
    return spec.state.name if isinstance(spec, ReplayBuffer) else spec.name
