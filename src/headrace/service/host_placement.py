"""Divides a model that does not fit its GPU between the device and the host. It needs only sizes.

The device gets all but the routed experts, and then the routed experts of as many whole MoE layers as fit beside a
useful context. The host runs the other layers' routed experts, from its memory or through an expert cache from disk.
"""

import math
from collections.abc import Mapping, Sequence

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.sizes import format_size
from headrace.offload.slot_sizes import MIN_SLOTS, slots_within
from headrace.ops.host_experts import host_scratch_bytes, upload_scratch_bytes
from headrace.service.memory_budget import HostBudget, MemoryBudget
from headrace.service.placement import (
    MAX_POOL_FRACTION,
    STREAMING_SCRATCH_FRACTION,
    HostPlacement,
    ModelSizes,
    Placement,
    ScratchMeasure,
    bytes_in_memory,
    explaining_refusal,
    extra_pool_bytes,
    min_weight_bytes,
    place,
    should_offload,
    size_encoder_cache,
    useful_context_bytes,
)
from headrace.service.token_budget import candidate_limits, choose_limits, ridge_point
from headrace.weights.stores import WeightSizes

# Larger steps and a larger block pool push experts off the device. Each may add this fraction to the experts
# that are on the host anyway. So a model that nearly fits stays nearly whole, and a far larger one gets both.
MAX_DISPLACED_FRACTION = 1 / 10
# The host's memory is about this many times as fast as a copy over PCIe. This is an assumption, not a measurement.
MEMORY_OVER_LINK_BANDWIDTH = 4


def place_beside_host(
    options: Options,
    budget: MemoryBudget,
    host_budget: HostBudget,
    sizes: ModelSizes,
    ridge: float,
    measure_scratch: ScratchMeasure,
    can_stream: bool,
) -> Placement:
    """Does for a GPU what `place` does for a CPU. The placement has a `host` only if the model does not fit the device.

    `budget`, `ridge` and `measure_scratch` are the device's. `can_stream` says whether the host may read from disk.
    """
    scratch_by_limits = measure_scratch(candidate_limits(options, sizes.config, ridge))
    other_bytes = min(scratch_by_limits.values()) + sizes.staging_bytes
    resident_bytes = max(each.total_bytes for each in sizes.weights) + other_bytes
    if should_offload(options, budget, sizes.layout, resident_bytes, min_device_bytes(sizes.weights) + other_bytes):
        try:
            return _split(options, budget, host_budget, sizes, scratch_by_limits, can_stream)
        except LoadError:
            # If the host cannot help, the device alone may still do with a short context.
            if budget.spare_beside_one_request(resident_bytes, sizes.layout) < 0:
                raise
    return place(options, budget, sizes, ridge, lambda _: scratch_by_limits, False)


def min_device_bytes(weights: Sequence[WeightSizes]) -> int:
    """Returns the least of the device's memory that the fullest rank's weights can do with."""
    return max(each.device_bytes(0) for each in weights)


def _split(
    options: Options,
    budget: MemoryBudget,
    host_budget: HostBudget,
    sizes: ModelSizes,
    scratch_by_limits: Mapping[StepLimits, int],
    can_stream: bool,
) -> Placement:
    layout = sizes.layout
    fullest = max(sizes.weights, key=lambda each: each.total_bytes)
    least_bytes = min_device_bytes(sizes.weights)
    spare_bytes = budget.spare_beside_one_request(least_bytes + sizes.staging_bytes, layout)
    least_scratch_bytes = min(scratch_by_limits.values())
    overflow_bytes = fullest.routed_expert_bytes + least_scratch_bytes - spare_bytes
    max_extra_bytes = max(0, int(MAX_DISPLACED_FRACTION * overflow_bytes))

    limits = _choose_step(host_budget, sizes, scratch_by_limits, spare_bytes, max_extra_bytes)
    step_tokens = limits.max_num_batched_tokens
    scratch_bytes = scratch_by_limits[limits]
    min_upload_tokens = _min_upload_tokens(host_budget, sizes)
    upload_bytes = _upload_bytes(sizes, step_tokens)
    may_upload = min_upload_tokens <= step_tokens and scratch_bytes + upload_bytes <= spare_bytes
    if may_upload:
        scratch_bytes += upload_bytes

    image_allowance = budget.encoder_allowance(least_bytes, scratch_bytes + sizes.staging_bytes, layout) // 2
    image_tokens, image_bytes = size_encoder_cache(
        sizes.vision_tower, sizes.multimodal_processor, sizes.config.image_embedding_size, image_allowance
    )
    reserved_bytes = sizes.staging_bytes + image_bytes

    spare_bytes -= scratch_bytes + image_bytes
    context_bytes = min(useful_context_bytes(options, budget, layout), int(MAX_POOL_FRACTION * spare_bytes))
    pool_bytes = max(context_bytes, min(extra_pool_bytes(options, budget, layout, spare_bytes), max_extra_bytes))
    max_weight_bytes = least_bytes + spare_bytes - pool_bytes
    num_device_layers = min(_count_device_layers(each, max_weight_bytes, host_budget) for each in sizes.weights)
    fullest = max(sizes.weights, key=lambda each: each.device_bytes(num_device_layers))
    num_blocks, max_model_len = budget.size_block_pool(
        fullest.device_bytes(num_device_layers), scratch_bytes + reserved_bytes, layout, takes_all=True
    )

    host_weights = [each.on_host(num_device_layers) for each in sizes.weights]
    host_scratch = _host_scratch_bytes(host_budget, sizes, step_tokens, image_tokens)
    with explaining_refusal(host_weights):
        num_slots = _count_host_slots(host_budget, host_weights, host_scratch, can_stream)
    host = HostPlacement(
        num_device_layers=num_device_layers,
        weights=max(host_weights, key=lambda each: bytes_in_memory(each, num_slots)),
        scratch_bytes=host_scratch,
        min_upload_tokens=min_upload_tokens if may_upload and num_slots is None else None,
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
        host=host,
    )


