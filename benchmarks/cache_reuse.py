"""How much the prefix cache reuses when it is too small: with conversations that take turns, or on a trace.

This is a simulation. The scheduler and the cache are the real ones, but no model runs, so the figures are the same on
every machine. A trace is in the Mooncake format.
"""

import argparse
import random
from array import array
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from benchmarks.report import print_table
from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.core.plan import BlockStorage, SpanResult
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.core.state import PAGE_TOKENS, Format, PerToken, StateLayout
from headrace.core.tokens import Tokens
from headrace.feedback.bench.workload import Workload
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import Sequence as EngineSequence

NUM_FITTING = 22  # The block pool has room for this many conversations.
OVERLOADS = (1, 1.25, 1.5, 2)
NUM_ROUNDS = 7
FIRST_PROMPT_TOKENS = 1000
REWRITTEN_TOKENS = 4  # Each turn replaces this many tokens at the end of the previous prompt, and the reply.

TRACE_CONCURRENCY = 4
MAX_OUTPUT_TOKENS = 64  # A trace's replies are cut to this length, to save time. No later prompt contains them.


@dataclass(frozen=True)
class Turn:
    conversation: Hashable
    prompt: Tokens
    num_output_tokens: int


@dataclass(frozen=True)
class Rotation:
    """A workload in which conversations take turns."""

    order: Literal["strict", "jittered", "shuffled", "random"] = "strict"
    concurrency: int = 1
    growth: int = 0  # Each turn adds this many tokens.
    system_tokens: int = 0  # All conversations start with the same system prompt of this length.
    lifetime: int = NUM_ROUNDS  # After this many turns, a conversation ends and a new one takes its place.


ROTATIONS = {
    "Strict rotation": Rotation(),
    "Strict, growing, 4 at once": Rotation(concurrency=4, growth=100),
    "Shuffled in each round, growing, system prompt": Rotation("shuffled", growth=100, system_tokens=640),
    "Jittered, 4 at once, system prompt": Rotation("jittered", concurrency=4, system_tokens=640),
    "Any conversation at random": Rotation("random"),
    "Strict, all replaced after 3 turns": Rotation(lifetime=3),
}


class _NoMemory:
    """Stands in for the block pool's memory, which nothing reads here."""

    def __getattr__(self, name: str) -> object:
        return lambda *arguments: None


def layout_with(snapshot_blocks: int) -> StateLayout:
    """Returns a layout in which a snapshot is as large as this many pages. With 0, the model has only attention."""
    return StateLayout([PerToken("pages", 1, 2, Format.FLOAT32)], snapshot_blocks=snapshot_blocks)


def simulate(turns: Sequence[Turn], layout: StateLayout, num_blocks: int, concurrency: int) -> list[int]:
    """Returns each turn's cached tokens. Turns are sent in order, but each waits for its conversation's last to end."""
    scheduler = Scheduler(KVCacheManager(layout, num_blocks, cast(BlockStorage, _NoMemory())), SchedulerConfig())
    unsent = deque(range(len(turns)))
    in_flight: dict[EngineSequence, int] = {}
    num_cached_tokens = [0] * len(turns)
    while unsent or in_flight:
        while len(in_flight) < concurrency:
            busy = {turns[index].conversation for index in in_flight.values()}
            index = next((index for index in unsent if turns[index].conversation not in busy), None)
            if index is None:
                break
            unsent.remove(index)
            sequence = EngineSequence(_request(turns[index]))
            scheduler.add_request(sequence)
            in_flight[sequence] = index
        for sequence in _step(scheduler):
            num_cached_tokens[in_flight.pop(sequence)] = sequence.num_cached_tokens
    return num_cached_tokens


def _request(turn: Turn) -> Request:
    return Request(
        prompt=turn.prompt,
        params=SamplingParams(),
        max_tokens=turn.num_output_tokens,
        seed=0,
        stop_tokens=frozenset(),
        on_output=lambda output: None,
    )


def _step(scheduler: Scheduler) -> Iterator[EngineSequence]:
    """Runs one step in which every sampled token is 0, and yields the sequences that finish."""
    scheduler.admit()
    for sequence, span in scheduler.schedule(draft_tokens={}):
        scheduler.update_from_output(sequence, span)
        outputs = list(sequence.take_outputs(span, SpanResult([0] * len(span.draws))))
        if outputs and outputs[-1].finish_reason:
            scheduler.finish_request(sequence)
            yield sequence


