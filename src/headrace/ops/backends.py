"""Choosing a back end."""

import os
import sys
from importlib import import_module, metadata

import torch

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops

ENTRY_POINTS = "headrace.backends"  # each names a subclass of `Ops`, which is made from a device
BUILT_IN = ("auto", "native", "torch", "triton")
LEAST_TRITON = (3, 7)


def open_backend(options: Options, rank: int = 0) -> Ops:
    """`auto` is the native back end on a CPU, and torch on any other device. Later ranks take later devices."""
    # Before the device is tried, since it may be this package that tells torch of it.
    outside = None if options.backend in BUILT_IN else _outside(options.backend)
    device, threads = _device(options.device, rank), options.threads or usable_threads()
    is_native = options.backend == "native" or (options.backend == "auto" and device.type == "cpu")
    # Beside the native pool, torch's only decodes checkpoints. It knows nothing of a container's quota.
    torch.set_num_threads(min(threads, torch.get_num_threads()) if is_native else threads)
    if is_native and device.type != "cpu":
        raise LoadError(f"the native back end runs on the CPU, not on {device}")
    if outside:
        return outside(device)
    return NativeOps(threads) if is_native else _triton(device) if options.backend == "triton" else Ops(device)


def _load_triton(interpreted: bool) -> None:
    """Triton decides when it is imported whether to compile kernels or to interpret them."""
    if "triton" not in sys.modules and interpreted:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        triton = import_module("triton")
    except ImportError as error:
        advice = "pip install 'headrace[gpu]'"
        raise LoadError(f"the triton back end needs the extra `gpu`: {advice} ({error})") from error
    if tuple(map(int, triton.__version__.split(".")[:2])) < LEAST_TRITON:
        raise LoadError(
            f"the triton back end needs Triton {LEAST_TRITON[0]}.{LEAST_TRITON[1]}, not {triton.__version__}"
        )
    if isinstance(triton.language.sum, triton.JITFunction) == interpreted:
        wanted = "be 1 before Triton is imported, to run it on a CPU" if interpreted else "not be set, to compile"
        raise LoadError(f"TRITON_INTERPRET must {wanted}")


def _device(name: str, rank: int) -> torch.device:
    try:
        device = torch.device(name)
        if rank and device.type != "cpu":
            device = torch.device(device.type, (device.index or 0) + rank)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LoadError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def _triton(device: torch.device) -> Ops:
    _load_triton(interpreted=device.type == "cpu")
    from headrace.ops.triton.ops import TritonOps

    return TritonOps(device)


def _outside(name: str) -> type[Ops]:
    registered = metadata.entry_points(group=ENTRY_POINTS)
    if name not in registered.names:
        raise LoadError(f"there is no back end {name!r}; there are {', '.join([*BUILT_IN, *sorted(registered.names)])}")
    try:
        kind = registered[name].load()
    except Exception as error:
        raise LoadError(f"the back end {name!r} did not load from {registered[name].value}: {error!r}") from error
    if not (isinstance(kind, type) and issubclass(kind, Ops)):
        raise LoadError(f"the back end {name!r} must be a subclass of Ops, and {registered[name].value} is not")
    return kind