def _choose_step(
    host_budget: HostBudget,
    sizes: ModelSizes,
    scratch_by_limits: Mapping[StepLimits, int],
    spare_bytes: int,
    max_extra_bytes: int,
) -> StepLimits:
    """Returns the largest step that both sides can afford, since a step sends or reads an expert only once."""
    max_scratch_bytes = min(scratch_by_limits.values()) + max_extra_bytes
    affordable = {limits: size for limits, size in scratch_by_limits.items() if size <= max_scratch_bytes}
    on_device = choose_limits(affordable, spare_bytes, STREAMING_SCRATCH_FRACTION)

    host_scratch_by_limits = {
        limits: _host_scratch_bytes(host_budget, sizes, limits.max_num_batched_tokens, 0) for limits in affordable
    }
    least_host_bytes = max(bytes_in_memory(each.on_host(0), MIN_SLOTS) for each in sizes.weights)
    host_spare_bytes = host_budget.remaining_after(least_host_bytes)
    on_host = choose_limits(host_scratch_by_limits, host_spare_bytes, STREAMING_SCRATCH_FRACTION)
    return min(on_device, on_host, key=lambda limits: limits.max_num_batched_tokens)


def _min_upload_tokens(host_budget: HostBudget, sizes: ModelSizes) -> int:
    """Returns the size of the step for which copying an expert takes as long as running it on the CPU."""
    tokens_per_expert = MEMORY_OVER_LINK_BANDWIDTH * ridge_point("cpu", host_budget.threads)
    return math.ceil(tokens_per_expert / sizes.config.active_expert_fraction)


def _upload_bytes(sizes: ModelSizes, step_tokens: int) -> int:
    return max(
        upload_scratch_bytes(layer.num_routed, layer.routed_bytes, sizes.config.hidden_size, step_tokens)
        for each in sizes.weights
        for layer in each.moe_layers
    )


def _count_device_layers(weights: WeightSizes, max_weight_bytes: int, host_budget: HostBudget) -> int:
    """The last MoE layer is always the host's, since the model has been found not to fit."""
    for count, layer in enumerate(weights.moe_layers[:-1]):
        # On their way to the device, a layer's experts are in the host's memory, which holds no others by then.
        can_load = host_budget.remaining_after(layer.routed_bytes + layer.shared_bytes) >= 0
        if not can_load or weights.device_bytes(count + 1) > max_weight_bytes:
            return count
    return len(weights.moe_layers) - 1


def _host_scratch_bytes(host_budget: HostBudget, sizes: ModelSizes, step_tokens: int, image_tokens: int) -> int:
    config = sizes.config
    layers = [layer for each in sizes.weights for layer in each.moe_layers]
    experts_per_token = math.ceil(config.active_expert_fraction * max(layer.num_routed for layer in layers))
    intermediate_size = max(layer.intermediate_size for layer in layers)
    serving_bytes = host_scratch_bytes(
        step_tokens, config.hidden_size, intermediate_size, experts_per_token, host_budget.threads
    )
    serving_bytes += sizes.staging_bytes + 4 * config.image_embedding_size * (image_tokens + step_tokens)
    loading_bytes = max(each.largest_blob_bytes for each in sizes.weights)
    return max(serving_bytes, loading_bytes)


def _count_host_slots(
    host_budget: HostBudget, weights: Sequence[WeightSizes], scratch_bytes: int, can_stream: bool
) -> int | None:
    """Returns the size of the host's expert cache, or None if all its experts fit in its memory."""
    spare_bytes = host_budget.remaining_after(scratch_bytes)
    if max(each.total_bytes for each in weights) <= spare_bytes:
        return None
    least_bytes = min_weight_bytes(weights, can_stream)
    if least_bytes > spare_bytes:
        needed_bytes = host_budget.total - spare_bytes + least_bytes
        source = "--host-memory gives" if host_budget.is_given else "this machine has room for"
        raise LoadError(
            f"the model does not fit: the experts that the device has no room for need at least "
            f"{format_size(needed_bytes)} of the CPU's memory, and {source} {format_size(host_budget.total)}"
        )
    return min(slots_within(each.moe_layers, spare_bytes - bytes_in_memory(each, 0)) for each in weights)
