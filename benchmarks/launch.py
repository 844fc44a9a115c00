"""Times `headrace serve` from its launch to the first token of a chat, with and without a packed copy."""

import argparse
import os
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks import servers
from benchmarks.models import WORK, model_folder
from benchmarks.report import interleave, print_table
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.service.loading import Loader
from headrace.weights.manifest import BLOBS_FILE


def first_token(folder: Path, cold_file: Path | None = None) -> float:
    """Returns the seconds from launch to the first token. The file `cold_file` is first dropped from the page cache."""
    if cold_file:
        with cold_file.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    with servers.headrace(folder, usable_threads()) as server:
        body = dict(messages=[{"role": "user", "content": "Why is the sky blue?"}], max_tokens=1)
        server.client.post("/v1/chat/completions", json=body).raise_for_status()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="mini")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder = model_folder(arguments.model)
    packed = Loader(folder, Options()).store_packed(WORK / f"{folder.name}-packed")
    launches = {
        "The checkpoint": partial(first_token, folder),
        "A packed copy": partial(first_token, packed),
        "A packed copy that is not in the page cache": partial(first_token, packed, packed / BLOBS_FILE),
    }
    times = interleave(launches, arguments.rounds)
    rows = [[name, *(f"{pick(own):.1f}" for pick in (statistics.median, min, max))] for name, own in times.items()]
    print_table([arguments.model, "Median, s", "Least", "Most"], rows)


if __name__ == "__main__":
    main()
