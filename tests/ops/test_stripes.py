"""A cache that is dealt out among ranks, with one process playing each in turn."""

from functools import partial

import pytest
import torch

from headrace.core.state import Format, Keepers, PerToken, PerWindow
from headrace.ops.native.ops import NativeOps
from headrace.ops.types import Norm, Selection
from tests.ops.support import REFERENCE, in_steps

RAGGED = [(1, 0), (1, 1), (140, 3), (1, 1), (157, 5)]
POSITIONS = torch.cat([torch.arange(300), torch.arange(10)])
SPLITS = pytest.mark.parametrize(("stripes", "lag"), [(1, 0), (2, 1), (4, 0)])


def each_stripe(stripes):
    return [Keepers("tensor", rank, 0, stripes) for rank in range(stripes)]


@SPLITS
@pytest.mark.parametrize(("format", "tolerance"), [(Format.FLOAT32, 1e-5), (Format.INT8, 2**-6)], ids=str)
def test_merged_stripes_are_attention(backend, stripes, lag, format, tolerance):
    q, latent = torch.randn(310, 3 * 32), torch.randn(310, 32)
    ranks = torch.rand(310, 75).masked_fill(torch.arange(75) >= (POSITIONS[:, None] + 1 - lag) // 4, 2)
    pools = ranks.argsort(1)[:, :66].sort(1).values.int()  # two stripes have a block of keys and a bit

    def run(ops, op, keepers=None):
        def step(batch, q, latent, pools):
            ops.store_entries(latent, cache, batch)
            return getattr(ops, op)(q, cache, cache, 0.3, Selection(pools, 4), batch)

        cache = PerToken("latents", 1, 32, format, lag=lag, keepers=keepers)
        return in_steps([cache], RAGGED, step, q, latent, pools)[lag <= POSITIONS]

    wanted = run(REFERENCE, "attention")
    for ops in (backend, REFERENCE):
        parts = torch.cat([run(ops, "attend_stripe", keepers) for keepers in each_stripe(stripes)], 1)
        torch.testing.assert_close(ops.merge_stripes(parts, stripes, 32), wanted, rtol=0, atol=4 * tolerance)


def select(ops, inputs, lag, keepers=None):
    window, pooled = (
        PerWindow("window", 2, 3, 32, Format.FLOAT32),
        PerToken("p", 1, 32, Format.FLOAT32, 4, lag, keepers=keepers),
    )
    norm, gate_bias = Norm(torch.ones(32), 0.01), torch.zeros(4, 32)

    def step(batch, x, q, head_weights):
        ops.pool_keys(x, norm, gate_bias[0], gate_bias, window, pooled, batch)
        found = (ops.shortlist_pools if keepers else ops.select_pools)(q, head_weights, pooled, 6, batch)
        return found if keepers else found.pools

    return in_steps([window, pooled], RAGGED, step, *inputs)[(POSITIONS + 1 - lag) // 4 > 6]


@SPLITS
def test_merged_shortlists_are_the_very_selection(backend, stripes, lag):
    inputs = torch.randn(310, 64), torch.randn(310, 32), torch.randn(310, 1)  # one head ties half its scores at zero
    for ops in (backend, NativeOps(16), REFERENCE):
        lists = torch.cat(list(map(partial(select, ops, inputs, lag), each_stripe(stripes))), 1)
        assert torch.equal(ops.merge_shortlists(lists, 6, 4).pools, select(ops, inputs, lag))
