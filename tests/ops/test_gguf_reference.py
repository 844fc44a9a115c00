"""The torch references for GGUF matrices, and the triton back end's use of them, in Triton's interpreter."""

import gguf
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from headrace.core.options import Options
from headrace.core.state import Format, StateLayout
from headrace.ops.backends import open_backend
from headrace.ops.batch import single_span_batch
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufShape, GgufType, Segment, row_size
from headrace.ops.reference import scratch_allowance
from headrace.ops.reference.dequantize import dequantize
from headrace.ops.reference.gguf import MAX_DEQUANTIZED_VALUES
from headrace.ops.types import Routing
from tests.ops.support import CPU, REFERENCE

every_type = pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)


def random_rows(type, rows, columns):
    return torch.randint(256, (rows, row_size(type, columns)), dtype=torch.uint8)


def quantized(weights, type, gated=False, column_order=None):
    """Quantises [groups, rows, columns] with the gguf package. Returns the matrix, and the values that it stores."""
    groups, rows, columns = weights.shape
    stored = gguf.quantize(weights.numpy(), type)
    stride = row_size(type, columns)
    segment_rows = rows // 2 if gated else rows
    segments = tuple(
        tuple(
            Segment(type, segment_rows, (group * rows + row) * stride, stride) for row in range(0, rows, segment_rows)
        )
        for group in range(groups)
    )
    shape = GgufShape(*weights.shape, Format.GGUF, Format.INT8, gated, segments=segments, column_order=column_order)
    return shape.view(torch.from_numpy(stored).flatten()), torch.from_numpy(gguf.dequantize(stored, type))


@every_type
def test_dequantisation_equals_the_gguf_packages(type):
    # Random bytes reach every codebook entry, and include scales that are denormal, infinite or NaN.
    wider = random_rows(type, 64, 8192)
    for rows in (wider, wider[1:2, : row_size(type, 256)], wider[:, row_size(type, 256) : row_size(type, 768)]):
        with np.errstate(all="ignore"):
            expected = gguf.dequantize(rows.contiguous().numpy(), type)
        torch.testing.assert_close(dequantize(rows, type), torch.from_numpy(expected), rtol=0, atol=0, equal_nan=True)


class AllocationCounter(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        if not function.is_view and "view" not in str(function):
            self.bytes += result.nbytes
        return result


@every_type
def test_a_dequantised_piece_fits_the_scratch_allowance_even_if_nothing_is_freed(type):
    rows = random_rows(type, 16, 256)
    dequantize(rows, type)  # This builds the codebook.
    with AllocationCounter() as counter:
        values = dequantize(rows, type)
    allowance = scratch_allowance(single_span_batch(StateLayout([]), (0,), CPU))
    assert 0 < counter.bytes / values.numel() * MAX_DEQUANTIZED_VALUES <= allowance / 4


@pytest.fixture
def triton():
    pytest.importorskip("triton")
    return open_backend(Options(backend="triton"))


def test_triton_multiplies_by_the_stored_values(triton):
    x = torch.randn(5, 64)
    matrix, values = quantized(torch.randn(1, 32, 64), GgufType.Q4_1, column_order=(1, 0))
    torch.testing.assert_close(triton.linear(x, matrix), x.roll(32, 1) @ values[0].T, rtol=0, atol=0.2)

    gate_up, values = quantized(torch.randn(1, 64, 64) / 8, GgufType.Q5_0, gated=True)
    gate, up = (x @ values[0].T).chunk(2, 1)
    expected = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(triton.swiglu(x, gate_up, float("inf")), expected, rtol=0, atol=0.05)


def test_triton_embeds_tokens_and_images(triton):
    table, values = quantized(torch.randn(1, 48, 64), GgufType.Q8_0)
    batch = single_span_batch(StateLayout([]), (40, 7, 3), CPU)
    batch.tables.given = torch.randn(len(batch.tables.tokens), 64)
    batch.tables.tokens[1] = -1
    expected = torch.stack([values[0, 40], batch.tables.given[1], values[0, 3]]).repeat(1, 2)
    assert torch.equal(triton.embed(table, batch, 2), expected)
    assert torch.equal(REFERENCE.embed(table, batch, 2), expected)


def test_triton_captures_no_pass_that_runs_gguf_experts(triton):
    gate_up, _ = quantized(torch.randn(3, 64, 32), GgufType.Q8_0, gated=True)
    down, _ = quantized(torch.randn(3, 32, 32), GgufType.Q4_0)
    arguments = torch.randn(1, 32), Routing(torch.tensor([[2, 0]]).int(), torch.rand(1, 2)), gate_up, down, 7.0
    triton.capture = lambda work: pytest.fail("a pass that waits for the device was captured")
    batch = single_span_batch(StateLayout([]), (0,), CPU)
    staged = triton.stage(lambda batch: triton.experts(*arguments), batch)
    for _ in range(3):
        assert torch.equal(staged.run(batch), REFERENCE.experts(*arguments))
