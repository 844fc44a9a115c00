"""The `triton` back end's scratch memory. This module does not import Triton, so that `plan` can do without it."""

from headrace.ops.batch import Batch
from headrace.ops.reference import scratch_allowance

MAX_SCORES = 1 << 24  # The indexer's workspace holds this many float32 scores.


def triton_scratch_bytes(probe: Batch) -> int:
    """The allowance is doubled because captured graphs have a memory pool of their own."""
    return 2 * scratch_allowance(probe) + 4 * MAX_SCORES
