"""The specs of a model's KV cache and recurrent state, and their layout in the block pool.

All state shares one pool of equal blocks. A page is one block, and holds every layer's KV entries for PAGE_TOKENS
tokens. A state slot is a list of blocks, and holds everything of fixed size that one sequence needs. Any free block can
become either, so memory is never idle in one use while the other runs short.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Literal

from headrace.core.sizes import ceil_div, round_up

PAGE_TOKENS = 64
CACHE_LINE = 64
# A step may run this many draft tokens and then roll them back. Every window has this many extra entries for them.
MAX_UNCOMMITTED_TOKENS = 5
REPLAY_BUFFER_TOKENS = 6

RankGroupName = Literal["tensor", "context", "all"]
BlockKind = Literal["page", "state"]  # A KV page, or a snapshot of the recurrent state.


class Format(IntEnum):
    """A number format. The values are those of `Format` in native/kernels/formats.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    FP8 = 3
    INT4 = 4  # Only weights use this.
    GGUF = 5  # Only weights use this. They are in any of a GGUF file's types, as ops/gguf_matrix.py describes.

    @property
    def bytes(self) -> int:
        """The bytes of one storage unit. An INT4 unit holds two values."""
        return (4, 2, 1, 1, 1, 1)[self]

    @property
    def for_windows(self) -> "Format":
        """The format of windows beside pages in this format. They are too small to be worth the error of 8 bits."""
        return self if self is Format.FLOAT32 else Format.BFLOAT16


@dataclass(frozen=True)
class KVOwners:
    """The ranks of a group that store one layer's KV cache. Its entries go to `stripes` ranks in turn, from `first`."""

    among: RankGroupName
    this: int  # The index of this rank in that group.
    first: int
    stripes: int = 1
    heads: int = 0  # The number of attention heads that read the cache, if a tensor-parallel group shares them.
    borrows: bool = False  # Whether the other ranks keep a buffer that this cache is broadcast into (Layer Split).

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.stripes)

    @property
    def has_this(self) -> bool:
        return self.this in self.ranks


@dataclass(frozen=True)
class PerToken:
    """A paged KV cache. It has an entry of [parts, width] for every `tokens_per_entry` tokens, written only once.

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
    first_part: int = 0  # The index of this rank's first part among the whole model's.
    keepers: KVOwners | None = None  # None means that this rank stores all of it.

    @property
    def kind(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def stripes(self) -> int:
        return self.keepers.stripes if self.keepers else 1

    @property
    def stripe(self) -> int:
        """The index of this rank's first stored entry. From there on, it has one entry in every `stripes`."""
        return (self.keepers.this - self.keepers.first) % self.stripes if self.keepers else 0

    @property
    def first_kept(self) -> int:
        return (self.stripe - self.lag) % self.stripes

    @property
    def entries(self) -> int:
        """The number of entries that this rank has in a page."""
        return PAGE_TOKENS // self.tokens_per_entry // self.stripes

    @property
    def part_bytes(self) -> int:
        """The bytes of one part in a page. An 8-bit entry ends with its float32 scale."""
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
    # The whole model's parts form equal sections, such as q, k and v. This rank's begin at `first_part` in each.
    sections: int = 1
    first_part: int = 0

    @property
    def part_bytes(self) -> int:
        return self.entries * self.width * self.format.bytes


@dataclass(frozen=True)
class PerWindow(PerSequence):
    """A ring buffer of the last `entries` tokens' rows, such as a convolution's state."""

    @property
    def lookback(self) -> int:
        """How many earlier rows a token may read. The other entries are for tokens that may yet be rejected."""
        return self.entries - MAX_UNCOMMITTED_TOKENS


@dataclass(frozen=True)
class ReplayBuffer(PerSequence):
    """The updates of the last few tokens, which have yet to be committed to `state`. Snapshots leave it out."""

    state: PerSequence


StateSpec = PerToken | PerSequence
ByteRange = tuple[int, int, int]  # An index into a list of blocks, an offset in that block, and a size.


