"""Starting a model with some of its experts cached, whatever its memory."""

import contextlib
from dataclasses import replace

import pytest

from headrace import LLM
from headrace.service import starting
from headrace.service.memory_budget import BLOCK_BOOKKEEPING_BYTES


@contextlib.contextmanager
def caching_experts(fraction):
    """The stand-ins' experts are too small a part of their memory for --memory to choose such fractions."""
    place = starting.place

    def place_on_disk(*arguments):
        placement = place(*arguments)
        return replace(placement, num_expert_slots=max(1, round(fraction * placement.weights.num_routed_experts)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(starting, "place", place_on_disk)
        yield


def streamed(folder, fraction, **options):
    with caching_experts(fraction):
        return LLM(folder, **options)


def cache_of(llm):
    return llm._service.runner.expert_cache


def least_memory(llm):
    """Returns the least --memory in which this resident model would fit, with one request of its longest length."""
    loaded = llm._service.loaded
    layout = loaded.rank_layouts[0]
    state_bytes = layout.blocks_for(llm.max_model_len) * (layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
    return loaded.placement.weight_bytes + loaded.placement.scratch_bytes + state_bytes


def used_bytes(llm):
    placement = llm._service.loaded.placement
    pool_bytes = placement.num_blocks * (llm._service.runner.pool.layout.block_bytes + BLOCK_BOOKKEEPING_BYTES)
    return placement.weight_bytes + placement.scratch_bytes + placement.reserved_bytes + pool_bytes


def file_of(cache):
    (file,) = cache.reader.files.values()
    return file
