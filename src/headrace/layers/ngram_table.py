"""A table of n-gram embeddings that stays on disk. A token reads one row of it for each of several hash functions."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.weights.disk_rows import DiskRows

READ_THREADS = 4
TOKENS_PER_READ = 64  # A thread asks the disk for the rows of this many tokens at once.


@dataclass(frozen=True)
class NGramHash:
    """Maps a token and those before it to rows of the table.

    Each n from 2 up has the same number of heads. A head has a range of the table to itself, whose size is a prime. It
    multiplies the last n token ids by one constant each, combines them with XOR, and takes the remainder by that prime.
    """

    multipliers: NDArray[np.int64]  # [the largest n]
    sizes: NDArray[np.int64]  # [heads]
    offsets: NDArray[np.int64]  # [heads]
    eos_token_id: int

    def rows(self, history: NDArray[np.float32]) -> NDArray[np.int64]:
        """Takes the result of the op `token_history`, and returns [tokens, heads]."""
        ids = history[:, : len(self.multipliers)].astype(np.int64)
        # No n-gram reaches back past an end-of-sequence token, or past the start. It is filled up with that token.
        earlier = ids[:, 1:]
        is_cut_off = np.logical_or.accumulate((earlier < 0) | (earlier == self.eos_token_id), axis=1)
        earlier[is_cut_off] = self.eos_token_id
        hashes = np.bitwise_xor.accumulate(ids * self.multipliers, axis=1)[:, 1:]  # [tokens, the largest n - 1]
        hashes = np.repeat(hashes, len(self.sizes) // hashes.shape[1], axis=1)  # [tokens, heads]
        return np.add(hashes % self.sizes, self.offsets, dtype=np.int64)


class NGramTable:
    """The `EmbeddingLookup` of one layer. Threads read the rows while the earlier layers compute.

    In a model without weights, `rows` is None and every embedding is zero.
    """

    def __init__(self, name: str, width: int, hash: NGramHash, rows: DiskRows | None) -> None:
        self.name = name
        self.width = width
        self._hash = hash
        self._rows = rows
        self._threads = ThreadPoolExecutor(READ_THREADS, "headrace-ngram-reader")
        self._prefetched_history: NDArray[np.float32] | None = None
        self._reads: list[Future[NDArray[np.float32]]] = []

    def prefetch(self, history: NDArray[np.float32]) -> None:
        if self._rows is None:
            return
        for read in self._reads:  # These are left from a pass that was interrupted.
            read.cancel()
        rows = self._hash.rows(history)
        self._prefetched_history = history.copy()
        self._reads = [
            self._threads.submit(self._rows.read, rows[first : first + TOKENS_PER_READ].ravel())
            for first in range(0, len(rows), TOKENS_PER_READ)
        ]

    def read(self, history: NDArray[np.float32], out: NDArray[np.float32]) -> None:
        if self._rows is None:
            out[:] = 0
            return
        if self._prefetched_history is None or not np.array_equal(history, self._prefetched_history):
            self.prefetch(history)
        self._prefetched_history = None
        for first, read in zip(range(0, len(out), TOKENS_PER_READ), self._reads, strict=True):
            out[first : first + TOKENS_PER_READ] = read.result().reshape(-1, self.width)
        self._reads = []
