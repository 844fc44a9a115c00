"""What layers remember between steps, and where each piece lives.

All state shares one pool of equal blocks. A page is one block: every layer's entries for PAGE_TOKENS tokens.
A slot is a list of blocks: everything of fixed size that one sequence needs. So any free block can become
either, and neither kind idles while the other starves.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Literal

from headrace.core.sizes import ceil_div, round_up

PAGE_TOKENS = 64
CACHE_LINE = 64
# Tokens that a step may advance a slot by and then take back. Every window is longer by this many.
MAX_UNCOMMITTED_TOKENS = 5
REPLAY_BUFFER_TOKENS = 6

RankGroupName = Literal["tensor", "context", "all"]  # a group of ranks
BlockKind = Literal["page", "state"]  # of a snapshot's pieces; the second is a checkpoint


class Format(IntEnum):
    """A number format. The values are those of `Format` in native/kernels/formats.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    FP8 = 3
    INT4 = 4  # only for weights

    @property
    def bytes(self) -> int:
        """Of the units that it is stored in."""
        return (4, 2, 1, 1, 1)[self]

    @property
    def for_windows(self) -> "Format":
        """Beside pages in this format. Windows are small, and too close to the output to be worth 8 bits."""
        return self if self is Format.FLOAT32 else Format.BFLOAT16


@dataclass(frozen=True)
class KVOwners:
    """The ranks of a group that keep a paged state: `stripes` of them, from `first` on, take its entries in turn."""

    among: RankGroupName
    this: int  # this rank, in that group
    first: int
    stripes: int = 1
    heads: int = 0  # that read it, if they are spread over a tensor group
    borrows: bool = False  # whether the other ranks have room to borrow it

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.stripes)

    @property
    def has_this(self) -> bool:
        return self.this in self.ranks


@dataclass(frozen=True)
class PerToken:
    """State that grows: an entry of [parts, width] for every `tokens_per_entry` tokens. Written once.

    With a `lag` of 1, it describes a sequence that starts at position 1, and entry i is stored as entry i + 1. So a
    page always depends on the tokens up to its own end and on no later one, which is what lets it be shared.
    """

    name: str
    parts: int
    width: int
    format: Format
    tokens_per_entry: int = 1
    lag: int = 0
    _: KW_ONLY
    first_part: int = 0  # among the whole model's
    keepers: KVOwners | None = None  # None is this rank

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def stripes(self) -> int:
        return self.keepers.stripes if self.keepers else 1

    @property
    def stripe(self) -> int:
        """Of the entries as they are stored, this rank has every `stripes`-th from this one on."""
        return (self.keepers.this - self.keepers.first) % self.stripes if self.keepers else 0

    @property
    def first_kept(self) -> int:
        return (self.stripe - self.lag) % self.stripes

    @property
    def entries(self) -> int:
        """That this rank has in a page."""
        return PAGE_TOKENS // self.tokens_per_entry // self.stripes

    @property
    def part_bytes(self) -> int:
        """In a page. An 8-bit entry ends in its float32 scale."""
        return self.entries * (self.width * self.format.bytes + (4 if self.format.bytes == 1 else 0))


@dataclass(frozen=True)
class PerSequence:
    """State of a fixed size, [parts, entries, width]. It reads as zero at position 0, whatever its blocks held."""

    name: str
    parts: int
    entries: int
    width: int
    format: Format
    _: KW_ONLY
    # The whole model's parts form equal sections. Of each, this rank has those from `first_part` on.
    sections: int = 1
    first_part: int = 0

    @property
    def part_bytes(self) -> int:
        return self.entries * self.width * self.format.bytes


@dataclass(frozen=True)
class PerWindow(PerSequence):
    """The last `entries` tokens' rows, each at its position modulo `entries`."""


@dataclass(frozen=True)
class ReplayBuffer(PerSequence):
    """The updates of the last few tokens, which wait to be settled into `state`. No checkpoint holds a ring."""

    state: PerSequence


StateSpec = PerToken | PerSequence
ByteRange = tuple[int, int, int]  # bytes within a list of blocks: the block's index in it, an offset and a size


