"""Kernel calls as programs: run one at once, or record a whole forward pass and replay it in one native call."""

import struct
from array import array
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.core.plan import MAX_STEP_TOKENS
from headrace.core.sizes import round_up
from headrace.core.state import CACHE_LINE
from headrace.ops.batch import Batch
from headrace.ops.memory import reserve
from headrace.ops.native.arguments import RowCount, Words, Workspace
from headrace.ops.native.library import Runtime

Call = tuple[str, Words]

# Kernels round each piece that they take from a workspace up to a cache line.
WORKSPACE_SLACK = 16 * CACHE_LINE


def encode(runtime: Runtime, call: Call, address: Callable[[Tensor], int], workspace: Tensor) -> list[int]:
    name, arguments = call
    opcode, size = runtime.kernels[name]
    words = [opcode]
    for argument in arguments:
        if isinstance(argument, int):
            words.append(argument)
        elif isinstance(argument, float):
            words += struct.unpack("q", struct.pack("d", argument))
        elif isinstance(argument, Workspace):
            words += workspace.data_ptr(), workspace.shape[0]
        else:
            words.append(argument.ctypes.data if isinstance(argument, np.ndarray) else address(argument))
    if len(words) != 1 + size:
        raise TypeError(f"{name} takes {size} words, not {len(words) - 1}: rebuild the native library")
    return words


def workspace_bytes(calls: Sequence[Call], growth: int = 1) -> int:
    needs = (word for _, arguments in calls for word in arguments if isinstance(word, Workspace))
    return max((need.growing * growth + need.fixed for need in needs), default=0) + WORKSPACE_SLACK


class Immediate:
    """Runs each call as it is made."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._workspace = torch.empty(0, dtype=torch.uint8)

    def new(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(rows, width, dtype=dtype)

    def call(self, name: str, arguments: Words) -> None:
        if (size := workspace_bytes([(name, arguments)])) > self._workspace.shape[0]:
            self._workspace = torch.empty(size, dtype=torch.uint8)
        words = array("q", encode(self.runtime, (name, arguments), Tensor.data_ptr, self._workspace))
        self.runtime.run(*words.buffer_info(), 1)


class Recording:
    """Notes the calls of a forward pass over one row, and the tensors that it makes, and runs nothing."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.sizes: dict[int, int] = {}  # of the tensors made, by the address of their storage

    def new(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        # A stride that is a multiple of 1 KB would put a column of rows into a few cache sets.
        padding = CACHE_LINE // dtype.itemsize if width * dtype.itemsize % 1024 == 0 else 0
        tensor = torch.empty(rows, width + padding, dtype=dtype)
        self.sizes[_storage(tensor)] = tensor.nbytes
        return tensor[:, :width]

    def call(self, name: str, arguments: Words) -> None:
        self.calls.append((name, arguments))


class Program:
    """A recording with its tensors laid out for the largest step. Only its row counts change between runs."""

    def __init__(self, runtime: Runtime, recording: Recording, output: Tensor) -> None:
        self._runtime = runtime
        self._calls = recording.calls  # keeps alive every tensor whose address is in the words
        offsets, size = _lay_out(recording, output)
        self._scratch = reserve(size + workspace_bytes(recording.calls, MAX_STEP_TOKENS))
        self.scratch_bytes = self._scratch.nbytes

        def address(tensor: Tensor) -> int:
            if (storage := _storage(tensor)) not in offsets:
                return tensor.data_ptr()
            return self._scratch.data_ptr() + offsets[storage] + tensor.data_ptr() - storage

        workspace = self._scratch[size:]
        words = [word for call in recording.calls for word in encode(runtime, call, address, workspace)]
        self._words = np.array(words, dtype=np.int64)
        self._address = self._words.ctypes.data
        self._counts = np.flatnonzero([isinstance(word, RowCount) for word in words])
        self._counts_a_row = self._words[self._counts]
        start = self._scratch[address(output) - self._scratch.data_ptr() :]
        self._output = start.view(output.dtype).as_strided((MAX_STEP_TOKENS, output.shape[1]), output.stride())
        self._rows, self._written = 1, self._output[:1]

    def __call__(self, batch: Batch) -> Tensor:
        # A step's weights flush every cache, and then a call into torch or numpy takes tens of microseconds.
        if batch.rows != self._rows:
            self._words[self._counts] = self._counts_a_row * batch.rows
            self._rows, self._written = batch.rows, self._output[: batch.rows]
        self._runtime.run(self._address, len(self._words), len(self._calls))
        return self._written


def _lay_out(recording: Recording, output: Tensor) -> tuple[dict[int, int], int]:
    """Gives each tensor the lowest offset that is free from its first call to its last. Also returns the total."""
    uses = [
        (index, storage)
        for index, (_, arguments) in enumerate(recording.calls)
        for word in arguments
        if isinstance(word, Tensor) and (storage := _storage(word)) in recording.sizes
    ]
    last_use = {storage: index for index, storage in uses} | {_storage(output): len(recording.calls)}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end, last use
    total = 0
    for index, storage in uses:
        if storage in offsets:
            continue
        live = sorted(region for region in live if region[2] >= index)
        start, size = 0, round_up(recording.sizes[storage] * MAX_STEP_TOKENS, CACHE_LINE)
        for taken, end, _ in live:
            if start + size <= taken:
                break
            start = end
        offsets[storage] = start
        live.append((start, start + size, last_use[storage]))
        total = max(total, start + size)
    return offsets, total


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
