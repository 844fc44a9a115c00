import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from headrace.core.plan import Span
from headrace.core.state import PAGE_TOKENS, Format, PerToken, PerWindow, StateLayout
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.native.library import FORK
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference.state_access import read_entries
from headrace.ops.types import Norm, Selection
from tests.ops.support import CPU, REFERENCE, in_steps, matches_reference

# Each schedule lists, step by step, how many tokens two sequences advance. The first sequence's 270 tokens are three
# partitions of keys and five pages.
WHOLE = [(270, 10)]
CHUNKED = [(1, 0), (130, 3), (1, 1), (135, 5), (2, 0), (1, 1)]
POSITIONS = torch.cat([torch.arange(270), torch.arange(10)])
CACHE_FORMATS = [format for format in Format if format not in (Format.INT4, Format.GGUF)]
# Unless the cache is float32, a CPU that has a BF16 dot product rounds all of attention's operands to BF16.
FORMATS = pytest.mark.parametrize(
    ("format", "tolerance"),
    [(Format.FLOAT32, 1e-5), (Format.BFLOAT16, 2**-7), (Format.INT8, 2**-7), (Format.FP8, 2**-7)],
    ids=str,
)


def grouped_attention(format, heads, kv_heads, dim):
    keys, values = (PerToken(name, kv_heads, dim, format) for name in "kv")
    q, k, v = torch.randn(280, heads * dim), *torch.randn(2, 280, kv_heads * dim)

    def step(ops, batch, q, k, v):
        ops.store_entries(k, keys, batch)
        ops.store_entries(v, values, batch)
        return ops.attention(q, keys, values, dim**-0.5, None, batch)

    def run(ops, steps):
        return in_steps([keys, values], steps, partial(step, ops), q, k, v)

    return run, (q, k, v)


