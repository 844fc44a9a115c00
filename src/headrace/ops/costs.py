"""The least that each op must compute and move, whichever back end runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from headrace.core.costs import Formula
from headrace.core.state import Format, PerToken
from headrace.ops.matrix import Matrix

# Tensor arguments that are weights. All others are activations, with a row for each token.
CONSTANTS = frozenset({"table", "taps", "frequencies", "bias", "norm_bias", "gate_bias"})
IN_PLACE = {"add_rms_norm": "residual", "add_layer_norm": "residual", "rotate": "x", "write_streams": "streams"}

_EXP = 24  # an exponential, in the multiplications and additions that it takes the place of
# For each value of the op's first activation.
_ELEMENTWISE = {
    "rms_norm": 4,
    "add_rms_norm": 5,
    "add_layer_norm": 8,
    "activate": 1,
    "gate": 4 + _EXP,
    "sigmoid_gate": 3 + _EXP,
    "axial_angles": 8 * _EXP,
    "gated_norm": 6 + _EXP,
    "rotate": 3,
    "read_streams": 5,
    "write_streams": 10,
    "merge_streams": 2,
    "short_conv": 10 + _EXP,
    "pool_keys": 5 + _EXP // 2,
    "route": 2 + _EXP,
    "merge_stripes": 2,
    "merge_shortlists": 4,
    "sample": 1,
    "log_probabilities": 2 + _EXP,
}


@dataclass(frozen=True)
class _Rates:
    """Of one kind of paged state."""

    entry_bytes: int
    format: Format

    @staticmethod
    def of(*caches: PerToken) -> "_Rates":
        exact = any(cache.format is Format.FLOAT32 for cache in caches)
        size = sum(cache.parts * cache.part_bytes // cache.entries for cache in set(caches))
        return _Rates(size, Format.FLOAT32 if exact else Format.BFLOAT16)


def activations(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor) and name not in CONSTANTS}


def formula(op: str, arguments: Mapping[str, Any], result: Any) -> Formula:
    inputs = list(activations(arguments).values())
    outputs = [value for value in (result if isinstance(result, tuple) else [result]) if isinstance(value, Tensor)]
    outputs += [arguments[IN_PLACE[op]]] if op in IN_PLACE else []
    plain = Formula(
        row_operations=_ELEMENTWISE.get(op, 0) * (inputs[0].shape[1] if inputs else 0),
        row_bytes=4 * sum(tensor.shape[1] for tensor in inputs + outputs),
    )
    return replace(plain, **_own_terms(op, arguments))


def _own_terms(op: str, a: Mapping[str, Any]) -> dict[str, Any]:
    match op:
        case "linear" | "swiglu":
            matrix = a["matrix" if op == "linear" else "gate_up"]
            shape = matrix.shape
            operations = shape.groups * _product([matrix])
            return dict(format=shape.precision, row_operations=operations, weight_bytes=shape.bytes)
        case "experts":
            both, chosen, groups = (a["gate_up"], a["down"]), a["routing"].experts.shape[1], a["down"].shape.groups
            size = sum(matrix.shape.bytes for matrix in both) // groups
            terms = dict(format=both[0].shape.precision, row_operations=chosen * _product(both))
            return terms | dict(expert_bytes=size, experts=groups, chosen=chosen)
        case "short_conv" | "remember" | "previous_rows" | "place_tokens" | "pool_keys":
            window = a["window"]
            return dict(state_bytes=window.parts * window.part_bytes // window.entries * len(a.get("taps", "x")))
        case "delta_rule" | "settle":
            state = a["ring"].state
            values = state.parts * state.entries * state.width
            # Each value of the state is decayed, updated, and read twice.
            return dict(row_operations=7 * values, state_bytes=4 * values, rewrites_state=True)
        case "attention" | "attend_stripe":
            keys, values, selection = a["keys"], a["values"], a["selection"]
            rates, heads = _Rates.of(keys, values), a["q"].shape[1] // keys.width
            most = selection.pools.shape[1] * selection.pool_size if selection else 0
            terms = dict(format=rates.format, entry_bytes=rates.entry_bytes // keys.stripes, most_entries=most)
            return terms | dict(entry_operations=heads * (2 * (keys.width + values.width) + _EXP) // keys.stripes)
        case "select_pools" | "shortlist_pools":
            rates, size = _Rates.of(a["pooled"]), a["pooled"].tokens_per_entry
            stripes = a["pooled"].stripes
            terms = dict(entry_bytes=rates.entry_bytes // stripes, entry_operations=2 * a["q"].shape[1] // stripes)
            return terms | dict(format=rates.format, tokens_per_entry=size, least_entries=a["budget"])
        case "copy_blocks":
            return dict(row_bytes=2 * a["pool"].layout.block_bytes)
    return {}


def _product(matrices: Sequence[Matrix]) -> int:
    """Operations for one row to meet one group of each."""
    return sum(2 * matrix.shape.rows * matrix.shape.columns for matrix in matrices)
