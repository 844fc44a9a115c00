"""What a pipeline stage other than the first has in place of the embedding lookup."""

from torch import Tensor

from headrace.ops.batch import Batch
from headrace.ops.reference import Ops


def read_stage_input(ops: Ops, batch: Batch) -> Tensor:
    """Returns the residual stream that the previous stage has sent, [tokens, width].

    Multiplying by 1 changes no bit, and makes a copy that is an ordinary activation of this forward pass.
    """
    return ops.scale(batch.tables.stage_input[: batch.rows], 1.0)
