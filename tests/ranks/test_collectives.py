"""Both ways of exchanging tensors, with threads for ranks."""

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
    "make", [lambda: NativeOps(2), lambda: Ops(torch.device("cpu"))], ids=["native", "gloo"]
)


@pytest.fixture
def shared_region():
    memory = SharedRegion.create(len(CHANNELS) * 6)
    yield SharedRegion(memory, 6)
    os.close(memory)


def on_every_rank(shared_region, folder, make, work):
    def run(rank):
        mesh, ops = Mesh(OPTIONS, rank, shared_region), make()
        for group in () if ops.has_collectives else (mesh.tensor, mesh.context):
            group.link.connect(folder)
        return work(mesh, ops), mesh  # whose connections must outlast the others' work

    with ThreadPoolExecutor(6) as pool:
        return [result for result, _ in pool.map(run, range(6))]


@BACK_ENDS
def test_sums_are_in_rank_order_and_groups_do_not_mix(shared_region, tmp_path, make):
    x = torch.randn(6, 300, 4096) * torch.logspace(0, 5, 6)[:, None, None]  # three trays each

    def work(mesh, ops):
        return ops.sum_ranks(ops.sum_ranks(x[mesh.rank], mesh.tensor), mesh.context)

    wanted = (x[0] + x[1] + x[2]) + (x[3] + x[4] + x[5])
    assert all(torch.equal(got, wanted) for got in on_every_rank(shared_region, tmp_path, make, work))


@BACK_ENDS
def test_each_rank_collects_its_own_columns_of_uneven_offers(shared_region, tmp_path, make):
    x, widths = torch.randint(-(2**31), 2**31, (6, 5, 21), dtype=torch.int32), (21, 0, 9)

    def work(mesh, ops):
        own = mesh.tensor.rank
        return ops.collect(x[mesh.rank, :, : widths[own]], [range(own, 21), range(0), range(own)], 21, mesh.tensor)

    for rank, got in enumerate(on_every_rank(shared_region, tmp_path, make, work)):
        first, own = rank - rank % 3, rank % 3
        assert torch.equal(got, torch.cat([x[first, :, own:], x[first + 2, :, :own]], 1))


def test_a_failure_ends_a_native_wait_with_zeros_and_the_first_cause_stands(shared_region):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(NativeOps(1).sum_ranks, torch.ones(2, 16), Mesh(OPTIONS, 0, shared_region).tensor)
        shared_region.fail("the first")
        shared_region.fail("the second")
        assert not waiting.result().any()
    with pytest.raises(RankError, match=r"^the first$"):
        shared_region.check()
