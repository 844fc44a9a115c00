"""Choosing a back end."""

import torch

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops


def open_backend(options: Options, rank: int = 0) -> Ops:
    """`auto` is the native back end on a CPU, and torch on any other device. Later ranks take later devices."""
    try:
        device = torch.device(options.device)
        if rank and device.type != "cpu":
            device = torch.device(device.type, (device.index or 0) + rank)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LoadError(f"cannot use the device {options.device!r}: {str(error).splitlines()[0]}") from error
    threads = options.threads or usable_threads()
    # Torch's own pool decodes checkpoints, and knows nothing of a container's quota.
    torch.set_num_threads(min(threads, torch.get_num_threads()) if options.backend != "torch" else threads)
    if device.type == "cpu" and options.backend != "torch":
        return NativeOps(threads)
    if options.backend == "native":
        raise LoadError(f"the native back end runs on the CPU, not on {device}")
    return Ops(device)
