"""Reference ops on gated residual streams. A row holds several streams of equal width, side by side."""

import torch
from torch import Tensor

from headrace.ops.reference.rows import inverse_rms
from headrace.ops.types import Norm


class GatedResidualOps:
    def grouped_rms_norm(self, x: Tensor, norm: Norm, groups: int) -> Tensor:
        """Applies RMSNorm to each of a row's `groups` parts. The norm's weight is as wide as the whole row."""
        parts = torch.unflatten(x, 1, (groups, -1))
        return norm.weight * (parts * inverse_rms(parts, norm.eps)).flatten(1)

    def mix_streams(self, streams: Tensor, gates: Tensor, num_streams: int) -> Tensor:
        """Returns the sum over the streams of sigmoid(gates) * streams: [rows, streams * hidden] -> [rows, hidden]."""
        return torch.unflatten(gates.sigmoid() * streams, 1, (num_streams, -1)).sum(1)

    def add_to_streams(self, streams: Tensor, update: Tensor, gates: Tensor | None) -> None:
        """Adds `update` to each stream in place. A stream is as wide as `update`, which may be the whole row.

        With `gates`, [rows, streams], each stream gets the update times 2 * sigmoid(its gate).
        """
        weighted = update[:, None] if gates is None else update[:, None] * (2 * gates.sigmoid())[..., None]
        streams.unflatten(1, (-1, update.shape[1])).add_(weighted)

    def gate_by_similarity(self, queries: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        """Returns `value`, [rows, hidden], once for each stream of `queries` and `keys`, [rows, streams * hidden].

        Each copy is multiplied by the sigmoid of the signed square root of its stream's query . key / sqrt(hidden).
        """
        width = value.shape[1]
        scores = (queries * keys).unflatten(1, (-1, width)).sum(2, keepdim=True) / width**0.5
        gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
        return torch.flatten(gates * value[:, None], 1)
