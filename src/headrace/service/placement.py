"""Decides where a rank's weights live, and how the rest of its memory is divided. It needs only sizes.

If the whole model fits beside a request of useful length, all of it is resident. Otherwise the routed experts stay on
disk, and what the other weights leave is shared by the expert cache, the block pool and a step's scratch memory.
host_placement.py has the rules for a GPU, beside which experts go to the CPU first.
"""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from headrace.core.errors import LoadError
from headrace.core.load import MemoryUse
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.state import StateLayout
from headrace.models.base import ModelConfig
from headrace.models.multimodal import MultimodalProcessor, VisionTower
from headrace.offload.slot_sizes import MIN_SLOTS, cache_bytes, slots_within
from headrace.scheduler.config import SchedulerConfig
from headrace.service.memory_budget import BLOCK_BOOKKEEPING_BYTES, MemoryBudget
from headrace.service.token_budget import candidate_limits, choose_limits, streaming_ridge_point
from headrace.weights.stores import WeightSizes

ENCODER_CACHE_TOKENS = 16_384  # The embeddings of this many image tokens are kept, where memory allows.
MIN_RESIDENT_CONTEXT = 16_384  # Experts go to disk to make room for a context of this many tokens.
# When experts are streamed, every prefill step reads most of them. So larger steps get more memory than otherwise.
STREAMING_SCRATCH_FRACTION = 1 / 3
# A prefix that is not cached costs minutes of reading, while the last third of the expert cache saves about a tenth of
# the reads. So the block pool takes up to a third, until it holds a few long conversations. Beyond that it has a tenth.
MAX_POOL_FRACTION = 1 / 3
MIN_POOL_FRACTION = 1 / 10
CONVERSATION_TOKENS = 131_072
NUM_CONVERSATIONS = 2
SNAPSHOTS_PER_CONVERSATION = 4

# It returns the most scratch memory that any rank needs for each of these step sizes.
ScratchMeasure = Callable[[list[StepLimits]], Mapping[StepLimits, int]]


@dataclass(frozen=True)
class ModelSizes:
    """What is known of a model before its weights are loaded."""

    config: ModelConfig
    weights: Sequence[WeightSizes]  # For each rank.
    layout: StateLayout  # The first rank's. Every rank's blocks have the same size.
    staging_bytes: int = 0  # For KV state on its way to or from the disk cache or other workers.
    vision_tower: VisionTower | None = None  # It need not have its weights.
    multimodal_processor: MultimodalProcessor | None = None


@dataclass(frozen=True)
class HostPlacement:
    """The CPU's part of a model that runs on another device: the routed experts of its later MoE layers."""

    num_device_layers: int  # This many MoE layers, the first ones, keep their routed experts on the device.
    weights: WeightSizes  # The other layers' experts.
    scratch_bytes: int  # For a step's activations, for weights on their way to the device, and for images and KV state.
    # A step of at least this many tokens sends these experts to the device. It is None if no step does.
    min_upload_tokens: int | None


