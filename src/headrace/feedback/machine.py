"""Measures the roofline: the memory bandwidth, cache bandwidth and peak arithmetic that this machine has just now."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace.core.costs import Machine
from headrace.core.state import Format
from headrace.ops.memory import DTYPES
from headrace.ops.native.library import END, START, WORK, KernelRecords
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops

NUM_TRIES = 5  # The fastest try counts, because other work on the machine can only slow a try down.
READ_BYTES_PER_THREAD = 128 << 20  # This is far more than any CPU has in cache for one core.
CACHED_BYTES_PER_THREAD = 512 << 10  # A buffer of this size stays in a core's cache.
CACHE_PASSES = 64
ARITHMETIC_REPEATS = 400
FORMATS = (Format.INT8, Format.BFLOAT16, Format.FLOAT32)


def measure_machine(ops: Ops, weights: Sequence[Tensor]) -> Machine:
    """Measures the rates that this back end can reach.

    Memory bandwidth is measured by reading the model's own weights. That needs no extra memory, and for a model that
    fits in a cache it gives that cache's bandwidth, which is what the model really gets.
    """
    threads = ops.threads if isinstance(ops, NativeOps) else 8
    remaining_bytes = READ_BYTES_PER_THREAD * threads
    buffers = []
    for tensor in sorted(weights, key=lambda tensor: -tensor.nbytes):
        if remaining_bytes > 0:
            buffers.append(tensor.flatten().view(torch.uint8)[:remaining_bytes])
            remaining_bytes -= tensor.nbytes
    if isinstance(ops, NativeOps):
        return _measure_native(ops, buffers)
    return _measure_torch(ops, buffers)


def time_call(ops: Ops, work: Callable[[], object]) -> float:
    """Returns the seconds that `work` takes.

    On the native back end only the kernels' time counts, because a recorded step runs no Python between them.
    """
    if isinstance(ops, NativeOps):
        seconds, _ = _time_kernels(ops, work)
        return seconds
    synchronize(ops)
    started = time.perf_counter()
    work()
    synchronize(ops)
    return time.perf_counter() - started


def synchronize(ops: Ops) -> None:
    """Waits until the device has finished all the work that was queued on it."""
    if ops.device.type != "cpu":
        torch.get_device_module(ops.device).synchronize(ops.device)


def _time_kernels(ops: NativeOps, work: Callable[[], object]) -> tuple[float, int]:
    """Returns the seconds that `work` spends in native kernels, and the amount of work that those kernels report."""
    runs: list[KernelRecords] = []
    with ops.runtime.listening(runs.append):
        work()
    nanoseconds = sum(int(records[-1, END] - records[0, START]) for records in runs)
    reported_work = sum(int(records[:, WORK].sum()) for records in runs)
    return nanoseconds / 1e9, reported_work


def _measure_native(ops: NativeOps, buffers: list[Tensor]) -> Machine:
    def best_rate(work: Callable[[], object], num_bytes: int = 0) -> float:
        """Returns bytes a second, or without `num_bytes`, the operations a second that the kernels report."""
        tries = [_time_kernels(ops, work) for _ in range(NUM_TRIES)]
        return max((num_bytes or operations) / seconds for seconds, operations in tries)

    def read_buffers() -> None:
        for buffer in buffers:
            ops.probe_reading(buffer)

    peaks = {}
    for number_format in FORMATS:
        peaks[number_format.name.lower()] = best_rate(partial(ops.probe_arithmetic, number_format, ARITHMETIC_REPEATS))
    # On a CPU without BF16 multiplication, an op may compute in either of the two formats.
    peaks["bfloat16"] = max(peaks["bfloat16"], peaks["float32"])
    cached = torch.ones(ops.threads * CACHED_BYTES_PER_THREAD, dtype=torch.uint8)
    cache_rate = best_rate(lambda: ops.probe_reading(cached, CACHE_PASSES), CACHE_PASSES * len(cached))
    memory_rate = best_rate(read_buffers, sum(map(len, buffers)))
    return Machine(memory_rate, cache_rate, peaks)


def _measure_torch(ops: Ops, buffers: list[Tensor]) -> Machine:
    def best_rate(work: Callable[[], object], amount: int) -> float:
        return amount / min(time_call(ops, work) for _ in range(NUM_TRIES))

    size = 512 if ops.device.type == "cpu" else 4096
    peaks = {}
    for number_format in (Format.BFLOAT16, Format.FLOAT32):
        square = torch.ones(size, size, dtype=DTYPES[number_format], device=ops.device)
        peaks[number_format.name.lower()] = best_rate(partial(torch.matmul, square, square), 2 * size**3)
    # PyTorch lacks an INT8 matmul on some devices, and a narrow format can always be widened to the fastest one.
    peaks["int8"] = peaks["bfloat16"] = max(peaks.values())
    memory_rate = best_rate(lambda: [buffer.view(torch.int32).max() for buffer in buffers], sum(map(len, buffers)))
    cache_rate = max(memory_rate, best_rate(square.sum, square.nbytes))
    return Machine(memory_rate, cache_rate, peaks)