class StateLayout:
    """Places a model's state in blocks. No part straddles two, so a kernel sees each as plain memory.

    A slot's first `checkpoint_blocks` blocks are what a checkpoint keeps; the rest hold its rings.
    """

    def __init__(self, specs: Iterable[StateSpec], block_bytes: int = 0, snapshot_blocks: int = 0) -> None:
        """The sizes are the least to take."""
        self.specs = list(specs)
        paged = [spec for spec in self.specs if isinstance(spec, PerToken)]
        own = [spec for spec in paged if not spec.keepers or spec.keepers.has_this]
        borrowed = [spec for spec in paged if spec.keepers and spec.keepers.borrows and not spec.keepers.has_this]
        # Borrowed states of one kind take turns in one place.
        kinds = [[spec for spec in borrowed if spec.kind == kind] for kind in dict.fromkeys(s.kind for s in borrowed)]
        offsets: dict[PerToken, int] = {}
        self.page_bytes = 0
        for sharing in [*([spec] for spec in own), *kinds]:
            offsets |= dict.fromkeys(sharing, self.page_bytes)
            self.page_bytes += max(round_up(spec.parts * spec.part_bytes, CACHE_LINE) for spec in sharing)
        self.offsets = {spec: offsets[spec] for spec in paged if spec in offsets}  # in a page

        fixed = [spec for spec in self.specs if isinstance(spec, PerSequence)]
        self.rings = [spec for spec in fixed if isinstance(spec, ReplayBuffer)]
        kept = [spec for spec in fixed if not isinstance(spec, ReplayBuffer)]
        self.block_bytes = max(block_bytes, self.page_bytes, *(round_up(spec.part_bytes, CACHE_LINE) for spec in fixed))
        self.places: dict[PerSequence, list[tuple[int, int]]] = {}  # for each part: block of the slot, offset in it
        self.snapshot_blocks = max(snapshot_blocks, self._place(kept, 0))
        self.slot_blocks = self._place(self.rings, self.snapshot_blocks)

        # A snapshot's bytes: state after state as declared, part after part, however they were placed.
        self.stored: dict[BlockKind, Sequence[StateSpec]] = {"page": own, "state": kept}
        self.runs: dict[BlockKind, list[ByteRange]] = {
            "page": [(0, offsets[spec], spec.parts * spec.part_bytes) for spec in own],
            "state": [(*place, spec.part_bytes) for spec in kept for place in self.places[spec]],
        }

    @staticmethod
    def in_step(ranks: Sequence["StateLayout"]) -> list["StateLayout"]:
        """The same states, in blocks and slots of one size, so that one allocator serves every rank's pool."""
        size = max(layout.block_bytes for layout in ranks)
        checkpoint = max(StateLayout(layout.specs, size).snapshot_blocks for layout in ranks)
        layouts = [StateLayout(layout.specs, size, checkpoint) for layout in ranks]
        for layout in layouts:
            layout.slot_blocks = max(other.slot_blocks for other in layouts)
        return layouts

    def serialized_bytes(self, kind: BlockKind) -> int:
        return sum(spec.parts * spec.part_bytes for spec in self.stored[kind])

    def blocks_for(self, tokens: int) -> int:
        """What one sequence of this length holds."""
        return self.slot_blocks + ceil_div(tokens, PAGE_TOKENS)

    def tokens_in(self, blocks: int) -> int:
        """The longest single sequence that this many blocks hold."""
        return max(0, blocks - self.slot_blocks) * PAGE_TOKENS

    def _place(self, specs: Iterable[PerSequence], first_block: int) -> int:
        """Large parts go first, so that small ones fill the end of each block. Returns the next unused block."""
        used: list[int] = []
        for spec in sorted(specs, key=lambda spec: -spec.part_bytes):
            self.places[spec], block, size = [], 0, round_up(spec.part_bytes, CACHE_LINE)
            for _ in range(spec.parts):
                while block < len(used) and used[block] + size > self.block_bytes:
                    block += 1
                if block == len(used):
                    used.append(0)
                self.places[spec].append((first_block + block, used[block]))
                used[block] += size
        return first_block + len(used)
