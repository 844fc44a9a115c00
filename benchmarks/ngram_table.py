"""Times the reads of Qwen3.8-Flash-Next's n-gram table, from the disk and from the page cache.

The table has the released rows and heads in FP8, and random values. By default it has a tenth of the released size.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import WORK
from benchmarks.report import print_table, seconds_of
from headrace.core.sizes import parse_size
from headrace.layers.ngram_table import NGramHash, NGramTable
from headrace.weights.disk_rows import DiskRows
from headrace.weights.stored_rows import RowFormat, StoredRows

HEADS = 16
ROW = RowFormat("F8_E4M3", 160)
MULTIPLIERS = np.array([23703573157769, 20109073645365, 8052911324071])
VOCABULARY = 248320
STEP_TOKENS = 1, 16, 2048
WRITE_BYTES = 64 << 20


def write_table(path: Path, size: int, rng: np.random.Generator) -> NGramTable:
    values = rng.integers(0x7F, size=WRITE_BYTES, dtype=np.uint8)  # The next byte is NaN.
    with path.open("wb") as file:
        file.writelines(values.data for _ in range(0, size, WRITE_BYTES))
        os.fsync(file.fileno())
    num_rows = size // ROW.stride
    sizes = np.full(HEADS, num_rows // HEADS) - np.arange(HEADS)
    ngram_hash = NGramHash(MULTIPLIERS, sizes, sizes.cumsum() - sizes, eos_token_id=0)
    return NGramTable("table", HEADS * ROW.columns, ngram_hash, DiskRows("table", [StoredRows(path, 0, num_rows, ROW)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=parse_size, default="5GB")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    WORK.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.NamedTemporaryFile(dir=WORK) as file:
        table = write_table(Path(file.name), arguments.size, rng)
        for num_tokens in STEP_TOKENS:
            out = np.empty((num_tokens, table.width), np.float32)
            cold, warm = [], []
            for _ in range(arguments.rounds):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                history = rng.integers(VOCABULARY, size=(num_tokens, len(MULTIPLIERS))).astype(np.float32)
                cold.append(seconds_of(partial(table.read, history, out)))
                warm.append(seconds_of(partial(table.read, history, out)))
            rows.append([f"{num_tokens:,}", *(f"{1000 * statistics.median(each):.2f}" for each in (cold, warm))])
    print_table(["Tokens in a step", "From the disk, ms", "From the page cache, ms"], rows)


if __name__ == "__main__":
    main()
