"""Captures decode steps as CUDA graphs, and replays them."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.triton.launching import longest_span

# A captured span is at most a token and its draft tokens. With longer spans, kernel launches are a small part of a
# step.
MAX_CAPTURED_SPAN = 16
MAX_GRAPHS = 256

Replay = Callable[[], object]
# A capture records what a function would run on the device, without running it, and returns a function that replays it.
Capture = Callable[[Callable[[], object]], Replay]


class CudaCapture:
    """Captures CUDA graphs that share one memory pool.

    Sharing is safe because no two of the graphs run at once, and none leaves a result in the pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory_pool = torch.cuda.graph_pool_handle()
        # Every capture uses the same CUDA stream, because torch reuses memory only on the stream that allocated it.
        self._stream = torch.cuda.Stream(device)
        # The first graph is kept alive, because a memory pool cannot be used again once all its graphs are freed.
        self._first: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], object]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # Freeing another graph during the capture would abort it.
        try:
            # The mode is thread-local, because another thread may be copying state on the device at the same time.
            capturing = torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local")
            with torch.cuda.device(self._device), capturing:
                work()
        finally:
            if was_collecting:
                gc.enable()
        self._first = self._first or graph
        return graph.replay


@dataclass
class GraphRunner:
    """Runs a forward pass through captured graphs, one for each size of step.

    The first step of each size runs op by op, which compiles its kernels. The second is captured, and later ones replay
    it.
    """

    forward: Callable[[Batch], Tensor]
    prepare: Callable[[Batch], bool]  # Sends a step's tables to the device, and returns whether it can be captured.
    capture: Capture

    def __post_init__(self) -> None:
        # The least recently used size comes first. A size that has run only once has no graph yet.
        self._replays: dict[tuple[int, int, int], Replay | None] = {}
        self._output: Tensor | None = None

    def __call__(self, batch: Batch) -> Tensor:
        longest = longest_span(batch)
        size = batch.rows, len(batch.spans), longest
        if not self.prepare(batch) or longest > MAX_CAPTURED_SPAN:
            return self.forward(batch)
        if self._output is None or size not in self._replays:
            hidden = self.forward(batch)
            self._replays[size] = None
            if self._output is None:
                self._output = hidden.new_empty(len(batch.tables.tokens), hidden.shape[1])
            if len(self._replays) > MAX_GRAPHS:
                del self._replays[next(iter(self._replays))]
            return hidden
        output = self._output[: batch.rows]
        replay = self._replays.pop(size) or self.capture(lambda: output.copy_(self.forward(batch)))
        self._replays[size] = replay
        replay()
        return output
