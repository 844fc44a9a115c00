"""What ops know about a step: its spans, their block tables, and the block pool that holds their state."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.core.plan import DEFAULT_STEP_LIMITS, MAX_SNAPSHOTS_PER_SPAN, Span, StepLimits
from headrace.core.state import CACHE_LINE, PerSequence, PerToken, StateLayout
from headrace.ops.memory import DTYPES, reserve

MROPE_AXES = 3  # Multimodal RoPE (M-RoPE) has the axes time, height and width.
# An image's embeddings may be followed by this many columns: each token's offset on each axis, and then how far the
# token advances the position counter.
MROPE_COLUMNS = MROPE_AXES + 1


class StatePool:
    """The memory of the block pool, which holds every KV page and every state slot."""

    def __init__(self, layout: StateLayout, memory: Tensor) -> None:
        self.layout = layout
        self.memory = memory  # This is uint8 [blocks, block_bytes].
        # For each part of a fixed-size state, the index of its block in a slot and its offset there: [parts, 2].
        self.places = {spec: torch.tensor(places, dtype=torch.int32) for spec, places in layout.places.items()}

    @staticmethod
    def zeros(layout: StateLayout, blocks: int, device: torch.device) -> "StatePool":
        size = blocks * layout.block_bytes
        memory = reserve(size) if device.type == "cpu" else torch.zeros(size, dtype=torch.uint8, device=device)
        return StatePool(layout, memory.view(blocks, layout.block_bytes))

    def pages(self, spec: PerToken) -> Tensor:
        """Views every block as a page of one paged cache: uint8 [blocks, parts, entries, bytes of an entry]."""
        raw = self.memory.narrow(1, self.layout.offsets[spec], spec.parts * spec.part_bytes)
        return raw.view(len(raw), spec.parts, spec.entries, -1)

    def parts(self, spec: PerSequence, slot: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns a view of the block pool, and the indices in that view of one slot's parts of a fixed-size state.

        A part may start at any cache line, so the view has an overlapping item for each: [cache lines, entries, width].
        """
        values = self.memory.view(-1).view(DTYPES[spec.format])
        values_per_line = CACHE_LINE // spec.format.bytes
        view = values.unfold(0, spec.entries * spec.width, values_per_line).unflatten(1, (spec.entries, spec.width))
        blocks, offsets = self.places[spec].long().T
        starts = torch.tensor(slot)[blocks] * self.layout.block_bytes + offsets
        return view, (starts // CACHE_LINE).to(self.memory.device)


class StepTables:
    """A step's tokens, spans and block tables, in arrays whose addresses never change.

    A recorded program holds those addresses, and so sees the new contents each time it runs.
    """

    def __init__(
        self, layout: StateLayout, max_tokens: int, hidden: int = 1, limits: StepLimits = DEFAULT_STEP_LIMITS
    ) -> None:
        self.max_tokens = max_tokens  # The length of the longest sequence.
        self.max_rows = limits.max_num_batched_tokens
        self.tokens = torch.zeros(self.max_rows, dtype=torch.int32)
        # A row whose token is negative, such as an image's, takes its embedding from `given`. If the vision tower gives
        # M-RoPE offsets, it takes those from `places`.
        self.given = torch.empty(self.max_rows, hidden)
        self.places = torch.zeros(self.max_rows, MROPE_COLUMNS)
        # In a pipeline, the previous stage's output: [max_rows, width]. It is on the back end's device.
        self.stage_input = torch.empty(0, 0)
        self.span_of = torch.zeros(self.max_rows, dtype=torch.int32)  # The index of each row's span.
        # Each span's header has the fields of `Span` in native/kernels/arguments.h.
        self.spans = torch.zeros(limits.max_num_seqs, 8, dtype=torch.int32)
        # Each span has a fixed region of `blocks`. It holds the span's block table, which is its state slot and then
        # its pages. From `_snapshots_offset` on it holds each snapshot's position and blocks.
        self._snapshots_offset = layout.blocks_for(max_tokens)
        self._words_per_span = self._snapshots_offset + MAX_SNAPSHOTS_PER_SPAN * (1 + layout.snapshot_blocks)
        self.blocks = reserve(4 * limits.max_num_seqs * self._words_per_span, huge=False).view(torch.int32)
        # With cold caches, writing through a memoryview is several times quicker than through NumPy.
        self._views = [table.numpy().reshape(-1).data for table in (self.tokens, self.span_of, self.spans)]
        self._blocks = self.blocks.numpy()
        self._last_written: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {}

    def fill(self, spans: Sequence[Span], pool: StatePool) -> "Batch":
        """Writes a step's spans into the tables, and returns the batch that ops receive."""
        tokens: list[int] = []
        span_of: list[int] = []
        headers: list[int] = []
        for index, span in enumerate(spans):
            table_start = index * self._words_per_span
            snapshots_start = table_start + self._snapshots_offset
            first_row = len(tokens)
            headers += (
                first_row,
                len(span.tokens),
                span.start,
                table_start,
                span.pending,
                span.unsettled,
                len(span.saves),
                snapshots_start,
            )
            tokens += span.tokens
            span_of += [index] * len(span.tokens)
            # Block tables can be long, but they are nearly always the same objects as in the last step, and then they
            # need not be written again.
            slot, pages = self._last_written.get(index, (None, None))
            if slot is not span.slot or pages is not span.pages:
                self._last_written[index] = span.slot, span.pages
                self._write_blocks(table_start, span.slot + span.pages)
            if span.saves:
                words = [word for snapshot in span.saves for word in (snapshot.position, *snapshot.blocks)]
                self._write_blocks(snapshots_start, words)
        for view, values in zip(self._views, (tokens, span_of, headers), strict=True):
            view[: len(values)] = array("i", values)
        return Batch(len(tokens), spans, self, pool)

    def set_input_embeddings(self, row: int, embeddings: Tensor) -> None:
        """Replaces the token embeddings from `row` on with these, such as an image's. Call it after `fill`.

        `embeddings` is [rows, hidden], or [rows, hidden + MROPE_COLUMNS] if it carries M-RoPE offsets.
        """
        rows = slice(row, row + len(embeddings))
        hidden = self.given.shape[1]
        self.tokens[rows].bitwise_not_()  # They become negative, and `token_history` can still tell their ids.
        self.given[rows] = embeddings[:, :hidden]
        if embeddings.shape[1] > hidden:
            self.places[rows] = embeddings[:, hidden:]

    def _write_blocks(self, offset: int, words: Sequence[int]) -> None:
        self._blocks[offset : offset + len(words)] = words


@dataclass(frozen=True)
class Batch:
    """One step, as ops see it. Row i of every activation belongs to the step's i-th token, span after span."""

    rows: int
    spans: Sequence[Span]
    tables: StepTables
    pool: StatePool

    def __iter__(self) -> Iterator[tuple[Span, slice]]:
        """Yields each span with the slice of rows that belong to it."""
        first = 0
        for span in self.spans:
            yield span, slice(first, first + len(span.tokens))
            first += len(span.tokens)


def single_span_batch(layout: StateLayout, tokens: tuple[int, ...], device: torch.device, room: int = 0) -> Batch:
    """Returns a batch with one span that starts a sequence.

    Its new block pool has pages for at least `room` tokens.
    """
    room = max(room, len(tokens))
    blocks = tuple(range(layout.blocks_for(room)))
    span = Span(0, tokens, blocks[: layout.slot_blocks], blocks[layout.slot_blocks :])
    return StepTables(layout, room).fill([span], StatePool.zeros(layout, len(blocks), device))
