"""Which CPUs a rank runs on. Memory lands on the node of the thread that first writes it, so this places that too."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

EVEN_ENOUGH = 0.8


def cpus_for_rank(rank: int, ranks: int, root: Path = Path("/")) -> set[int] | None:
    """Neighbouring ranks share a node, or each has several. None where there is nothing to gain, or no even way."""
    if ranks == 1 or not hasattr(os, "sched_getaffinity"):
        return None
    lists = sorted((root / "sys/devices/system/node").glob("node*/cpulist"), key=lambda p: int(p.parent.name[4:]))
    nodes = [own for path in lists if (own := _parse(path.read_text()) & os.sched_getaffinity(0))]
    if len(nodes) < 2 or (ranks % len(nodes) and len(nodes) % ranks):
        return None
    if min(map(len, nodes)) < EVEN_ENOUGH * max(map(len, nodes)):  # every step would wait for the smallest
        return None
    first = rank * len(nodes) // ranks
    return set().union(*nodes[first : first + max(1, len(nodes) // ranks)])


@contextlib.contextmanager
def pinned(cpus: set[int] | None) -> Iterator[None]:
    """Pins this thread for a while. The threads and processes that it starts meanwhile stay pinned."""
    if cpus is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _parse(cpulist: str) -> set[int]:
    runs = (run.partition("-") for run in cpulist.strip().split(",") if run)
    return {cpu for first, _, last in runs for cpu in range(int(first), int(last or first) + 1)}
