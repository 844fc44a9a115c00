"""The ops together. What has no kernel here stays in torch, on the same device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headrace.comm.mesh import Group
from headrace.ops.batch import Batch
from headrace.ops.reference import SCRATCH_ALLOWANCE
from headrace.ops.triton.attention import AttentionOps
from headrace.ops.triton.delta import DeltaOps
from headrace.ops.triton.experts import ExpertOps
from headrace.ops.triton.formats import INTERPRETED
from headrace.ops.triton.graphs import Capture, CudaCapture, Graphs
from headrace.ops.triton.indexer import SCORES, IndexerOps
from headrace.ops.triton.rows import RowOps
from headrace.ops.triton.sampling import SamplingOps
from headrace.ops.triton.streams import StreamOps
from headrace.ops.triton.windows import WindowOps
from headrace.ops.types import Staged


class TritonOps(ExpertOps, RowOps, StreamOps, WindowOps, DeltaOps, AttentionOps, IndexerOps, SamplingOps):
    name = "triton's interpreter" if INTERPRETED else "triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.capture: Capture | None = CudaCapture(device) if device.type == "cuda" and not INTERPRETED else None
        self._has_ranks = False

    def stage(self, forward: Callable[[Batch], Tensor], probe: Batch) -> Staged:
        run = Graphs(forward, self._prepare, self.capture) if self.capture else forward
        return Staged(run, 2 * SCRATCH_ALLOWANCE + 4 * SCORES)  # graphs have a pool of their own

    def _prepare(self, batch: Batch) -> bool:
        self._device_tables(batch)
        return not self._has_ranks

    # These go through the host, so a pass that has met one is never captured.

    def sum_ranks(self, x: Tensor, group: Group) -> Tensor:
        self._has_ranks = True
        return super().sum_ranks(x, group)

    def collect(self, x: Tensor, takes: Sequence[range], widest: int, group: Group) -> Tensor:
        self._has_ranks = True
        return super().collect(x, takes, widest, group)
