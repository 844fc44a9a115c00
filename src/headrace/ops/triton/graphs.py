"""Decode steps as captured graphs."""

import gc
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
    """Its graphs share one pool of memory, which is safe since no two run at once and none leaves a result there."""

    def __init__(self, device: torch.device) -> None:
        # Torch reuses a block only on the stream that it came from.
        self._device, self._pool, self._stream = device, torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # a pool whose graphs have all died cannot be used again

    def __call__(self, work: Callable[[], object]) -> Replay:
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # freeing another graph meanwhile would abort the capture
        try:
            # Another thread may be copying state meanwhile.
            capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
            with torch.cuda.device(self._device), capturing:
                work()
        finally:
            if was_collecting:
                gc.enable()
        self._first = self._first or graph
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
