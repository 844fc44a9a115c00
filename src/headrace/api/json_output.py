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
    """Joined, the pieces equal `dump_json(value)`. Each is whole UTF-8."""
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
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + dump_json(str(key)) + b":"
            yield from iter_json(item, depth + 1)
        yield b"}"
    else:
        for index, item in enumerate(value):
            yield b"," if index else b"["
            yield from iter_json(item, depth + 1)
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