class StateLayout:
    """Places a model's state in blocks. No part crosses the end of a block, so a kernel sees each as plain memory.

    A slot's first `snapshot_blocks` blocks are what a snapshot keeps. The rest hold its replay buffers.
    """

    def __init__(self, specs: Iterable[StateSpec], block_bytes: int = 0, snapshot_blocks: int = 0) -> None:
        """`block_bytes` and `snapshot_blocks` are lower bounds."""
        self.specs = list(specs)
        paged = [spec for spec in self.specs if isinstance(spec, PerToken)]
        own = [spec for spec in paged if not spec.keepers or spec.keepers.has_this]
        received = [spec for spec in paged if spec.keepers and spec.keepers.borrows and not spec.keepers.has_this]
        # Only one layer is received from other ranks at a time, so all such caches of one kind share one region.
        regions = [[spec] for spec in own]
        for kind in dict.fromkeys(spec.kind for spec in received):
            regions.append([spec for spec in received if spec.kind == kind])
        offsets: dict[PerToken, int] = {}
        self.page_bytes = 0
        for region in regions:
            offsets |= dict.fromkeys(region, self.page_bytes)
            self.page_bytes += max(round_up(spec.parts * spec.part_bytes, CACHE_LINE) for spec in region)
        self.offsets = {spec: offsets[spec] for spec in paged if spec in offsets}  # Each cache's offset in a page.

        fixed = [spec for spec in self.specs if isinstance(spec, PerSequence)]
        self.replay_buffers = [spec for spec in fixed if isinstance(spec, ReplayBuffer)]
        in_snapshot = [spec for spec in fixed if not isinstance(spec, ReplayBuffer)]
        self.block_bytes = max(block_bytes, self.page_bytes, *(round_up(spec.part_bytes, CACHE_LINE) for spec in fixed))
        # For each part of a fixed-size state, the index of its block in the slot and its offset in that block.
        self.places: dict[PerSequence, list[tuple[int, int]]] = {}
        self.snapshot_blocks = max(snapshot_blocks, self._place(in_snapshot, 0))
        self.slot_blocks = self._place(self.replay_buffers, self.snapshot_blocks)

        # A page or a snapshot is serialised in the order of its specs and their parts, wherever those were placed.
        self.stored: dict[BlockKind, Sequence[StateSpec]] = {"page": own, "state": in_snapshot}
        self.byte_ranges: dict[BlockKind, list[ByteRange]] = {
            "page": [(0, offsets[spec], spec.parts * spec.part_bytes) for spec in own],
            "state": [(*place, spec.part_bytes) for spec in in_snapshot for place in self.places[spec]],
        }

    @staticmethod
    def unify(ranks: Sequence["StateLayout"]) -> list["StateLayout"]:
        """Lays the ranks' states out in blocks and slots of one size, so that one allocator serves all their pools."""
        block_bytes = max(layout.block_bytes for layout in ranks)
        snapshot_blocks = max(StateLayout(layout.specs, block_bytes).snapshot_blocks for layout in ranks)
        layouts = [StateLayout(layout.specs, block_bytes, snapshot_blocks) for layout in ranks]
        for layout in layouts:
            layout.slot_blocks = max(other.slot_blocks for other in layouts)
        return layouts

    @staticmethod
    def fit(ranks: Sequence["StateLayout"], snapshot_blocks: int, slot_blocks: int) -> list["StateLayout"]:
        """Like `unify`, for a pipeline stage: it takes these numbers of blocks, each as small as it can be."""
        fixed = [spec for spec in ranks[0].specs if isinstance(spec, PerSequence)]
        block_bytes = sum(spec.parts * spec.part_bytes for spec in fixed) // max(1, slot_blocks)
        block_bytes = round_up(max(block_bytes, *(layout.block_bytes for layout in ranks)), CACHE_LINE)
        while True:
            layouts = [StateLayout(layout.specs, block_bytes, snapshot_blocks) for layout in ranks]
            if all(each.snapshot_blocks == snapshot_blocks and each.slot_blocks <= slot_blocks for each in layouts):
                break
            block_bytes = round_up(block_bytes + block_bytes // 32, CACHE_LINE)
        for layout in layouts:
            layout.slot_blocks = slot_blocks
        return layouts

    def serialized_bytes(self, kind: BlockKind) -> int:
        return sum(spec.parts * spec.part_bytes for spec in self.stored[kind])

    def blocks_for(self, tokens: int) -> int:
        """The number of blocks that one sequence of this length needs."""
        return self.slot_blocks + ceil_div(tokens, PAGE_TOKENS)

    def tokens_in(self, blocks: int) -> int:
        """The longest single sequence that this many blocks hold."""
        return max(0, blocks - self.slot_blocks) * PAGE_TOKENS

    def _place(self, specs: Iterable[PerSequence], first_block: int) -> int:
        """Large parts go first, so that small ones fill the end of each block. Returns the next unused block."""
        used: list[int] = []
        for spec in sorted(specs, key=lambda spec: -spec.part_bytes):
            self.places[spec] = []
            size = round_up(spec.part_bytes, CACHE_LINE)
            block = 0
            for _ in range(spec.parts):
                while block < len(used) and used[block] + size > self.block_bytes:
                    block += 1
                if block == len(used):
                    used.append(0)
                self.places[spec].append((first_block + block, used[block]))
                used[block] += size
        return first_block + len(used)
