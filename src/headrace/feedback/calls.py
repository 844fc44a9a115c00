"""Observes a model's op calls through `Ops.intercept`, so that model code knows nothing of the instruments."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar, cast

from torch import Tensor

from headrace.core.costs import Formula
from headrace.core.state import Format, PerSequence, PerToken, ReplayBuffer, StateSpec
from headrace.feedback.gguf_matrices import type_names
from headrace.feedback.places import source_of
from headrace.feedback.report import Place
from headrace.layers.ngram_table import NGramTable
from headrace.ops import costs
from headrace.ops.matrix import Matrix, MatrixShape
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import OPS, Ops
from headrace.ops.types import Norm

# The names of each op's parameters, without `self`.
OP_PARAMETERS = {op: list(inspect.signature(getattr(Ops, op)).parameters)[1:] for op in OPS}
# These ops read an n-gram table from disk. Every back end calls the same Python for them, and they have no kernel.
DISK_OPS = ("prefetch_embeddings", "look_up_embeddings")
# These ops belong to no decoder layer.
_OUTSIDE_LAYERS = ("embed", "take_rows", "copy_blocks", "rotary_angles", "axial_angles", "sample", "log_probabilities")
# Arguments of these types carry the name of a weight or of a state.
_NAMED_TYPES = (Matrix, Norm, PerToken, PerSequence, NGramTable)

Argument = TypeVar("Argument")


@dataclass(frozen=True)
class OpCall:
    """One call of an op. Reproducer files store these fields by name."""

    op: str
    arguments: dict[str, Any]  # By parameter name, in the order of the op's signature.
    layer: str = ""  # The name of the weight or state that the call uses, or else of the module that makes it.
    source: str = ""  # The file and line that make the call.

    @property
    def states(self) -> list[StateSpec]:
        """The KV caches and recurrent states among the arguments, each listed once."""
        specs = (value for value in self.arguments.values() if isinstance(value, PerToken | PerSequence))
        return list(dict.fromkeys(specs))

    @property
    def matrices(self) -> dict[str, Matrix]:
        """The matrices that the call multiplies by. An embedding table is not one, even if it has that type."""
        return {name: value for name, value in self.arguments.items() if isinstance(value, Matrix) and name != "table"}

    @property
    def gguf_types(self) -> list[str]:
        """The names of the GGUF types that the call multiplies by, each listed once."""
        return list(dict.fromkeys(name for matrix in self.matrices.values() for name in type_names(matrix.shape)))

    @property
    def rows(self) -> int:
        """The number of tokens that the call works on, or for `copy_blocks` the number of blocks."""
        if "batch" in self.arguments:
            return int(self.arguments["batch"].rows)
        for name in ("rows", "draws", "source"):
            if self.arguments.get(name):
                return len(self.arguments[name])
        # Every other op takes an activation as its first argument.
        activation: Tensor = next(iter(self.arguments.values()))
        return activation.shape[0]

    @property
    def shape(self) -> str:
        """Describes the sizes that are the same in every step: those of the weights and states, or else the width."""
        sizes = [_describe_matrix(matrix.shape) for matrix in self.matrices.values()]
        sizes += [_describe_state(spec) for spec in self.states]
        if sizes:
            return " and ".join(dict.fromkeys(sizes))
        activations = list(costs.activation_arguments(self.arguments).values())
        return f"width {activations[0].shape[1]}" if activations else ""

    @property
    def place(self) -> Place:
        shape = f"{self.rows} rows of {self.shape}" if self.shape else f"{self.rows} rows"
        return Place(op=self.op, layer=self.layer or None, shape=shape, source=self.source or None)

    def run(self, ops: Ops) -> Any:
        return getattr(ops, self.op)(*self.arguments.values())


# A handler gets an op call and the real op. It may run the op with any arguments, and returns the call's result.
CallHandler = Callable[[OpCall, Callable[..., Any]], Any]


def intercept(ops: Ops, handler: CallHandler) -> contextlib.AbstractContextManager[None]:
    """Inside the `with` block, every op call goes to `handler`, except for those that one op makes of another."""
    return ops.intercept(_CallLocator(handler))


class _CallLocator:
    """An op interceptor that works out each call's layer and source line, and passes the call to a handler."""

    def __init__(self, handler: CallHandler) -> None:
        self._handler = handler
        self._is_inside_op = False
        self._module = ""  # The name of the module that made the previous call.

    def __call__(self, op: str, run: Callable[..., Any], /, *arguments: Any) -> Any:
        if self._is_inside_op:
            return run(*arguments)
        layer = "" if op in _OUTSIDE_LAYERS else _weight_or_state_name(arguments)
        if layer:
            self._module = layer.rpartition(".")[0]
        elif op in _OUTSIDE_LAYERS:
            self._module = ""
        else:
            layer = self._module  # An op with no weight or state belongs to the same module as the op before it.
        by_name = dict(zip(OP_PARAMETERS[op], arguments, strict=False))
        call = OpCall(op, by_name, layer.rstrip("."), source_of(sys._getframe(1)))
        self._is_inside_op = True
        try:
            return self._handler(call, run)
        finally:
            self._is_inside_op = False


