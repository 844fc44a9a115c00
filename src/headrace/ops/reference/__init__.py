"""The `torch` back end: every op in plain PyTorch. It defines what the ops mean."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.reference.attention import AttentionOps
from headrace.ops.reference.matrices import MatrixOps
from headrace.ops.reference.ranks import RankOps
from headrace.ops.reference.recurrent import RecurrentOps
from headrace.ops.reference.rows import RowOps
from headrace.ops.reference.sampling import SamplingOps
from headrace.ops.types import Staged

# Torch allocates as it goes, so its scratch is an allowance and not a measurement.
SCRATCH_ALLOWANCE = 256 << 20


class Ops(MatrixOps, RowOps, RecurrentOps, AttentionOps, RankOps, SamplingOps):
    """Another back end subclasses this and overrides the ops that it has.

    Activations are float32 [rows, width], with contiguous rows. A forward pass may call ops and slice columns, and
    do nothing else to them: a back end may record the calls once and replay them with any number of rows.
    """

    same_tokens = False  # whether a row's bits are the same however the work is batched and divided
    has_collectives = False  # of its own; otherwise ranks must be connected through Gloo

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.arithmetic = f"torch {device.type}"  # back ends that differ in this may differ in their results' bits

    def describe(self) -> str:
        """Which op runs where."""
        return f"Every op in torch on {self.device}"

    def aside(self) -> "Ops":
        """Ops that another thread may call while these run a step."""
        return Ops(self.device)

    def stage(self, forward: Callable[[Batch], Tensor], probe: Batch) -> Staged:
        """Readies a forward pass for batches with the tables and pool of `probe`, which has one row."""
        return Staged(forward, SCRATCH_ALLOWANCE)
