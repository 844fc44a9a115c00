"""Speed against --memory, from a tenth of the experts cached to all of them resident.

It also compares every log-probability with the resident server's, alone and in a crowd, and runs each size without
look-ahead too. The prompts are real text, and the replies are sampled.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.models import WORK, model_folder
from benchmarks.plots import save_lines
from benchmarks.report import interleave, print_table, ratio, seconds_of
from headrace.core.sizes import parse_size
from headrace.core.system import usable_threads
from headrace.feedback.check.texts import standard_texts
from headrace.text.tokenizer import Tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FRACTIONS = (0.1, 0.25, 0.5)
PROMPT_TOKENS = 512
REPLY_TOKENS = 32
CROWD = 6
FLAGS = "--no-prefix-cache", "--speculate", "off", "--max-model-len", "1024"
WITHOUT_LOOK_AHEAD = """
from headrace.cli.main import main
from headrace.offload import look_ahead
look_ahead.MIN_PROBABILITY = 2
main()
"""


def serve(folder: Path, memory: int | None, program: str | None = None) -> Any:
    flags = [] if memory is None else ["--memory", str(memory)]
    return servers.headrace(folder, usable_threads(), *FLAGS, *flags, program=program)


def cached_fraction(server: servers.Server) -> float:
    found = re.search(r"The ([\d,]+) routed experts .* and ([\d,]+) of them", server.log.read_text())
    total, cached = (int(number.replace(",", "")) for number in found.groups()) if found else (1, 1)
    return cached / total


def find_memories(folder: Path, resident: servers.Server) -> list[int]:
    """Returns the --memory for each of FRACTIONS. The cache grows in a straight line with it, so two starts suffice."""
    fixed = re.findall(r"([\d,.]+ [MG]B) of (?:weights|scratch|Python)", resident.log.read_text())
    needed = sum(parse_size(size.replace(",", "")) for size in fixed)
    memories = [round(share * needed) for share in (0.6, 0.9)]
    fractions = []
    for memory in memories:
        with serve(folder, memory) as server:
            fractions.append(cached_fraction(server))
    slope = (memories[1] - memories[0]) / (fractions[1] - fractions[0])
    return [round(memories[0] + slope * (fraction - fractions[0])) for fraction in FRACTIONS]


def logprobs_of(server: servers.Server, prompt: list[int]) -> Any:
    reply = server.complete(prompt, REPLY_TOKENS // 4, temperature=1, seed=0, logprobs=5, echo=True)
    return reply["choices"][0]["logprobs"]


def all_logprobs(server: servers.Server, prompts: list[list[int]]) -> list[Any]:
    """Returns those of the first two prompts alone, and then those of all the prompts sent at once."""
    alone = [logprobs_of(server, prompt) for prompt in prompts[:2]]
    with ThreadPoolExecutor(len(prompts)) as threads:
        return [*alone, *threads.map(partial(logprobs_of, server), prompts)]


def time_request(server: servers.Server, text: list[int]) -> tuple[float, float, float]:
    """Returns the tokens a second of prefill and of decode, and the megabytes read for each decoded token."""
    prefill_seconds = seconds_of(lambda: server.complete(text[:PROMPT_TOKENS], 1))
    bytes_before = server.metric("headrace:expert_read_bytes_total")
    decode_seconds = seconds_of(lambda: server.complete(text[:1], REPLY_TOKENS, temperature=1, seed=0))
    read_bytes = server.metric("headrace:expert_read_bytes_total") - bytes_before
    return PROMPT_TOKENS / prefill_seconds, REPLY_TOKENS / decode_seconds, read_bytes / REPLY_TOKENS / 1e6


def measure(model: str, rounds: int) -> tuple[list[float], list[float], list[float]]:
    """Prints the model's table, and returns each size's gigabytes, prefill speed and decode speed."""
    folder = model_folder(model)
    subprocess.run([servers.HEADRACE, "quantize", folder], check=True, stdout=sys.stderr)
    text = Tokenizer(folder).encode("\n\n".join(each for group in standard_texts().values() for each in group))
    prompts = [text[100 * index : 107 * index + 20] for index in range(CROWD)]
    with contextlib.ExitStack() as stack:
        resident = stack.enter_context(serve(folder, None))
        memories = find_memories(folder, resident)
        sized = [stack.enter_context(serve(folder, memory)) for memory in memories] + [resident]
        plain = [stack.enter_context(serve(folder, memory, WITHOUT_LOOK_AHEAD)) for memory in memories]
        expected = all_logprobs(resident, prompts)
        memories.append(resident.peak_memory())
        is_equal = [all_logprobs(server, prompts) == expected for server in sized]
        timers = {index: partial(time_request, server, text) for index, server in enumerate(sized + plain)}
        runs = list(interleave(timers, rounds).values())
        fractions = [cached_fraction(server) for server in sized]

    def median(index: int, column: int) -> float:
        return statistics.median(run[column] for run in runs[index])

    rows = []
    for index, memory in enumerate(memories):
        gains = ["", ""]
        if index < len(plain):
            gains = [ratio(*([run[c] for run in runs[i]] for i in (index, len(sized) + index))) for c in (0, 1)]
        speeds = [f"{median(index, column):.1f}" for column in range(3)]
        rows.append([f"{memory / 1e9:.2f}", f"{fractions[index]:.0%}", *speeds, *gains, is_equal[index]])
    print(f"{model}:\n")
    header = ["GB", "Cached", "Prefill", "Decode", "MB a token", "Look-ahead's gain in prefill", "In decode"]
    print_table([*header, "Equal bits"], rows)
    indices = range(len(memories))
    return [each / 1e9 for each in memories], [median(i, 0) for i in indices], [median(i, 1) for i in indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[GRANITE, "mini"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    os.environ["HF_ASSETS_CACHE"] = str(WORK / "expert-memory")  # Other benchmarks should not find the packed copies.
    lines = {}
    for model in arguments.models:
        gigabytes, *speeds = measure(model, arguments.rounds)
        for phase, values in zip(("prefill", "decode"), speeds, strict=True):
            lines[f"{Path(model).name}, {phase}"] = gigabytes, [value / values[-1] for value in values]
    if arguments.plot:
        save_lines(arguments.plot, "Speed over that with every expert resident", "--memory, GB", lines)


if __name__ == "__main__":
    main()
