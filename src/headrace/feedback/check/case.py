"""One op call, cut loose from its model: its own copy of the arguments, and of the state that it uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.core.plan import SnapshotSave, Span
from headrace.core.state import PerToken
from headrace.feedback.calls import OpCall, with_tensors
from headrace.feedback.check.states import name_of, state_after
from headrace.feedback.dummy_inputs import layout_of
from headrace.ops.batch import MROPE_COLUMNS, Batch, StatePool, StepTables
from headrace.ops.costs import IN_PLACE_ARGUMENTS, activation_arguments
from headrace.ops.matrix import Matrix
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import read_slot, write_slot
from headrace.ops.types import Routing, Selection

Outcome = dict[str, Tensor]  # all that a call returned or changed, as rows


@dataclass(frozen=True)
class OpCase:
    call: OpCall  # on the CPU, and without its batch
    spans: tuple[Span, ...] = ()
    memory: Tensor | None = None  # the blocks of a pool that has only the call's states
    given: dict[int, Tensor] | None = None  # for the rows of pictures: each one's embedding and place

    @staticmethod
    def of(call: OpCall, rows: Sequence[int] | None = None) -> "OpCase":
        """With `rows`, of those alone: any rows of an op that has no batch, and otherwise those of one span."""
        arguments, picked = dict(call.arguments), slice(None) if rows is None else list(rows)
        for name, value in arguments.items():
            if name in activation_arguments(arguments) or isinstance(value, Routing | Selection):
                arguments[name] = with_tensors(value, lambda tensor: tensor[picked].clone())
        if call.op == "experts":
            arguments |= _only_the_chosen(arguments)
        batch: Batch | None = arguments.pop("batch", None)
        spans = [span for span, own in batch or () if rows is None or own.start == rows[0]]
        given = _given(batch, spans) if batch and call.op in ("embed", "place_tokens") else None
        if call.op == "embed":
            tokens = sorted({token for span in spans for token in span.tokens})
            arguments["table"] = arguments["table"][tokens]
            spans = [replace(span, tokens=tuple(map(tokens.index, span.tokens))) for span in spans]
        on_cpu = replace(call, arguments={name: with_tensors(value, Tensor.cpu) for name, value in arguments.items()})
        return OpCase(on_cpu, *_copy_state(call, batch.pool, spans), given) if batch else OpCase(on_cpu)

    def bind(self, ops: Ops, jitter: float = 0.0) -> OpCall:
        """A call that may change its arguments. `jitter` moves each activation by up to that share, at random."""
        arguments = {name: with_tensors(x, lambda t: t.to(ops.device)) for name, x in self.call.arguments.items()}
        random = torch.Generator().manual_seed(0)
        for name, x in activation_arguments(self.call.arguments).items():
            moved = x + x * ((2 * torch.rand(x.shape, generator=random) - 1) * jitter) if jitter else x.clone()
            arguments[name] = moved.to(ops.device)
        for name, matrix in self.call.matrices.items():
            if matrix.is_packed:
                arguments[name] = ops.place(matrix)
        if self.memory is not None:
            layout = layout_of(self.call.states)
            hidden = max((len(row) - MROPE_COLUMNS for row in (self.given or {}).values()), default=1)
            tables = StepTables(layout, max(span.end for span in self.spans) + 64, hidden)
            batch = tables.fill(self.spans, StatePool(layout, self.memory.to(ops.device, copy=True)))
            for row, values in (self.given or {}).items():
                tables.set_input_embeddings(row, values[None])
            copies = {"copies": arguments.pop("copies")} if "copies" in arguments else {}
            arguments |= {"batch": batch} | copies
        return replace(self.call, arguments=arguments)

    def run(self, ops: Ops, jitter: float = 0.0) -> Outcome:
        call = self.bind(ops, jitter)
        return outcome_of(call, call.run(ops))


def outputs_of(call: OpCall, result: Any) -> Outcome:
    """What a call gave for each of its rows."""
    if isinstance(result, Routing):
        # As a weight for every expert, so that the order in which they are listed does not count.
        count = len(call.arguments["router"].bias) + call.arguments["router"].shared
        weights = result.weights.new_zeros(len(result.weights), count)
        listed = result.experts.long().clamp(0, count - 1)
        return {"choice": result.experts.cpu(), "weights": weights.scatter(1, listed, result.weights).cpu()}
    if isinstance(result, Selection):
        lag, batch = call.arguments["pooled"].lag, call.arguments["batch"]
        ends = torch.cat([torch.arange(span.start + 1, span.end + 1) for span in batch.spans]) - lag
        return {"choice": result.pools.cpu() * (ends // result.pool_size > result.pools.shape[1])[:, None]}
    if isinstance(result, list):
        return {"output": torch.tensor(result)[:, None]}
    tensors = result if isinstance(result, tuple) else () if result is None else (result,)
    outputs = dict(zip(("output", "second output"), tensors, strict=False))
    outputs |= (
        {IN_PLACE_ARGUMENTS[call.op]: call.arguments[IN_PLACE_ARGUMENTS[call.op]]}
        if call.op in IN_PLACE_ARGUMENTS
        else {}
    )
    return {name: tensor.cpu() for name, tensor in outputs.items()}


def outcome_of(call: OpCall, result: Any) -> Outcome:
    outcome = outputs_of(call, result)
    if call.op in ("attention", "attend_stripe", "select_pools", "previous_rows"):  # these only read
        return outcome
    for spec in call.states:
        batch: Batch = call.arguments["batch"]
        ends = [replace(span, tokens=(), unsettled=0) if call.op == "settle" else span for span in batch.spans]
        for span in batch.spans if not isinstance(spec, PerToken) else ():
            ends += [Span(save.position, (), save.blocks + span.slot[len(save.blocks) :], ()) for save in span.saves]
        rows = [state for span in ends if (state := state_after(batch.pool, spec, span)) is not None]
        outcome[f"state {name_of(spec)}"] = torch.cat(rows)
    return outcome


def _given(batch: Batch, spans: Sequence[Span]) -> dict[int, Tensor]:
    tables, rows = batch.tables, [row for span, own in batch if span in spans for row in range(own.start, own.stop)]
    shown = ((index, row) for index, row in enumerate(rows) if tables.tokens[row] < 0)
    return {index: torch.cat([tables.given[row], tables.places[row]]) for index, row in shown}


def _only_the_chosen(arguments: dict[str, Any]) -> dict[str, Any]:
    """In their old order, which is the order of the sum."""
    kept, renumbered = arguments["routing"].experts.unique(return_inverse=True)

    def cut(matrix: Matrix) -> Matrix:
        return replace(with_tensors(matrix, lambda x: x[kept]), shape=replace(matrix.shape, groups=len(kept)))

    routing = replace(arguments["routing"], experts=renumbered.int())
    return {"routing": routing, "gate_up": cut(arguments["gate_up"]), "down": cut(arguments["down"])}


def _copy_state(call: OpCall, old: StatePool, spans: Sequence[Span]) -> tuple[tuple[Span, ...], Tensor]:
    layout, numbered, used = layout_of(call.states), [], 0

    def take(count: int) -> tuple[int, ...]:
        nonlocal used
        used += count
        return tuple(range(used - count, used))

    for span in spans:
        saves = tuple(SnapshotSave(save.position, take(layout.snapshot_blocks)) for save in span.saves)
        pages = take(min(len(span.pages), layout.blocks_for(span.end) - layout.slot_blocks))
        numbered.append(replace(span, slot=take(layout.slot_blocks), pages=pages, saves=saves, draws=(), scoring=None))
    new = StatePool(layout, torch.zeros(used, layout.block_bytes, dtype=torch.uint8))
    for before, after in zip(spans, numbered, strict=True):
        for spec in layout.specs:
            if isinstance(spec, PerToken):
                new.pages(spec)[list(after.pages)] = old.pages(spec)[list(before.pages[: len(after.pages)])].cpu()
            else:
                write_slot(new, spec, after.slot, read_slot(old, spec, before.slot).cpu())
    return tuple(numbered), new.memory
