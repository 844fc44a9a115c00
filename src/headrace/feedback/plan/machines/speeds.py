"""Estimates how fast an arrangement prefills and decodes, from each stage's step times and the network between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from headrace.core.options import Options
from headrace.core.sizes import ceil_div
from headrace.feedback.outline import ModelOutline, StepCall
from headrace.feedback.plan.cost_model import ExpertStreaming, SecondsByCause, StepCostModel
from headrace.feedback.plan.machines.arrangement import Arrangement, PlacedStage, gpu_profile
from headrace.feedback.plan.machines.description import Network
from headrace.feedback.plan.timings import MeasuredOps
from headrace.offload.estimates import ExpertReads
from headrace.worker.runner import FLOAT32_BYTES

# The causes of a step's time that the cost model of one device does not have.
NETWORK = "the network"
PCIE = "copies to the GPU"
# These two are assumptions, since no GPU has been timed. Without a CUDA graph, Python launches each op.
UNGRAPHED_OP_MICROSECONDS = 30
HOST_LAYER_MICROSECONDS = 100  # The device and the host wait for each other twice in each of the host's layers.


@dataclass(frozen=True)
class PlannedRequest:
    """The request that the speeds are for, and how many of them run at once."""

    prompt_tokens: int
    output_tokens: int
    num_streams: int


@dataclass(frozen=True)
class Speeds:
    ttft_seconds: float
    one_stream_step: SecondsByCause
    num_streams: int  # It is fewer than were asked for if the block pool cannot hold those.
    streams_step_seconds: float  # The time in which each of those gets one token.

    @property
    def tpot_seconds(self) -> float:
        return sum(self.one_stream_step.values())


class _StageTimer:
    """The time of one stage's steps, on its CPU, its GPU, or both."""

    def __init__(
        self, outline: ModelOutline, options: Options, stage: PlacedStage, cpu_ops: MeasuredOps | None
    ) -> None:
        self._stage = stage
        self._hidden_size = outline.config.hidden_size
        placement = stage.placement
        options = options.on_one_rank
        calls = [call for call in outline.step_calls if call.layer_index in stage.layers]
        # The MTP layer's experts come last, and only drafts run them.
        moe_calls = [call for call in calls if call.listed.call.op == "experts"]
        first_offloaded = placement.host.num_device_layers if placement.host else 0
        offloaded = list(zip(moe_calls, placement.weights.moe_layers, strict=False))[first_offloaded:]
        streaming = None
        if placement.num_expert_slots is not None:
            record_bytes = sum(sizes.num_routed * sizes.record_bytes for _, sizes in offloaded)
            reads = ExpertReads(record_bytes, placement.active_expert_fraction, placement.cached_fraction)
            streaming = ExpertStreaming(reads, stage.machine.disk_bandwidth)

        self._split: tuple[StepCostModel, StepCostModel] | None = None  # The device's part and the host's.
        if options.device == "cpu":
            self._whole = StepCostModel(outline.with_calls(calls), options, stage.cpu, cpu_ops, streaming)
            return
        gpu = gpu_profile(stage.machine)
        if placement.host or options.backend != "triton":
            gpu = gpu.model_copy(update=dict(launch_microseconds=UNGRAPHED_OP_MICROSECONDS))
        self._whole = StepCostModel(outline.with_calls(calls), options, gpu, None, None)
        if placement.host and offloaded:
            self._num_host_layers = len(offloaded)
            self._host_expert_bytes = sum(sizes.routed_bytes for _, sizes in offloaded)
            host_layers = {call.layer_index for call, _ in offloaded}
            on_device = [
                each for each in calls if each.listed.call.op != "experts" or each.layer_index not in host_layers
            ]
            on_host = [_without_shared_experts(call, sizes.num_routed) for call, sizes in offloaded]
            self._split = (
                StepCostModel(outline.with_calls(on_device), options, gpu, None, None),
                StepCostModel(outline.with_calls(on_host), options, stage.cpu, cpu_ops, streaming),
            )

    def step_seconds(self, num_decodes: int, context: float, num_prefill_tokens: int) -> SecondsByCause:
        """`context` is the decoding requests' length, or the position at which the chunk of prefill begins."""
        step = (num_decodes, context, num_prefill_tokens, context)
        host = self._stage.placement.host
        gpu = self._stage.machine.gpu
        if not (self._split and host and gpu):
            return self._whole.step_seconds(*step)
        num_rows = num_decodes + num_prefill_tokens
        if host.min_upload_tokens and num_rows >= host.min_upload_tokens:
            return self._whole.step_seconds(*step) | {PCIE: self._host_expert_bytes / gpu.link_bandwidth}
        device_model, host_model = self._split
        copy_seconds = 2 * num_rows * self._hidden_size * FLOAT32_BYTES / gpu.link_bandwidth
        crossings = {PCIE: self._num_host_layers * (copy_seconds + HOST_LAYER_MICROSECONDS / 1e6)}
        on_device = {f"the GPU's {cause}": seconds for cause, seconds in device_model.step_seconds(*step).items()}
        on_host = {f"the host's {cause}": seconds for cause, seconds in host_model.step_seconds(*step).items()}
        return on_device | on_host | crossings


