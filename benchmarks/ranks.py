"""What several ranks hold and cost: their bytes, their speed against threads, their exchanges, and Layer Split."""

import argparse
import contextlib
import random
import statistics
from functools import partial
from typing import Any

import torch

from benchmarks import servers
from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio, seconds_of
from benchmarks.speed import MEASURES, Measure
from headrace import LLM, SamplingParams
from headrace.comm.follower import RankWorker
from headrace.comm.mesh import Mesh, RankGroup
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.options import Options
from headrace.core.state import PAGE_TOKENS
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore, Fill

TENSOR, CONTEXT = ("--tensor-parallel-size", "2"), ("--context-parallel-size", "2")
EXCHANGES = 200


class LayersAndHead(CountingStore):
    def blob(self, key: str, size: int, fill: Fill) -> None:
        self.bytes += size * (".layers." in key or key == "head")


def weight_shares(loader: Loader) -> list[float]:
    """Each rank's share of the layers' and the head's bytes."""
    tallies = [LayersAndHead(None) for _ in range(loader.options.ranks + 1)]
    for rank, tally in enumerate(tallies, -1):
        loader.build(tally, Mesh(loader.options, rank) if rank >= 0 else None)
    return [tally.bytes / tallies[0].bytes for tally in tallies[1:]]


def sizes(arguments: argparse.Namespace) -> None:
    def cache(**options: Any) -> str:
        layouts = Loader(model_folder("eleven"), Options(**options)).rank_sizes(lean=True)[1]
        return f"{max(layout.page_bytes for layout in layouts) // PAGE_TOKENS:,}"

    rows = []
    for size in (1, 2, 4):
        share = max(weight_shares(Loader(model_folder(arguments.model), Options(tensor_parallel_size=size))))
        context, split = cache(context_parallel_size=size), cache(context_parallel_size=size, layer_split=size > 1)
        rows.append([size, f"{share:.3f}", cache(tensor_parallel_size=size), context, split])
    print_table(["Ranks", "Weights, tensor", "Cache bytes a token, tensor", "Context", "Layer Split"], rows)


def speed(arguments: argparse.Namespace) -> None:
    folder, tokens = model_folder(arguments.model), random.Random(0)
    measures = [measure for measure in MEASURES if arguments.measure in (None, measure.name)]
    layouts = [(2, ()), (1, TENSOR), (1, (*TENSOR, "--layer-split")), (1, CONTEXT)]

    def rate(server: servers.Server, measure: Measure) -> float:
        def seconds(length: int) -> float:
            return server.seconds_for([random_prompt(measure.prompt, tokens) for _ in range(measure.streams)], length)

        return measure.rate({length: seconds(length) for length in measure.reply_lengths})

    with contextlib.ExitStack() as stack:
        plain = "--speculate", "off", "--no-prefix-cache", "--max-model-len", "4096"
        running = [stack.enter_context(servers.headrace(folder, threads, *plain, *own)) for threads, own in layouts]
        rates = [
            interleave(
                {index: partial(rate, server, measure) for index, server in enumerate(running)}, arguments.rounds
            )
            for measure in measures
        ]
    rows = [["One rank of two threads, tokens/s", *(f"{statistics.median(each[0]):.0f}" for each in rates)]]
    for index, (_, flags) in enumerate(layouts[1:], 1):
        rows.append([" ".join(flags), *(ratio(each[index], each[0]) for each in rates)])
    print_table([arguments.model, *(measure.name for measure in measures)], rows)


def _add_up(group: RankGroup, is_native: bool, rows: int) -> float:
    ops, x = NativeOps(1) if is_native else Ops(torch.device("cpu")), torch.ones(rows, 4096)
    return statistics.median(seconds_of(lambda: ops.sum_ranks(x, group)) for _ in range(EXCHANGES))


def add_up(rank_worker: RankWorker, is_native: bool, rows: int) -> None:
    torch.set_num_threads(1)
    _add_up(rank_worker.mesh.tensor, is_native, rows)


def collectives(arguments: argparse.Namespace) -> None:
    from benchmarks.ranks import add_up  # under the name by which the other rank can import it

    def microseconds(is_native: bool, rows: int) -> str:
        with rank_executor.collective_rpc(add_up, is_native, rows):
            return f"{1e6 * _add_up(rank_executor.mesh.tensor, is_native, rows):,.0f}"

    torch.set_num_threads(1)
    with contextlib.closing(MultiprocExecutor(Options(tensor_parallel_size=2), [None, None])) as rank_executor:
        rank_executor.connect_gloo()
        rows = [[count, microseconds(True, count), microseconds(False, count)] for count in (1, 16, 512)]
    print_table(["Rows of 4,096 summed", "Shared memory, µs", "Gloo, µs"], rows)


def overflow(arguments: argparse.Namespace) -> None:
    """Conversations take turns, each adding a little to a long context."""
    rows, params = [], SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    for layer_split in (False, True):
        source, cached, read = random.Random(0), 0, 0
        histories = [random_prompt(arguments.context, source) for _ in range(arguments.conversations)]
        options = dict(context_parallel_size=2, layer_split=layer_split, memory=arguments.memory, speculate="off")
        with LLM(model_folder("eleven"), **options) as llm:

            def turn(llm: LLM = llm, histories: list[list[int]] = histories, source: random.Random = source) -> None:
                nonlocal cached, read
                for history in histories:
                    output = llm.generate(history, params)
                    cached, read = cached + output.cached_tokens, read + len(history)
                    history += output.token_ids + random_prompt(120, source)

            turn()
            cached = read = 0
            seconds = sum(seconds_of(turn) for _ in range(3))
            room = llm.max_model_len
        rows.append([layer_split, f"{room:,}", f"{cached / read:.1%}", f"{read / seconds:,.0f}"])
    print_table(["Layer Split", "Room, tokens", "Later turns' hit rate", "Prompt tokens/s"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (sizes, speed, collectives, overflow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--measure", choices=[measure.name for measure in MEASURES], help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", default="400MB", help="this and the next two: for overflow")
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--conversations", type=int, default=6)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
