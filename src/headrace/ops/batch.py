"""What ops know about a step: its spans, and the pool that holds their state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.core.plan import MAX_SEQUENCES, MAX_STEP_TOKENS, Span
from headrace.core.state import PerSequence, PerToken, StateLayout, part_bytes
from headrace.ops.memory import DTYPES, reserve


class StatePool:
    """The blocks behind every page and slot."""

    def __init__(self, layout: StateLayout, blocks: int, device: torch.device) -> None:
        self.layout = layout
        size = blocks * layout.block_bytes
        memory = reserve(size) if device.type == "cpu" else torch.zeros(size, dtype=torch.uint8, device=device)
        self.memory = memory.view(blocks, layout.block_bytes)
        self.places = {spec: torch.tensor(places, dtype=torch.int32) for spec, places in layout.places.items()}

    def pages(self, spec: PerToken) -> Tensor:
        """A view of every block as a page of this state: [blocks, parts, entries, width]."""
        raw = self.memory.narrow(1, self.layout.offsets[spec], spec.parts * part_bytes(spec))
        return raw.view(DTYPES[spec.format]).view(-1, spec.parts, spec.entries, spec.width)

    def parts(self, spec: PerSequence, slot: Sequence[int]) -> list[Tensor]:
        """Views of one slot's parts of this state: [entries, width] each."""
        raw = (self.memory[slot[block]].narrow(0, at, part_bytes(spec)) for block, at in self.layout.places[spec])
        return [part.view(DTYPES[spec.format]).view(spec.entries, spec.width) for part in raw]


class StepTables:
    """A step's spans as arrays at fixed addresses, which a recorded program reads anew each time it runs."""

    def __init__(self, most_blocks: int) -> None:
        self.most_blocks = most_blocks  # of one sequence
        self.tokens = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int32)
        self.span_of = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int32)
        self.spans = torch.zeros(MAX_SEQUENCES, 4, dtype=torch.int32)  # first row, rows, start, index into blocks
        self.blocks = torch.empty(MAX_SEQUENCES * most_blocks, dtype=torch.int32)
        self._arrays = [table.numpy() for table in (self.tokens, self.span_of, self.spans, self.blocks)]

    def fill(self, spans: Sequence[Span], pool: StatePool) -> "Batch":
        tokens: list[int] = []
        span_of: list[int] = []
        headers = []
        blocks: list[int] = []
        for index, span in enumerate(spans):
            headers.append((len(tokens), len(span.tokens), span.start, len(blocks)))
            tokens += span.tokens
            span_of += [index] * len(span.tokens)
            blocks += span.slot
            blocks += span.pages
        contents: list[list[Any]] = [tokens, span_of, headers, blocks]
        for array, values in zip(self._arrays, contents, strict=True):
            array[: len(values)] = np.array(values, dtype=np.int32)
        return Batch(len(tokens), spans, self, pool)


@dataclass(frozen=True)
class Batch:
    """Row i of every activation belongs to the step's token i. Spans follow one another."""

    rows: int
    spans: Sequence[Span]
    tables: StepTables
    pool: StatePool

    def __iter__(self) -> Iterator[tuple[Span, slice]]:
        """Each span with its rows."""
        first = 0
        for span in self.spans:
            yield span, slice(first, first + len(span.tokens))
            first += len(span.tokens)
