"""Simulates a front end and its workers under some traffic. Only the model and the network are not the real code."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NoReturn

from headrace.cache.kv_cache_manager import KVCacheManager
from headrace.cluster.dispatcher import Dispatcher
from headrace.cluster.endpoint import EndpointConfig, WorkerEndpoint
from headrace.cluster.kv_transfer import RemoteKVConnector
from headrace.cluster.messages import KVChunk, Message
from headrace.cluster.prefix_index import PrefixIndex
from headrace.cluster.router import WorkerHandle
from headrace.comm.channel import Address, Payload
from headrace.core.disagg import Role
from headrace.core.plan import SpanResult, StepPlan, StepResult
from headrace.core.request import EngineOutput, GrammarSpec, Request
from headrace.core.sampling import SamplingParams
from headrace.core.sizes import ceil_div
from headrace.engine.builder import build_engine
from headrace.engine.executor import InlineExecutor
from headrace.feedback.bench.load import RequestTiming, arrival_times
from headrace.feedback.bench.shapes import NullBlockStorage
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.design import WorkerDesign
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.network import SimulatedNetwork, SimulatedWorker, Timeline
from headrace.feedback.plan.traffic import Traffic
from headrace.scheduler.config import SchedulerConfig

# Up to this many output tokens are simulated one by one. Beyond that, to keep the simulation quick, each simulated
# step stands for several real ones. That number is the stride.
MAX_SIMULATED_OUTPUT_TOKENS = 25_000
MAX_STRIDE = 16
MIN_STEPS_PER_OUTPUT = 8  # The average request keeps this many steps, so that the batch still changes as it would.
NETWORK_LATENCY_SECONDS = 200e-6


@dataclass(frozen=True)
class WorkerGroup:
    """The identical workers of one role."""

    design: WorkerDesign
    num_workers: int


Deployment = Mapping[Role, WorkerGroup]


@dataclass(frozen=True)
class SimulationResult:
    timings: list[RequestTiming]
    busy_seconds: dict[Role, float]  # The mean over a role's workers.
    max_touched_blocks: dict[Role, int]  # The most distinct blocks that any one of a role's workers wrote to.
    stride: int


class _CostModelRunner:
    """Takes the model runner's place. It looks up each step's time in the cost model, and always samples token 0."""

    cache: KVCacheManager  # The caller sets this once it has built the engine.

    def __init__(self, design: WorkerDesign, stride: int) -> None:
        self.blocks = NullBlockStorage()
        self._block_bytes = design.layout.block_bytes
        self._cost_model = design.cost_model
        self._step_tokens = design.placement.scheduler_config.max_num_batched_tokens
        self._is_streaming = design.is_streaming
        self._stride = stride
        self._num_touched_blocks = 0
        self._last_step_seconds = 0.0

    def run(self, plan: StepPlan) -> StepResult:
        decodes = [span for span in plan.spans if len(span.tokens) == 1]
        prefills = [span for span in plan.spans if len(span.tokens) > 1]
        num_prefill_tokens = sum(len(span.tokens) for span in prefills)
        num_real_steps = self._stride if decodes else ceil_div(num_prefill_tokens, self._step_tokens)
        # A worker that streams experts keeps a chunk in one step, and the other steps of the stride only decode.
        num_mixed_steps = 1 if self._is_streaming else num_real_steps
        chunk_tokens = num_prefill_tokens / num_mixed_steps

        # The cost model takes one prefill chunk, so it gets one that is centred on the tokens' mean position.
        chunk_start = 0.0
        if prefills:
            position_sum = sum((span.start + span.end) / 2 * len(span.tokens) for span in prefills)
            chunk_start = max(0, position_sum / num_prefill_tokens - chunk_tokens / 2)
        decode_context = sum(span.start for span in decodes) / max(1, len(decodes))
        mixed_step = self._cost_model.step_seconds(len(decodes), decode_context, chunk_tokens, chunk_start)
        seconds = num_mixed_steps * sum(mixed_step.values())
        if num_real_steps > num_mixed_steps:
            decode_step = self._cost_model.step_seconds(len(decodes), decode_context, 0, 0)
            seconds += (num_real_steps - num_mixed_steps) * sum(decode_step.values())

        # Blocks that are written for the first time cost page faults.
        new_bytes = (self.cache.num_touched_blocks - self._num_touched_blocks) * self._block_bytes
        self._num_touched_blocks = self.cache.num_touched_blocks
        self._last_step_seconds = seconds + new_bytes * self._cost_model.page_fault_seconds_per_byte
        return [SpanResult([0] * len(span.draws)) for span in plan.spans]

    def last_step_seconds(self) -> float:
        return self._last_step_seconds


class Simulation:
    """One run of some traffic on a deployment. It also plays the client, in the way that `bench` sends a workload."""

    def __init__(self, deployment: Deployment, device: DeviceProfile, traffic: Traffic, workload: Workload) -> None:
        self._traffic = traffic
        self._stride = _choose_stride(traffic)
        self._timeline = Timeline()
        self._timings: list[RequestTiming] = []
        self._arrival_times = arrival_times(workload, traffic.turns)
        self._start_time = 0.0
        self._max_concurrency = workload.max_concurrency
        self._num_active_conversations = 0
        self._waiting_conversations = deque[int]()

        decode_design = deployment["decode"].design

        def transmit_seconds(message: Message, payload: Payload) -> float:
            """Only KV transfers take time. Their payloads are empty here, so the size comes from the design."""
            if isinstance(message, KVChunk):
                return decode_design.transfer_bytes[message.kind] / device.network_bandwidth
            return 0

        self._network = SimulatedNetwork(self._timeline, transmit_seconds, NETWORK_LATENCY_SECONDS)
        request_ids = map(str, count())
        self._dispatcher = Dispatcher("plan", request_ids, decode_design.options.prefix_cache, has_encode_workers=False)
        self._workers = {
            role: [self._start_worker(role, index, group.design) for index in range(group.num_workers)]
            for role, group in deployment.items()
        }

    def run(self) -> SimulationResult:
        self._timeline.run()  # This lets every worker register with the dispatcher before the first request.
        self._start_time = self._timeline.now
        for conversation, times in enumerate(self._arrival_times):
            self._timeline.at(self._start_time + times[0], partial(self._on_conversation_arrival, conversation))
        self._timeline.run()

        busy_seconds = {}
        max_touched_blocks = {}
        for role, workers in self._workers.items():
            busy_seconds[role] = sum(worker.busy_seconds for worker, _ in workers) / len(workers)
            max_touched_blocks[role] = max(cache.num_touched_blocks for _, cache in workers)
        return SimulationResult(self._timings, busy_seconds, max_touched_blocks, self._stride)

    def _start_worker(self, role: Role, index: int, design: WorkerDesign) -> tuple[SimulatedWorker, KVCacheManager]:
        runner = _CostModelRunner(design, self._stride)
        connector = RemoteKVConnector()
        engine = build_engine(
            "plan",
            InlineExecutor(runner),
            design.layout,
            design.placement.num_blocks,
            _scheduler_config(design, self._stride),
            enable_prefix_caching=design.options.prefix_cache,
            connectors=[connector],
        )
        runner.cache = engine.scheduler.cache

        worker = SimulatedWorker(self._network, Address(role, index), runner.last_step_seconds, poll_seconds=1.0)
        worker.stepper = engine
        endpoint_config = EndpointConfig(b"", dict.fromkeys(design.transfer_bytes, 0), 0)
        worker.endpoint = WorkerEndpoint(
            engine, connector, endpoint_config, worker.connect, self._timeline.clock, _refuse_structured_output
        )

        link = self._network.connect(self._dispatcher, worker.address)
        has_recurrent_state = design.layout.snapshot_blocks > 0
        self._dispatcher.add_worker(
            WorkerHandle(f"{role}-{index}", role, worker.address, link, PrefixIndex(has_recurrent_state))
        )
        return worker, engine.scheduler.cache

    def _on_conversation_arrival(self, conversation: int) -> None:
        if self._num_active_conversations == self._max_concurrency:
            self._waiting_conversations.append(conversation)
        else:
            self._num_active_conversations += 1
            self._send_turn(conversation, 0)

    def _send_turn(self, conversation: int, turn_index: int) -> None:
        turn = self._traffic.turns[conversation][turn_index]
        arrival_time = self._timeline.now
        # The prefill gives the first token, and each later simulated token stands for `stride` real ones.
        num_decode_steps = ceil_div(turn.output_length - 1, self._stride)
        first_token_time: float | None = None
        num_cached_tokens = 0

        def on_output(output: EngineOutput) -> None:
            nonlocal first_token_time, num_cached_tokens
            if first_token_time is None:
                first_token_time = self._timeline.now
                num_cached_tokens = output.num_cached_tokens
            if not output.finish_reason:
                return
            # The steps were rounded up to whole strides, so their time is scaled back to the real number of tokens.
            simulated_seconds = self._timeline.now - first_token_time
            decode_seconds = simulated_seconds * (turn.output_length - 1) / max(1, num_decode_steps * self._stride)
            timing = RequestTiming(
                arrival_time=arrival_time,
                first_token_time=first_token_time,
                last_token_time=first_token_time + decode_seconds,
                num_prompt_tokens=turn.input_length,
                num_cached_tokens=num_cached_tokens,
                num_output_tokens=turn.output_length,
            )
            self._timings.append(timing)
            self._on_turn_finished(conversation, turn_index)

        prompt = self._traffic.prompt(conversation, turn)
        self._dispatcher.add([Request(prompt, SamplingParams(), 1 + num_decode_steps, 0, frozenset(), on_output)])

    def _on_turn_finished(self, conversation: int, turn_index: int) -> None:
        """Schedule the conversation's next turn or, if it has ended, start a conversation that was waiting."""
        now = self._timeline.now
        times = self._arrival_times[conversation]
        next_index = turn_index + 1
        if next_index < len(times):
            send_time = max(now, self._start_time + times[next_index])
            self._timeline.at(send_time, partial(self._send_turn, conversation, next_index))
        elif self._waiting_conversations:
            self._timeline.at(now, partial(self._send_turn, self._waiting_conversations.popleft(), 0))
        else:
            self._num_active_conversations -= 1


def _scheduler_config(design: WorkerDesign, stride: int) -> SchedulerConfig:
    """Return the server's configuration, for steps that each stand for `stride` real ones."""
    config = replace(design.placement.scheduler_config, replay_tokens=0)
    if design.is_streaming:
        return replace(config, decode_steps_per_prefill=ceil_div(config.decode_steps_per_prefill, stride))
    return replace(config, max_num_batched_tokens=config.max_num_batched_tokens * stride)


def _choose_stride(traffic: Traffic) -> int:
    num_output_tokens = sum(turn.output_length for turns in traffic.turns for turn in turns)
    mean_output_length = num_output_tokens // traffic.num_requests
    largest_useful_stride = max(1, mean_output_length // MIN_STEPS_PER_OUTPUT)
    return min(ceil_div(num_output_tokens, MAX_SIMULATED_OUTPUT_TOKENS), MAX_STRIDE, largest_useful_stride)


def _refuse_structured_output(grammar: GrammarSpec) -> NoReturn:
    raise NotImplementedError("a simulated request has no grammar")
