"""Chooses and opens a back end: native, torch, triton, or one that another package registers."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from typing import Any

import torch

from headrace.core.errors import LoadError
from headrace.core.options import Options
from headrace.core.state import Format
from headrace.core.system import usable_threads
from headrace.ops.matrix import Matrix
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops

log = logging.getLogger(__name__)

# Each entry point in this group names a subclass of `Ops`, whose constructor takes a torch.device.
ENTRY_POINTS = "headrace.backends"
BUILT_IN = ("auto", "native", "torch", "triton")
MIN_TRITON_VERSION = (3, 7)
METHODS_WITH_MATRICES = ("place", "linear", "swiglu", "experts", "embed")


def open_backend(options: Options, rank: int = 0) -> Ops:
    """Returns the ops for one rank. `auto` means the native back end on a CPU, and torch on any other device."""
    # A plugin is imported before the device is opened, because it may be what registers the device with torch.
    plugin = None if options.backend in BUILT_IN else _load_plugin(options.backend)
    device = _open_device(options.device, rank)
    threads = options.threads or usable_threads()
    is_native = options.backend == "native" or (options.backend == "auto" and device.type == "cpu")
    # Beside the native thread pool, torch's threads only decode checkpoints. They are still capped, because torch knows
    # nothing of a container's CPU quota.
    torch.set_num_threads(min(threads, torch.get_num_threads()) if is_native else threads)
    if is_native and device.type != "cpu":
        raise LoadError(f"the native back end runs on the CPU, not on {device}")
    if plugin:
        return _open_plugin(plugin, device)
    if is_native:
        return NativeOps(threads)
    if options.backend == "triton":
        return _open_triton(device)
    return Ops(device)


def can_stream_experts(ops: Ops) -> bool:
    """Returns whether the back end's `experts` op takes weights that stay on disk."""
    return ops.device.type == "cpu" and type(ops) in (NativeOps, Ops)


def can_use_host(ops: Ops, options: Options) -> bool:
    """Returns whether experts that do not fit on the back end's device can run on the CPU's kernels beside it.

    With --host-memory, a back end that runs on the CPU itself stands in for such a device, unless it is the native one.
    """
    if isinstance(ops, NativeOps) or (ops.device.type == "cpu" and not options.host_memory):
        return False
    # A plugin's own `stage` may record a pass, and would then miss the host's part of it.
    return type(ops).stage.__module__.startswith("headrace.")


def open_host_ops(ops: Ops, threads: int) -> Ops:
    """Returns the CPU's back end beside `ops`. Call it before the weights are loaded."""
    if ops.host_ops is None:
        ops.host_ops = NativeOps(threads)
        ops.numa_nodes = ops.host_ops.numa_nodes
    return ops.host_ops


def can_keep_table_on_disk(ops: Ops) -> bool:
    """Returns whether the back end's `embed` op is known to read only its tokens' rows, and from the table itself."""
    return ops.device.type == "cpu" and type(ops) in (NativeOps, Ops)


def _load_triton(interpreted: bool) -> None:
    """Imports Triton in the right mode. It decides at import whether to compile kernels or to interpret them."""
    if "triton" not in sys.modules and interpreted:
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        triton = import_module("triton")
    except ImportError as error:
        advice = "pip install 'headrace[gpu]'"
        raise LoadError(f"the triton back end needs the extra `gpu`: {advice} ({error})") from error
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    if version < MIN_TRITON_VERSION:
        major, minor = MIN_TRITON_VERSION
        raise LoadError(f"the triton back end needs Triton {major}.{minor}, not {triton.__version__}")
    is_compiling = isinstance(triton.language.sum, triton.JITFunction)
    if is_compiling == interpreted:
        wanted = "be 1 before Triton is imported, to run it on a CPU" if interpreted else "not be set, to compile"
        raise LoadError(f"TRITON_INTERPRET must {wanted}")


def _open_device(name: str, rank: int) -> torch.device:
    """Returns a rank's device, after checking that it works. Rank n takes the n-th accelerator after the named one."""
    try:
        device = torch.device(name)
        if rank and device.type != "cpu":
            device = torch.device(device.type, (device.index or 0) + rank)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LoadError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return device


def _open_triton(device: torch.device) -> Ops:
    _load_triton(interpreted=device.type == "cpu")
    from headrace.ops.triton.ops import TritonOps

    return TritonOps(device)


def _open_plugin(plugin: type[Ops], device: torch.device) -> Ops:
    """Unless the plugin says that it handles GGUF matrices, a call with one goes to the built-in class under it."""
    ops = plugin(device)
    if plugin.handles_gguf:
        return ops
    built_in = next(
        base for base in plugin.__mro__ if issubclass(base, Ops) and base.__module__.startswith("headrace.")
    )
    overridden = [name for name in METHODS_WITH_MATRICES if getattr(plugin, name) is not getattr(built_in, name)]
    has_warned = False

    def dispatch(own: Callable[..., Any], inherited: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        nonlocal has_warned
        values = (*arguments, *named.values())
        if not any(isinstance(value, Matrix) and value.shape.storage is Format.GGUF for value in values):
            return own(*arguments, **named)
        if not has_warned:
            log.warning("The back end %s does not set handles_gguf, so %s runs GGUF matrices", ops.name, built_in.name)
            has_warned = True
        return inherited(ops, *arguments, **named)

    for name in overridden:
        setattr(ops, name, partial(dispatch, getattr(ops, name), getattr(built_in, name)))
    return ops


def _load_plugin(name: str) -> type[Ops]:
    registered = metadata.entry_points(group=ENTRY_POINTS)
    if name not in registered.names:
        raise LoadError(f"there is no back end {name!r}; there are {', '.join([*BUILT_IN, *sorted(registered.names)])}")
    try:
        plugin = registered[name].load()
    except Exception as error:
        raise LoadError(f"the back end {name!r} did not load from {registered[name].value}: {error!r}") from error
    if not (isinstance(plugin, type) and issubclass(plugin, Ops)):
        raise LoadError(f"the back end {name!r} must be a subclass of Ops, and {registered[name].value} is not")
    return plugin
