"""Dividing layers among stages, and stages among nodes."""

from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.cluster.resources import NodeSize, plan_stage_resources
from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.core.state import Format, PerToken, StateLayout
from headrace.feedback.plan.machines.sizing import WeightlessLoader
from headrace.pipeline.partition import LayerGroup, StageCapacity, partition_layers
from headrace.service.loading import Loader
from headrace.service.placement import Placement
from headrace.service.stage_sizes import agree_on_placements, divide_layers
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import ExpertSizes, WeightSizes
from standins import TOY
from standins.files import load_tokenizer, write_small_files
from standins.generate import SIZES

LAYOUT = StateLayout([PerToken("pages", 1, 2, Format.FLOAT32)])
GB = 10**9


def sizes(groups, capacities, contexts=(64,)):
    stages = partition_layers(groups, [StageCapacity(*each) for each in capacities], LAYOUT, contexts)
    return [len(stage.layers(len(groups))) for stage in stages]


def equal_layers(count, page_bytes=0):
    return [LayerGroup(index, weight_bytes=100, work=1, page_bytes=page_bytes, slot_bytes=0) for index in range(count)]


def test_speed_decides_while_everything_fits_and_memory_once_it_does_not():
    assert sizes(equal_layers(12), [(2000, 1), (2000, 2)]) == [4, 8]
    assert sizes(equal_layers(12), [(2000, 1), (500, 2)]) == [7, 5]
    assert sizes(equal_layers(12), [(600, 1), (200, 2)]) == [9, 3]


def test_a_long_context_gets_room_before_speed_does():
    layers = equal_layers(12, page_bytes=1)
    assert sizes(layers, [(2000, 1), (800, 2)], contexts=(6400, 64)) == [8, 4]
    assert sizes(layers, [(1000, 1), (810, 2)], contexts=(6400, 64)) == [4, 8]


@given(
    layers=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=4, max_size=9),
    capacities=st.lists(st.tuples(st.integers(1, 40), st.integers(1, 3)), min_size=2, max_size=4),
)
def test_no_division_that_fits_has_a_faster_slowest_stage(layers, capacities):
    groups = [LayerGroup(index, weight, work, 0, 0) for index, (weight, work) in enumerate(layers)]

    def slowest(edges):
        parts = [(groups[start:end], *each) for (start, end), each in zip(pairwise(edges), capacities, strict=True)]
        fits = all(sum(group.weight_bytes for group in part) <= memory for part, memory, _ in parts)
        return max(sum(group.work for group in part) / speed for part, _, speed in parts) if fits else float("inf")

    counts = sizes(groups, capacities)
    assert all(counts) and sum(counts) == len(groups)
    every_division = [(0, *cuts, len(groups)) for cuts in combinations(range(1, len(groups)), len(capacities) - 1)]
    assert slowest([sum(counts[:end]) for end in range(len(counts) + 1)]) == min(map(slowest, every_division))


@pytest.mark.parametrize("tensor_size", [1, 2])
def test_stages_hold_each_weight_once_and_their_blocks_add_up_to_little_more_than_the_whole(tiny, tensor_size):
    loader = Loader(tiny, Options(speculate="off", tensor_parallel_size=tensor_size), load_vision_tower=False)
    (whole_weights, *_), (whole, *_) = loader.rank_sizes()
    stages = divide_layers(loader, [StageCapacity(GB), StageCapacity(GB)])
    stages = [replace(stages[0], end_layer=4), replace(stages[1], start_layer=4)]
    weights, layouts = zip(*(loader.for_stage(stage).rank_sizes() for stage in stages), strict=True)
    final_norm_bytes = 4 * loader.architecture.config.hidden_size  # Every stage has this.
    assert sum(each[0].total_bytes for each in weights) == whole_weights.total_bytes + final_norm_bytes
    for layout, *_ in layouts:
        assert (layout.snapshot_blocks, layout.slot_blocks) == (whole.snapshot_blocks, whole.slot_blocks)
    assert sum(each[0].block_bytes for each in layouts) < 1.3 * whole.block_bytes


def test_the_stage_with_more_attention_layers_gets_fewer_layers(tmp_path):
    """Layers 3, 7 and 11 of `mini` have sparse attention. A measured prefill is best balanced by seven and five."""
    write_small_files(SIZES["mini"], load_tokenizer(TOY / "tokenizer.json"), tmp_path)
    _, second = divide_layers(WeightlessLoader(ModelFolder(tmp_path), Options(), False), [StageCapacity(9 * GB)] * 2)
    assert second.start_layer == 7


def test_a_stage_whose_pool_another_limits_caches_more_experts_instead():
    weights = WeightSizes(100_000, (ExpertSizes(num_routed=100, routed_bytes=100_000, record_bytes=1000),))
    roomy = Placement(weights, 0.1, 20, StepLimits(), 0, 0, 0, num_blocks=500, block_bytes=100, max_model_len=9000)
    tight = replace(roomy, num_expert_slots=None, num_blocks=200, max_model_len=4000)
    first, second = agree_on_placements(lambda num_tokens: [roomy, tight], max_image_tokens=0)
    assert first == replace(roomy, num_expert_slots=50, num_blocks=200, max_model_len=4000)
    assert first.total_bytes == roomy.total_bytes and second == tight


def places(nodes, num_stages, **options):
    options = Options(pipeline_parallel_size=num_stages, **options)
    chosen = plan_stage_resources(nodes, options, driver_node="own", driver_bytes=2 * GB)
    return [(node, each.threads, each.memory_bytes // GB) for node, each in chosen]


def test_each_stage_takes_its_share_of_an_unequal_node():
    nodes = {"large": NodeSize(32, 16, 192 * GB, gpus=2), "own": NodeSize(8, 8, 66 * GB), "small": NodeSize(4, 4, GB)}
    assert places(nodes, 2) == [("own", 8, 64), ("large", 16, 192)]
    assert places(nodes, 4) == [("own", 8, 64), ("large", 8, 96), ("large", 8, 96), ("small", 4, 1)]
    assert places(nodes, 2, tensor_parallel_size=2) == [("own", 4, 32), ("large", 8, 96)]
    assert places(nodes, 2, device="cuda") == [("large", 8, 96)] * 2
    with pytest.raises(LoadError, match="too few GPUs"):
        places(nodes, 3, device="cuda")
