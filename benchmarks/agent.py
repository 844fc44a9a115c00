"""Times coding agents' conversations on Headrace's defaults and on llama.cpp, over HTTP, each with its cache on.

A trace is in the Mooncake format, with a `session_id` on each line. Without one, conversations of the same shape are
made up.
"""

import argparse
import contextlib
from pathlib import Path

from benchmarks import servers
from benchmarks.models import model_folder
from benchmarks.report import print_table
from benchmarks.sessions import converse, made_up_trace, read_trace, reusable
from headrace.core.system import usable_threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    arguments = parser.parse_args()
    sessions = read_trace(arguments.trace) if arguments.trace else made_up_trace()
    folder = model_folder(arguments.model)
    threads = arguments.threads
    longest = max(len(prompt) + length for turns in sessions for prompt, length in turns)
    slots = "-np", str(len(sessions)), "-c", str(2 * len(sessions) * longest), "-fa", "off"
    # Each run has a fresh server. Headrace's runs come before, between and after llama.cpp's.
    order: list[contextlib.AbstractContextManager[servers.Server]] = [servers.headrace(folder, threads)]
    if not arguments.alone:
        for format in ("Q8_0", "BF16"):
            order += servers.llama_cpp(folder, threads, format, *slots), servers.headrace(folder, threads)
    rows = [["The most possible", f"{reusable(sessions):.1%}", ""]]
    for starting in order:
        with starting as server:
            outcome = converse([server], sessions)
        rows.append([server.name, f"{outcome.reused:.1%}", f"{outcome.seconds:.1f}"])
    print_table([f"{outcome.prompt_tokens:,} prompt tokens", "Reused", "Seconds"], rows)


if __name__ == "__main__":
    main()