@dataclass(frozen=True)
class ListedCall:
    """An op call with what is known about it once it has been made."""

    call: OpCall
    formula: Formula  # Its cost for any step.
    returns_value: bool  # False for an op that only changes its arguments or the cache.
    num_kernels: int  # How many kernels the native back end launches for it.


def list_calls(ops: Ops, work: Callable[[], object]) -> list[ListedCall]:
    """Lists the op calls that `work` makes. The native back end only records them, so it needs no weights."""
    listed: list[ListedCall] = []
    with ops.recording() if isinstance(ops, NativeOps) else contextlib.nullcontext() as recording:
        kernel_calls = recording.calls if recording else []

        def add_call(call: OpCall, run: Callable[..., Any]) -> Any:
            kernels_before = len(kernel_calls)
            result = run(*call.arguments.values())
            formula = costs.formula(call.op, call.arguments, result)
            num_kernels = len(kernel_calls) - kernels_before
            listed.append(ListedCall(call, formula, returns_value=result is not None, num_kernels=num_kernels))
            return result

        with intercept(ops, add_call):
            work()
    return listed


def map_tensors(argument: Argument, function: Callable[[Tensor], Tensor]) -> Argument:
    """Applies `function` to an op's argument if it is a tensor, or to its tensor fields if it is a dataclass."""
    if isinstance(argument, Tensor):
        return cast(Argument, function(argument))
    fields = vars(argument) if is_dataclass(argument) else {}
    changes = {name: function(value) for name, value in fields.items() if isinstance(value, Tensor)}
    return cast(Argument, replace(cast(Any, argument), **changes)) if changes else argument


def _describe_matrix(shape: MatrixShape) -> str:
    groups = f"{shape.groups}x" if shape.groups > 1 else ""
    number_format = shape.storage if shape.storage is Format.INT4 else shape.precision
    format_name = "+".join(type_names(shape)) or number_format.name.lower()
    return f"{groups}{shape.rows}x{shape.columns} {format_name}"


def _describe_state(spec: StateSpec) -> str:
    size = f"{spec.state.entries}x{spec.state.entries}" if isinstance(spec, ReplayBuffer) else spec.width
    return f"{spec.parts}x{size} {spec.format.name.lower()}"


def _weight_or_state_name(arguments: tuple[Any, ...]) -> str:
    """Returns the name of the last named argument, because an op lists the state that it updates after its weights."""
    for argument in reversed(arguments):
        if isinstance(argument, _NAMED_TYPES) and argument.name:
            return argument.state.name if isinstance(argument, ReplayBuffer) else argument.name
    return ""
