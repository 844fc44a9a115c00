import pytest
import torch

from headrace.core.plan import Span
from headrace.core.state import MAX_UNCOMMITTED_TOKENS, Format, PerToken, PerWindow, StateLayout
from headrace.ops.batch import StatePool, StepTables
from headrace.ops.types import Activation, Norm, Router, StreamGates
from tests.ops.support import CPU, matches_reference

# This epsilon is large enough that the result shows if a kernel leaves it out or uses another.
EPS = 0.01


def batch_of(*spans):
    layout = StateLayout([PerToken("unused", 1, 16, Format.FLOAT32)])
    return StepTables(layout, 1, 48).fill(
        [Span(start, tokens, (), ()) for start, tokens in spans], StatePool.zeros(layout, 1, CPU)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_embed_and_take_rows(backend, dtype):
    table = torch.randn(50, 48).to(dtype)
    x = torch.randn(9, 64)[:, :48]
    batch = batch_of((0, (3, 49)), (7, (0,)))
    batch.tables.set_input_embeddings(1, x[:1])
    assert torch.equal(backend.embed(table, batch), torch.stack([table[3].float(), x[0], table[0].float()]))
    matches_reference(backend, lambda ops: (ops.embed(table, batch, 4), ops.take_rows(x, [8, 2])), tolerance=0)


def test_scale(backend):
    x = torch.randn(70, 96)[:, :80]
    assert torch.equal(backend.scale(x, 0.22), x * 0.22)


def test_a_softmax_router_without_a_shared_expert(backend):
    logits = 3 * torch.randn(20, 32)
    router = Router(bias=torch.zeros(32), chosen=8, shared=0, normalized=True, scale=0.5, softmax=True)
    top_logits, top_experts = logits.topk(8)

    def run(ops):
        routing = ops.route(logits, router)
        assert torch.equal(routing.experts.long(), top_experts)
        torch.testing.assert_close(routing.weights, 0.5 * top_logits.softmax(1))
        return routing.experts, routing.weights

    matches_reference(backend, run)


def test_norms(backend):
    x, other = torch.randn(2, 300, 96)
    norm = Norm(torch.randn(96), EPS)
    head_norm = Norm(torch.randn(32), EPS)

    def run(ops):
        residual = x.clone()
        normed = ops.add_rms_norm(residual, other, norm)
        gated = (ops.gated_norm(x, 30 * other, head_norm, silu) for silu in (False, True))
        return residual, normed, ops.rms_norm(x, norm), ops.rms_norm(x, head_norm), ops.sigmoid_gate(x, other), *gated

    matches_reference(backend, run)


def test_the_vision_towers_norm_and_activations(backend):
    x, other = 3 * torch.randn(2, 200, 96) + 1
    norm = Norm(torch.randn(96), EPS)
    bias = torch.randn(96)

    def run(ops):
        residual = x.clone()
        activated = (ops.activate(x, bias, activation) for activation in Activation)
        return ops.add_layer_norm(residual, other, norm, bias), residual, ops.gate(x, other, 4.0), *activated

    matches_reference(backend, run, 1e-6)


@pytest.mark.parametrize("dim", [16, 64, 80])
def test_rotary_positions(backend, dim):
    frequencies = 1e4 ** -torch.linspace(0, 1, dim // 2)
    x = torch.randn(5, 4 * dim)
    batch = batch_of((0, (0, 0, 0)), (100_000, (0, 0)))

    def run(ops):
        rotated = x.clone()
        angles = ops.rotary_angles(frequencies, batch)
        ops.rotate(rotated[:, dim:], angles)
        ops.rotate(rotated, angles, 2 * dim)
        return angles, rotated

    matches_reference(backend, run)


# In the second case, `partials` is a single piece without its padding.
@pytest.mark.parametrize(("iterations", "columns"), [(1, 3 * 32), (20, 24)])
def test_streams(backend, iterations, columns):
    streams = torch.randn(70, 4 * 48)
    update = torch.randn(70, 48)
    partials = 2 * torch.randn(70, columns)
    gates = StreamGates(torch.rand(3), torch.randn(24), iterations, 1e-3)
    norm = Norm(torch.randn(48), EPS)

    def run(ops):
        written = streams.clone()
        x, mix = ops.read_streams(streams, partials, gates, norm)
        ops.write_streams(written, update, mix)
        return x, mix, written, ops.merge_streams(written, norm)

    matches_reference(backend, run)


@pytest.mark.parametrize(("rows", "num_streams", "width"), [(70, 4, 48), (1, 3, 1200)])
def test_gated_residual_streams(backend, rows, num_streams, width):
    streams, gates = 2 * torch.randn(2, rows, num_streams * width)
    update = torch.randn(rows, width)
    inject = torch.randn(rows, 16)[:, 3 : 3 + num_streams]
    norm = Norm(torch.randn(num_streams * width), EPS)

    def run(ops):
        added = streams.clone()
        ops.add_to_streams(added, update, inject)
        ops.add_to_streams(added, update, None)
        ops.add_to_streams(added, gates, None)
        normed = ops.grouped_rms_norm(streams, norm, num_streams)
        return (
            added,
            normed,
            ops.mix_streams(streams, gates, num_streams),
            ops.gate_by_similarity(streams, gates, update),
        )

    matches_reference(backend, run)


def test_token_history_runs_across_steps_and_sees_through_an_image(backend):
    window = PerWindow("tokens", 1, 2 + MAX_UNCOMMITTED_TOKENS, 16, Format.FLOAT32)
    layout = StateLayout([window])
    tables = StepTables(layout, 1)
    pool = StatePool(layout, torch.full((2, layout.block_bytes), 0xFF, dtype=torch.uint8))

    def step(*spans, image_row=None):
        batch = tables.fill([Span(start, tokens, (slot,), ()) for slot, start, tokens in spans], pool)
        if image_row is not None:
            tables.set_input_embeddings(image_row, torch.zeros(1, 1))
        history = backend.token_history(window, batch)
        assert (history[:, 3:] == -1).all()
        return history[:, :3].tolist()

    assert step((0, 0, (0, 248319)), (1, 0, (7,)), image_row=1) == [[0, -1, -1], [248319, 0, -1], [7, -1, -1]]
    # The last five of these are drafts, and all are rejected.
    assert step((1, 1, (8,)), (0, 2, (3, 4, 4, 4, 4, 4)))[:3] == [[8, 7, -1], [3, 248319, 0], [4, 3, 248319]]
    assert step((0, 3, (5,))) == [[5, 3, 248319]]


def test_writing_a_row_of_streams_in_pieces(backend):
    streams = torch.randn(2, 4 * 1200)
    update = torch.randn(2, 1200)
    mix = torch.rand(2, 20)

    def run(ops):
        written = streams.clone()
        ops.write_streams(written, update, mix)
        return written

    matches_reference(backend, run)
