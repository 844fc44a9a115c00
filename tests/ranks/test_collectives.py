"""all_reduce and all_gather, over shared memory and over Gloo. Threads stand in for the ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from headrace.comm.communicator import SharedRegion
from headrace.comm.mesh import CHANNELS, Mesh
from headrace.core.errors import RankError
from headrace.core.options import Options
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops

OPTIONS = Options(tensor_parallel_size=3, context_parallel_size=2)
BACK_ENDS = pytest.mark.parametrize(
    "make_ops", [lambda: NativeOps(2), lambda: Ops(torch.device("cpu"))], ids=["native", "gloo"]
)


@pytest.fixture
def shared_region():
    fd = SharedRegion.create(len(CHANNELS) * OPTIONS.ranks)
    yield SharedRegion(fd, OPTIONS.ranks)
    os.close(fd)


def on_every_rank(shared_region, folder, make_ops, function):
    """Returns each rank's result of `function(mesh, ops)`."""
    # The meshes are made here so that a rank's connections stay open until every other rank has finished too.
    meshes = [Mesh(OPTIONS, rank, shared_region) for rank in range(OPTIONS.ranks)]

    def run(mesh):
        ops = make_ops()
        if not ops.has_collectives:
            mesh.tensor.link.connect(folder)
            mesh.context.link.connect(folder)
        return function(mesh, ops)

    with ThreadPoolExecutor(OPTIONS.ranks) as threads:
        return list(threads.map(run, meshes))


@BACK_ENDS
def test_all_reduce_adds_in_rank_order_and_groups_do_not_mix(shared_region, tmp_path, make_ops):
    # Each rank's input fills three collective buffers, and the different scales make the order of the sum matter.
    x = torch.randn(6, 300, 4096) * torch.logspace(0, 5, 6)[:, None, None]

    def work(mesh, ops):
        return ops.sum_ranks(ops.sum_ranks(x[mesh.rank], mesh.tensor), mesh.context)

    expected = (x[0] + x[1] + x[2]) + (x[3] + x[4] + x[5])
    assert all(torch.equal(got, expected) for got in on_every_rank(shared_region, tmp_path, make_ops, work))


@BACK_ENDS
def test_all_gather_gives_each_rank_the_columns_that_it_asks_for(shared_region, tmp_path, make_ops):
    x = torch.randint(-(2**31), 2**31, (6, 5, 21), dtype=torch.int32)
    input_widths = (21, 0, 9)

    def work(mesh, ops):
        tensor_rank = mesh.tensor.rank
        columns = [range(tensor_rank, 21), range(0), range(tensor_rank)]
        return ops.collect(x[mesh.rank, :, : input_widths[tensor_rank]], columns, 21, mesh.tensor)

    for rank, got in enumerate(on_every_rank(shared_region, tmp_path, make_ops, work)):
        tensor_rank = rank % 3
        first = rank - tensor_rank
        assert torch.equal(got, torch.cat([x[first, :, tensor_rank:], x[first + 2, :, :tensor_rank]], 1))


def test_a_failure_ends_a_native_wait_with_zeros_and_the_first_cause_is_kept(shared_region):
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(NativeOps(1).sum_ranks, torch.ones(2, 16), Mesh(OPTIONS, 0, shared_region).tensor)
        shared_region.fail("the first")
        shared_region.fail("the second")
        assert not waiting.result().any()
    with pytest.raises(RankError, match=r"^the first$"):
        shared_region.check()
