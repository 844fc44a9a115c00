"""`--kv-cache-dtype mixed`: the smallest format for each paged state that keeps within an error budget."""

import json
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.files import read_json
from headrace.core.plan import MAX_NUM_BATCHED_TOKENS
from headrace.core.state import Format, PerToken, StateLayout
from headrace.models.base import Model
from headrace.ops.batch import Batch, single_span_batch
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import change_basis, read_entries, write_entries
from headrace.ops.types import Selection
from headrace.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

VERSION = 1
# The most that storing one state in 8 bits may move what is read from it, as a share of that output's size.
ERROR_BUDGET = 0.02
CANDIDATES = (Format.INT8, Format.FP8)


class Probe:
    """Stands in for the ops. Whenever a cache is read, it reads it again from a copy in each candidate format."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.errors: dict[str, dict[Format, float]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        def read(swap: dict[PerToken, PerToken], batch: Batch) -> Tensor:
            return self._ops.attention(q, swap[keys], swap[values], scale, selection, batch)

        return self._measure([keys, values], read, batch)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        # A short text never exceeds the budget of pools, so this judges the products that scores are made of.
        def read(swap: dict[PerToken, PerToken], batch: Batch) -> Tensor:
            queries = change_basis(q[-16:].reshape(-1, pooled.width), swap[pooled])
            return queries @ _entries(swap[pooled], batch).T

        self._measure([pooled], read, batch)
        return self._ops.select_pools(q, head_weights, pooled, budget, batch)

    def _measure(
        self, specs: list[PerToken], read: Callable[[dict[PerToken, PerToken], Batch], Tensor], batch: Batch
    ) -> Tensor:
        same = {spec: spec for spec in specs}
        exact = read(same, batch)
        for spec in same:
            for format in CANDIDATES:
                swap = same | {spec: replace(spec, format=format)}
                copy = single_span_batch(StateLayout(swap.values()), batch.spans[0].tokens, self._ops.device)
                for old, new in swap.items():
                    entries = _entries(old, batch)
                    write_entries(copy.pool, new, copy.spans[0], 0, entries)
                error = float((read(swap, copy) - exact).norm() / exact.norm())
                self.errors.setdefault(spec.name, {})[format] = error if math.isfinite(error) else math.inf
        return exact


def measure(
    build: Callable[[Ops], tuple[Model, StateLayout]], ops: Ops, folder: Path
) -> dict[str, dict[Format, float]]:
    """Each state's error in each candidate format, on the text that ships beside this file."""
    text = (resources.files("headrace.service") / "calibration.txt").read_text(encoding="utf-8")
    tokens, probe = tuple(Tokenizer(folder).encode(text, add_special_tokens=True)[:MAX_NUM_BATCHED_TOKENS]), Probe(ops)
    model, layout = build(cast(Ops, probe))
    model(single_span_batch(layout, tokens, ops.device))
    return probe.errors


def mixed_formats(path: Path, errors: Callable[[], dict[str, dict[Format, float]]]) -> dict[str, Format]:
    """The choice stored at `path`. The first start makes it, so it never varies, and later starts need not wait."""
    if path.exists():
        try:
            stored = read_json(path)
            if stored["version"] == VERSION:
                return {name: Format[format.upper()] for name, format in stored["formats"].items()}
            raise LoadError(f"its version is {stored['version']}")
        except (LoadError, KeyError, AttributeError) as error:
            log.warning("Cannot use %s: %s", path, error)
    log.info("Measuring which cache format each layer needs; the choice is kept in %s", path)
    formats = {}
    for name, by_format in errors().items():
        best = min(by_format, key=by_format.__getitem__)
        formats[name] = best if by_format[best] <= ERROR_BUDGET else Format.BFLOAT16
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        fields = {"version": VERSION, "formats": {name: format.name.lower() for name, format in formats.items()}}
        path.with_suffix(".tmp").write_text(json.dumps(fields, indent=1))
        path.with_suffix(".tmp").rename(path)
    except OSError as error:
        log.warning("Cannot keep the choice, so every start will measure again: %s", error)
    return formats


def _entries(spec: PerToken, batch: Batch) -> Tensor:
    indices = torch.arange(batch.rows // spec.tokens_per_entry, device=batch.pool.memory.device)
    return read_entries(batch.pool, spec, batch.spans[0], indices).flatten(1)
