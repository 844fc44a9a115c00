"""Compiles the Triton kernels for GPUs that this machine need not have, at the shapes of the released models."""

import argparse
import itertools
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.core.plan import DEFAULT_STEP_TOKENS, SamplingMetadata, Span
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.matrix import Matrix
from headrace.ops.memory import reserve
from headrace.ops.triton.ops import TritonOps
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore, Fill
from standins import qwen, release

# Each target comes with the bytes of shared memory that one program may use on it.
TARGETS = {"sm_90": (GPUTarget("cuda", 90, 32), 227 << 10), "gfx942": (GPUTarget("hip", "gfx942", 64), 64 << 10)}
# Four decoder layers are enough to include every kind of layer.
MODELS = {
    "GLM-5.3-Flash": release.configuration(layers=4),
    "Qwen3.5-35B-A3B": qwen.configuration(qwen.LARGE_MOE | dict(num_hidden_layers=4)),
    "SmolLM2-360M": dict(
        model_type="llama",
        num_hidden_layers=1,
        hidden_size=960,
        intermediate_size=2560,
        num_attention_heads=15,
        num_key_value_heads=5,
        vocab_size=49152,
        max_position_embeddings=8192,
    ),
    "Granite-3.1-1B-A400M": dict(
        model_type="granitemoe",
        num_hidden_layers=1,
        hidden_size=1024,
        intermediate_size=512,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_local_experts=32,
        num_experts_per_tok=8,
        embedding_multiplier=12.0,
        vocab_size=49155,
        max_position_embeddings=131072,
    ),
}
FORMATS: list[dict[str, Any]] = [
    dict(),
    dict(quantization="w4a8", kv_cache_dtype="int8"),
    dict(quantization="none", kv_cache_dtype="fp8"),
    dict(quantization="none", dtype="float32"),
]
STEPS = [1], [3] * 64, [DEFAULT_STEP_TOKENS]  # Each step is a list of its spans' lengths.


class CompileOnlyDriver:
    """A Triton driver that names a target GPU, which is all that compiling needs."""

    def __init__(self, name: str) -> None:
        self._name = name

    def get_current_device(self) -> str:
        return self._name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self._name][0]


class CompileOnlyOps(TritonOps):
    """Ops that specialise and compile each kernel just as a launch would, but run nothing."""

    def __init__(self, once: bool) -> None:
        super().__init__(torch.device("cpu"))
        self._once = once
        self.compiled = defaultdict[str, dict[str, Any]](dict)

    def place(self, matrix: Matrix) -> Matrix:
        return matrix

    def _launch(self, function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if not (self._once and function.__name__ in self.compiled):
            kernel = function.warmup(*arguments, grid=grid, **constants)
            self.compiled[function.__name__][kernel.hash] = kernel


class UnloadedWeights(CountingStore):
    """Gives each weight a buffer that is never written, and so takes no memory."""

    def blob(self, key: str, size: int, fill: Fill) -> torch.Tensor:
        return reserve(size, huge=False)


def run_every_op(ops: TritonOps, config: release.Json, options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        loader = Loader(folder, options, load_vision_tower=False)
    loader.ops = ops
    context = loader.architecture.config.max_position_embeddings
    model, layout = loader.build(UnloadedWeights(None))
    pool = StatePool.zeros(layout, 1, ops.device)
    tables = StepTables(layout, context, model.lm_head.shape.columns)
    for lengths in STEPS:
        batch = tables.fill([Span(0, (0,) * length, (), ()) for length in lengths], pool)
        logits = ops.linear(ops.take_rows(model(batch), [0]), model.lm_head)
        if model.draft and lengths == [1]:
            model.draft(batch)
    ops.sample(logits, [(0, SamplingMetadata(0, 0, 1.0, 0, 1.0, 0.0))])
    for replay_buffer in layout.replay_buffers[:1]:
        ops.settle(replay_buffer, batch)
    ops.copy_blocks(pool, [0], [0])


def compile_for(target: str, once: bool) -> Iterator[tuple[str, int, int]]:
    """Yields each kernel's name, its number of variants, and the most shared memory that any variant takes."""
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    ops = CompileOnlyOps(once)
    for config, formats in itertools.product(MODELS.values(), FORMATS):
        run_every_op(ops, config, Options(backend="torch", **formats))
    for name, variants in ops.compiled.items():
        assert all(variant.asm["cubin" if target.startswith("sm") else "hsaco"] for variant in variants.values())
        yield name, len(variants), max(variant.metadata.shared for variant in variants.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--once", action="store_true", help="only the first variant of each kernel")
    arguments = parser.parse_args()
    rows = [[target, *row] for target in arguments.targets for row in compile_for(target, arguments.once)]
    print_table(["Target", "Kernel", "Variants", "Most bytes of shared memory"], rows)
    oversized = [f"{name} on {target}" for target, name, _, shared in rows if shared > TARGETS[target][1]]
    if oversized:
        raise SystemExit(f"These need more shared memory than the device has: {', '.join(oversized)}")


if __name__ == "__main__":
    main()
