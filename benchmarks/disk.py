"""A plain reader, which shows what the disk gives. It shares no code with the server's."""

import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

THREAD_COUNTS = (1, 4, 16)


def read_rate(path: Path, offsets: list[int], size: int, threads: int, seconds: float) -> float:
    """Returns the bytes a second at which these threads read `size` bytes with O_DIRECT, at random `offsets`."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    buffers = [mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) for _ in range(threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(size))
    started = time.perf_counter()

    def read(buffer: mmap.mmap) -> int:
        total = 0
        while time.perf_counter() - started < seconds:
            total += os.preadv(descriptor, [buffer], random.choice(offsets))
        return total

    try:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(read, buffers)) / (time.perf_counter() - started)
    finally:
        os.close(descriptor)
