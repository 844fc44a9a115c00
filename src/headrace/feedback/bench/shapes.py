"""Finds the batch shapes that a workload produces, by running the real scheduler and cache without a model."""

from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from headrace.core.costs import Extent
from headrace.core.plan import SpanResult, StepPlan, StepResult
from headrace.core.request import EngineOutput, Request
from headrace.core.sampling import SamplingParams
from headrace.core.state import BlockKind, StateLayout
from headrace.engine.builder import build_engine
from headrace.engine.executor import InlineExecutor
from headrace.feedback.bench.workload import DEFAULT_CONCURRENCY, TraceRequest, Workload
from headrace.scheduler.config import SchedulerConfig

MAX_SIMULATED_STEPS = 3000
DUMMY_VOCAB_SIZE = 32000  # No model reads the tokens. They only have to differ, for the prefix cache.


@dataclass(frozen=True)
class StepShape:
    extents: tuple[Extent, ...]  # The start position and the number of rows of each sequence in the batch.
    num_sampled_rows: int  # The rows that a token is sampled from, which are all that the LM head computes.
    count: int = 1  # How many of the workload's steps this one stands for.

    @property
    def num_rows(self) -> int:
        return sum(extent.rows for extent in self.extents)

    @property
    def context_length(self) -> int:
        """The length of the longest sequence at the end of the step."""
        return max(extent.start + extent.rows for extent in self.extents)


class NullBlockStorage:
    """Stands in for the block pool's memory in a simulation, where blocks are allocated but hold no data."""

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None: ...

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None: ...

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> list[memoryview]:
        return []

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None: ...


class _ShapeRecordingRunner:
    """A model runner that records each step's shape, computes nothing, and always samples token 0."""

    def __init__(self) -> None:
        self.blocks = NullBlockStorage()
        self.steps: list[StepShape] = []

    def run(self, plan: StepPlan) -> StepResult:
        extents = tuple(Extent.of(span) for span in plan.spans)
        self.steps.append(StepShape(extents, num_sampled_rows=sum(len(span.draws) for span in plan.spans)))
        return [SpanResult([0] * len(span.draws)) for span in plan.spans]


def simulate_steps(workload: Workload, layout: StateLayout, prefix_cache: bool) -> list[StepShape]:
    """Return the shape of each step of a workload, without speculation and with ample memory.

    Steps take no time here, so arrival times are ignored and the concurrency is constant.
    """
    conversations = workload.conversations()
    concurrency = workload.max_concurrency or DEFAULT_CONCURRENCY
    waiting = deque(deque(turns) for turns in conversations.turns)  # The remaining turns of each idle conversation.
    max_length = max(turn.input_length + turn.output_length for turns in waiting for turn in turns)

    runner = _ShapeRecordingRunner()
    num_blocks = 8 * concurrency * layout.blocks_for(max_length)
    config = SchedulerConfig(replay_tokens=0)
    engine = build_engine(
        "shapes", InlineExecutor(runner), layout, num_blocks, config, enable_prefix_caching=prefix_cache
    )
    num_running = 0

    def on_output(remaining_turns: deque[TraceRequest], output: EngineOutput) -> None:
        nonlocal num_running
        if output.finish_reason:
            num_running -= 1
            if remaining_turns:
                waiting.appendleft(remaining_turns)

    while (waiting or num_running) and len(runner.steps) < MAX_SIMULATED_STEPS:
        while waiting and num_running < concurrency:
            turns = waiting.popleft()
            turn = turns.popleft()
            num_running += 1
            request_key = f"{len(runner.steps)} {num_running}"
            prompt = array("i", conversations.prompt(turn, request_key, salt="", vocab_size=DUMMY_VOCAB_SIZE))
            engine.add_request(
                Request(prompt, SamplingParams(), turn.output_length, 0, frozenset(), partial(on_output, turns))
            )
        engine.step()
    return runner.steps


def representative_steps(steps: Sequence[StepShape], group_by_context: bool) -> list[StepShape]:
    """Bucket steps by their rows, in powers of two, and return the median step of each bucket with the bucket's size.

    With `group_by_context`, the context length is bucketed too, for ops such as attention whose cost depends on it.
    """
    buckets = defaultdict(list)
    for step in steps:
        row_bucket = (step.num_rows - 1).bit_length()
        context_bucket = step.context_length.bit_length() if group_by_context else 0
        buckets[row_bucket, context_bucket].append(step)
    representatives = []
    for bucket in buckets.values():
        bucket.sort(key=lambda step: (step.num_rows, step.context_length))
        representatives.append(replace(bucket[len(bucket) // 2], count=len(bucket)))
    return representatives