@dataclass(frozen=True)
class Placement:
    """How one rank's memory is used. With several ranks, the sizes are those of the fullest."""

    weights: WeightSizes  # All of them, wherever they are.
    active_expert_fraction: float  # The fraction of the routed experts that one token uses.
    num_expert_slots: int | None  # The size of the expert cache, or None if every expert is resident.
    step_limits: StepLimits
    scratch_bytes: int  # For the activations of a step.
    reserved_bytes: int  # For images, and for KV state on its way to or from the disk cache or other workers.
    image_tokens: int  # The size of the encoder cache.
    num_blocks: int
    block_bytes: int
    max_model_len: int
    # If this is set, the expert cache is the host's, and the other sizes are the device's.
    host: HostPlacement | None = None

    @property
    def weight_bytes(self) -> int:
        """The weights in the memory that --memory limits, with the expert cache if it is there."""
        if self.host:
            return self.weights.device_bytes(self.host.num_device_layers)
        return bytes_in_memory(self.weights, self.num_expert_slots)

    @property
    def total_bytes(self) -> int:
        """All of that memory that the model needs."""
        return self.weight_bytes + self.scratch_bytes + self.reserved_bytes + self.num_blocks * self.block_bytes

    @property
    def host_weight_bytes(self) -> int:
        """The experts in the memory that --host-memory limits, or their cache."""
        return bytes_in_memory(self.host.weights, self.num_expert_slots) if self.host else 0

    @property
    def host_bytes(self) -> int:
        """All of that memory that the model needs."""
        return self.host_weight_bytes + self.host.scratch_bytes if self.host else 0

    def with_fewer_blocks(self, num_blocks: int) -> "Placement":
        """Shrinks the block pool. An expert cache in the same memory gets what that frees."""
        if self.num_expert_slots is None or self.host:
            return replace(self, num_blocks=num_blocks)
        layers = self.weights.moe_layers
        num_bytes = cache_bytes(layers, self.num_expert_slots) + (self.num_blocks - num_blocks) * self.block_bytes
        return replace(self, num_blocks=num_blocks, num_expert_slots=slots_within(layers, num_bytes))

    def rank_weight_bytes(self, weights: WeightSizes) -> int:
        """Returns what a rank with these weights holds of them in any memory, with its expert cache."""
        if self.host is None:
            return bytes_in_memory(weights, self.num_expert_slots)
        num_layers = self.host.num_device_layers
        return weights.device_bytes(num_layers) + bytes_in_memory(weights.on_host(num_layers), self.num_expert_slots)

    def memory_use(self, rank_weight_bytes: Sequence[int]) -> MemoryUse:
        """Returns the memory of an idle group of ranks, given each one's `rank_weight_bytes`."""
        num_ranks = len(rank_weight_bytes)
        expert_cache_bytes = 0
        if self.num_expert_slots is not None:
            expert_cache_bytes = num_ranks * cache_bytes(self.streamable_weights.moe_layers, self.num_expert_slots)
        host_scratch_bytes = self.host.scratch_bytes if self.host else 0
        return MemoryUse(
            weights=sum(rank_weight_bytes) - expert_cache_bytes,
            expert_cache=expert_cache_bytes,
            scratch=num_ranks * (self.scratch_bytes + self.reserved_bytes + host_scratch_bytes),
            free=num_ranks * self.num_blocks * self.block_bytes,
        )

    @property
    def streamable_weights(self) -> WeightSizes:
        """The weights whose routed experts are on disk if there is an expert cache."""
        return self.host.weights if self.host else self.weights

    @property
    def cached_fraction(self) -> float:
        """The fraction of those routed experts that is in memory."""
        if self.num_expert_slots is None:
            return 1.0
        return self.num_expert_slots / self.streamable_weights.num_routed_experts

    @property
    def scheduler_config(self) -> SchedulerConfig:
        config = SchedulerConfig(self.step_limits.max_num_batched_tokens, self.step_limits.max_num_seqs)
        if self.num_expert_slots is None:
            return config
        return replace(config, decode_steps_per_prefill=round(1 / self.active_expert_fraction))


def bytes_in_memory(weights: WeightSizes, num_expert_slots: int | None) -> int:
    if num_expert_slots is None:
        return weights.total_bytes
    return weights.total_bytes - weights.routed_expert_bytes + cache_bytes(weights.moe_layers, num_expert_slots)


def min_weight_bytes(weights: Sequence[WeightSizes], can_stream: bool) -> int:
    """Returns the least memory that the fullest rank's weights can do with."""
    resident_bytes = max(each.total_bytes for each in weights)
    if not can_stream or not all(each.can_stream for each in weights):
        return resident_bytes
    return min(resident_bytes, max(bytes_in_memory(each, MIN_SLOTS) for each in weights))


@contextlib.contextmanager
def explaining_refusal(weights: Sequence[WeightSizes]) -> Iterator[None]:
    """If a model does not fit, and its experts cannot stay on disk, this adds the reason to the error."""
    try:
        yield
    except LoadError as error:
        for each in weights:
            if each.streaming_refusal:
                hint = f"Its experts cannot be read from the GGUF file as they are needed: {each.streaming_refusal}"
                raise LoadError(f"{error}. {hint}") from error
        raise


