"""Works out a pipeline's stages from a model's sizes, without its weights. Start-up and `plan` both come here."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from headrace.core.errors import LoadError
from headrace.core.plan import StepLimits
from headrace.core.stage import PipelineStage
from headrace.core.state import PerSequence
from headrace.pipeline.partition import LayerGroup, StageCapacity, partition_layers
from headrace.service.loading import Loader
from headrace.service.placement import CONVERSATION_TOKENS, MIN_RESIDENT_CONTEXT, Placement
from headrace.worker.runner import ModelRunner, stage_buffer_bytes

# The LM head counts for this fraction of its size. A prefill hardly runs it, and beside many streams the layers read
# more experts while the head stays the same. Those are the loads under which several stages work at once.
LM_HEAD_WORK_FRACTION = 0.25
TYPICAL_CONTEXT = 4096  # Attention's work is counted at this length.


def check_num_stages(loader: Loader, num_stages: int) -> None:
    num_groups = len(_start_layers(loader))
    if num_stages > num_groups:
        raise LoadError(f"--pipeline-parallel-size is {num_stages}, and this model has layers for at most {num_groups}")


def divide_layers(loader: Loader, capacities: Sequence[StageCapacity]) -> list[PipelineStage]:
    """`loader` is for the whole model. Here, each capacity's memory still includes what its scratch will take."""
    options = loader.options
    model, whole_layout = loader.build_without_weights()
    limits = StepLimits(options.max_num_batched_tokens or StepLimits.max_num_batched_tokens, options.max_num_seqs)
    scratch_bytes = ModelRunner(model, loader.ops, whole_layout, 1, 1, limits=limits).scratch_bytes
    scratch_bytes += stage_buffer_bytes(model.residual_width, limits, len(capacities))
    capacities = [replace(each, memory_bytes=each.memory_bytes - scratch_bytes) for each in capacities]

    context_length = loader.architecture.config.max_position_embeddings
    contexts = [min(context_length, tokens) for tokens in (CONVERSATION_TOKENS, MIN_RESIDENT_CONTEXT)]
    if options.max_model_len:
        contexts = [options.max_model_len]
    groups = _layer_groups(loader, lm_head_bytes=model.lm_head.shape.bytes // options.tensor_parallel_size)
    _, layouts = loader.rank_sizes()
    return partition_layers(groups, capacities, layouts[0], contexts)


def agree_on_placements(propose: Callable[[int | None], list[Placement]], max_image_tokens: int) -> list[Placement]:
    """Every stage runs the same plans on the same block numbers, so the most limited one sets each size.

    The exception is the size of a step. A stage that streams experts needs large steps, and gets them if the other
    stages have the scratch memory for that. `propose` returns each stage's own placement for steps of so many tokens,
    or with None for the steps that suit it best.
    """

    def step_tokens(placement: Placement) -> int:
        return placement.step_limits.max_num_batched_tokens

    placements = propose(None)
    streaming = [each for each in placements if each.num_expert_slots is not None]
    smallest = min(map(step_tokens, placements))
    num_tokens = min(map(step_tokens, streaming), default=smallest)
    while any(step_tokens(each) != num_tokens for each in placements):
        try:
            placements = propose(num_tokens)
        except LoadError:
            if num_tokens <= smallest:
                raise
            num_tokens //= 2
    num_blocks = min(each.num_blocks for each in placements)
    max_model_len = min(each.max_model_len for each in placements)
    image_tokens = min(max_image_tokens, *(each.image_tokens for each in placements))
    return [
        replace(each.with_fewer_blocks(num_blocks), max_model_len=max_model_len, image_tokens=image_tokens)
        for each in placements
    ]


def _start_layers(loader: Loader) -> list[int]:
    config = loader.architecture.config
    return [layer for layer in range(config.num_hidden_layers) if layer == 0 or config.can_start_stage(layer)]


def _layer_groups(loader: Loader, lm_head_bytes: int) -> list[LayerGroup]:
    starts = _start_layers(loader)
    groups = []
    for index, (start, end) in enumerate(zip(starts, [*starts[1:], None], strict=True)):
        stage = PipelineStage(index, len(starts), start, end)
        group = _measure(loader, stage)
        if stage.is_first or stage.is_last:
            # The embedding table and the MTP layer take memory, but hardly any of a step's time.
            layers_alone = _measure(loader, replace(stage, index=1, num_stages=3))
            head_work = LM_HEAD_WORK_FRACTION * lm_head_bytes if stage.is_last else 0
            group = replace(group, work=layers_alone.work + head_work)
        groups.append(group)
    return groups


def _measure(loader: Loader, stage: PipelineStage) -> LayerGroup:
    weights, layouts = loader.for_stage(stage).rank_sizes()
    fullest = max(weights, key=lambda each: each.total_bytes)
    config = loader.architecture.config
    unused_bytes = fullest.routed_expert_bytes * (1 - config.active_expert_fraction)
    layers = stage.layers(config.num_hidden_layers)
    attention_work = sum(config.attention_multiplications(layer, TYPICAL_CONTEXT) for layer in layers)
    fixed = [spec for spec in layouts[0].specs if isinstance(spec, PerSequence)]
    return LayerGroup(
        start_layer=stage.start_layer,
        weight_bytes=fullest.total_bytes,
        work=fullest.total_bytes - unused_bytes + attention_work / loader.options.tensor_parallel_size,
        page_bytes=max(layout.page_bytes for layout in layouts),
        slot_bytes=sum(spec.parts * spec.part_bytes for spec in fixed),
    )
