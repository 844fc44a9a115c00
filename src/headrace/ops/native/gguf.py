"""The tables through which the kernels read a GGUF matrix: its segments, and the codebooks of the I-quants."""

import functools
from dataclasses import dataclass

import numpy as np
from gguf import quants
from numpy.typing import ArrayLike, NDArray

from headrace.core.sizes import round_up
from headrace.core.state import CACHE_LINE
from headrace.ops.gguf_matrix import GgufShape, GgufType
from headrace.ops.matrix import STRIP

LEVELS = {
    GgufType.IQ4_NL: quants.IQ4_NL.kvalues,
    GgufType.IQ4_XS: quants.IQ4_NL.kvalues,
    GgufType.MXFP4: quants.MXFP4.kvalues,
}
GRID_TYPES = (
    *(GgufType.IQ1_S, GgufType.IQ1_M, GgufType.IQ2_XXS, GgufType.IQ2_XS, GgufType.IQ2_S),
    *(GgufType.IQ3_XXS, GgufType.IQ3_S),
)
MAX_GRID_ENTRIES = 2048
IQ1_LEVEL_FACTOR = 8  # IQ1 shifts its levels by one eighth, so the kernels count in eighths.


@dataclass(frozen=True)
class Codebooks:
    data: NDArray[np.uint8]  # Each is a `Codebook` of native/kernels/gguf_blocks.h.
    offsets: dict[GgufType, int]


@functools.cache
def codebooks() -> Codebooks:
    books = {type: _levels(levels, levels) for type, levels in LEVELS.items()}
    books |= {type: _grid_codebook(type) for type in GRID_TYPES}
    data = b""
    offsets = {}
    for type, book in books.items():
        offsets[type] = len(data)
        data += book.ljust(round_up(len(book), CACHE_LINE), b"\0")
    return Codebooks(np.frombuffer(bytearray(data), np.uint8), offsets)


def _levels(first: ArrayLike, second: ArrayLike) -> bytes:
    return np.array([first, second], np.int8).tobytes()


def _grid_codebook(type: GgufType) -> bytes:
    quant = getattr(quants, type.name)
    quant.init_grid()
    levels = np.array(quant.grid_map)
    indices = np.searchsorted(levels, quant.grid.reshape(quant.grid_shape))  # [entries, 4 or 8 columns]
    if type in (GgufType.IQ1_S, GgufType.IQ1_M):
        levels = levels * IQ1_LEVEL_FACTOR
    grid: bytes = levels[indices].astype(np.int8).tobytes()
    nibbles = np.arange(16)
    if indices.shape[1] == 8:
        # Columns i and 4 + i share 4 bits, so that one spread of the entry serves both of its lines.
        indices = indices[:, :4] | indices[:, 4:] << 2
        tables = _levels(levels.take(nibbles & 3, mode="clip"), levels.take(nibbles >> 2, mode="clip"))
    else:
        tables = _levels(*[levels.take(nibbles, mode="clip")] * 2)
    entries = (indices << np.array([0, 8, 4, 12])).sum(1)
    compact_grid: bytes = entries.astype(np.uint16).tobytes().ljust(2 * MAX_GRID_ENTRIES, b"\0")
    return tables.ljust(CACHE_LINE, b"\0") + compact_grid + grid


def segment_table(shape: GgufShape) -> NDArray[np.int64]:
    """Returns [groups, segments], as `Segment` structs of native/kernels/arguments.h."""
    offsets = codebooks().offsets
    segments = (segment for group in shape.segments for segment in group)
    table = [(each.type, each.rows // STRIP, each.offset, each.stride, offsets.get(each.type, 0)) for each in segments]
    return np.array(table, np.int64)
