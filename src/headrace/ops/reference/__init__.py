"""The `torch` back end, which has every op in plain PyTorch. It is the reference that defines what the ops mean."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.plan import DEFAULT_STEP_TOKENS
from headrace.ops.batch import Batch
from headrace.ops.reference.attention import AttentionOps
from headrace.ops.reference.distributed import DistributedOps
from headrace.ops.reference.gated_residual import GatedResidualOps
from headrace.ops.reference.matrices import MatrixOps
from headrace.ops.reference.recurrent import RecurrentOps
from headrace.ops.reference.rows import RowOps
from headrace.ops.reference.sampling import SamplingOps
from headrace.ops.types import Staged

# PyTorch allocates as it goes, so the scratch memory that is set aside for it is an allowance and not a measurement.
SCRATCH_BYTES_PER_ROW = 512 << 10


def scratch_allowance(probe: Batch) -> int:
    return SCRATCH_BYTES_PER_ROW * max(probe.tables.max_rows, DEFAULT_STEP_TOKENS)


class OpInterceptor(Protocol):
    """Is called in place of an op while `Ops.intercept` is active."""

    def __call__(self, op: str, run: Callable[..., Any], /, *arguments: Any) -> Any:
        """`op` is the op's name, and `run(*arguments)` makes the real call. Returns the result for the op's caller."""


class Ops(MatrixOps, RowOps, GatedResidualOps, RecurrentOps, AttentionOps, DistributedOps, SamplingOps):
    """All the ops that models are made of. Another back end subclasses this and overrides those that it implements.

    Activations are float32 [rows, width], with contiguous rows. A forward pass may pass them to ops and slice their
    columns, and do nothing else to them, because a back end may record the calls once and replay them with any number
    of rows.
    """

    # The disk cache is keyed by this name, so a back end must change it whenever the bits of its results change.
    name = "torch"
    # Whether the back end is batch-invariant: a row's bits are the same however the work is batched and divided.
    same_tokens = False
    # Whether the back end has its own all-reduce and all-gather. If not, ranks are connected through Gloo.
    has_collectives = False
    # Whether a plugin's own ops take the matrices of a GGUF file. If not, those go to the ops that it has overridden.
    handles_gguf = False
    is_intercepted = False  # Whether an `intercept` block is active.
    host_ops: "Ops | None" = None  # The CPU's back end, once it runs the experts that do not fit on this device.

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__qualname__)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Two back ends with different values of this string may give results with different bits.
        self.arithmetic = f"{self.name} {device.type}"

    def describe(self) -> str:
        """Returns a sentence that says which ops this back end implements, and which fall back to PyTorch."""
        inherited = [op for op in OPS if getattr(type(self), op) is getattr(Ops, op)]
        overridden = [op for op in OPS if op not in inherited]
        if not overridden:
            return f"Every op in torch on {self.device}"
        if not inherited:
            return f"Every op in {self.name} on {self.device}"
        if len(overridden) < len(inherited):
            return f"{', '.join(overridden)} in {self.name} and the other ops in torch, on {self.device}"
        return f"{', '.join(inherited)} in torch and the other ops in {self.name}, on {self.device}"

    def aside(self) -> "Ops":
        """Returns a second set of ops, which another thread may call while this one runs a step."""
        return Ops(self.device)

    def to_host(self, x: Tensor) -> Tensor:
        """Waits for an activation, and returns it in the CPU's memory. A pass that does so cannot be captured."""
        return x.cpu()

    def set_interrupt_flag(self, flag: NDArray[np.uint8]) -> None:
        """While the array's first byte is not zero, nobody wants the ops' results, so a back end may skip its work."""

    def stage(self, forward: Callable[[Batch], Tensor], probe: Batch) -> Staged:
        """Prepares a forward pass for repeated runs, for example by recording it or capturing a CUDA graph.

        `probe` is a dummy batch of one row. Every later batch has the same input tables and block pool.
        """
        return Staged(forward, scratch_allowance(probe))

    @contextlib.contextmanager
    def intercept(self, interceptor: OpInterceptor, ops: Iterable[str] | None = None) -> Iterator[None]:
        """The hook for instruments: inside the `with` block, calls of these ops, or of all, go to `interceptor`.

        The interceptor is installed on this instance only for that time, so ops cost nothing extra otherwise.
        A replayed program or CUDA graph calls no ops, and so is not seen.
        """
        installed: dict[str, Any] = {"is_intercepted": True}
        installed |= {op: partial(interceptor, op, getattr(self, op)) for op in (OPS if ops is None else ops)}
        attributes = vars(self)
        outer = {op: attributes[op] for op in installed if op in attributes}
        attributes.update(installed)
        try:
            yield
        finally:
            for op in installed:
                del attributes[op]
            attributes.update(outer)


_NOT_OPS = (
    *("allocate", "pack_rows", "place"),
    *("describe", "aside", "to_host", "set_interrupt_flag", "stage", "intercept"),
)
# The names of the ops, which are all of the other public methods.
OPS = [name for name, _ in inspect.getmembers(Ops, inspect.isfunction) if name[0] != "_" and name not in _NOT_OPS]
