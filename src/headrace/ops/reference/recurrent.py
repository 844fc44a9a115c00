"""Reference ops of linear attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.core.state import PerSequence, PerWindow
from headrace.ops.batch import Batch
from headrace.ops.matrix import STRIP
from headrace.ops.reference.stores import slide_window
from headrace.ops.types import Decay


class RecurrentOps:
    def short_conv(self, x: Tensor, taps: Tensor, window: PerWindow, batch: Batch) -> Tensor:
        """SiLU of a causal depthwise convolution. `taps` is [taps, channels], the current row's last."""
        out = torch.empty_like(x)
        for span, rows in batch:
            inputs = slide_window(batch.pool, window, span, x[rows], len(taps) - 1)
            out[rows] = F.silu((inputs.unfold(0, len(taps), 1) * taps.T).sum(-1))
        return out

    def delta_rule(
        self, qkv: Tensor, forget: Tensor, beta: Tensor, decay: Decay, state: PerSequence, batch: Batch
    ) -> Tensor:
        """The gated delta rule. `qkv` is [rows, 3 * heads * dim], `forget` [rows, heads * dim], `beta` [rows, heads].

        Each part of `state` is 16 value columns of one head: [dim, 16].
        """
        heads, dim = beta.shape[1], state.entries
        q, k, v = qkv.unflatten(1, (3, heads, dim)).unbind(1)
        q, k = unit_length(q) / dim**0.5, unit_length(k)
        gate = decay.log_rate.exp()[:, None] * (forget + decay.bias).unflatten(1, (heads, dim))
        kept, beta = (decay.lower_bound * gate.sigmoid()).exp(), beta.sigmoid()
        out = torch.empty_like(v)
        for span, rows in batch:
            parts = batch.pool.parts(state, span.slot)
            s = torch.cat(parts, 1).view(dim, heads, dim).transpose(0, 1)  # [heads, key, value]
            if span.start == 0:
                s = torch.zeros_like(s)
            for t in range(rows.start, rows.stop):
                s = kept[t, :, :, None] * s
                update = beta[t, :, None] * (v[t] - (k[t, :, :, None] * s).sum(1))
                s = s + k[t, :, :, None] * update[:, None]
                out[t] = (q[t, :, :, None] * s).sum(1)
            for part, columns in zip(parts, s.transpose(0, 1).flatten(1).split(STRIP, 1), strict=True):
                part.copy_(columns)
        return out.flatten(1)


def unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
