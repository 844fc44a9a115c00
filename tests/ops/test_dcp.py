"""Tests of the ops for decode context parallelism (DCP), in which one process plays each rank in turn."""

from functools import partial

import pytest
import torch

from headrace.core.state import Format, KVOwners, PerToken, PerWindow
from headrace.ops.native.ops import NativeOps
from headrace.ops.types import Norm, Selection
from tests.ops.support import REFERENCE, in_steps

CHUNKED = [(1, 0), (1, 1), (140, 3), (1, 1), (157, 5)]
POSITIONS = torch.cat([torch.arange(300), torch.arange(10)])
DCP_SIZES = pytest.mark.parametrize(("dcp_size", "lag"), [(1, 0), (2, 1), (4, 0)])


def owners_of_each_rank(dcp_size):
    return [KVOwners("tensor", rank, 0, dcp_size) for rank in range(dcp_size)]


@DCP_SIZES
@pytest.mark.parametrize(("format", "tolerance"), [(Format.FLOAT32, 1e-5), (Format.INT8, 2**-6)], ids=str)
def test_merging_the_ranks_partial_attention_gives_full_attention(backend, dcp_size, lag, format, tolerance):
    q = torch.randn(310, 3 * 32)
    latent = torch.randn(310, 32)
    priorities = torch.rand(310, 75).masked_fill(torch.arange(75) >= (POSITIONS[:, None] + 1 - lag) // 4, 2)
    pools = (
        priorities.argsort(1)[:, :66].sort(1).values.int()
    )  # With two ranks, each just overflows one partition of keys.

    def run(ops, op, keepers=None):
        def step(batch, q, latent, pools):
            ops.store_entries(latent, cache, batch)
            return getattr(ops, op)(q, cache, cache, 0.3, Selection(pools, 4), batch)

        cache = PerToken("latents", 1, 32, format, lag=lag, keepers=keepers)
        return in_steps([cache], CHUNKED, step, q, latent, pools)[lag <= POSITIONS]

    wanted = run(REFERENCE, "attention")
    for ops in (backend, REFERENCE):
        parts = torch.cat([run(ops, "attend_stripe", keepers) for keepers in owners_of_each_rank(dcp_size)], 1)
        torch.testing.assert_close(ops.merge_stripes(parts, dcp_size, 32), wanted, rtol=0, atol=4 * tolerance)


def select(ops, inputs, lag, keepers=None):
    window = PerWindow("window", 2, 3, 32, Format.FLOAT32)
    pooled = PerToken("p", 1, 32, Format.FLOAT32, 4, lag, keepers=keepers)
    norm = Norm(torch.ones(32), 0.01)
    gate_bias = torch.zeros(4, 32)

    def step(batch, x, q, head_weights):
        ops.pool_keys(x, norm, gate_bias[0], gate_bias, window, pooled, batch)
        if keepers:
            return ops.shortlist_pools(q, head_weights, pooled, 6, batch)
        return ops.select_pools(q, head_weights, pooled, 6, batch).pools

    return in_steps([window, pooled], CHUNKED, step, *inputs)[(POSITIONS + 1 - lag) // 4 > 6]


@DCP_SIZES
def test_merging_the_ranks_shortlists_gives_exactly_the_full_selection(backend, dcp_size, lag):
    # With one head, half the scores tie at zero.
    inputs = torch.randn(310, 64), torch.randn(310, 32), torch.randn(310, 1)
    for ops in (backend, NativeOps(16), REFERENCE):
        lists = torch.cat(list(map(partial(select, ops, inputs, lag), owners_of_each_rank(dcp_size))), 1)
        assert torch.equal(ops.merge_shortlists(lists, 6, 4).pools, select(ops, inputs, lag))
