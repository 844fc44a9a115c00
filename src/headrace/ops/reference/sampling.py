"""Reference sampling and log-probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.plan import NOT_FINITE, SamplingMetadata
from headrace.ops.sampling_tables import build_sampling_tables, offset_arrays, uniform_noise


class SamplingOps:
    def sample(self, logits: Tensor, draws: Sequence[tuple[int, SamplingMetadata]]) -> list[int]:
        """Samples a token for each pair of a row of `logits` and its sampling metadata.

        The token is NOT_FINITE if the row holds a NaN, or its largest logit is infinite.
        """
        tokens = []
        for row, metadata in draws:
            records, _, _ = build_sampling_tables([(row, metadata)])
            x = logits[row].cpu().numpy().copy()
            penalized_tokens = np.frombuffer(metadata.penalised, np.int32)
            x[penalized_tokens] = np.where(
                x[penalized_tokens] > 0, x[penalized_tokens] / metadata.penalty, x[penalized_tokens] * metadata.penalty
            )
            biased, offsets = offset_arrays(metadata)
            x[biased] += offsets
            if metadata.allowed:
                bitmask = np.unpackbits(np.frombuffer(metadata.allowed, np.uint8), count=len(x), bitorder="little")
                x[bitmask == 0] = -np.inf
            tokens.append(_sample_row(x, records[0]) if np.isfinite(x.max()) else NOT_FINITE)
        return tokens

    def log_probabilities(self, logits: Tensor, rows: list[int], tokens: list[int], top: int) -> tuple[Tensor, Tensor]:
        """Returns token ids and their log-probabilities for these rows, both [len(rows), 1 + top].

        Column 0 is the row's entry of `tokens`, and the others are its `top` likeliest tokens, best first.
        """
        x = logits[rows]
        likeliest = x.argsort(dim=1, descending=True, stable=True)[:, :top] if top else x[:, :0].long()
        token_ids = torch.cat([torch.tensor(tokens, device=x.device)[:, None], likeliest], 1)
        return token_ids.int(), x.log_softmax(1).gather(1, token_ids)


def _sample_row(x: NDArray[np.float32], record: np.void) -> int:
    """Samples from one row of logits, after applying the temperature, min-p, top-k and top-p in that order."""
    if record["temperature"] == 0:
        return int(x.argmax())
    with np.errstate(over="ignore"):
        weights = np.exp((x - x.max()) / record["temperature"]).astype(np.float64)
    weights[weights < record["min_p"]] = 0
    ranked = np.sort(weights)[::-1]
    if 0 < record["top_k"] < len(x):
        weights[weights < ranked[record["top_k"] - 1]] = 0
    if record["top_p"] < 1:
        last_kept = np.searchsorted(ranked.cumsum(), record["top_p"] * weights.sum())
        weights[weights < ranked[last_kept]] = 0
    # This is the exponential form of the Gumbel-max trick. Each token has its own noise.
    exponentials = -np.log1p(-uniform_noise(int(record["key"]), len(x)))
    return int((weights / exponentials).argmax())
