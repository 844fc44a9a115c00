"""Watching a model's op calls from outside, so that models know nothing of the instruments."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar, cast

from torch import Tensor

from headrace.core.costs import Formula
from headrace.core.state import Format, PerSequence, PerToken, ReplayBuffer, StateSpec
from headrace.feedback.patching import replaced
from headrace.feedback.places import source_of
from headrace.feedback.report import Place
from headrace.ops import costs
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import OPS, Ops
from headrace.ops.types import Norm

OP_PARAMETERS = {op: list(inspect.signature(getattr(Ops, op)).parameters)[1:] for op in OPS}
_OUTSIDE_LAYERS = ("embed", "take_rows", "copy_blocks", "rotary_angles", "axial_angles", "sample", "log_probabilities")
_NAMED = (Matrix, Norm, PerToken, PerSequence)

Argument = TypeVar("Argument")


@dataclass(frozen=True)
class OpCall:
    op: str
    arguments: dict[str, Any]
    layer: str = ""
    source: str = ""

    @property
    def states(self) -> list[StateSpec]:
        return list(dict.fromkeys(v for v in self.arguments.values() if isinstance(v, PerToken | PerSequence)))

    @property
    def matrices(self) -> dict[str, Matrix]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Matrix)}

    @property
    def rows(self) -> int:
        if batch := self.arguments.get("batch"):
            return int(batch.rows)
        if listed := self.arguments.get("rows") or self.arguments.get("draws") or self.arguments.get("source"):
            return len(listed)
        first: Tensor = next(iter(self.arguments.values()))  # in such an op, always an activation
        return first.shape[0]

    @property
    def shape(self) -> str:
        """Of what does not change from step to step."""
        shapes = [matrix.shape for matrix in self.matrices.values()]
        parts = [f"{f'{s.groups}x' * (s.groups > 1)}{s.rows}x{s.columns} {_format_of(s)}" for s in shapes]
        for spec in self.states:
            size = f"{spec.state.entries}x{spec.state.entries}" if isinstance(spec, ReplayBuffer) else spec.width
            parts.append(f"{spec.parts}x{size} {spec.format.name.lower()}")
        widths = [f"width {tensor.shape[1]}" for tensor in costs.activation_arguments(self.arguments).values()]
        return " and ".join(dict.fromkeys(parts or widths[:1]))

    @property
    def place(self) -> Place:
        shape = f"{self.rows} rows" + (f" of {self.shape}" if self.shape else "")
        return Place(op=self.op, layer=self.layer or None, shape=shape, source=self.source or None)

    def run(self, ops: Ops) -> Any:
        return getattr(ops, self.op)(*self.arguments.values())


# Gets each call, and a function that makes it with any arguments. Returns the call's result.
Around = Callable[[OpCall, Callable[..., Any]], Any]


@contextlib.contextmanager
def intercept(ops: Ops, around: Around) -> Iterator[None]:
    """Calls that one op makes of another are not reported."""
    inside, enclosing = False, ""

    def wrap(op: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*values: Any) -> Any:
            nonlocal inside, enclosing
            if inside:
                return original(*values)
            # An op with no weight or state of its own belongs to the layer of the op before it.
            layer = _name_among(values) or ("" if op in _OUTSIDE_LAYERS else enclosing + ".")
            enclosing, inside = layer.rpartition(".")[0], True
            try:
                arguments = dict(zip(OP_PARAMETERS[op], values, strict=False))
                return around(OpCall(op, arguments, layer.rstrip("."), source_of(sys._getframe(1))), original)
            finally:
                inside = False

        return wrapped

    with contextlib.ExitStack() as stack:
        for op in OP_PARAMETERS:
            stack.enter_context(replaced(ops, op, wrap(op, getattr(ops, op))))
        yield


@dataclass(frozen=True)
class ListedCall:
    call: OpCall
    formula: Formula
    returns: bool  # anything, as opposed to only changing its arguments
    num_kernels: int  # that the native back end launches for it


def list_calls(ops: Ops, work: Callable[[], object]) -> list[ListedCall]:
    """The calls that `work` makes. The native back end runs none of them, so it needs no weights."""
    listed: list[ListedCall] = []
    with ops.recording() if isinstance(ops, NativeOps) else contextlib.nullcontext() as recording:
        launched = recording.calls if recording else []

        def note(call: OpCall, run: Callable[..., Any]) -> Any:
            before, result = len(launched), run(*call.arguments.values())
            formula = costs.formula(call.op, call.arguments, result)
            listed.append(ListedCall(call, formula, result is not None, len(launched) - before))
            return result

        with intercept(ops, note):
            work()
    return listed


def with_tensors(value: Argument, change: Callable[[Tensor], Tensor]) -> Argument:
    """An op's argument with `change` applied to it, or to the tensors that it holds."""
    if isinstance(value, Tensor):
        return cast(Argument, change(value))
    own = vars(value) if is_dataclass(value) else {}
    changed = {name: change(x) for name, x in own.items() if isinstance(x, Tensor)}
    return cast(Argument, replace(cast(Any, value), **changed)) if changed else value


def _format_of(shape: MatrixShape) -> str:
    return (shape.storage if shape.storage is Format.INT4 else shape.precision).name.lower()


def _name_among(values: tuple[Any, ...]) -> str:
    """The last, since an op lists the state that it is about after the weights that it needs on the way."""
    for value in reversed(values):
        if isinstance(value, _NAMED) and value.name:
            return value.state.name if isinstance(value, ReplayBuffer) else value.name
    return ""