def place(
    options: Options,
    budget: MemoryBudget,
    sizes: ModelSizes,
    ridge: float,
    measure_scratch: ScratchMeasure,
    can_stream: bool,
) -> Placement:
    """`ridge` is the machine's ridge point for weights in memory. It raises LoadError if the model cannot fit."""
    fullest = max(sizes.weights, key=lambda each: each.total_bytes)
    scratch_by_limits = measure_scratch(candidate_limits(options, sizes.config, ridge))
    limits = choose_limits(scratch_by_limits, budget.spare_beside_full_context(fullest.total_bytes, sizes.layout))
    scratch_bytes = scratch_by_limits[limits]
    least_bytes = min_weight_bytes(sizes.weights, can_stream)
    other_bytes = scratch_bytes + sizes.staging_bytes
    is_streamed = should_offload(
        options, budget, sizes.layout, fullest.total_bytes + other_bytes, least_bytes + other_bytes
    )

    if is_streamed:
        spare_bytes = budget.spare_beside_one_request(least_bytes + sizes.staging_bytes, sizes.layout)
        uncached_fraction = 1 - spare_bytes / fullest.record_bytes
        candidates = candidate_limits(options, sizes.config, streaming_ridge_point(ridge, uncached_fraction))
        scratch_by_limits = measure_scratch(candidates)
        limits = choose_limits(scratch_by_limits, spare_bytes, STREAMING_SCRATCH_FRACTION)
        scratch_bytes = scratch_by_limits[limits]

    weight_bytes = least_bytes if is_streamed else fullest.total_bytes
    image_allowance = budget.encoder_allowance(weight_bytes, scratch_bytes + sizes.staging_bytes, sizes.layout)
    if is_streamed:
        image_allowance //= 2  # The memory for images lies idle most of the time, and the expert cache would not.
    image_tokens, image_bytes = size_encoder_cache(
        sizes.vision_tower, sizes.multimodal_processor, sizes.config.image_embedding_size, image_allowance
    )
    reserved_bytes = sizes.staging_bytes + image_bytes

    num_slots = None
    if is_streamed:
        spare_bytes = budget.spare_beside_one_request(weight_bytes + scratch_bytes + reserved_bytes, sizes.layout)
        weight_bytes += max(0, spare_bytes - extra_pool_bytes(options, budget, sizes.layout, spare_bytes))
        num_slots = min(
            slots_within(each.moe_layers, weight_bytes - bytes_in_memory(each, 0)) for each in sizes.weights
        )
        fullest = max(sizes.weights, key=lambda each: bytes_in_memory(each, num_slots))
        weight_bytes = bytes_in_memory(fullest, num_slots)
    with explaining_refusal(sizes.weights):
        num_blocks, max_model_len = budget.size_block_pool(
            weight_bytes, scratch_bytes + reserved_bytes, sizes.layout, takes_all=is_streamed
        )
    return Placement(
        weights=fullest,
        active_expert_fraction=sizes.config.active_expert_fraction,
        num_expert_slots=num_slots,
        step_limits=limits,
        scratch_bytes=scratch_bytes,
        reserved_bytes=reserved_bytes,
        image_tokens=image_tokens,
        num_blocks=num_blocks,
        block_bytes=sizes.layout.block_bytes,
        max_model_len=max_model_len,
    )


def should_offload(
    options: Options, budget: MemoryBudget, layout: StateLayout, resident_bytes: int, offloaded_bytes: int
) -> bool:
    """The sizes are those of all but the block pool, with every expert resident and with as few as possible."""
    if offloaded_bytes >= resident_bytes:
        return False
    spare_if_resident = budget.spare_beside_one_request(resident_bytes, layout)
    if spare_if_resident < 0 or options.max_model_len:
        return spare_if_resident < 0
    # Otherwise a little more memory could make a model resident, and cut its context from long to almost nothing.
    pool_if_offloaded = MAX_POOL_FRACTION * budget.spare_beside_one_request(offloaded_bytes, layout)
    return spare_if_resident < useful_context_bytes(options, budget, layout) <= pool_if_offloaded


def useful_context_bytes(options: Options, budget: MemoryBudget, layout: StateLayout) -> int:
    """Returns what a request of useful length needs, beyond the one request that must fit."""
    if options.max_model_len:
        return 0
    context_blocks = layout.blocks_for(min(budget.max_model_len, MIN_RESIDENT_CONTEXT)) - layout.blocks_for(1)
    return context_blocks * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)


def extra_pool_bytes(options: Options, budget: MemoryBudget, layout: StateLayout, spare_bytes: int) -> int:
    """Returns how much of `spare_bytes` the block pool gets, beyond the one request that must fit."""
    conversation_blocks = layout.blocks_for(min(budget.max_model_len, CONVERSATION_TOKENS))
    if options.prefix_cache:
        conversation_blocks += SNAPSHOTS_PER_CONVERSATION * layout.snapshot_blocks
    wanted_bytes = NUM_CONVERSATIONS * conversation_blocks * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
    return int(min(max(wanted_bytes, MIN_POOL_FRACTION * spare_bytes), MAX_POOL_FRACTION * spare_bytes))


def size_encoder_cache(
    tower: VisionTower | None, processor: MultimodalProcessor | None, embedding_size: int, allowance: int
) -> tuple[int, int]:
    """How many image tokens' embeddings to keep within `allowance`, and the bytes that this takes.

    The bytes include the scratch for encoding the largest image that fits among those tokens.
    """
    if not processor:
        return 0, 0
    embedding_bytes = 4 * embedding_size
    scratch_bytes_per_token = tower.scratch_bytes_per_token if tower else 0

    def total_bytes(num_tokens: int) -> int:
        largest_image = min(num_tokens, processor.max_image_tokens)
        return num_tokens * embedding_bytes + largest_image * (scratch_bytes_per_token + embedding_bytes)

    candidates = range(1, max(ENCODER_CACHE_TOKENS, processor.max_image_tokens) + 1)
    num_tokens = bisect_right(candidates, allowance, key=total_bytes)
    return num_tokens, total_bytes(num_tokens)
