"""Reference sampling."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.plan import NOT_FINITE, Draw
from headrace.ops.draws import offset_arrays, tabulate, uniforms


class SamplingOps:
    def sample(self, logits: Tensor, draws: Sequence[tuple[int, Draw]]) -> list[int]:
        """A token for each (row, draw), or NOT_FINITE where the row holds a NaN or has no finite peak."""
        tokens = []
        for row, draw in draws:
            (record,) = tabulate([(row, draw)])[0]
            x, seen = logits[row].cpu().numpy().copy(), np.frombuffer(draw.penalised, np.int32)
            x[seen] = np.where(x[seen] > 0, x[seen] / draw.penalty, x[seen] * draw.penalty)
            biased, offsets = offset_arrays(draw)
            x[biased] += offsets
            if draw.allowed:
                x[np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(x), bitorder="little") == 0] = -np.inf
            tokens.append(choose(x, record) if np.isfinite(x.max()) else NOT_FINITE)
        return tokens

    def log_probabilities(self, logits: Tensor, rows: list[int], tokens: list[int], top: int) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probabilities, [len(rows), 1 + top]: the given token, then the likeliest."""
        x = logits[rows]
        likeliest = x.argsort(dim=1, descending=True, stable=True)[:, :top] if top else x[:, :0].long()
        listed = torch.cat([torch.tensor(tokens, device=x.device)[:, None], likeliest], 1)
        return listed.int(), x.log_softmax(1).gather(1, listed)


def choose(x: NDArray[np.float32], draw: np.void) -> int:
    if draw["temperature"] == 0:
        return int(x.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((x - x.max()) / draw["temperature"]).astype(np.float64)
    weights[weights < draw["min_p"]] = 0
    ranked = np.sort(weights)[::-1]
    if 0 < draw["top_k"] < len(x):
        weights[weights < ranked[draw["top_k"] - 1]] = 0
    if draw["top_p"] < 1:
        weights[weights < ranked[np.searchsorted(ranked.cumsum(), draw["top_p"] * weights.sum())]] = 0
    # An exponential race, with noise that belongs to the token.
    return int((weights / -np.log1p(-uniforms(int(draw["key"]), len(x)))).argmax())
