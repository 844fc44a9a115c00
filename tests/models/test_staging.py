"""Checks a model's recorded forward pass, and that the kernels accept the shapes of the released model."""

import json
import math
import mmap
import warnings
from dataclasses import replace

import pytest
import torch

from headrace.core.options import Options
from headrace.core.plan import DEFAULT_STEP_TOKENS, SamplingMetadata, Span, StepPlan
from headrace.ops.batch import single_span_batch
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore
from headrace.worker.runner import ModelRunner
from standins.release import configuration
from tests.support import random_tokens


def build(folder, **options):
    loader = Loader(folder, Options(**options))
    model, layout = loader.build()
    longest = single_span_batch(layout, (0,) * DEFAULT_STEP_TOKENS, loader.ops.device)

    def batch(rows):
        return longest.tables.fill([replace(longest.spans[0], tokens=tuple(random_tokens(rows)))], longest.pool)

    return loader.ops, model, batch


@pytest.mark.parametrize("name", ["tiny", "llama", "qwen_moe"])
def test_a_replayed_program_equals_its_ops_run_one_by_one(request, name):
    ops, model, batch = build(request.getfixturevalue(name))
    staged = ops.stage(model, batch(1))
    for rows in (DEFAULT_STEP_TOKENS, 1, 37):
        assert torch.equal(staged.run(batch(rows)), model(batch(rows)))


class ZeroStore(CountingStore):
    """Its weights take no memory, since every page of a read-only mapping is the system's one page of zeros."""

    def blob(self, key, size, fill):
        with warnings.catch_warnings(action="ignore"):
            region = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ)
            return torch.frombuffer(region, dtype=torch.uint8)


def test_the_released_shapes_fit_the_kernels_at_the_end_of_the_context(tmp_path):
    """This checks sizes and bounds, on 96 threads. The weights are zero, so it says nothing about values."""
    (tmp_path / "config.json").write_text(json.dumps(configuration(layers=4)))
    loader = Loader(tmp_path, Options(threads=96))
    context = 1 << 20
    model, layout = loader.build(ZeroStore(None))
    runner = ModelRunner(model, loader.ops, layout, layout.slot_blocks + 1, context)
    slot = tuple(range(layout.slot_blocks))
    pages = (layout.slot_blocks,) * (context // 64)
    for start, rows, drafting in ((0, 3, False), (2040, 40, False), (context - 2, 1, False), (context - 1, 1, True)):
        span = Span(start, (1,) * rows, slot, pages, (SamplingMetadata(0, 0, 1.0, 0, 0.9, 0.0, logprobs=0),))
        (result,) = runner.run(StepPlan((span,), drafting))
        assert result.logprobs[0].logprob == pytest.approx(-math.log(154880))
