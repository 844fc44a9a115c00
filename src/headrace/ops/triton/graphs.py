"""Decode steps as captured graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.triton.launching import longest_span

LONGEST_CAPTURED = 16  # a token and its drafts. With longer spans, launching is a small part of a step.
MOST_GRAPHS = 256

Replay = Callable[[], object]
Capture = Callable[[Callable[[], object]], Replay]  # notes what the work would do on the device, and does none of it


class CudaCapture:
    """Its graphs share one pool of memory, which is safe since no two run at once and none keeps anything there."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], object]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            # Another thread may be copying state meanwhile.
            stream, mode = torch.cuda.Stream(), "thread_local"
            with torch.cuda.graph(graph, self._pool, stream, capture_error_mode=mode):
                work()
        return graph.replay


@dataclass
class Graphs:
    """A forward pass. The first step of each size runs op by op, which compiles its kernels; the second is captured."""

    forward: Callable[[Batch], Tensor]
    prepare: Callable[[Batch], bool]  # sends a step's tables, and says whether passes stay on the device
    capture: Capture

    def __post_init__(self) -> None:
        self._replays: dict[tuple[int, int, int], Replay | None] = {}  # the least recently used first
        self._output: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        size = batch.rows, len(batch.spans), longest_span(batch)
        if not self.prepare(batch) or size[2] > LONGEST_CAPTURED:
            return self.forward(batch)
        if self._output is None or size not in self._replays:
            hidden, self._replays[size] = self.forward(batch), None
            if self._output is None:
                self._output = hidden.new_empty(len(batch.tables.tokens), hidden.shape[1])
            if len(self._replays) > MOST_GRAPHS:
                del self._replays[next(iter(self._replays))]
            return hidden
        output = self._output[: batch.rows]
        replay = self._replays.pop(size) or self.capture(lambda: output.copy_(self.forward(batch)))
        self._replays[size] = replay
        replay()
        return output
