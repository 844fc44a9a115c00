import pytest
import torch

from headrace.core.state import Format, PerSequence, PerWindow
from headrace.ops.native.ops import NativeOps
from headrace.ops.types import Decay
from tests.ops.support import in_steps, matches_reference

WHOLE, RAGGED = [(45, 5)], [(1, 0), (2, 1), (37, 1), (1, 1), (4, 2)]


def convolution(format):
    x, taps, window = torch.randn(50, 96), torch.randn(4, 96), PerWindow("window", 3, 3, 32, format)
    return lambda ops, steps: in_steps([window], steps, lambda batch, x: ops.short_conv(x, taps, window, batch), x)


def delta_rule(heads, dim):
    state = PerSequence("state", heads * dim // 16, dim, 16, Format.FLOAT32)
    decay = Decay(0.2 * torch.randn(heads), torch.empty(heads * dim).uniform_(-11, 2), -5.0)
    inputs = torch.randn(50, 3 * heads * dim), torch.randn(50, heads * dim), torch.randn(50, heads)
    return lambda ops, steps: in_steps(
        [state], steps, lambda batch, *x: ops.delta_rule(*x, decay, state, batch), *inputs
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: convolution(Format.FLOAT32),
        lambda: convolution(Format.BFLOAT16),
        lambda: delta_rule(heads=3, dim=32),
        lambda: delta_rule(heads=2, dim=80),
        lambda: delta_rule(heads=1, dim=128),
    ],
    ids=["conv-float32", "conv-bf16", "delta-32", "delta-80", "delta-128"],
)
def test_matches_the_reference_and_has_the_same_bits_in_any_chunks(native, make):
    run = make()
    matches_reference(native, lambda ops: run(ops, RAGGED))
    assert torch.equal(run(native, RAGGED), run(native, WHOLE))


def test_splitting_heads_over_many_threads_changes_no_bit():
    run = delta_rule(heads=2, dim=128)
    assert torch.equal(run(NativeOps(64), RAGGED), run(NativeOps(1), RAGGED))
