"""An op call that can run without its model, because it has its own copy of its arguments and of the state it uses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from headrace.core.plan import SnapshotSave, Span
from headrace.core.state import PAGE_TOKENS, Format, PerToken
from headrace.feedback.calls import OpCall, map_tensors
from headrace.feedback.check.states import state_after, state_name
from headrace.feedback.dummy_inputs import layout_of
from headrace.feedback.gguf_matrices import copy_groups, copy_table_rows
from headrace.ops.batch import MROPE_COLUMNS, Batch, StatePool, StepTables
from headrace.ops.costs import IN_PLACE_ARGUMENTS, activation_arguments
from headrace.ops.matrix import Matrix, load_experts
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import read_slot, write_slot
from headrace.ops.types import Routing, Selection

# Everything that a call returned or changed. Each part has a name, such as "output", and is [rows, width] on the CPU.
OpOutputs = dict[str, Tensor]

_READ_ONLY_OPS = ("attention", "attend_stripe", "select_pools", "previous_rows")  # These leave their state unchanged.


@dataclass(frozen=True)
class OpCase:
    """A self-contained test case for one op. Reproducer files store these fields by name."""

    call: OpCall  # Its tensors are on the CPU, and it has no `batch` argument: `bind` makes one from the other fields.
    spans: tuple[Span, ...] = ()
    memory: Tensor | None = None  # The blocks of a small pool that holds only the states that the call uses.
    given: dict[int, Tensor] | None = None  # For each row that is an image token, its embedding and M-RoPE offsets.

    @staticmethod
    def of(call: OpCall, rows: Sequence[int] | None = None) -> "OpCase":
        """Copies a call that has not run yet.

        With `rows`, the case has only those rows. For an op that takes a batch, they must be the rows of one span.
        """
        arguments = dict(call.arguments)
        row_index = slice(None) if rows is None else list(rows)
        for name, value in call.arguments.items():
            if name in activation_arguments(call.arguments) or isinstance(value, Routing | Selection):
                arguments[name] = map_tensors(value, lambda tensor: tensor[row_index].clone())
        if call.op == "experts":
            arguments |= _keep_routed_experts(arguments)

        batch: Batch | None = arguments.pop("batch", None)
        if batch is None:
            return OpCase(_on_cpu(call, arguments))
        spans = [span for span, span_rows in batch if rows is None or span_rows.start == rows[0]]
        image_rows = _image_rows(batch, spans) if call.op in ("embed", "place_tokens") else None
        if call.op == "embed":
            # The case keeps only the rows of the embedding table that it uses, and renumbers its tokens to match.
            tokens = sorted({token for span in spans for token in span.tokens})
            table = arguments["table"]
            arguments["table"] = copy_table_rows(table, tokens) if isinstance(table, Matrix) else table[tokens]
            spans = [replace(span, tokens=tuple(map(tokens.index, span.tokens))) for span in spans]
        copied_spans, memory = _copy_state(call, batch.pool, spans)
        return OpCase(_on_cpu(call, arguments), copied_spans, memory, image_rows)

    def bind(self, ops: Ops, jitter: float = 0.0) -> OpCall:
        """Returns a call that is ready to run on `ops`, with fresh copies of everything that an op may change.

        `jitter` moves each value of the activations at random, by up to that fraction of itself.
        """
        arguments = {
            name: map_tensors(value, lambda tensor: tensor.to(ops.device))
            for name, value in self.call.arguments.items()
        }
        generator = torch.Generator().manual_seed(0)
        for name, x in activation_arguments(self.call.arguments).items():
            if jitter:
                noise = (2 * torch.rand(x.shape, generator=generator) - 1) * jitter
                arguments[name] = (x + x * noise).to(ops.device)
            else:
                arguments[name] = x.clone().to(ops.device)
        for name, value in self.call.arguments.items():
            if isinstance(value, Matrix) and (value.is_packed or value.shape.storage is Format.GGUF):
                arguments[name] = ops.place(value)
        if self.memory is not None:
            arguments["batch"] = self._make_batch(self.memory.to(ops.device, copy=True))
            if "copies" in arguments:
                # Arguments are passed by position, and `embed` takes this one after the batch.
                arguments["copies"] = arguments.pop("copies")
        return replace(self.call, arguments=arguments)

    def run(self, ops: Ops, jitter: float = 0.0) -> OpOutputs:
        call = self.bind(ops, jitter)
        return outputs_and_state(call, call.run(ops))

    def _make_batch(self, memory: Tensor) -> Batch:
        layout = layout_of(self.call.states)
        image_rows = self.given or {}
        hidden_size = max((len(values) - MROPE_COLUMNS for values in image_rows.values()), default=1)
        tables = StepTables(layout, max(span.end for span in self.spans) + PAGE_TOKENS, hidden_size)
        batch = tables.fill(self.spans, StatePool(layout, memory))
        for row, values in image_rows.items():
            tables.set_input_embeddings(row, values[None])
        return batch


def row_outputs(call: OpCall, result: Any) -> OpOutputs:
    """Returns what a call computed for each of its rows, in a form in which two right answers are equal."""
    if isinstance(result, Routing):
        # The weights are spread over all experts, [rows, experts], so that the order of the chosen ones does not count.
        router = call.arguments["router"]
        num_experts = len(router.bias) + router.shared
        chosen = result.experts.long().clamp(0, num_experts - 1)
        weights = result.weights.new_zeros(len(result.weights), num_experts).scatter(1, chosen, result.weights)
        return {"choice": result.experts.cpu(), "weights": weights.cpu()}
    if isinstance(result, Selection):
        # A row whose whole context fits in the indexer's budget attends to everything, so its selection is ignored.
        spans = call.arguments["batch"].spans
        context_lengths = torch.cat([torch.arange(span.start + 1, span.end + 1) for span in spans])
        num_candidates = (context_lengths - call.arguments["pooled"].lag) // result.pool_size
        is_sparse = num_candidates > result.pools.shape[1]
        return {"choice": result.pools.cpu().masked_fill(~is_sparse[:, None], 0)}
    if isinstance(result, list):  # The sampler returns a list of tokens.
        return {"output": torch.tensor(result)[:, None]}

    outputs = {}
    if isinstance(result, tuple):
        outputs = dict(zip(("output", "second output"), result, strict=False))
    elif result is not None:
        outputs = {"output": result}
    if call.op in IN_PLACE_ARGUMENTS:
        outputs[IN_PLACE_ARGUMENTS[call.op]] = call.arguments[IN_PLACE_ARGUMENTS[call.op]]
    return {name: tensor.cpu() for name, tensor in outputs.items()}


def outputs_and_state(call: OpCall, result: Any) -> OpOutputs:
    """Returns the outputs of a call that has just run, and the KV cache, state and snapshots that it wrote."""
    outputs = row_outputs(call, result)
    if call.op in _READ_ONLY_OPS:
        return outputs
    for spec in call.states:
        batch: Batch = call.arguments["batch"]
        spans = list(batch.spans)
        if call.op == "settle":  # This op commits earlier tokens, and consumes none of the span's own.
            spans = [replace(span, tokens=(), unsettled=0) for span in spans]
        if not isinstance(spec, PerToken):
            # A snapshot is read as an empty span whose state slot begins with the snapshot's blocks.
            for span in batch.spans:
                for save in span.saves:
                    spans.append(Span(save.position, (), save.blocks + span.slot[len(save.blocks) :], ()))
        states = [state_after(batch.pool, spec, span) for span in spans]
        outputs[f"state {state_name(spec)}"] = torch.cat([state for state in states if state is not None])
    return outputs


def _on_cpu(call: OpCall, arguments: dict[str, Any]) -> OpCall:
    return replace(call, arguments={name: map_tensors(value, Tensor.cpu) for name, value in arguments.items()})


def _image_rows(batch: Batch, spans: Sequence[Span]) -> dict[int, Tensor]:
    """Returns the embedding and M-RoPE offsets of each image token of these spans, by its row among their rows."""
    tables = batch.tables
    rows = [row for span, span_rows in batch if span in spans for row in range(span_rows.start, span_rows.stop)]
    return {
        index: torch.cat([tables.given[row], tables.places[row]])
        for index, row in enumerate(rows)
        if tables.tokens[row] < 0
    }


def _keep_routed_experts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns arguments for `experts` without the experts that no row uses.

    The others keep their order, because it is the order in which their outputs are summed.
    """
    used_experts, renumbered = arguments["routing"].experts.unique(return_inverse=True)

    def keep_used(matrix: Matrix) -> Matrix:
        if matrix.shape.storage is Format.GGUF:
            return copy_groups(matrix, used_experts.tolist())
        smaller = map_tensors(matrix, lambda tensor: tensor[used_experts])
        return replace(smaller, shape=replace(matrix.shape, groups=len(used_experts)))

    if arguments["gate_up"].stream:
        gate_up, down = load_experts(arguments["gate_up"], arguments["down"], used_experts.tolist())
    else:
        gate_up = keep_used(arguments["gate_up"])
        down = keep_used(arguments["down"])
    routing = replace(arguments["routing"], experts=renumbered.int(), predicted=None)
    return {"routing": routing, "gate_up": gate_up, "down": down}


