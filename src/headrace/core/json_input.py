"""Parses the JSON that callers send.

A parser holds the GIL from start to end, and a Python object takes far more memory than its JSON: `[]` takes 64 bytes.
So the values of a large document are first counted, a piece at a time, and one with too many is refused unparsed.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from pydantic_core import from_json

from headrace.core.errors import RequestError

MAX_OBJECTS = 100_000  # Most objects become a pydantic model, which takes about a kilobyte.
MAX_NODES = 400_000  # The limit on strings, keys, objects and arrays together.
MAX_VALUES = 2_100_000  # The limit on values of any type. It allows two prompts of a million token ids.
MAX_DIGITS = 16_000_000  # The limit over all numbers together, because very long integers are slow to convert.
MAX_BACKSLASHES = 4_000_000  # Escapes are slow to parse. A client that writes only ASCII needs one for each "你".
MAX_TEXT_CHARACTERS = 8_000_000  # The limit on all of a request's text. A million tokens are about four million.
PIECE_BYTES = 1 << 18

_SURROGATE = rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
_SURROGATE_PAIR = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
# Matches a bounded run of valid text, and then captures the lone surrogate that follows it, if one does.
_UP_TO_LONE_SURROGATE = re.compile(
    rb"(?:[^\\]{1,256}|\\[^u]|%b|(?!%b)\\u){0,1024}(?:%b|(%b))?"
    % (_SURROGATE_PAIR, _SURROGATE, _SURROGATE_PAIR, _SURROGATE)
)


def parse_json(data: bytes | bytearray) -> Any:
    """Parses JSON or raises ValueError. A lone surrogate reads as U+FFFD. Call `check_json_size` on it first."""
    try:
        return from_json(data, cache_strings="keys")
    except ValueError:
        repaired = _replace_lone_surrogates(data)
        if repaired == data:
            raise
    return from_json(repaired, cache_strings="keys")


def check_json_size(documents: Iterable[bytes | bytearray], name: str) -> None:
    """Refuses documents that together hold too many values. They need not be valid JSON."""
    counts = np.zeros(256, np.int64)
    num_backslashes = 0
    for document in documents:
        num_backslashes += document.count(b"\\")
        for piece_counts in _count_bytes_outside_strings(document):
            counts += piece_counts
    if counts[ord("{")] > MAX_OBJECTS:
        raise RequestError(f"{name} may hold at most {MAX_OBJECTS:,} JSON objects")
    containers = counts[ord("[")] + counts[ord("{")]
    if counts[ord('"')] + containers > MAX_NODES:
        raise RequestError(f"{name} may hold at most {MAX_NODES:,} JSON strings, keys, objects and arrays")
    if counts[ord(",")] >= MAX_VALUES:
        raise RequestError(f"{name} may hold at most {MAX_VALUES:,} JSON values")
    if counts[ord("0") : ord("9") + 1].sum() > MAX_DIGITS:
        raise RequestError(f"the numbers in {name} may have at most {MAX_DIGITS:,} digits together")
    if num_backslashes > MAX_BACKSLASHES:
        raise RequestError(f"{name} may hold at most {MAX_BACKSLASHES:,} backslashes; send text as UTF-8, unescaped")


def check_text_length(num_characters: int) -> None:
    if num_characters > MAX_TEXT_CHARACTERS:
        message = f"the request's text may have at most {MAX_TEXT_CHARACTERS:,} characters"
        raise RequestError(message, "prompt", "context_length_exceeded")


def count_wide_characters(value: Any) -> int:
    """Returns the total length of the strings in parsed JSON that are not pure ASCII.

    One emoji makes Python store a whole string with four bytes a character, so such strings are costly to copy. Images
    in base64, which may fill a body, are ASCII.
    """
    total = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            total += 0 if item.isascii() else len(item)
        elif isinstance(item, dict):
            pending += chain(item, item.values())
        elif isinstance(item, list):
            pending += item
    return total


def _count_bytes_outside_strings(document: bytes | bytearray) -> Iterator[np.ndarray]:
    """Yields a histogram of byte values for each piece of the document. A string counts as its closing quote."""
    start = 0
    starts_in_string = False
    while start < len(document):
        piece = document[start : start + PIECE_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        start += len(piece)
        if piece.endswith(b"\\"):
            start += 1  # Skip the character that it escapes.
        codes = np.frombuffer(piece, np.uint8)
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ starts_in_string
        starts_in_string = bool(in_string[-1])
        yield np.bincount(codes[~in_string], minlength=256)


def _replace_lone_surrogates(data: bytes | bytearray) -> bytearray:
    repaired = bytearray(data)
    for match in _UP_TO_LONE_SURROGATE.finditer(data):
        if match[1]:
            repaired[match.start(1) : match.end(1)] = b"\\ufffd"
    return repaired
