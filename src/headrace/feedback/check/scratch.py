"""The `scratch` stage: finds ops whose temporary memory grows with the number of rows times the context length.

Such an op, for example one that holds a whole matrix of attention scores, runs out of memory on a long context.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from headrace.core.costs import Extent
from headrace.core.plan import DEFAULT_STEP_TOKENS
from headrace.core.sizes import format_size
from headrace.feedback.calls import OpCall
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.dummy_inputs import Arena, DummyInputs
from headrace.feedback.report import Finding, Place, Report

NUM_ROWS = 32
ALARM_BYTES = 0.5  # An op fails if it needs at least this much for each pair of a row and an earlier token.


class _AllocationTracker(TorchFunctionMode):
    """Records the size of the largest tensor that PyTorch allocates inside the `with` block."""

    largest_bytes = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        # A view, or an argument that was changed in place, is not a new allocation.
        if isinstance(result, Tensor) and result._base is None and not any(result is argument for argument in args):
            self.largest_bytes = max(self.largest_bytes, result.nbytes)
        return result


def check_scratch(checked: CheckedModel, report: Report) -> str:
    # Each op that reads the KV cache is measured once, with the arguments of its first call.
    calls = {listed.call.op: listed.call for listed in reversed(checked.calls) if listed.formula.entry_bytes}
    length = len(checked.tokens)
    arena = Arena(0)

    def largest_allocation(call: OpCall, num_rows: int, context_length: int) -> int:
        dummy_call = DummyInputs(call, [Extent(context_length, num_rows)], checked.ops).make_call(arena, arena)
        dummy_call.run(checked.ops)  # A back end may allocate a lasting workspace in its first call.
        with _AllocationTracker() as tracker:
            dummy_call.run(checked.ops)
        return int(tracker.largest_bytes)

    def growth_with_context(call: OpCall, num_rows: int) -> int:
        return largest_allocation(call, num_rows, 2 * length) - largest_allocation(call, num_rows, length)

    num_unbounded = 0
    for call in calls.values():
        # Memory that depends only on the rows, or only on the context, cancels out in this double difference.
        growth_with_few_rows = growth_with_context(call, NUM_ROWS)
        growth_with_many_rows = growth_with_context(call, 2 * NUM_ROWS)
        bytes_per_pair = (growth_with_many_rows - growth_with_few_rows) / (NUM_ROWS * length)
        if bytes_per_pair < ALARM_BYTES:
            continue
        num_unbounded += 1
        worst_case = format_size(round(bytes_per_pair * DEFAULT_STEP_TOKENS * checked.max_model_len))
        report.findings.append(
            Finding(
                severity="alarm",
                kind="scratch",
                title=f"{call.op} needs memory in proportion to its rows times the context",
                place=Place(op=call.op, layer=call.layer, shape=call.shape, source=call.source),
                evidence=f"Its largest tensor grows by {bytes_per_pair:.0f} bytes for each row and earlier token. "
                f"That is {worst_case} for {DEFAULT_STEP_TOKENS} rows at {checked.max_model_len:,} tokens.",
                limits=f"It is extrapolated from {length:,} and {2 * length:,} tokens, and sees only torch's memory.",
                next=checked.target.command("check", "--only", "scratch"),
            )
        )
    return f"{len(calls) - num_unbounded} of the {len(calls)} ops that read the context stay bounded"
