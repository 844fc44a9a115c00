"""The gaps between a stream's tokens while a gigabyte of state is written to the disk cache, and read back from it."""

import argparse
import gc
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from benchmarks.models import WORK, model_folder, random_prompt
from benchmarks.report import print_table
from headrace import LLM, SamplingParams
from headrace.core.sizes import ceil_div, format_size, parse_size
from headrace.kv_connector.disk import DiskConnector

PROMPT_TOKENS = 4
BASELINE_SECONDS = 8
ONE_TOKEN = SamplingParams(max_tokens=1)


def measure_gaps(llm: LLM, label: str, work: Callable[[], int]) -> list[object]:
    """Runs a stream alone and then beside `work`, which returns the bytes that it moved. Returns a row of the table."""
    token_times: list[float] = []
    is_done = threading.Event()

    def decode() -> None:
        for _ in llm.stream([1000], SamplingParams(max_tokens=20_000, ignore_eos=True, logprobs=0)):
            token_times.append(time.perf_counter())
            if is_done.is_set():
                break

    gc.freeze()  # As `serve` does. A full collection would otherwise walk all of torch's objects.
    stream = threading.Thread(target=decode)
    stream.start()
    time.sleep(BASELINE_SECONDS)
    started = time.perf_counter()
    num_bytes = work()
    seconds = time.perf_counter() - started
    is_done.set()
    stream.join()

    alone = [later - earlier for earlier, later in pairwise(token_times) if later < started]
    beside = [later - earlier for earlier, later in pairwise(token_times) if later >= started]
    usual = statistics.median(alone)
    ratios = [f"{gap / usual:.2f}" for gap in (max(alone), statistics.median(beside), max(beside))]
    return [label, format_size(num_bytes), f"{seconds:.1f}", f"{1000 * usual:.1f}", *ratios]


def disk_connector(llm: LLM) -> DiskConnector:
    (connector,) = llm._service.engine.scheduler.connectors
    assert isinstance(connector, DiskConnector)
    return connector


def measure_writes(llm: LLM, folder: Path, prompts: list[list[int]]) -> list[object]:
    """The I/O thread is held until every prompt has been computed, so that no prefill lengthens a measured gap."""
    may_write = threading.Event()
    disk_connector(llm)._io.submit(may_write.wait)
    llm.generate_batch(prompts, ONE_TOKEN)

    def write() -> int:
        may_write.set()
        while llm._service.engine.scheduler.cache.unsaved_snapshots:
            time.sleep(0.1)
        return sum(path.stat().st_size for path in folder.iterdir())

    return measure_gaps(llm, "Written", write)


def measure_reads(llm: LLM, prompts: list[list[int]], snapshot_bytes: int) -> list[object]:
    """Each request adds one token to a stored prefix. The snapshot that it leaves is written meanwhile, as usual."""

    def read() -> int:
        for prompt in prompts:
            assert llm.generate([*prompt, 1000], ONE_TOKEN).cached_tokens == len(prompt)
        return len(prompts) * snapshot_bytes

    return measure_gaps(llm, "Read", read)


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="mini", help="a model with recurrent state")
    parser.add_argument("--size", type=parse_size, default="1GB")
    arguments = parser.parse_args()
    model = model_folder(arguments.model)
    source = random.Random(0)
    with tempfile.TemporaryDirectory(dir=WORK) as name:
        folder = Path(name)
        with LLM(model, cache_dir=folder, speculate="off") as llm:
            snapshot_bytes = disk_connector(llm).disk.layout.serialized_bytes("state")
            prompts = [random_prompt(PROMPT_TOKENS, source) for _ in range(ceil_div(arguments.size, snapshot_bytes))]
            writes = measure_writes(llm, folder, prompts)
        drop_from_page_cache(folder)
        with LLM(model, cache_dir=folder, speculate="off") as llm:
            reads = measure_reads(llm, prompts, snapshot_bytes)
    header = [
        "",
        "State",
        "Seconds",
        "Usual step, ms",
        "Longest gap alone",
        "Median gap meanwhile",
        "Longest gap meanwhile",
    ]
    print_table(header, [writes, reads])


if __name__ == "__main__":
    main()
