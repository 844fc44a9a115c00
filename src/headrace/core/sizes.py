"""Parses and formats byte counts, and rounds a count up to whole units."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int:
    """Returns a size in bytes. `8GB` and `8G` are decimal, `8GiB` is binary, and a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 8GB or 512MiB")
    number, prefix, binary_suffix = match.groups(default="")
    base = 1024.0 if binary_suffix else 1000.0
    return round(float(number) * base ** _POWERS[prefix.lower()])


def format_size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
