"""The lines that start-up prints about where the weights live, how the memory is divided, and the defaults."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

from headrace.core.sizes import format_size
from headrace.core.state import StateLayout
from headrace.offload.estimates import ExpertReads
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.service.defaults import GenerationDefaults
from headrace.service.memory_budget import HostBudget, MemoryBudget
from headrace.service.placement import HostPlacement, Placement, bytes_in_memory
from headrace.text.template import ChatTemplate
from headrace.text.tools.formats import GLM, GRANITE, HERMES, QWEN, QWEN_CODER
from headrace.weights.gguf.source import GgufSource

_TOOL_CALL_FORMATS = {
    GLM: "tool calls in GLM's format",
    QWEN: "tool calls in Qwen's XML format",
    QWEN_CODER: "tool calls in Qwen3-Coder's XML format",
    HERMES: "tool calls in Hermes's JSON format",
    GRANITE: "tool calls in Granite's JSON format",
    None: "it has no known tool-call format, so tools are described in the prompt and called in Hermes's JSON",
}


def describe_gguf(source: GgufSource) -> str:
    """Names the file, and gives each type's share of its bytes, since the name of a mix says little."""
    model = source.model
    sizes: Counter[str] = Counter()
    for tensor in model.tensors.values():
        sizes[tensor.type.name] += tensor.size
    num_weights = sum(tensor.rows * tensor.columns for tensor in model.tensors.values())
    splits = f" in {len(model.paths)} splits" if len(model.paths) > 1 else ""
    types = ", ".join(f"{name} {size / sizes.total():.1%}" for name, size in sizes.most_common())
    bits = 8 * sizes.total() / num_weights
    text = f"{model.paths[0].name}: {format_size(sizes.total())}{splits}, {bits:.2f} bits a weight ({types})"
    images = f"images from {source.mmproj.paths[0].name}" if source.mmproj else "no mmproj, so no images"
    return f"{text}; {images}"


def describe_memory(placement: Placement, budget: MemoryBudget, layout: StateLayout) -> str:
    weight_bytes = placement.weight_bytes
    cache_bytes = 0
    if placement.num_expert_slots is not None and not placement.host:
        weight_bytes = bytes_in_memory(placement.weights, 0)
        cache_bytes = placement.weight_bytes - weight_bytes
    fixed = budget.describe_fixed(weight_bytes, placement.scratch_bytes + placement.reserved_bytes, cache_bytes)
    pool = f"up to {format_size(placement.num_blocks * layout.block_bytes)} of state"
    text = f"{fixed}, {pool}; context of {placement.max_model_len:,} tokens"
    if placement.max_model_len < budget.max_model_len:
        text += f", cut from {budget.max_model_len:,} by memory"
    return f"{text}; steps of up to {placement.step_limits.max_num_batched_tokens} tokens"


def describe_host(placement: Placement, host: HostPlacement, budget: HostBudget, ops: Ops) -> list[str]:
    """`ops` is the device's back end."""
    assert isinstance(ops.host_ops, NativeOps)
    num_layers = len(placement.weights.moe_layers)
    host_bytes = host.weights.routed_expert_bytes
    device_bytes = placement.weights.routed_expert_bytes - host_bytes
    division = (
        f"The device has the routed experts of {host.num_device_layers} of the {num_layers} MoE layers "
        f"({format_size(device_bytes)}), and the CPU runs the others ({format_size(host_bytes)})"
    )
    if host.min_upload_tokens:
        division += f"; a step of at least {host.min_upload_tokens:,} tokens sends those to the device"
    sizes = {
        "experts" if placement.num_expert_slots is None else "cached experts": placement.host_weight_bytes,
        "scratch": host.scratch_bytes,
        "Python and libraries": budget.runtime_bytes,
    }
    memory = ", ".join(f"{format_size(size)} of {name}" for name, size in sizes.items() if size)
    return [division, f"On the CPU: native ({ops.host_ops.instruction_set}) on {budget.threads} threads; {memory}"]


def describe_streaming(placement: Placement, memory: int, path: Path, disk_bytes_per_second: float) -> list[str]:
    """`memory` is the rank's budget on the CPU, and `disk_bytes_per_second` its share of the disk."""
    weights = placement.streamable_weights
    flag = "--host-memory" if placement.host else "--memory"
    reads = ExpertReads(weights.record_bytes, placement.active_expert_fraction, placement.cached_fraction)
    step_tokens = placement.step_limits.max_num_batched_tokens

    def decode_rate(cached_fraction: float) -> str:
        return _format_rate(disk_bytes_per_second, replace(reads, cached_fraction=cached_fraction).decode_bytes())

    prefill_rate = _format_rate(disk_bytes_per_second * step_tokens, reads.prefill_bytes(step_tokens))
    lines = [
        f"The {weights.num_routed_experts:,} routed experts ({format_size(weights.routed_expert_bytes)}) are read from "
        f"{path}, and {placement.num_expert_slots:,} of them ({placement.cached_fraction:.1%}) are cached in memory",
        f"The disk gives {format_size(round(disk_bytes_per_second))}/s. Expect it to allow about "
        f"{decode_rate(placement.cached_fraction)} tokens a second in decode, and {prefill_rate} in a long prefill",
    ]
    resident_memory = memory + weights.total_bytes - bytes_in_memory(weights, placement.num_expert_slots)
    more = f"With {flag} {_as_flag(resident_memory)}, every expert would be in memory"
    if 2 * memory < resident_memory:
        # The block pool and larger steps take a part of any extra memory.
        cached_fraction = placement.cached_fraction + 0.8 * memory / weights.record_bytes
        doubled = f"With {flag} {_as_flag(2 * memory)}, it would allow about {decode_rate(cached_fraction)} in decode"
        more = f"{doubled}. {more}"
    return [*lines, more]


def describe_sampling(defaults: GenerationDefaults) -> str:
    values = {"temperature": 1.0} | defaults.sampling_fields()
    text = "Sampling defaults: " + ", ".join(f"{name} {value:g}" for name, value in values.items())
    if defaults.max_new_tokens:
        text += f"; every reply ends after at most {defaults.max_new_tokens:,} tokens"
    return text


def describe_template(template: ChatTemplate, is_replaced: bool) -> str:
    if not template.source:
        return "The model has no chat template, so it takes only plain prompts. --chat-template can give it one"
    facts = [
        "from --chat-template" if is_replaced else "the model's own",
        _TOOL_CALL_FORMATS[template.tool_call_format],
    ]
    if template.supported_efforts:
        facts.append(f"reasoning efforts {', '.join(template.supported_efforts)}")
    if template.default_kwargs:
        facts.append(f"by default {json.dumps(template.default_kwargs)}")
    return f"Chat template: {'; '.join(facts)}"


def _format_rate(bytes_per_second: float, num_bytes: float) -> str:
    rate = bytes_per_second / max(num_bytes, 1)
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def _as_flag(size: int) -> str:
    return format_size(size).replace(" ", "")
