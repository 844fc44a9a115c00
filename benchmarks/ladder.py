"""The ladder: W8A8 alone, and then one serving technique after another, on hardware that is short of memory.

The hardware is two devices, each half of the cores and a `--memory` that holds the model and a few requests. Until
tensor parallelism joins them, each is a replica with half of the conversations. The workload is eight made-up
conversations of coding agents, whose state overflows that memory.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import servers
from benchmarks.models import WORK, model_folder
from benchmarks.plots import save_bars
from benchmarks.report import print_table
from benchmarks.sessions import made_up_trace, reusable, take_turns
from headrace.core.state import REPLAY_BUFFER_TOKENS
from headrace.core.system import usable_threads

CONVERSATIONS = 8
TURNS_AT_A_TIME = 3
# ReplaySSM has no flag, since a server measures whether it pays. This program fixes the choice in the server's own
# process. Disaggregated workers are other processes, so they still measure.
WITH_REPLAY = """
import functools
from headrace.cli.main import main
from headrace.service import local
local.SchedulerConfig = functools.partial(local.SchedulerConfig, replay_tokens={})
main()
"""


@dataclass(frozen=True)
class Setup:
    replay_tokens: int = 0
    cache: str = "bfloat16"
    prefix_cache: bool = False
    speculate: str = "off"
    joined_by: tuple[str, ...] = ()  # These flags make one server of both devices.

    def flags(self) -> list[str]:
        reuse = [] if self.prefix_cache else ["--no-prefix-cache"]
        return ["--kv-cache-dtype", self.cache, "--speculate", self.speculate, *reuse, *self.joined_by]


TENSOR_PARALLEL = "--tensor-parallel-size", "2"
DISAGGREGATED = "--encode", "1", "--prefill", "1", "--decode", "1"
RUNGS: dict[str, dict[str, object]] = {
    "W8A8": {},
    "+ ReplaySSM": dict(replay_tokens=REPLAY_BUFFER_TOKENS),
    "+ mixed-precision cache": dict(cache="mixed"),
    "+ prefix cache": dict(prefix_cache=True),
    "+ tensor parallelism": dict(joined_by=TENSOR_PARALLEL),
    "+ Layer Split": dict(joined_by=(*TENSOR_PARALLEL, "--layer-split")),
    "+ speculation": dict(speculate="auto"),
    # Two devices are either two ranks or two workers. The workload has no images, so the encode worker only saves the
    # others the vision tower's memory. The MTP layer would not fit beside a whole model.
    "Encode-Prefill-Decode, in place of ranks": dict(joined_by=DISAGGREGATED, speculate="off"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--memory", default="2.05GB", help="of each device")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    folder = model_folder(arguments.model)
    threads = usable_threads() // 2
    sessions = made_up_trace(CONVERSATIONS)
    # Packed copies make the many starts quick. Other benchmarks should not find the copies.
    os.environ["HF_ASSETS_CACHE"] = str(WORK / "ladder")
    for ranks in ((), TENSOR_PARALLEL):
        subprocess.run([servers.HEADRACE, "quantize", folder, *ranks], check=True, stdout=sys.stderr)
    with contextlib.ExitStack() as stack:
        setup = Setup()
        variants = []
        for name, change in RUNGS.items():
            print(f"Starting: {name}", file=sys.stderr)
            setup = replace(setup, **change)
            flags = ["--memory", arguments.memory, *setup.flags()]
            program = WITH_REPLAY.format(setup.replay_tokens)
            replicas = range(1 if setup.joined_by else 2)
            variants.append(
                [stack.enter_context(servers.headrace(folder, threads, *flags, program=program)) for _ in replicas]
            )
        rooms = [sum(server.cache_tokens() for server in replicas) for replicas in variants]
        outcomes = take_turns(variants, sessions, TURNS_AT_A_TIME)
    gains = {name: outcomes[0].seconds / outcome.seconds for name, outcome in zip(RUNGS, outcomes, strict=True)}
    rows = [
        [name, f"{room:,}", f"{outcome.reused:.1%}", f"{outcome.seconds:.0f}", f"{gains[name]:.2f}x"]
        for name, room, outcome in zip(RUNGS, rooms, outcomes, strict=True)
    ]
    print(f"{outcomes[0].prompt_tokens:,} prompt tokens, of which at most {reusable(sessions):.1%} can be reused.\n")
    print_table(["Rung", "Room, tokens", "Reused", "Seconds", "Throughput"], rows)
    if arguments.plot:
        bars = [(name, gain, "") for name, gain in gains.items()]
        save_bars(
            arguments.plot, f"Throughput over W8A8 alone: {arguments.model}, two devices of {arguments.memory}", bars
        )


if __name__ == "__main__":
    main()
