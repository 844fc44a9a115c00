"""The `triton` back end's `Ops` class. An op that has no Triton kernel runs in torch, on the same device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.comm.mesh import RankGroup
from headrace.core.state import PerWindow
from headrace.ops.batch import Batch
from headrace.ops.triton.attention import TritonAttentionOps
from headrace.ops.triton.delta import TritonDeltaOps
from headrace.ops.triton.experts import TritonExpertOps
from headrace.ops.triton.formats import INTERPRETED
from headrace.ops.triton.graphs import Capture, CudaCapture, GraphRunner
from headrace.ops.triton.indexer import TritonIndexerOps
from headrace.ops.triton.rows import TritonRowOps
from headrace.ops.triton.sampling import TritonSamplingOps
from headrace.ops.triton.scratch import triton_scratch_bytes
from headrace.ops.triton.streams import TritonStreamOps
from headrace.ops.triton.windows import TritonWindowOps
from headrace.ops.types import Staged


class TritonOps(
    TritonExpertOps,
    TritonRowOps,
    TritonStreamOps,
    TritonWindowOps,
    TritonDeltaOps,
    TritonAttentionOps,
    TritonIndexerOps,
    TritonSamplingOps,
):
    name = "triton's interpreter" if INTERPRETED else "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.capture: Capture | None = CudaCapture(device) if device.type == "cuda" and not INTERPRETED else None

    def stage(self, forward: Callable[[Batch], Tensor], probe: Batch) -> Staged:
        run = GraphRunner(forward, self._prepare, self.capture) if self.capture else forward
        return Staged(run, triton_scratch_bytes(probe))

    def _prepare(self, batch: Batch) -> bool:
        self._device_tables(batch)
        return not self._waits_for_device

    def to_host(self, x: Tensor) -> Tensor:
        self._waits_for_device = True
        return super().to_host(x)

    # These two use the reference, which reads the batch on the host. So a CUDA graph cannot capture them.

    def token_history(self, window: PerWindow, batch: Batch) -> Tensor:
        self._waits_for_device = True
        return super().token_history(window, batch)

    def pool_mean_keys(self, *arguments: Any, **named: Any) -> None:
        self._waits_for_device = True
        super().pool_mean_keys(*arguments, **named)

    # The collectives go through the host.

    def sum_ranks(self, x: Tensor, group: RankGroup) -> Tensor:
        self._waits_for_device = True
        return super().sum_ranks(x, group)

    def collect(self, x: Tensor, takes: Sequence[range], widest: int, group: RankGroup) -> Tensor:
        self._waits_for_device = True
        return super().collect(x, takes, widest, group)
