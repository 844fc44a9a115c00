"""Times single steps: ReplaySSM against plain state updates, and verifying drafts against decoding."""

import argparse
import random
import statistics
from array import array
from functools import partial

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio, seconds_of
from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.core.hooks import Hooks
from headrace.core.options import Options
from headrace.core.plan import Span, StepPlan
from headrace.core.request import Request
from headrace.core.sampling import SamplingParams
from headrace.core.sizes import format_size
from headrace.core.state import REPLAY_BUFFER_TOKENS, StateLayout
from headrace.scheduler.config import SchedulerConfig
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import Sequence
from headrace.service.loading import Loader
from headrace.service.memory_budget import MemoryContext
from headrace.service.starting import LoadedModel, load_model

CYCLE = REPLAY_BUFFER_TOKENS + 1  # The steps from one write of the state to the next.


class DecodingBatch:
    """A batch of decoding sequences, whose steps are timed."""

    def __init__(self, loaded: LoadedModel, count: int) -> None:
        self._loaded = loaded
        self._rng = random.Random(0)
        cache = KVCacheManager(
            loaded.whole_layout, loaded.placement.num_blocks, loaded.runner.blocks, enable_prefix_caching=False
        )
        self._scheduler = Scheduler(cache, SchedulerConfig())
        for seed in range(count):
            prompt = array("i", random_prompt(16, self._rng))
            self._scheduler.add_request(
                Sequence(Request(prompt, SamplingParams(), 10**6, seed, frozenset(), lambda output: None))
            )
        self.state_bytes: dict[int, list[int]] = {}  # For each `replay_tokens`, the bytes that each span moved.
        while self._scheduler.waiting or not all(sequence.is_decoding for sequence in self._scheduler.running):
            self.step(0)

    def step(self, replay_tokens: int, drafts: int = 0) -> float:
        self._scheduler.config = SchedulerConfig(replay_tokens=replay_tokens)
        self._scheduler.admit()
        decoding = self._scheduler.allocate_draft_slots()
        batch = self._scheduler.schedule({sequence: tuple(random_prompt(drafts, self._rng)) for sequence in decoding})
        plan = StepPlan(tuple(span for _, span in batch))
        results: list = []
        seconds = seconds_of(lambda: results.extend(self._loaded.runner.run(plan)))
        for (sequence, span), result in zip(batch, results, strict=True):
            self._scheduler.update_from_output(sequence, span)
            list(sequence.take_outputs(span, result))
            self.state_bytes.setdefault(replay_tokens, []).append(bytes_moved(self._loaded.whole_layout, span))
        return seconds

    def cycle(self, replay_tokens: int) -> float:
        return sum(self.step(replay_tokens) for _ in range(CYCLE)) / CYCLE


def bytes_moved(layout: StateLayout, span: Span) -> int:
    """Returns the bytes of state and replay buffers that a span moves. It writes the state only if it commits."""
    commits = span.unsettled < len(span.tokens)
    num_entries = span.pending + min(span.unsettled, len(span.tokens))
    return sum(
        (1 + commits) * buffer.state.parts * buffer.state.part_bytes
        + num_entries * buffer.parts * buffer.part_bytes // buffer.entries
        for buffer in layout.replay_buffers
    )


def compare_replay(loaded: LoadedModel, rounds: int) -> None:
    rows = []
    for count in (1, 16, 64):
        decoding = DecodingBatch(loaded, count)
        times = interleave(
            {replay_tokens: partial(decoding.cycle, replay_tokens) for replay_tokens in (0, REPLAY_BUFFER_TOKENS)},
            rounds * (4 if count == 1 else 1),
        )
        plain, replayed = (statistics.mean(decoding.state_bytes[replay_tokens]) for replay_tokens in times)
        milliseconds = [f"{1000 * statistics.median(values):.1f}" for values in times.values()]
        rows.append(
            [count, *milliseconds, ratio(times[REPLAY_BUFFER_TOKENS], times[0]), f"{replayed / plain - 1:+.1%}"]
        )
    print_table(["Streams", "Plain, ms", "ReplaySSM, ms", "Time ratio", "State bytes moved"], rows)
    layout = loaded.whole_layout
    state = sum(each.state.parts * each.state.part_bytes for each in layout.replay_buffers)
    slot = layout.slot_blocks * layout.block_bytes
    print(
        f"With four drafts, a request's slot is {format_size(slot)}; five states would be {format_size(5 * state)}.\n"
    )


def compare_verifying(loaded: LoadedModel, rounds: int) -> None:
    decoding = DecodingBatch(loaded, 1)
    times = interleave(
        {rows: partial(decoding.step, REPLAY_BUFFER_TOKENS, rows - 1) for rows in (1, 2, 4, 6)}, 8 * rounds
    )
    print_table(
        ["Tokens verified", "Time against one step"], [[rows, ratio(times[rows], times[1])] for rows in (2, 4, 6)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="mini")
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    loaded = load_model(Loader(model_folder(arguments.model), Options(speculate="off")), MemoryContext(), Hooks())
    compare_replay(loaded, arguments.rounds)
    compare_verifying(loaded, arguments.rounds)


if __name__ == "__main__":
    main()
