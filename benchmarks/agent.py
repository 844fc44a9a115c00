"""How much of coding agents' prompts the prefix cache reuses, with ample memory and with little.

A trace is in the Mooncake format, with a `session_id` on each line. Sessions run side by side, each turn as soon as
the last has ended. Without a trace, conversations of the same shape are made up.
"""

import argparse
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import print_table, seconds_of
from headrace import LLM, SamplingParams
from headrace.cache.state_cache import StateCache
from headrace.core.tokens import common_length
from headrace.feedback.bench.workload import Workload

Turn = tuple[list[int], int]  # a prompt, and the length of its reply


def read_trace(path: Path) -> list[list[Turn]]:
    trace = Workload(trace=path).conversations()
    return [
        [(trace.prompt(turn, f"{number} {index}", "", 49152), turn.output_length) for index, turn in enumerate(turns)]
        for number, turns in enumerate(trace.turns)
    ]


def made_up_trace() -> list[list[Turn]]:
    """Each turn rewrites the last few tokens, or now and then most of the history, and adds some more."""
    source, sessions = random.Random(0), []
    for _ in range(4):
        turns = [(random_prompt(1000, source), 12)]
        for _ in range(11):
            history = turns[-1][0]
            kept = 900 if source.random() < 0.05 else len(history) - source.choice([2, 2, 2, 2, 6, 22])
            added = random_prompt(int(source.lognormvariate(4.8, 1.1)), source)
            turns.append((history[:kept] + added, source.randint(6, 50)))
        sessions.append(turns)
    return sessions


def reusable(sessions: list[list[Turn]]) -> int:
    """What an unlimited cache with a checkpoint at every position would reuse."""
    prompts = [array("i", prompt).tobytes() for turns in sessions for prompt, _ in turns]
    return sum(max((common_length(a, b) for b in prompts[:n]), default=0) for n, a in enumerate(prompts))


def replay(model: str, sessions: list[list[Turn]], states: int | None) -> tuple[int, float]:
    """The tokens reused, and the seconds taken. With `states`, pages and all must fit the room of so many slots."""
    cached: list[int] = []
    with LLM(model_folder(model)) as llm, ThreadPoolExecutor(len(sessions)) as pool:
        if states:
            engine = llm._service.engine
            layout = engine.scheduler.cache.layout
            engine.scheduler.cache = StateCache(layout, states * layout.checkpoint_blocks, engine.worker.blocks)

        def converse(turns: list[Turn]) -> None:
            for prompt, length in turns:
                params = SamplingParams(max_tokens=length, temperature=0, ignore_eos=True)
                cached.append(llm.generate(prompt, params).cached_tokens)

        seconds = seconds_of(lambda: list(pool.map(converse, sessions)))
    return sum(cached), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--model", default="mini")
    arguments = parser.parse_args()
    sessions = read_trace(arguments.trace) if arguments.trace else made_up_trace()
    total = sum(len(prompt) for turns in sessions for prompt, _ in turns)
    rows = [["The most possible", f"{reusable(sessions) / total:.1%}", ""]]
    for name, states in (("Default memory", None), ("A pool the size of twelve recurrent states", 12)):
        cached, seconds = replay(arguments.model, sessions, states)
        rows.append([name, f"{cached / total:.1%}", f"{seconds:.1f}"])
    print_table([f"{total:,} prompt tokens", "Reused", "Seconds"], rows)


if __name__ == "__main__":
    main()
