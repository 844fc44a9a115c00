"""Products with GGUF matrices, against the gguf package's dequantised weights."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gguf import dequantize

from headrace.core.state import Format, StateLayout
from headrace.ops.batch import single_span_batch
from headrace.ops.gguf_matrix import (
    FLOAT_TYPES,
    QUANTIZED_TYPES,
    SUPPORTED_TYPES,
    GgufShape,
    GgufType,
    Segment,
    block_size,
    row_size,
)
from headrace.ops.native.library import instruction_sets
from headrace.ops.native.ops import NativeOps
from headrace.ops.types import Routing
from tests.ops.support import CPU, matches_reference

TYPES = pytest.mark.parametrize("type", SUPPORTED_TYPES, ids=lambda type: type.name)
FLOAT_DTYPES = {GgufType.F32: torch.float32, GgufType.F16: torch.float16, GgufType.BF16: torch.bfloat16}
MAX_WEIGHT = 1e4


def random_rows(type, rows, columns):
    """Returns stored rows and their values. Every bit of a quantised block is random, but no weight is huge."""
    if type in FLOAT_TYPES:
        stored = (torch.randn(rows, columns) * 10.0 ** -torch.randint(7, (rows, 1))).to(FLOAT_DTYPES[type])
        return stored.view(torch.uint8), stored.float()
    count = rows * columns // block_size(type)
    blocks = torch.randint(256, (8 * count + 64, row_size(type, block_size(type))), dtype=torch.uint8)
    with np.errstate(all="ignore"):
        values = torch.from_numpy(dequantize(blocks.numpy(), type))
    chosen = (values.abs().amax(1) < MAX_WEIGHT).nonzero()[:count, 0]
    return blocks[chosen].view(rows, -1), values[chosen].view(rows, columns)


def random_matrix(groups, columns, gated=False, column_order=None):
    """`groups` has each group's segments as (type, rows). Returns a matrix and its values, [groups, rows, columns]."""
    data = [torch.zeros(1, dtype=torch.uint8)]  # So no segment is aligned.
    segments = []
    values = []
    for group in groups:
        segments.append([])
        for type, rows in group:
            stored, weights = random_rows(type, rows, columns)
            segments[-1].append(Segment(type, rows, sum(map(len, data)), stored.shape[1]))
            data.append(stored.flatten())
            values.append(weights)
    is_quantized = any(type not in FLOAT_TYPES for group in groups for type, _ in group)
    shape = GgufShape(
        len(groups),
        sum(rows for _, rows in groups[0]),
        columns,
        Format.GGUF,
        Format.INT8 if is_quantized else Format.FLOAT32,
        gated,
        segments=tuple(map(tuple, segments)),
        column_order=column_order,
    )
    return shape.view(torch.cat(data)), torch.cat(values).view(len(groups), -1, columns)


