"""The seams around a model: its recorded program, its mesh and its device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest
import torch

from headrace.comm.mesh import Mesh
from headrace.core.options import Options
from headrace.core.plan import MAX_STEP_TOKENS, Span
from headrace.ops.batch import StatePool, StepTables
from headrace.service.loading import Loader
from headrace.weights.stores import Packer
from tests.support import FLOAT32, random_tokens


def build(folder, mesh=None, **options):
    loader = Loader(folder, Options(**options))
    model, layout = loader.build(Packer(loader.checkpoint(), loader.ops.allocate, lambda size: None), mesh)
    blocks = tuple(range(layout.blocks_for(MAX_STEP_TOKENS)))
    pool, tables = StatePool(layout, len(blocks), loader.ops.device), StepTables(len(blocks))

    def batch(rows):
        slot, pages = blocks[: layout.slot_blocks], blocks[layout.slot_blocks :]
        return tables.fill([Span(0, tuple(random_tokens(rows)), slot, pages)], pool)

    return loader.ops, model, batch


@pytest.mark.parametrize("name", ["tiny", "smollm"])
def test_a_replayed_program_equals_its_ops_run_one_by_one(request, name):
    ops, model, batch = build(request.getfixturevalue(name))
    staged = ops.stage(model, batch(1))
    for rows in (MAX_STEP_TOKENS, 1, 37):
        assert torch.equal(staged.run(batch(rows)), model(batch(rows)))


@dataclass(frozen=True)
class ThreadMesh(Mesh):
    barrier: threading.Barrier | None = None
    partials: dict = field(default_factory=dict)

    def sum(self, partial):
        self.partials[self.rank] = partial
        self.barrier.wait()
        total = sum(self.partials[rank] for rank in range(self.size))
        self.barrier.wait()
        return total


@pytest.mark.parametrize(("name", "size"), [("tiny", 3), ("smollm", 2)])
def test_layers_split_over_a_mesh_add_up_to_the_whole(request, name, size):
    folder, barrier, partials = request.getfixturevalue(name), threading.Barrier(size, timeout=120), {}

    def run(mesh):
        _, model, batch = build(folder, mesh, threads=1, **FLOAT32)
        return model(batch(50))

    with ThreadPoolExecutor(size) as pool:
        outputs = list(pool.map(run, [ThreadMesh(rank, size, barrier, partials) for rank in range(size)]))
    torch.testing.assert_close(outputs[-1], run(Mesh()), rtol=1e-3, atol=1e-3)
