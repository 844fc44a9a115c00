"""Some workers and a front end under some traffic, in simulated time."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NoReturn

from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.cluster.dispatcher import Dispatcher
from headrace.cluster.endpoint import EndpointConfig, WorkerEndpoint
from headrace.cluster.messages import Address, KVChunk, Message, Payload
from headrace.cluster.prefix_index import PrefixIndex
from headrace.cluster.router import WorkerHandle
from headrace.core.disagg import Role
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS, SpanResult, StepPlan, StepResult
from headrace.core.request import EngineOutput, GrammarSpec, Request
from headrace.core.sampling import SamplingParams
from headrace.core.sizes import ceil_div
from headrace.engine.engine import Engine
from headrace.engine.metrics import Metrics
from headrace.feedback.bench.load import RequestTiming, arrival_times
from headrace.feedback.bench.shapes import NullBlockStorage
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.design import WorkerDesign
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.network import SimulatedNetwork, SimulatedWorker, Timeline
from headrace.feedback.plan.traffic import Traffic
from headrace.scheduler.scheduler import Scheduler, SchedulerConfig

MOST_REPLY_TOKENS = 25_000  # that are simulated one by one; with more, one step stands for several
MOST_STRIDE = 16
LATENCY_SECONDS = 200e-6

Deployment = Mapping[Role, tuple[WorkerDesign, int]]  # each pool's design, and its workers


@dataclass(frozen=True)
class SimulationResult:
    timings: list[RequestTiming]
    busy_seconds: dict[Role, float]  # of a pool's average worker
    most_blocks: dict[Role, int]  # that any of its workers ever touched
    stride: int


class _Model:
    """A worker that only adds up what its steps would take. Each stands for `stride` steps."""

    def __init__(self, design: WorkerDesign, stride: int) -> None:
        self.blocks, self._pace, self._stride, self._seconds = NullBlockStorage(), design.pace, stride, 0.0
        self.cache, self._touched = (
            KVCacheManager(design.layout, design.blocks, self.blocks, design.options.prefix_cache),
            0,
        )

    def run(self, plan: StepPlan) -> StepResult:
        streams = [span.start for span in plan.spans if len(span.tokens) == 1]
        rows = sum(len(span.tokens) for span in plan.spans) - len(streams)
        steps = self._stride if streams else ceil_div(rows, MAX_NUM_BATCHED_TOKENS)
        middle = sum((span.start + span.end) / 2 * len(span.tokens) for span in plan.spans if len(span.tokens) > 1)
        start = max(0, middle / rows - rows / steps / 2) if rows else 0
        step = self._pace.step(len(streams), sum(streams) / max(1, len(streams)), rows / steps, start)
        filled, self._touched = (
            (self.cache.num_touched_blocks - self._touched) * self.cache.layout.block_bytes,
            self.cache.num_touched_blocks,
        )
        self._seconds = steps * sum(step.values()) + filled * self._pace.fill_seconds
        return [SpanResult([0] * len(span.draws)) for span in plan.spans]

    def spent(self) -> float:
        return self._seconds


class Simulation:
    def __init__(self, cell: Deployment, device: DeviceProfile, traffic: Traffic, workload: Workload) -> None:
        self._traffic, self._timeline, self._timings = traffic, Timeline(), list[RequestTiming]()
        replies = sum(turn.output_length for turns in traffic.turns for turn in turns)
        # A reply still takes several steps, so that streams come and go as they would.
        shortest = max(1, replies // sum(map(len, traffic.turns)) // 8)
        self._stride = min(ceil_div(replies, MOST_REPLY_TOKENS), MOST_STRIDE, shortest)
        design = cell["decode"][0]

        def seconds_of(message: Message, payload: Payload) -> float:
            return (
                design.serialized_bytes[message.kind] / device.network_bandwidth if isinstance(message, KVChunk) else 0
            )

        self._network = SimulatedNetwork(self._timeline, seconds_of, LATENCY_SECONDS)
        self._front = Dispatcher("plan", map(str, count()), design.options.prefix_cache, has_encode_workers=False)
        self._pools = {role: [self._start(role, n, own) for n in range(size)] for role, (own, size) in cell.items()}
        self._times = arrival_times(workload, traffic.turns)
        self._waiting, self._places = deque[int](), workload.max_concurrency

    def run(self) -> SimulationResult:
        self._timeline.run()
        self._began = self._timeline.now  # once every worker has reported
        for number, times in enumerate(self._times):
            self._timeline.at(self._began + times[0], partial(self._arrive, number))
        self._timeline.run()
        busy = {role: sum(each.busy_seconds for each, _ in own) / len(own) for role, own in self._pools.items()}
        blocks = {role: max(cache.num_touched_blocks for _, cache in own) for role, own in self._pools.items()}
        return SimulationResult(self._timings, busy, blocks, self._stride)

    def _start(self, role: Role, number: int, design: WorkerDesign) -> tuple[SimulatedWorker, KVCacheManager]:
        model, usual = _Model(design, self._stride), SchedulerConfig()
        limits = SchedulerConfig(
            usual.max_num_batched_tokens * self._stride,
            usual.max_prefill_tokens_beside_decode * self._stride,
            replay_tokens=0,
        )
        process = SimulatedWorker(self._network, Address(role, number), model.spent, poll_seconds=1.0)
        process.stepper = engine = Engine(
            scheduler := Scheduler(model.cache, limits), model, Metrics("plan", scheduler)
        )
        terms = EndpointConfig(b"", dict.fromkeys(design.serialized_bytes, 0), 0)
        process.endpoint = WorkerEndpoint(engine, terms, process.connect, self._timeline.clock, _no_guide)
        link, directory = (
            self._network.connect(self._front, process.address),
            PrefixIndex(design.layout.snapshot_blocks > 0),
        )
        self._front.add_worker(WorkerHandle(f"{role}-{number}", role, process.address, link, directory))
        return process, model.cache

    def _arrive(self, conversation: int) -> None:
        if self._places == 0:
            self._waiting.append(conversation)
        else:
            self._places = self._places and self._places - 1
            self._ask(conversation, 0)

    def _ask(self, conversation: int, index: int) -> None:
        turn, due = self._traffic.turns[conversation][index], self._timeline.now
        heard: list[tuple[float, EngineOutput]] = []

        def listen(update: EngineOutput) -> None:
            if not heard:
                heard.append((self._timeline.now, update))
            if update.finish_reason:
                first, opening = heard[0]
                seconds = (self._timeline.now - first) * (turn.output_length - 1) / max(1, (steps - 1) * self._stride)
                sizes = turn.input_length, opening.num_cached_tokens, turn.output_length
                self._timings.append(RequestTiming(due, first, first + seconds, *sizes))
                self._go_on(conversation, index + 1)

        steps, prompt = 1 + ceil_div(turn.output_length - 1, self._stride), self._traffic.prompt(conversation, turn)
        self._front.add([Request(prompt, SamplingParams(), steps, 0, frozenset(), listen)])

    def _go_on(self, conversation: int, index: int) -> None:
        now = self._timeline.now
        if index < len(times := self._times[conversation]):
            self._timeline.at(max(now, self._began + times[index]), partial(self._ask, conversation, index))
        elif self._waiting:
            self._timeline.at(now, partial(self._ask, self._waiting.popleft(), 0))
        elif self._places is not None:
            self._places += 1


def _no_guide(rules: GrammarSpec) -> NoReturn:
    raise NotImplementedError("a simulated request has no grammar")