def _without_shared_experts(call: StepCall, num_routed: int) -> StepCall:
    """The device runs those while it waits for the host."""
    formula = call.listed.formula
    chosen = formula.chosen - (formula.experts - num_routed)
    row_operations = formula.row_operations * chosen // formula.chosen
    formula = replace(formula, experts=num_routed, chosen=chosen, row_operations=row_operations, weight_bytes=0)
    return call._replace(listed=replace(call.listed, formula=formula))


class SpeedEstimator:
    def __init__(
        self, outline: ModelOutline, arrangement: Arrangement, network: Network, cpu_ops: MeasuredOps | None
    ) -> None:
        """`cpu_ops` times the CPU's ops, if the arrangement is for this machine."""
        self._timers = [_StageTimer(outline, arrangement.options, stage, cpu_ops) for stage in arrangement.stages]
        self._num_stages = len(self._timers)
        self._latency_seconds = network.latency_milliseconds / 1e3 if self._num_stages > 1 else 0.0
        self._token_transfer_seconds = FLOAT32_BYTES * outline.model.residual_width / network.bandwidth
        self._first_stage = arrangement.stages[0]
        # As at start-up, the scheduler must know if any stage streams experts.
        placements = [stage.placement for stage in arrangement.stages]
        placement = max(placements, key=lambda each: each.num_expert_slots is not None)
        self._config = replace(placement.scheduler_config, num_pipeline_stages=self._num_stages)

    def estimate(self, request: PlannedRequest) -> Speeds:
        context = request.prompt_tokens + request.output_tokens / 2
        blocks_per_request = self._first_stage.layout.blocks_for(request.prompt_tokens + request.output_tokens)
        num_fitting = self._first_stage.placement.num_blocks // blocks_per_request
        num_streams = max(1, min(request.num_streams, self._config.max_running, num_fitting))
        return Speeds(
            ttft_seconds=self._prefill_seconds(request.prompt_tokens),
            one_stream_step=self._decode_pass(1, context),
            num_streams=num_streams,
            streams_step_seconds=self._streams_step_seconds(num_streams, context),
        )

    def _decode_pass(self, num_sequences: int, context: float) -> SecondsByCause:
        """Returns the time of one batch's way through every stage, and of its result's way back."""
        seconds: dict[str, float] = {}
        for timer in self._timers:
            for cause, each in timer.step_seconds(num_sequences, context, 0).items():
                seconds[cause] = seconds.get(cause, 0) + each
        transfer_seconds = (self._num_stages - 1) * num_sequences * self._token_transfer_seconds
        return seconds | {NETWORK: transfer_seconds + self._num_stages * self._latency_seconds}

    def _streams_step_seconds(self, num_streams: int, context: float) -> float:
        """The scheduler makes a batch for each stage. Each waits for the slowest stage or for its own result."""
        batch_size = ceil_div(num_streams, self._num_stages)
        num_batches = ceil_div(num_streams, batch_size)
        slowest = max(sum(timer.step_seconds(batch_size, context, 0).values()) for timer in self._timers)
        if self._num_stages > 1:
            slowest = max(slowest, batch_size * self._token_transfer_seconds)
        return max(num_batches * slowest, sum(self._decode_pass(batch_size, context).values()))

    def _prefill_seconds(self, num_tokens: int) -> float:
        """Follows each chunk through the stages and the links, each of which takes one chunk at a time."""
        stage_free_at = [0.0] * self._num_stages
        link_free_at = [0.0] * self._num_stages
        finished_at: list[float] = []
        for start, length in self._chunks(num_tokens):
            # The engine keeps only one batch in flight for each stage.
            time = finished_at[-self._num_stages] if len(finished_at) >= self._num_stages else 0.0
            for index, timer in enumerate(self._timers):
                time = max(time, stage_free_at[index]) + sum(timer.step_seconds(0, start, length).values())
                stage_free_at[index] = time
                if index + 1 < self._num_stages:
                    time = max(time, link_free_at[index]) + length * self._token_transfer_seconds
                    link_free_at[index] = time
                time += self._latency_seconds
            finished_at.append(time)
        return finished_at[-1]

    def _chunks(self, num_tokens: int) -> Sequence[tuple[int, int]]:
        """Returns the start and the length of each chunk into which the scheduler cuts a prompt that runs alone."""
        chunks = []
        start = 0
        while start < num_tokens:
            length = min(num_tokens - start, self._config.max_num_batched_tokens)
            if self._num_stages > 1:
                length = min(length, self._config.pipelined_chunk_tokens(num_tokens))
            chunks.append((start, length))
            start += length
        return chunks
