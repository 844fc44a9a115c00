"""Reference products and embedding lookups for matrices that keep a GGUF file's bytes."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.gguf_matrix import ACTIVATION_BLOCK, FLOAT_TYPES, GgufShape
from headrace.ops.matrix import STRIP
from headrace.ops.reference.dequantize import dequantize

# Weights are dequantised this many at a time. With its temporaries, a piece takes under a quarter of the smallest
# scratch allowance.
MAX_DEQUANTIZED_VALUES = 1 << 21


def round_activations(x: Tensor) -> Tensor:
    """Returns the values that x stands for once it is rounded to INT8, with a scale for each block of columns."""
    blocks = x.unflatten(1, (-1, ACTIVATION_BLOCK))
    max_abs = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    limit = torch.full_like(max_abs, 127.0)  # `quantize` in matrices.py says why this is a tensor.
    return torch.flatten((blocks * (limit / max_abs)).round() * (max_abs / limit), 1)


def multiply_gguf(x: Tensor, data: Tensor, shape: GgufShape, group: int) -> Tensor:
    """Multiplies x by one group. As with a packed matrix, a gated one's result alternates strips of gate and up."""
    if shape.column_order:
        x = x.unflatten(1, (-1, ACTIVATION_BLOCK))[:, _on_device(shape.column_order, x.device)].flatten(1)
    products = []
    for segment in shape.segments[group]:
        inputs = x if segment.type in FLOAT_TYPES else round_activations(x)
        pieces = shape.stored_rows(data, segment).split(max(1, MAX_DEQUANTIZED_VALUES // shape.columns))
        products.append(torch.cat([F.linear(inputs, dequantize(piece, segment.type)) for piece in pieces], 1))
    if shape.gated:
        return torch.stack([product.unflatten(1, (-1, STRIP)) for product in products], 2).flatten(1)
    return torch.cat(products, 1)


def look_up_gguf_rows(data: Tensor, shape: GgufShape, rows: Tensor) -> Tensor:
    """Returns these rows of an embedding table, in float32."""
    ((segment,),) = shape.segments
    return dequantize(shape.stored_rows(data, segment)[rows], segment.type)


@cache
def _on_device(indices: tuple[int, ...], device: torch.device) -> Tensor:
    """The indices are sent only once, because a CUDA graph cannot capture a copy from the host."""
    return torch.tensor(indices, device=device)
