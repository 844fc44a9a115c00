"""What layers remember between steps, and where each piece lives.

All state shares one pool of equal blocks. A page is one block: every layer's entries for PAGE_TOKENS tokens.
A slot is a list of blocks: everything of fixed size that one sequence needs. So any free block can become
either, and neither kind idles while the other starves.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from headrace.core.sizes import ceil_div, round_up

PAGE_TOKENS = 64
CACHE_LINE = 64


class Format(IntEnum):
    """A number format. The values are those of `Format` in native/kernels/arguments.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2

    @property
    def bytes(self) -> int:
        return (4, 2, 1)[self]


@dataclass(frozen=True)
class PerToken:
    """State that grows: an entry of [parts, width] for every `tokens_per_entry` tokens. Written once."""

    name: str
    parts: int
    width: int
    format: Format
    tokens_per_entry: int = 1

    @property
    def entries(self) -> int:
        return PAGE_TOKENS // self.tokens_per_entry


@dataclass(frozen=True)
class PerSequence:
    """State of a fixed size, [parts, entries, width]. It reads as zero at position 0, whatever its blocks held."""

    name: str
    parts: int
    entries: int
    width: int
    format: Format


@dataclass(frozen=True)
class PerWindow(PerSequence):
    """The last `entries` tokens' rows, each at its position modulo `entries`."""


StateSpec = PerToken | PerSequence


def part_bytes(spec: StateSpec) -> int:
    return spec.entries * spec.width * spec.format.bytes


class StateLayout:
    """Places a model's state in blocks. No part straddles two, so a kernel sees each as plain memory."""

    def __init__(self, specs: Iterable[StateSpec]) -> None:
        specs = list(specs)
        self.offsets: dict[PerToken, int] = {}  # in a page
        self.page_bytes = 0
        for spec in specs:
            if isinstance(spec, PerToken):
                self.offsets[spec] = self.page_bytes
                self.page_bytes += round_up(spec.parts * part_bytes(spec), CACHE_LINE)

        # Large parts go first, so that small ones fill the end of each block.
        fixed = sorted((spec for spec in specs if isinstance(spec, PerSequence)), key=part_bytes, reverse=True)
        sizes = [round_up(part_bytes(spec), CACHE_LINE) for spec in fixed]
        self.block_bytes = max([self.page_bytes, *sizes])
        self.places: dict[PerSequence, list[tuple[int, int]]] = {}  # for each part: block of the slot, offset in it
        used: list[int] = []
        for spec, size in zip(fixed, sizes, strict=True):
            self.places[spec], block = [], 0
            for _ in range(spec.parts):
                while block < len(used) and used[block] + size > self.block_bytes:
                    block += 1
                if block == len(used):
                    used.append(0)
                self.places[spec].append((block, used[block]))
                used[block] += size
        self.slot_blocks = len(used)

    def blocks_for(self, tokens: int) -> int:
        """What one sequence of this length holds."""
        return self.slot_blocks + ceil_div(tokens, PAGE_TOKENS)

    def tokens_in(self, blocks: int) -> int:
        """The longest single sequence that this many blocks hold."""
        return max(0, blocks - self.slot_blocks) * PAGE_TOKENS