def sparse_attention(format, heads, budget):
    latents = PerToken("latents", 1, 80, format)
    q = torch.randn(280, heads * 80)
    latent = torch.randn(280, 80)
    # Each row selects random pools from its complete ones, in position order.
    priorities = torch.rand(280, 68).masked_fill(torch.arange(68) >= (POSITIONS[:, None] + 1) // 4, 2)
    pools = priorities.argsort(1)[:, :budget].sort(1).values.int()

    def step(ops, batch, q, latent, pools):
        ops.store_entries(latent, latents, batch)
        return ops.attention(q, latents, latents, 0.1, Selection(pools, 4), batch)

    return lambda ops, steps: in_steps([latents], steps, partial(step, ops), q, latent, pools)


@pytest.mark.parametrize(("format", "error"), [(Format.FLOAT32, 1e-6), (Format.INT8, 0.01), (Format.FP8, 0.05)])
def test_the_reference_is_causal_attention(format, error):
    run, inputs = grouped_attention(format, heads=4, kv_heads=2, dim=16)
    q, k, v = (x[:270].unflatten(1, (-1, 16)).transpose(0, 1) for x in inputs)
    wanted = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
    assert (run(REFERENCE, CHUNKED)[:270] - wanted).norm() < error * wanted.norm()


@pytest.mark.parametrize("format", CACHE_FORMATS)
def test_every_back_end_stores_the_same_bytes(backend, format):
    cache = PerToken("keys", 2, 48, format)
    x = torch.randn(280, 96) * torch.logspace(-6, 0, 96)  # The smallest columns are subnormal in FP8.

    def step(ops, batch, x):
        ops.store_entries(x, cache, batch)
        return torch.cat([read_entries(batch.pool, cache, span, torch.arange(span.end)) for span in batch.spans])

    assert torch.equal(*(in_steps([cache], WHOLE, partial(step, ops), x) for ops in (backend, REFERENCE)))


@FORMATS
@pytest.mark.parametrize(
    "make",
    [
        lambda format: grouped_attention(format, heads=6, kv_heads=2, dim=32)[0],
        lambda format: grouped_attention(format, heads=3, kv_heads=1, dim=80)[0],
        pytest.param(
            lambda format: grouped_attention(format, heads=70, kv_heads=1, dim=16)[0],
            marks=pytest.mark.emulated_formats(Format.FLOAT32, Format.INT8),
        ),
        lambda format: sparse_attention(format, heads=2, budget=5),
        pytest.param(
            lambda format: sparse_attention(format, heads=17, budget=32),  # Its 131 keys just overflow one partition.
            marks=pytest.mark.emulated_formats(Format.FLOAT32, Format.BFLOAT16),
        ),
    ],
    ids=["grouped", "keys-in-the-lanes", "more-heads-than-a-panel", "sparse", "sparse-past-a-partition"],
)
def test_attention_matches_the_reference_and_has_the_same_bits_in_any_chunks(backend, format, tolerance, make):
    run = make(format)
    matches_reference(backend, lambda ops: run(ops, CHUNKED), tolerance)
    assert not backend.same_tokens or torch.equal(run(backend, CHUNKED), run(backend, WHOLE))


@FORMATS
def test_spreading_heads_and_keys_over_many_threads_changes_no_bit(format, tolerance):
    run = sparse_attention(format, heads=40, budget=64)
    assert torch.equal(run(NativeOps(64), CHUNKED), run(NativeOps(1), CHUNKED))


def attention_over_random_pages(format, heads, kv_heads, dim, spans):
    """Returns `run(ops)`, which attends for spans of (start, tokens). They share a few pages, so they can be long."""
    keys, values = (PerToken(name, kv_heads, dim, format) for name in "kv")
    layout = StateLayout([keys, values])
    pages = range(8)
    pool = StatePool.zeros(layout, len(pages), CPU)
    tables = StepTables(layout, max(len(pages) * PAGE_TOKENS, *map(sum, spans)))
    batch = tables.fill([Span(0, (0,) * len(pages) * PAGE_TOKENS, (), tuple(pages))], pool)
    for cache in (keys, values):
        REFERENCE.store_entries(torch.randn(batch.rows, kv_heads * dim), cache, batch)
    choose = partial(random.Random(0).choices, pages)
    batch = tables.fill(
        [Span(start, (0,) * tokens, (), tuple(choose(k=layout.blocks_for(start + tokens)))) for start, tokens in spans],
        pool,
    )
    q = torch.randn(batch.rows, heads * dim)
    return lambda ops: ops.attention(q, keys, values, dim**-0.5, None, batch)


@FORMATS
def test_split_kv_in_many_rounds_matches_the_reference_and_changes_no_bit(backend, format, tolerance, monkeypatch):
    if not isinstance(backend, NativeOps):
        pytest.skip("only the native kernels work in rounds")
    run = attention_over_random_pages(format, heads=2, kv_heads=1, dim=128, spans=[(5, 1), (2500, 1), (700, 2)])
    in_one_round = run(backend)
    # Drop the workspace that earlier calls have grown. The next has room for about three partitions' results.
    monkeypatch.setattr(backend._target, "_workspace", torch.empty(0, dtype=torch.uint8))
    monkeypatch.setattr(backend, "_partials_bytes", 12 << 10)
    matches_reference(backend, run, tolerance)
    assert torch.equal(run(backend), in_one_round)


@pytest.mark.parametrize("others", [[], [(40, 1)] * 40 + [(300, 20), (3000, 2)]], ids=["alone", "among-short-ones"])
def test_a_very_long_sequence_is_spread_over_all_threads(others):
    """The shapes are Qwen3.5-35B-A3B's. The partitions' results would fill the workspace four times."""
    run = attention_over_random_pages(Format.BFLOAT16, heads=16, kv_heads=2, dim=256, spans=[*others, (250_000, 1)])
    ops = NativeOps(16)
    assert torch.equal(run(ops), run(NativeOps(1)))
    with ops.runtime.simulating() as logs:
        run(ops)
    (log,) = logs
    tasks_of_jobs = log[log[:, 0] == FORK, 1]
    assert len(tasks_of_jobs) >= 8  # Each round has one job that attends and one that merges.
    assert tasks_of_jobs.min() >= 16


def indexer(format, heads, size=4, lag=0, weights=torch.randn, budget=8):
    window = PerWindow("window", 2, size - 1, 48, format.for_windows)
    pooled = PerToken("pooled", 1, 48, format, size, lag)
    norm = Norm(torch.randn(48), 0.01)
    bias = torch.randn(48)
    gate_bias = torch.randn(size, 48)
    inputs = torch.randn(280, 96), torch.randn(280, heads * 48), weights(280, heads)

    def step(ops, batch, x, q, head_weights):
        ops.pool_keys(x, norm, bias, gate_bias, window, pooled, batch)
        return ops.select_pools(q, head_weights, pooled, budget, batch).pools

    def run(ops, steps):
        chosen = in_steps([window, pooled], steps, partial(step, ops), *inputs)
        return chosen[(POSITIONS + 1 - lag) // size > budget]

    return run


# With one head, half the scores tie at zero.
@pytest.mark.parametrize("format", CACHE_FORMATS)
@pytest.mark.parametrize(("heads", "size", "lag"), [(1, 4, 0), (8, 2, 1), (33, 16, 0)])
def test_the_indexer_chooses_the_reference_pools_in_any_chunks(backend, format, heads, size, lag):
    run = indexer(format, heads, size, lag)
    assert torch.equal(run(backend, CHUNKED), run(REFERENCE, CHUNKED))
    assert not backend.same_tokens or torch.equal(run(backend, CHUNKED), run(backend, WHOLE))


@pytest.mark.parametrize(("format", "size", "lag"), [(Format.FLOAT32, 4, 0), (Format.INT8, 2, 1)])
def test_mean_keys_choose_the_reference_pools_in_any_chunks(backend, format, size, lag):
    window = PerWindow("window", 1, size - 1, 48, format.for_windows)
    angle_window = PerWindow("angles", 1, size - 1, 16, Format.FLOAT32)
    pooled = PerToken("pooled", 1, 48, format, size, lag)
    norm = Norm(torch.randn(48), 0.01)
    inputs = torch.randn(280, 48), torch.randn(280, 16), torch.randn(280, 4 * 48)

    def step(ops, batch, keys, angles, q):
        ops.pool_mean_keys(keys, angles, norm, window, angle_window, pooled, batch)
        return ops.select_pools(q, torch.ones(4).as_strided((len(q), 4), (0, 1)), pooled, 8, batch).pools

    def run(ops, steps):
        chosen = in_steps([window, angle_window, pooled], steps, partial(step, ops), *inputs)
        return chosen[(POSITIONS + 1 - lag) // size > 8]

    assert torch.equal(run(backend, CHUNKED), run(REFERENCE, WHOLE))


def test_equal_scores_choose_the_earliest_pools(backend):
    chosen = indexer(Format.FLOAT32, heads=4, weights=torch.zeros)(backend, WHOLE)
    assert chosen.unique(dim=0).tolist() == [list(range(8))]


@pytest.mark.parametrize("budget", [8, 100])  # A thread's range has 64 pools, so it drops some or keeps all.
def test_spreading_pools_over_many_threads_chooses_the_same(budget):
    run = indexer(Format.FLOAT32, heads=1, size=2, budget=budget)
    assert torch.equal(run(NativeOps(64), CHUNKED), run(REFERENCE, CHUNKED))
