"""Measuring the roofline: the best that this machine's memory, caches and multipliers do just now."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace.core.costs import Machine
from headrace.core.state import Format
from headrace.feedback.patching import replaced
from headrace.ops.memory import DTYPES
from headrace.ops.native.library import END, START, WORK, KernelRecords
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops

TRIES = 5  # the best counts: a neighbour on the machine can only slow one down
BYTES_A_THREAD = 128 << 20  # far beyond any CPU's cache for one core
FORMATS = (Format.INT8, Format.BFLOAT16, Format.FLOAT32)


def measure_machine(ops: Ops, weights: Sequence[Tensor]) -> Machine:
    """Bandwidth is that of reading the weights themselves: that takes no memory, and is a cache's if they fit one."""
    chosen, room = [], BYTES_A_THREAD * (ops.threads if isinstance(ops, NativeOps) else 8)
    for tensor in sorted(weights, key=lambda tensor: -tensor.nbytes):
        if room > 0:
            chosen.append(tensor.flatten().view(torch.uint8)[:room])
            room -= tensor.nbytes
    return _measure_natively(ops, chosen) if isinstance(ops, NativeOps) else _measure_in_torch(ops, chosen)


def time_call(ops: Ops, work: Callable[[], object]) -> float:
    """On the native back end, the kernels' own time, since a recorded step has no Python between them."""
    if isinstance(ops, NativeOps):
        return _kernel_time(ops, work)[0]
    synchronize(ops)
    started = time.perf_counter()
    work()
    synchronize(ops)
    return time.perf_counter() - started


def synchronize(ops: Ops) -> None:
    if ops.device.type != "cpu":
        torch.get_device_module(ops.device).synchronize(ops.device)


def _kernel_time(ops: NativeOps, work: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the work that the kernels reported."""
    heard: list[KernelRecords] = []
    with replaced(ops.runtime, "listener", heard.append):
        work()
    return sum(int(r[-1, END] - r[0, START]) for r in heard) / 1e9, sum(int(r[:, WORK].sum()) for r in heard)


def _measure_natively(ops: NativeOps, weights: list[Tensor]) -> Machine:
    def rate(work: Callable[[], object], units: int = 0) -> float:
        return max((units or done) / seconds for seconds, done in (_kernel_time(ops, work) for _ in range(TRIES)))

    def read_all() -> None:
        for tensor in weights:
            ops.probe_reading(tensor)

    small, passes = torch.ones(ops.threads << 19, dtype=torch.uint8), 64
    peaks = {format.name.lower(): rate(partial(ops.probe_arithmetic, format, 400)) for format in FORMATS}
    peaks["bfloat16"] = max(peaks["bfloat16"], peaks["float32"])  # without a BF16 product, ops may use either
    cache = rate(lambda: ops.probe_reading(small, passes), passes * len(small))
    return Machine(rate(read_all, sum(map(len, weights))), cache, peaks)


def _measure_in_torch(ops: Ops, weights: list[Tensor]) -> Machine:
    def rate(work: Callable[[], object], units: int) -> float:
        return units / min(time_call(ops, work) for _ in range(TRIES))

    size = 512 if ops.device.type == "cpu" else 4096
    peaks = {}
    for format in (Format.BFLOAT16, Format.FLOAT32):
        square = torch.ones(size, size, dtype=DTYPES[format], device=ops.device)
        peaks[format.name.lower()] = rate(partial(torch.matmul, square, square), 2 * size**3)
    # Torch has no INT8 product on every device, and any format can be widened to the fastest.
    peaks["int8"] = peaks["bfloat16"] = max(peaks.values())
    memory = rate(lambda: [tensor.view(torch.int32).max() for tensor in weights], sum(map(len, weights)))
    return Machine(memory, max(memory, rate(square.sum, square.nbytes)), peaks)