def _copy_state(call: OpCall, pool: StatePool, spans: Sequence[Span]) -> tuple[tuple[Span, ...], Tensor]:
    """Copies the call's states of these spans into a new pool. Returns the renumbered spans and the pool's memory."""
    layout = layout_of(call.states)
    block_numbers = count()

    def allocate(num_blocks: int) -> tuple[int, ...]:
        return tuple(islice(block_numbers, num_blocks))

    new_spans = []
    for span in spans:
        saves = tuple(SnapshotSave(save.position, allocate(layout.snapshot_blocks)) for save in span.saves)
        pages = allocate(min(len(span.pages), layout.blocks_for(span.end) - layout.slot_blocks))
        slot = allocate(layout.slot_blocks)
        new_spans.append(replace(span, slot=slot, pages=pages, saves=saves, draws=(), scoring=None))
    num_blocks = next(block_numbers)

    new_pool = StatePool(layout, torch.zeros(num_blocks, layout.block_bytes, dtype=torch.uint8))
    for span, new_span in zip(spans, new_spans, strict=True):
        for spec in layout.specs:
            if isinstance(spec, PerToken):
                used_pages = list(span.pages[: len(new_span.pages)])
                new_pool.pages(spec)[list(new_span.pages)] = pool.pages(spec)[used_pages].cpu()
            else:
                write_slot(new_pool, spec, new_span.slot, read_slot(pool, spec, span.slot).cpu())
    return tuple(new_spans), new_pool.memory
