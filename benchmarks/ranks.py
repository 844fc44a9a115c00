"""Measures what several ranks hold and cost: memory, speed against threads, collectives, plans, and Layer Split."""

import argparse
import contextlib
import itertools
import pickle
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import servers
from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio, seconds_of
from benchmarks.speed import MEASURES, Measure
from headrace import LLM, SamplingParams
from headrace.comm.mesh import Mesh, RankGroup
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.comm.worker_main import WorkerContext
from headrace.core.options import Options
from headrace.core.plan import SamplingMetadata, Span, StepPlan
from headrace.core.state import PAGE_TOKENS
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore, Fill
from headrace.worker.block_table_diffs import PlanDecoder, PlanEncoder

TENSOR_PARALLEL = ("--tensor-parallel-size", "2")
CONTEXT_PARALLEL = ("--context-parallel-size", "2")
NUM_ALL_REDUCES = 200


class LayersAndHeadStore(CountingStore):
    """Counts only the bytes of the decoder layers and of the output head."""

    def blob(self, key: str, size: int, fill: Fill) -> None:
        if ".layers." in key or key == "head":
            self.bytes += size


def weight_shares(loader: Loader) -> list[float]:
    """Returns each rank's fraction of the bytes of the decoder layers and the output head."""

    def count_bytes(mesh: Mesh | None) -> int:
        store = LayersAndHeadStore(None)
        loader.build(store, mesh)
        return store.bytes

    total = count_bytes(None)
    return [count_bytes(Mesh(loader.options, rank)) / total for rank in range(loader.options.ranks)]


def sizes(arguments: argparse.Namespace) -> None:
    """Prints the weights and the KV cache of the rank that has the most."""

    def cache_bytes_per_token(**options: Any) -> str:
        _, layouts = Loader(model_folder("eleven"), Options(**options)).rank_sizes(lean=True)
        return f"{max(layout.page_bytes for layout in layouts) // PAGE_TOKENS:,}"

    rows = []
    for size in (1, 2, 4):
        weights = max(weight_shares(Loader(model_folder(arguments.model), Options(tensor_parallel_size=size))))
        tensor = cache_bytes_per_token(tensor_parallel_size=size)
        context = cache_bytes_per_token(context_parallel_size=size)
        layer_split = cache_bytes_per_token(context_parallel_size=size, layer_split=size > 1)
        rows.append([size, f"{weights:.3f}", tensor, context, layer_split])
    print_table(["Ranks", "Weights, tensor", "Cache bytes a token, tensor", "Context", "Layer Split"], rows)


def speed(arguments: argparse.Namespace) -> None:
    """Compares two ranks of one thread each with one rank of two threads."""
    folder = model_folder(arguments.model)
    rng = random.Random(0)
    measures = [measure for measure in MEASURES if arguments.measure in (None, measure.name)]
    baseline = ()
    variants = [TENSOR_PARALLEL, (*TENSOR_PARALLEL, "--layer-split"), CONTEXT_PARALLEL]
    common_flags = ("--speculate", "off", "--no-prefix-cache", "--max-model-len", "4096")

    def rate(server: servers.Server, measure: Measure) -> float:
        def seconds(length: int) -> float:
            return server.seconds_for([random_prompt(measure.prompt, rng) for _ in range(measure.streams)], length)

        return measure.rate({length: seconds(length) for length in measure.reply_lengths})

    with contextlib.ExitStack() as stack:
        running = {baseline: stack.enter_context(servers.headrace(folder, 2, *common_flags))}
        for flags in variants:
            running[flags] = stack.enter_context(servers.headrace(folder, 1, *common_flags, *flags))
        results = []
        for measure in measures:
            runs = {flags: partial(rate, server, measure) for flags, server in running.items()}
            results.append(interleave(runs, arguments.rounds))
    rows = [["One rank of two threads, tokens/s", *(f"{statistics.median(rates[baseline]):.0f}" for rates in results)]]
    for flags in variants:
        rows.append([" ".join(flags), *(ratio(rates[flags], rates[baseline]) for rates in results)])
    print_table([arguments.model, *(measure.name for measure in measures)], rows)


def _time_all_reduce(group: RankGroup, is_native: bool, rows: int) -> float:
    ops = NativeOps(1) if is_native else Ops(torch.device("cpu"))
    x = torch.ones(rows, 4096)
    return statistics.median(seconds_of(lambda: ops.sum_ranks(x, group)) for _ in range(NUM_ALL_REDUCES))


def all_reduce_on_follower(rank_worker: WorkerContext, is_native: bool, rows: int) -> None:
    torch.set_num_threads(1)
    _time_all_reduce(rank_worker.get(Mesh).tensor, is_native, rows)