def share_of_proportional(rotation: Rotation, layout: StateLayout, overload: float, num_fitting: int) -> float:
    """Returns the tokens reused, as a share of what a cache would reuse if it degraded exactly in proportion.

    Such a cache serves the part of the conversations that fits. The system prompt counts on neither side. Growing
    conversations have the given overload in the middle round.
    """
    num_conversations = round(num_fitting * overload)
    room = num_fitting * layout.blocks_for(_own_tokens(rotation, min(NUM_ROUNDS, rotation.lifetime) // 2))
    source = random.Random(0)
    turns: list[Turn] = []
    num_sent = [0] * num_conversations
    proportional = 0.0
    for place in _places_in_order(rotation, num_conversations, source):
        generation, turn_number = divmod(num_sent[place], rotation.lifetime)
        num_sent[place] += 1
        num_own = _own_tokens(rotation, turn_number)
        prompt = array("i", [1]) * rotation.system_tokens
        prompt += array("i", [2 + generation * num_conversations + place]) * (num_own - REWRITTEN_TOKENS)
        prompt += array("i", [-1 - turn_number]) * REWRITTEN_TOKENS
        turns.append(Turn(place, prompt, num_output_tokens=source.randint(2, 6)))
        if turn_number:
            share_that_fits = min(1.0, room / (num_conversations * layout.blocks_for(num_own)))
            proportional += share_that_fits * (_own_tokens(rotation, turn_number - 1) - REWRITTEN_TOKENS)

    # Beside the conversations, the pool holds the system prompt, and the snapshot that each running request saves.
    system_blocks = layout.blocks_for(rotation.system_tokens) if rotation.system_tokens else 0
    num_blocks = room + system_blocks + rotation.concurrency * (layout.snapshot_blocks + 1)
    cached = simulate(turns, layout, num_blocks, rotation.concurrency)
    return sum(max(0, count - rotation.system_tokens) for count in cached) / proportional


def _own_tokens(rotation: Rotation, turn_number: int) -> int:
    """Returns the length of a turn's prompt without the system prompt."""
    return FIRST_PROMPT_TOKENS + rotation.growth * turn_number


def _places_in_order(rotation: Rotation, num_conversations: int, source: random.Random) -> Iterator[int]:
    """Yields, for every turn of every round, the index of the conversation that takes it."""
    places = range(num_conversations)
    for _ in range(NUM_ROUNDS):
        match rotation.order:
            case "strict":
                yield from places
            case "jittered":
                yield from sorted(places, key=lambda place: source.gauss(place, num_conversations / 8))
            case "shuffled":
                yield from source.sample(places, k=num_conversations)
            case "random":
                yield from source.choices(places, k=num_conversations)


def read_trace(path: Path) -> list[Turn]:
    """Returns a trace's requests: every session's first turn, then every session's second, and so on."""
    trace = Workload(trace=path).conversations()
    turns: list[Turn] = []
    for turn_number in range(max(map(len, trace.turns))):
        for session, lines in enumerate(trace.turns):
            if turn_number >= len(lines):
                continue
            line = lines[turn_number]
            prompt = array("i")
            for hash_id in line.hash_ids:
                prompt += array("i", [1 + hash_id]) * trace.block_size
            # The tokens past the last id belong to this request alone.
            prompt += array("i", [-1 - len(turns)]) * (line.input_length - len(prompt))
            turns.append(Turn(session, prompt[: line.input_length], min(line.output_length, MAX_OUTPUT_TOKENS)))
    return turns


def _trace_rows(turns: Sequence[Turn], layout: StateLayout, pool_tokens: Sequence[int]) -> Iterator[list[str]]:
    num_prompt_tokens = sum(len(turn.prompt) for turn in turns)
    longest = max(len(turn.prompt) + turn.num_output_tokens for turn in turns)
    for size in pool_tokens:
        num_blocks = size // PAGE_TOKENS
        if num_blocks < layout.blocks_for(longest):
            yield [f"{size:,}", "The longest request does not fit"]
        else:
            cached = simulate(turns, layout, num_blocks, TRACE_CONCURRENCY)
            yield [f"{size:,}", f"{sum(cached) / num_prompt_tokens:.1%}"]


def _rotation_rows(layout: StateLayout, num_fitting: int) -> Iterator[list[str]]:
    for name, rotation in ROTATIONS.items():
        shares = [share_of_proportional(rotation, layout, overload, num_fitting) for overload in OVERLOADS]
        yield [name, *(f"{share:.0%}" for share in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", nargs="?", type=Path)
    parser.add_argument("--snapshot-blocks", type=int, nargs="+", default=[0, 2, 30], help="a snapshot's size in pages")
    parser.add_argument("--fitting", type=int, default=NUM_FITTING, help="the conversations that fit, without a trace")
    parser.add_argument(
        "--pool-tokens",
        type=int,
        nargs="+",
        default=[10_000, 15_000, 20_000, 30_000, 100_000],
        help="the block pool's sizes for a trace, in tokens of pages",
    )
    arguments = parser.parse_args()
    turns = read_trace(arguments.trace) if arguments.trace else None
    for snapshot_blocks in arguments.snapshot_blocks:
        layout = layout_with(snapshot_blocks)
        title = f"Snapshots of {snapshot_blocks} pages" if snapshot_blocks else "Attention only"
        if turns:
            header = [f"{title}: pool size in tokens", "Prompt tokens reused"]
            print_table(header, _trace_rows(turns, layout, arguments.pool_tokens))
        else:
            header = [f"{title}: reuse over the proportional share", *(f"{each}x as many as fit" for each in OVERLOADS)]
            print_table(header, _rotation_rows(layout, arguments.fitting))


if __name__ == "__main__":
    main()