def exact_activations(rows, columns):
    """Returns activations that INT8 holds exactly, with another power of two as the scale of each block."""
    blocks = torch.randint(-127, 128, (rows, columns // 32, 32)).float()
    blocks[..., 5] = 127
    return (blocks * 2.0 ** torch.randint(-9, -5, (rows, columns // 32, 1))).flatten(1)


def assert_product(actual, x, weights):
    """Each output must be within the float32 rounding of its own terms, however small its weights are."""
    error = (actual.double() - F.linear(x.double(), weights.double())).abs()
    assert (error <= 1e-6 * F.linear(x.abs(), weights.abs()) + 1e-30).all()


@TYPES
def test_a_product_has_the_dequantised_weights_alone_and_in_a_batch(backend, type):
    columns = 512 if block_size(type) == 256 else 352
    matrix, weights = random_matrix([[(type, 80)]], columns)
    matrix = backend.place(matrix)
    x = exact_activations(17, columns)
    together = backend.linear(x, matrix)
    assert_product(together, x, weights[0])
    if backend.same_tokens:
        apart = [backend.linear(rows, matrix) for rows in x.split([1, 2, 3, 4, 7])]
        assert torch.equal(torch.cat(apart), together)


@TYPES
def test_an_embedding_is_the_dequantised_row(backend, type):
    matrix, weights = random_matrix([[(type, 48)]], 512)
    tokens = (0, 47, 18, 18, 31)
    batch = single_span_batch(StateLayout([]), tokens, CPU, room=len(tokens))
    assert torch.equal(backend.embed(backend.place(matrix), batch, 2), weights[0, tokens, :].repeat(1, 2))


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_no_sum_overflows_with_extreme_codes(backend, byte):
    """These are the types whose sums come closest to the limits of 16 bits. Their float16 scales come first."""
    for type, scale_bytes in [(GgufType.Q8_0, 2), (GgufType.IQ4_NL, 2), (GgufType.Q4_K, 4), (GgufType.Q5_K, 4)]:
        matrix, _ = random_matrix([[(type, 16)]], 256)
        blocks = matrix.data[1:].view(-1, row_size(type, block_size(type)))
        blocks[:, scale_bytes:] = byte
        weights = torch.from_numpy(dequantize(blocks.numpy(), type)).view(16, 256)
        x = torch.tensor([[127.0], [-127.0]]).repeat(1, 256)
        assert_product(backend.linear(x, backend.place(matrix)), x, weights)


def test_a_fused_matrix_may_mix_types_within_a_panel(backend):
    segments = [(GgufType.Q4_K, 48), (GgufType.BF16, 32), (GgufType.Q6_K, 112), (GgufType.F16, 16)]
    matrix, weights = random_matrix([segments], 256)
    x = exact_activations(300, 256)
    assert_product(backend.linear(x, backend.place(matrix)), x, weights[0])


@pytest.mark.parametrize("type", FLOAT_TYPES, ids=lambda type: type.name)
@pytest.mark.parametrize("rows", [1, 3])
def test_floating_point_rows_need_only_a_multiple_of_16_columns(backend, type, rows):
    matrix, weights = random_matrix([[(type, 48)]], 144)
    x = torch.randn(rows, 144)
    assert_product(backend.linear(x, backend.place(matrix)), x, weights[0])


def test_each_group_multiplies_its_own_columns(backend):
    matrix, weights = random_matrix([[(GgufType.Q8_0, 32)], [(GgufType.F32, 32)], [(GgufType.Q5_0, 32)]], 64)
    x = exact_activations(5, 3 * 64)
    products = backend.linear(x, backend.place(matrix)).chunk(3, 1)
    for product, piece, group_weights in zip(products, x.chunk(3, 1), weights, strict=True):
        assert_product(product, piece, group_weights)


def test_the_input_is_permuted_to_the_order_of_the_stored_columns(backend):
    order = (3, 0, 1, 7, 2, 6, 4, 5)
    matrix, weights = random_matrix([[(GgufType.Q4_K, 16)]], 256, column_order=order)
    x = exact_activations(3, 256)
    assert_product(backend.linear(x, backend.place(matrix)), x.view(3, 8, 32)[:, order].flatten(1), weights[0])


def test_activations_are_rounded_as_the_reference_rounds_them(backend):
    matrix, _ = random_matrix([[(GgufType.Q4_K, 32), (GgufType.F16, 16)]], 512)
    x = torch.randn(9, 512) * torch.randn(9, 512).exp()
    x[0, :64] = 0
    matches_reference(backend, lambda ops: ops.linear(x, ops.place(matrix)))


def test_a_nan_spoils_only_its_own_row(backend):
    matrix, _ = random_matrix([[(GgufType.Q6_K, 16)]], 256)
    x = torch.randn(3, 256)
    x[1, 77] = math.nan
    assert backend.linear(x, backend.place(matrix)).isnan().tolist() == [[False] * 16, [True] * 16, [False] * 16]


@pytest.mark.parametrize("up_type", [GgufType.IQ2_S, GgufType.IQ3_S], ids=["one type", "two types"])
def test_experts_with_a_shared_one_of_another_type(backend, up_type):
    routed = [(GgufType.IQ2_S, 256), (up_type, 256)]
    gate_up, weights = random_matrix([routed, routed, routed, [(GgufType.Q8_0, 256)] * 2], 256, gated=True)
    down, _ = random_matrix([[(GgufType.IQ4_XS, 48)]] * 3 + [[(GgufType.Q8_0, 48)]], 256)
    x = torch.randn(9, 256) / weights.std()
    chosen = torch.tensor([[row % 3, 3] for row in range(9)], dtype=torch.int32)
    routing = Routing(chosen, torch.rand(9, 2))

    def run(ops, rows=slice(None)):
        own = Routing(routing.experts[rows], routing.weights[rows])
        return ops.experts(x[rows], own, ops.place(gate_up), ops.place(down), 10.0)

    matches_reference(backend, run, 1 / 127)  # The hidden activations are rounded after they have been computed.
    if backend.same_tokens:
        assert torch.equal(run(backend, slice(4, 5)), run(backend)[4:5])


@pytest.mark.parametrize("pair", [("avx2", "avx2_vnni"), ("avx2", "avx512_bf16")], ids=" and ".join)
def test_instruction_sets_give_the_same_bits_for_quantised_types(pair):
    if not set(pair) <= set(instruction_sets()):
        pytest.skip("this CPU lacks one of them")
    matrix, _ = random_matrix([[(type, 16) for type in QUANTIZED_TYPES]], 256)
    x = torch.randn(7, 256)
    assert torch.equal(*(NativeOps(1, name).linear(x, matrix) for name in pair))
