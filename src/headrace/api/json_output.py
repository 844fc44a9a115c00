"""Writes JSON a piece at a time, so that a large response neither holds the GIL nor exists in memory as a whole.

A list that may be long is given as an iterator or an array. Its items are then made, written and dropped in batches.
"""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from pydantic_core import to_json

BATCH_ITEMS = 256
CHUNK_BYTES = 1 << 18
MAX_LAZY_DEPTH = 6  # A response has no iterator deeper than this, and what lies below is written in one call.


def dump_json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null", fallback=list)


def iter_json(value: Any, depth: int = 0) -> Iterator[bytes]:
    """Yields pieces that together equal `dump_json(value)`. No piece ends in the middle of a UTF-8 character."""
    if isinstance(value, Iterator | array):
        items = iter(value)
        separator = b"["
        while batch := list(islice(items, BATCH_ITEMS)):
            yield separator + dump_json(batch)[1:-1]
            separator = b","
        yield b"[]" if separator == b"[" else b"]"
    elif depth > MAX_LAZY_DEPTH or not value or not isinstance(value, dict | list):
        yield dump_json(value)
    elif isinstance(value, dict):
        separator = b"{"
        for key, item in value.items():
            yield separator + dump_json(str(key)) + b":"
            yield from iter_json(item, depth + 1)
            separator = b","
        yield b"}"
    else:
        separator = b"["
        for item in value:
            yield separator
            yield from iter_json(item, depth + 1)
            separator = b","
        yield b"]"


def in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Joins small pieces into chunks that are worth sending. Only the last is smaller than CHUNK_BYTES."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    if chunk:
        yield bytes(chunk)
