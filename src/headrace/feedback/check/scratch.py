"""Whether an op holds something for every row and every earlier token at once, which a long context cannot afford."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from headrace.core.costs import Extent
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS
from headrace.core.sizes import format_size
from headrace.feedback.calls import OpCall
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.dummy_inputs import Arena, DummyInputs
from headrace.feedback.report import Finding, Place, Report

ROWS = 32


class _Allocations(TorchFunctionMode):
    """Notes the largest tensor that is made."""

    largest = 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor) and result._base is None and not any(result is each for each in args):
            self.largest = max(self.largest, result.nbytes)
        return result


def check_scratch(subject: CheckedModel, report: Report) -> str:
    readers = {each.call.op: each.call for each in reversed(subject.calls) if each.formula.entry_bytes}
    short, arena, wrong = len(subject.tokens), Arena(0), 0

    def largest(call: OpCall, rows: int, start: int) -> int:
        bound = DummyInputs(call, [Extent(start, rows)], subject.ops).make_call(arena, arena)
        bound.run(subject.ops)  # a back end may keep a workspace from its first call on
        with _Allocations() as allocations:
            bound.run(subject.ops)
        return int(allocations.largest)

    for call in readers.values():
        few, many = (largest(call, rows, 2 * short) - largest(call, rows, short) for rows in (ROWS, 2 * ROWS))
        if (each := (many - few) / (ROWS * short)) >= 0.5:
            wrong += 1
            report.findings.append(
                Finding(
                    severity="alarm",
                    kind="scratch",
                    title=f"{call.op} needs memory in proportion to its rows times the context",
                    place=Place(op=call.op, layer=call.layer, shape=call.shape, source=call.source),
                    evidence=f"Its largest tensor grows by {each:.0f} bytes for each row and earlier token. "
                    f"That is {format_size(round(each * MAX_NUM_BATCHED_TOKENS * subject.context))} for {MAX_NUM_BATCHED_TOKENS} "
                    f"rows at {subject.context:,} tokens.",
                    limits=f"It is extrapolated from {short:,} and {2 * short:,} tokens, and sees only torch's memory.",
                    next=subject.target.command("check", "--only", "scratch"),
                )
            )
    return f"{len(readers) - wrong} of the {len(readers)} ops that read the context stay bounded"
