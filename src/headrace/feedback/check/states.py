"""Reads a sequence's KV cache and recurrent state out of the block pool as plain tensors, so that runs compare."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.core.plan import Span
from headrace.core.state import PerToken, PerWindow, ReplayBuffer, StateSpec
from headrace.ops.batch import StatePool
from headrace.ops.reference.recurrent import replay_state
from headrace.ops.reference.state_access import read_entries, read_slot


def state_after(pool: StatePool, spec: StateSpec, span: Span) -> Tensor | None:
    """Returns one state of a sequence after `span` has run, as [rows, width] on the CPU.

    A KV cache has a row for each entry, and a window one for each recent token. A replay buffer gives its recurrent
    state with the uncommitted updates applied, with a row for each head. So the recurrent state's own spec gives None.
    """
    device = pool.memory.device
    if isinstance(spec, PerToken):
        entries = torch.arange((span.end - spec.lag) // spec.tokens_per_entry, device=device)
        return read_entries(pool, spec, span, entries).flatten(1).cpu()
    if isinstance(spec, PerWindow):
        # The window's other entries may hold rejected draft tokens, and no layer reads them.
        first_position = max(0, span.end - spec.lookback)
        positions = torch.arange(first_position, span.end, device=device)
        return read_slot(pool, spec, span.slot)[positions % spec.entries].float().cpu()
    if isinstance(spec, ReplayBuffer):
        next_span = replace(span, start=span.end, pending=span.unsettled)
        return replay_state(pool, spec, next_span).flatten(1).cpu()
    return None


def all_states_after(pool: StatePool, span: Span) -> dict[str, Tensor]:
    """Returns every state of a sequence after `span` has run, by name and in layer order."""
    states = {state_name(spec): state_after(pool, spec, span) for spec in pool.layout.specs}
    return {name: rows for name, rows in states.items() if rows is not None}


def state_name(spec: StateSpec) -> str:
    """Returns the name for reports. A replay buffer goes by the name of its recurrent state."""
    return spec.state.name if isinstance(spec, ReplayBuffer) else spec.name
