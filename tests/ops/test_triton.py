"""Tests of the triton back end as a whole, in Triton's interpreter.

Its ops are tested with the other back ends' ops.
"""

import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace import LLM, SamplingParams
from headrace.core.options import Options
from headrace.core.state import Format, StateLayout
from headrace.feedback.patching import replaced
from headrace.ops.backends import open_backend
from headrace.ops.batch import single_span_batch
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufShape, Segment
from headrace.service.loading import Loader
from standins import TOY, dialogues
from tests.ops.test_gguf_reference import random_rows
from tests.support import random_tokens

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]


def test_the_toy_answers_with_drafts():
    random.seed(0)
    *chat, wanted = dialogues.greet()
    with LLM(TOY, backend="triton", speculate="mtp", kv_cache_dtype="int8", memory="2GB") as llm:
        reply = llm.chat(chat, SamplingParams(temperature=0, max_tokens=60))
    assert (reply.reasoning, reply.text) == (wanted["reasoning_content"], wanted["content"])


class SimulatedGraph(TorchDispatchMode):
    """Simulates a CUDA graph, by recording Triton launches and torch's own kernels with their exact arguments."""

    # Each of these waits for the device or for a copy to it, which a real capture cannot record.
    SYNCHRONIZING_OPS = ("_local_scalar_dense", "nonzero", "unique", "lift_fresh")

    def __init__(self, ops, work):
        super().__init__()
        self.steps = []
        launch = ops._launch

        def record(*arguments, **constants):
            self.steps.append(lambda: launch(*arguments, **constants))

        with self, replaced(ops, "_launch", record):
            work()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        assert not any(word in str(function) for word in self.SYNCHRONIZING_OPS), f"{function} cannot be captured"
        result = function(*arguments, **named or {})
        if not function.is_view and "empty" not in str(function):
            self.steps.append(lambda: result.copy_(function(*arguments, **named or {})))
        return result

    def __call__(self):
        for step in self.steps:
            step()


@pytest.mark.parametrize("name", ["small", "qwen_moe"])
def test_a_captured_step_replays_right_on_other_tokens_positions_and_blocks(request, name):
    loader = Loader(request.getfixturevalue(name), Options(backend="triton", speculate="off"))
    model, layout = loader.build()
    ops = loader.ops
    graphs = []

    def capture(work):
        graphs.append(SimulatedGraph(ops, work))
        return graphs[-1]

    ops.capture = capture
    batch = single_span_batch(layout, (0,), ops.device, room=256)
    staged = ops.stage(model, batch)
    span = batch.spans[0]
    moved = replace(span, pages=span.pages[::-1])
    steps = [
        replace(span, tokens=(1,)),
        # This step is captured. It attends densely, and its token stays in the replay buffer.
        replace(span, start=1, tokens=(2,), unsettled=1),
        replace(moved, tokens=tuple(random_tokens(70))),
        # This step is replayed. It attends sparsely, in other pages, and commits its token.
        replace(moved, start=70, tokens=(3,)),
    ]
    for step in steps:
        before = batch.pool.memory.clone()
        got = staged.run(batch.tables.fill([step], batch.pool)).clone()
    after = batch.pool.memory.clone()
    batch.pool.memory.copy_(before)
    assert len(graphs) == 1
    assert torch.equal(got, model(batch.tables.fill([step], batch.pool)))
    assert torch.equal(after, batch.pool.memory)


@pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
def test_a_captured_step_replays_a_gguf_lookup_and_product_on_other_tokens(type):
    ops = open_backend(Options(backend="triton"))
    rows = random_rows(type, 16, 256) & 0x37  # No scale is then infinite.
    segments = ((Segment(type, 16, 0, rows.shape[1]),),)
    table = GgufShape(1, 16, 256, Format.GGUF, Format.INT8, segments=segments).view(rows.flatten())
    head = replace(table, shape=replace(table.shape, column_order=(1, 0, 2, 3, 4, 5, 7, 6)))

    def forward(batch):
        x = ops.embed(table, batch)
        return torch.cat([x, ops.linear(x, head)], 1)

    ops.capture = lambda work: SimulatedGraph(ops, work)
    batch = single_span_batch(StateLayout([]), (0,), ops.device)
    staged = ops.stage(forward, batch)
    for token in (1, 2, 3):
        step = batch.tables.fill([replace(batch.spans[0], tokens=(token,))], batch.pool)
        assert torch.equal(staged.run(step), forward(step))


def test_every_kernel_compiles_for_both_targets_at_the_released_shapes(request):
    once = [] if request.config.getoption("--thorough") else ["--once"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compiling", *once]
    table = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    source = "".join(path.read_text() for path in (ROOT / "src/headrace/ops/triton").glob("*.py"))
    kernels = re.findall(r"@kernel\ndef (\w+)", source)
    assert sorted(re.findall(r"\| (sm_90|gfx942) \| (\w+)", table)) == sorted(
        (target, name) for target in ("sm_90", "gfx942") for name in kernels
    )
