"""Helpers that compare noisy timings and print them."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from headrace.feedback.bench import comparison

Key = TypeVar("Key")


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleave(variants: Mapping[Key, Callable[[], float]], rounds: int) -> dict[Key, list[float]]:
    """Returns each variant's measurement in every round, after one round that warms up."""
    return {key: values[1:] for key, values in comparison.interleave(variants, rounds + 1).items()}


def ratio(values: Sequence[float], baseline: Sequence[float]) -> str:
    """Formats the median of the rounds' ratios, and their quartiles."""
    low, middle, high = statistics.quantiles((a / b for a, b in zip(values, baseline, strict=True)), n=4)
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)