def collectives(arguments: argparse.Namespace) -> None:
    """Times all_reduce between two ranks, over shared memory and over Gloo."""
    # Here this module is `__main__`, a name under which the follower could not import the function.
    from benchmarks.ranks import all_reduce_on_follower

    def microseconds(is_native: bool, rows: int) -> str:
        with executor.collective_rpc(all_reduce_on_follower, is_native, rows):
            return f"{1e6 * _time_all_reduce(executor.mesh.tensor, is_native, rows):,.0f}"

    torch.set_num_threads(1)
    with contextlib.closing(MultiprocExecutor(Options(tensor_parallel_size=2), cpus=[None, None])) as executor:
        executor.connect_gloo()
        rows = [[count, microseconds(True, count), microseconds(False, count)] for count in (1, 16, 512)]
    print_table(["Rows of 4,096 summed", "Shared memory, µs", "Gloo, µs"], rows)


def plans(arguments: argparse.Namespace) -> None:
    """Measures what it takes to send a follower a decode step's plan, with whole block tables and with differences.

    The plans are made up, and no model runs. Each request has a state slot of 256 blocks.
    """
    rows = []
    for num_requests, context in ((1, 4096), (1, 131_072), (32, 131_072), (32, 1_048_576)):
        steps = _decode_plans(num_requests, context, slot_blocks=256, num_steps=1 + 2 * PAGE_TOKENS)
        whole = _measure_sending(steps, encode=lambda plan: plan, decode=lambda plan: plan)
        differences = _measure_sending(steps, encode=PlanEncoder().encode, decode=PlanDecoder().decode)
        rows.append([num_requests, f"{context:,}", *whole, *differences])
    print_table(["Requests", "Context", "Whole tables, bytes a step", "µs", "Differences, bytes a step", "µs"], rows)


def _decode_plans(num_requests: int, context: int, slot_blocks: int, num_steps: int) -> list[StepPlan]:
    blocks = itertools.count()
    slots = [tuple(itertools.islice(blocks, slot_blocks)) for _ in range(num_requests)]
    tables = [tuple(itertools.islice(blocks, context // PAGE_TOKENS)) for _ in range(num_requests)]
    steps = []
    for position in range(context, context + num_steps):
        if position % PAGE_TOKENS == 0:
            tables = [(*pages, next(blocks)) for pages in tables]
        sampling = SamplingMetadata(seed=0, position=position + 1, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
        spans = [Span(position, (0,), slot, pages, (sampling,)) for slot, pages in zip(slots, tables, strict=True)]
        steps.append(StepPlan(tuple(spans)))
    return steps


def _measure_sending(
    steps: list[StepPlan], encode: Callable[[StepPlan], Any], decode: Callable[[Any], StepPlan]
) -> list[str]:
    """Returns the mean bytes and microseconds for each step but the first, which must send every table whole."""

    def send(plan: StepPlan) -> int:
        data = pickle.dumps(encode(plan))
        decode(pickle.loads(data))
        return len(data)

    send(steps[0])
    start = time.perf_counter()
    sizes = [send(plan) for plan in steps[1:]]
    seconds = time.perf_counter() - start
    return [f"{statistics.mean(sizes):,.0f}", f"{1e6 * seconds / len(sizes):,.0f}"]


def overflow(arguments: argparse.Namespace) -> None:
    """Conversations take turns, each adding a little to a long context, in more tokens than one rank can cache."""
    rows = []
    for layer_split in (False, True):
        rng = random.Random(0)
        histories = [random_prompt(arguments.context, rng) for _ in range(arguments.conversations)]
        options = dict(context_parallel_size=2, layer_split=layer_split, memory=arguments.memory, speculate="off")
        with LLM(model_folder("eleven"), **options) as llm:
            _take_turns(llm, histories, rng, num_turns=1)
            start = time.perf_counter()
            prompt_tokens, cached_tokens = _take_turns(llm, histories, rng, num_turns=3)
            seconds = time.perf_counter() - start
            capacity = llm.max_model_len
        hit_rate = cached_tokens / prompt_tokens
        rows.append([layer_split, f"{capacity:,}", f"{hit_rate:.1%}", f"{prompt_tokens / seconds:,.0f}"])
    print_table(["Layer Split", "Room, tokens", "Later turns' hit rate", "Prompt tokens/s"], rows)


def _take_turns(llm: LLM, histories: list[list[int]], rng: random.Random, num_turns: int) -> tuple[int, int]:
    """Extends every conversation by some turns. Returns the prompt tokens sent, and how many of those were cached."""
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
    prompt_tokens = 0
    cached_tokens = 0
    for _ in range(num_turns):
        for history in histories:
            output = llm.generate(history, params)
            prompt_tokens += len(history)
            cached_tokens += output.cached_tokens
            history.extend(output.token_ids + random_prompt(120, rng))
    return prompt_tokens, cached_tokens


def main() -> None:
    parts = {part.__name__: part for part in (sizes, speed, collectives, plans, overflow)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--measure", choices=[measure.name for measure in MEASURES], help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", default="400MB", help="for overflow: the memory of each rank")
    parser.add_argument("--context", type=int, default=4096, help="for overflow: the tokens of each first prompt")
    parser.add_argument("--conversations", type=int, default=6, help="for overflow: how many take turns")
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
