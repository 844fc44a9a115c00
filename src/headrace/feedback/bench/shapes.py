"""The steps that a workload comes to, from the real scheduler and cache over a worker that computes nothing."""

from array import array
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.core.costs import Extent
from headrace.core.plan import SpanResult, StepPlan, StepResult
from headrace.core.request import EngineOutput, Request
from headrace.core.sampling import SamplingParams
from headrace.core.state import BlockKind, StateLayout
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.feedback.bench.workload import DEFAULT_CONCURRENCY, TraceRequest, Workload
from headrace.scheduler.scheduler import Scheduler, SchedulerConfig

MOST_STEPS = 3000


@dataclass(frozen=True)
class StepShape:
    extents: tuple[Extent, ...]
    draws: int  # the head's rows
    count: int = 1  # of the workload's steps that are like it

    @property
    def rows(self) -> int:
        return sum(extent.rows for extent in self.extents)

    @property
    def context(self) -> int:
        return max(extent.start + extent.rows for extent in self.extents)


class _Listener:
    def __init__(self) -> None:
        self.blocks, self.steps = NullBlockStorage(), list[StepShape]()

    def run(self, plan: StepPlan) -> StepResult:
        self.steps.append(StepShape(tuple(map(Extent.of, plan.spans)), sum(len(span.draws) for span in plan.spans)))
        return [SpanResult([0] * len(span.draws)) for span in plan.spans]


class NullBlockStorage:
    """Of a pool that is not there."""

    def copy(self, source: Sequence[int], target: Sequence[int]) -> None: ...

    def settle(self, slot: tuple[int, ...], position: int, pending: int) -> None: ...

    def read(self, kind: BlockKind, blocks: Sequence[int]) -> list[memoryview]:
        return []

    def write(self, kind: BlockKind, blocks: Sequence[int], data: memoryview) -> None: ...


def simulate_steps(workload: Workload, layout: StateLayout, reuse: bool) -> list[StepShape]:
    """Without drafts, and with ample memory. Arrival times mean nothing here, so the concurrency is fixed."""
    conversations, worker = workload.conversations(), _Listener()
    at_once, waiting = workload.max_concurrency or DEFAULT_CONCURRENCY, deque(map(deque, conversations.turns))
    longest = max(turn.input_length + turn.output_length for turns in waiting for turn in turns)
    scheduler = Scheduler(
        KVCacheManager(layout, 8 * at_once * layout.blocks_for(longest), worker.blocks, reuse),
        SchedulerConfig(replay_tokens=0),
    )
    engine, running = Engine(scheduler, worker, Metrics("shapes", scheduler)), 0

    def listen(rest: deque[TraceRequest], update: EngineOutput) -> None:
        nonlocal running
        if update.finish_reason:
            running -= 1
            waiting.extendleft([rest] if rest else [])

    while (waiting or running) and len(worker.steps) < MOST_STEPS:
        while waiting and running < at_once:
            turns, running = waiting.popleft(), running + 1
            turn = turns.popleft()
            prompt = array("i", conversations.prompt(turn, f"{len(worker.steps)} {running}", "", 32000))
            engine.add_request(
                Request(prompt, SamplingParams(), turn.output_length, 0, frozenset(), partial(listen, turns))
            )
        engine.step()
    return worker.steps


def typical(steps: Sequence[StepShape], by_context: bool) -> list[StepShape]:
    """One step for each group that has about the same rows, and if asked about the same context."""
    groups = defaultdict(list)
    for step in steps:
        groups[(step.rows - 1).bit_length(), by_context and step.context.bit_length()].append(step)
    middles = ((sorted(own, key=lambda s: (s.rows, s.context))[len(own) // 2], len(own)) for own in groups.values())
    return [StepShape(step.extents, step.draws, count) for step, count in middles]
