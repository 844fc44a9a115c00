"""The `torch` back end: every op in plain PyTorch. It defines what the ops mean."""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.reference.attention import AttentionOps
from headrace.ops.reference.distributed import DistributedOps
from headrace.ops.reference.matrices import MatrixOps
from headrace.ops.reference.recurrent import RecurrentOps
from headrace.ops.reference.rows import RowOps
from headrace.ops.reference.sampling import SamplingOps
from headrace.ops.types import Staged

# Torch allocates as it goes, so its scratch is an allowance and not a measurement.
SCRATCH_ALLOWANCE = 256 << 20


class Ops(MatrixOps, RowOps, RecurrentOps, AttentionOps, DistributedOps, SamplingOps):
    """Another back end subclasses this and overrides the ops that it has.

    Activations are float32 [rows, width], with contiguous rows. A forward pass may call ops and slice columns, and
    do nothing else to them: a back end may record the calls once and replay them with any number of rows.
    """

    name = "torch"  # cached state is filed under it, so it must change whenever the results' bits do
    same_tokens = False  # whether a row's bits are the same however the work is batched and divided
    has_collectives = False  # of its own; otherwise ranks must be connected through Gloo

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__qualname__)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.arithmetic = (
            f"{self.name} {device.type}"  # back ends that differ in this may differ in their results' bits
        )

    def describe(self) -> str:
        """Which op runs where."""
        left = [op for op in OPS if getattr(type(self), op) is getattr(Ops, op)]
        own = [op for op in OPS if op not in left]
        if not own or not left:
            return f"Every op in {self.name if own else 'torch'} on {self.device}"
        few, one, other = (own, self.name, "torch") if len(own) < len(left) else (left, "torch", self.name)
        return f"{', '.join(few)} in {one} and the other ops in {other}, on {self.device}"

    def aside(self) -> "Ops":
        """Ops that another thread may call while these run a step."""
        return Ops(self.device)

    def stage(self, forward: Callable[[Batch], Tensor], probe: Batch) -> Staged:
        """Readies a forward pass for batches with the tables and pool of `probe`, which has one row."""
        return Staged(forward, SCRATCH_ALLOWANCE)


_NOT_OPS = ("allocate", "pack_rows", "place", "describe", "aside", "stage")
OPS = [name for name, _ in inspect.getmembers(Ops, inspect.isfunction) if name[0] != "_" and name not in _NOT_OPS]
