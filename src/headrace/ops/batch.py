"""What ops know about a step: its spans, and the pool that holds their state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headrace.core.plan import MAX_SAVES, MAX_SEQUENCES, MAX_STEP_TOKENS, Span
from headrace.core.state import CACHE_LINE, PerSequence, PerToken, StateLayout
from headrace.ops.memory import DTYPES, reserve

AXES = 3  # time, height and width
# What may follow a picture's embeddings: each token's offset in each axis, and how far it moves the count of places.
PLACE_COLUMNS = AXES + 1


class StatePool:
    """The blocks behind every page and slot."""

    def __init__(self, layout: StateLayout, memory: Tensor) -> None:
        self.layout, self.memory = layout, memory  # bytes: [blocks, a block's]
        self.places = {spec: torch.tensor(places, dtype=torch.int32) for spec, places in layout.places.items()}

    @staticmethod
    def zeros(layout: StateLayout, blocks: int, device: torch.device) -> "StatePool":
        size = blocks * layout.block_bytes
        memory = reserve(size) if device.type == "cpu" else torch.zeros(size, dtype=torch.uint8, device=device)
        return StatePool(layout, memory.view(blocks, layout.block_bytes))

    def pages(self, spec: PerToken) -> Tensor:
        """A view of every block as a page of this state: [blocks, parts, entries, an entry's bytes]."""
        raw = self.memory.narrow(1, self.layout.offsets[spec], spec.parts * spec.part_bytes)
        return raw.view(len(raw), spec.parts, spec.entries, -1)

    def parts(self, spec: PerSequence, slot: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A view of every cache line as the start of a part, [lines, entries, width], and the lines of a slot's."""
        values, line = self.memory.view(-1).view(DTYPES[spec.format]), CACHE_LINE // spec.format.bytes
        candidates = values.unfold(0, spec.entries * spec.width, line).unflatten(1, (spec.entries, spec.width))
        blocks, offsets = self.places[spec].long().T
        starts = torch.tensor(slot)[blocks] * self.layout.block_bytes + offsets
        return candidates, (starts // CACHE_LINE).to(self.memory.device)


class StepTables:
    """A step's spans as arrays at fixed addresses, which a recorded program reads anew each time it runs."""

    def __init__(self, layout: StateLayout, max_tokens: int, hidden: int = 1) -> None:
        self.max_tokens = max_tokens
        self.tokens = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int32)
        self.given = torch.empty(MAX_STEP_TOKENS, hidden)  # the embeddings of the rows whose token is negative
        self.places = torch.zeros(MAX_STEP_TOKENS, PLACE_COLUMNS)  # likewise, where their tower gives any
        self.span_of = torch.zeros(MAX_STEP_TOKENS, dtype=torch.int32)
        self.spans = torch.zeros(MAX_SEQUENCES, 8, dtype=torch.int32)  # `Span` in native/kernels/arguments.h
        # Each span has its own stretch of `blocks`: its slot, its pages, and at the end its saves.
        self._saves_at = layout.blocks_for(max_tokens)
        self._stretch = self._saves_at + MAX_SAVES * (1 + layout.checkpoint_blocks)
        self.blocks = reserve(4 * MAX_SEQUENCES * self._stretch, huge=False).view(torch.int32)
        self._arrays = [table.numpy() for table in (self.tokens, self.span_of, self.spans)]
        self._blocks = self.blocks.numpy()
        self._listed: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {}

    def fill(self, spans: Sequence[Span], pool: StatePool) -> "Batch":
        tokens: list[int] = []
        span_of: list[int] = []
        headers = []
        for index, span in enumerate(spans):
            table, saves = index * self._stretch, index * self._stretch + self._saves_at
            headers.append(
                (len(tokens), len(span.tokens), span.start, table, span.pending, span.unsettled, len(span.saves), saves)
            )
            tokens += span.tokens
            span_of += [index] * len(span.tokens)
            # From step to step, a span's lists are nearly always the very same objects, and they can be long.
            slot, pages = self._listed.get(index, (None, None))
            if slot is not span.slot or pages is not span.pages:
                self._listed[index] = span.slot, span.pages
                self._list(table, span.slot + span.pages)
            if span.saves:
                self._list(saves, [word for save in span.saves for word in (save.position, *save.blocks)])
        contents: list[list[Any]] = [tokens, span_of, headers]
        for array, values in zip(self._arrays, contents, strict=True):
            array[: len(values)] = values
        return Batch(len(tokens), spans, self, pool)

    def give(self, row: int, embeddings: Tensor) -> None:
        """After `fill`: these take the place of the tokens' own, from this row on."""
        rows, hidden = slice(row, row + len(embeddings)), self.given.shape[1]
        self.tokens[rows], self.given[rows] = -1, embeddings[:, :hidden]
        if embeddings.shape[1] > hidden:
            self.places[rows] = embeddings[:, hidden:]

    def _list(self, at: int, words: Sequence[int]) -> None:
        self._blocks[at : at + len(words)] = words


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


def one_span(layout: StateLayout, tokens: tuple[int, ...], device: torch.device, room: int = 0) -> Batch:
    """The start of a sequence as a step of its own, in a pool of its own with pages for `room` tokens or more."""
    room = max(room, len(tokens))
    blocks = tuple(range(layout.blocks_for(room)))
    span = Span(0, tokens, blocks[: layout.slot_blocks], blocks[layout.slot_blocks :])
    return StepTables(layout, room).fill([span], StatePool.zeros(layout, len(blocks), device))
