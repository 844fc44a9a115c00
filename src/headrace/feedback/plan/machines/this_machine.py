"""Measures the machine that `plan` runs on, and describes it as a `--machines` file would."""

import torch

from headrace.core.options import Options
from headrace.core.system import available_memory, memory_limit, usable_threads
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.machines.arrangement import cpu_profile
from headrace.feedback.plan.machines.description import Gpu, OwnedMachine
from headrace.feedback.plan.timings import MeasuredOps
from headrace.ops.backends import open_backend

MAX_TIMED_ROWS = 128  # Larger calls of a large model would take minutes to time.


def measure_this_machine(options: Options, server_bytes: int) -> OwnedMachine:
    """This process holds `server_bytes`, which will be free again when the server starts. The disk is not measured."""
    free_bytes = available_memory() + server_bytes
    threads = options.threads or usable_threads()
    cpu = DeviceProfile.measure(Options(threads=threads))
    # The sizes are numbers of bytes, and validation is for a file's text with units.
    return OwnedMachine.model_construct(
        memory=memory_limit(),
        free_memory=free_bytes,
        cores=threads,
        int8_tops=cpu.int8_tops,
        memory_bandwidth=cpu.bandwidth,
        gpu=_find_gpu(options),
    )


def time_ops_here(machine: OwnedMachine, context_length: int) -> MeasuredOps:
    roofline = cpu_profile(machine, machine.cores).machine
    return MeasuredOps(open_backend(Options(threads=machine.cores), 0), roofline, context_length, MAX_TIMED_ROWS)


def _find_gpu(options: Options) -> Gpu | None:
    if not torch.cuda.is_available():
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info(options.device if ":" in options.device else 0)
    return Gpu.model_construct(memory=total_bytes, free_memory=free_bytes)
