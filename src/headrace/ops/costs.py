"""The cost model of each op: the least that it must compute and move, whichever back end runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from headrace.core.costs import Formula
from headrace.core.state import Format, PerToken
from headrace.ops.gguf_matrix import GgufShape
from headrace.ops.matrix import Matrix, MatrixShape

# These tensor arguments are weights. All other tensor arguments are activations, with a row for each token.
WEIGHT_ARGUMENTS = frozenset({"table", "taps", "frequencies", "bias", "norm_bias", "gate_bias"})
# Each of these ops overwrites the named argument.
IN_PLACE_ARGUMENTS = {
    "add_rms_norm": "residual",
    "add_layer_norm": "residual",
    "rotate": "x",
    "write_streams": "streams",
    "add_to_streams": "streams",
}

_EXP = 24  # An exponential costs as much as this many multiplications and additions.
# Each of these ops does about this many operations for each value of its first activation argument.
_OPERATIONS_PER_VALUE = {
    "rms_norm": 4,
    "add_rms_norm": 5,
    "add_layer_norm": 8,
    "activate": 1,
    "scale": 1,
    "gate": 4 + _EXP,
    "sigmoid_gate": 3 + _EXP,
    "axial_angles": 8 * _EXP,
    "gated_norm": 6 + _EXP,
    "rotate": 3,
    "read_streams": 5,
    "write_streams": 10,
    "merge_streams": 2,
    "grouped_rms_norm": 4,
    "mix_streams": 4 + _EXP,
    "add_to_streams": 2,
    "gate_by_similarity": 3,
    "short_conv": 10 + _EXP,
    "pool_keys": 5 + _EXP // 2,
    "pool_mean_keys": 3,
    "route": 2 + _EXP,
    "merge_stripes": 2,
    "merge_shortlists": 4,
    "sample": 1,
    "log_probabilities": 2 + _EXP,
}


@dataclass(frozen=True)
class _CacheCost:
    """The cost of reading one token's entries from some paged caches, and the format that they are multiplied in."""

    entry_bytes: int
    format: Format

    @staticmethod
    def of(*caches: PerToken) -> "_CacheCost":
        is_float32 = any(cache.format is Format.FLOAT32 for cache in caches)
        size = sum(cache.parts * cache.part_bytes // cache.entries for cache in set(caches))
        return _CacheCost(size, Format.FLOAT32 if is_float32 else Format.BFLOAT16)


def activation_arguments(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: value for name, value in arguments.items() if isinstance(value, Tensor) and name not in WEIGHT_ARGUMENTS
    }


def formula(op: str, arguments: Mapping[str, Any], result: Any) -> Formula:
    """Returns the cost formula of one op call, from its arguments by name and its result."""
    inputs = list(activation_arguments(arguments).values())
    results = result if isinstance(result, tuple) else (result,)
    outputs = [value for value in results if isinstance(value, Tensor)]
    if op in IN_PLACE_ARGUMENTS:
        outputs.append(arguments[IN_PLACE_ARGUMENTS[op]])
    plain = Formula(
        row_operations=_OPERATIONS_PER_VALUE.get(op, 0) * (inputs[0].shape[1] if inputs else 0),
        row_bytes=4 * sum(tensor.shape[1] for tensor in inputs + outputs),
    )
    return replace(plain, **_op_specific_terms(op, arguments))


def _op_specific_terms(op: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of `Formula` in which an op differs from an element-wise one."""
    match op:
        case "linear" | "swiglu":
            matrix = arguments["matrix" if op == "linear" else "gate_up"]
            shape = matrix.shape
            operations = shape.groups * _operations_per_row([matrix])
            return dict(format=shape.precision, row_operations=operations, weight_bytes=shape.bytes)
        case "experts":
            matrices = arguments["gate_up"], arguments["down"]
            chosen = arguments["routing"].experts.shape[1]
            num_experts = arguments["down"].shape.groups
            expert_bytes = sum(_first_group_bytes(matrix.shape) for matrix in matrices)
            return dict(
                format=arguments["gate_up"].shape.precision,
                row_operations=chosen * _operations_per_row(matrices),
                expert_bytes=expert_bytes,
                # A GGUF file may give its shared experts more bits than the routed ones. Every step reads the surplus.
                weight_bytes=sum(matrix.shape.bytes for matrix in matrices) - num_experts * expert_bytes,
                experts=num_experts,
                chosen=chosen,
            )
        case _ if "window" in arguments:
            window = arguments["window"]
            row_bytes = window.parts * window.part_bytes // window.entries
            window_rows = len(arguments["taps"]) if "taps" in arguments else 1
            return dict(state_bytes=row_bytes * window_rows)
        case "delta_rule" | "settle":
            state = arguments["ring"].state
            values = state.parts * state.entries * state.width
            # Each value of the state is decayed, updated, and read twice.
            return dict(row_operations=7 * values, state_bytes=4 * values, rewrites_state=True)
        case "attention" | "attend_stripe":
            keys = arguments["keys"]
            values = arguments["values"]
            selection = arguments["selection"]
            cost = _CacheCost.of(keys, values)
            heads = arguments["q"].shape[1] // keys.width
            return dict(
                format=cost.format,
                entry_bytes=cost.entry_bytes // keys.stripes,
                most_entries=selection.pools.shape[1] * selection.pool_size if selection else 0,
                entry_operations=heads * (2 * (keys.width + values.width) + _EXP) // keys.stripes,
            )
        case "select_pools" | "shortlist_pools":
            pooled: PerToken = arguments["pooled"]
            cost = _CacheCost.of(pooled)
            return dict(
                format=cost.format,
                entry_bytes=cost.entry_bytes // pooled.stripes,
                entry_operations=2 * arguments["q"].shape[1] // pooled.stripes,
                tokens_per_entry=pooled.tokens_per_entry,
                least_entries=arguments["budget"],
            )
        case "copy_blocks":
            return dict(row_bytes=2 * arguments["pool"].layout.block_bytes)
    return {}


def _first_group_bytes(shape: MatrixShape) -> int:
    return shape.group_bytes(0) if isinstance(shape, GgufShape) else shape.bytes // shape.groups


def _operations_per_row(matrices: Sequence[Matrix]) -> int:
    """Returns the operations needed to multiply one row by one group of each of these matrices."""
    return sum(2 * matrix.shape.rows * matrix.shape.columns for matrix in matrices)
