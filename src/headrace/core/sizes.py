"""Byte counts as people write and read them, and rounding a count up to whole units."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """`8GB` and `8G` are decimal, `8GiB` is binary, and a bare number is bytes."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 8GB or 512MiB")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    return round(float(number) * float(1024 if binary else 1000) ** power)


def format_size(size: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit
