"""Calibration for `--kv-cache-dtype mixed`, which stores each layer's KV cache in 8 bits if that is accurate enough."""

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
from headrace.core.state import Format, PerToken, StateLayout
from headrace.models.base import Model
from headrace.ops.batch import Batch, single_span_batch
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import change_basis, read_entries, write_entries
from headrace.ops.types import Selection
from headrace.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

FILE_VERSION = 1
CALIBRATION_TOKENS = 512
MAX_RELATIVE_ERROR = 0.02  # The most that storing one cache in 8 bits may change the output that is read from it.
CANDIDATE_FORMATS = (Format.INT8, Format.FP8)

# For each cache's name, its relative error in each candidate format.
CacheErrors = dict[str, dict[Format, float]]
# Runs an op on a batch. Its first argument says which cache to read in place of each of the layer's own.
ReadCaches = Callable[[dict[PerToken, PerToken], Batch], Tensor]


class CalibrationOps:
    """Wraps the ops. An op that reads a cache is run again on a copy in each candidate format, to fill `errors`."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self.errors: CacheErrors = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attention(
        self, q: Tensor, keys: PerToken, values: PerToken, scale: float, selection: Selection | None, batch: Batch
    ) -> Tensor:
        def attend(substitutes: dict[PerToken, PerToken], batch: Batch) -> Tensor:
            return self._ops.attention(q, substitutes[keys], substitutes[values], scale, selection, batch)

        return self._measure([keys, values], attend, batch)

    def select_pools(self, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch) -> Selection:
        # The calibration text is so short that the indexer selects all of it, in any format. So the error is measured
        # on the products of the last 16 tokens' queries with the keys, which the indexer's scores are made of.
        def dot_products(substitutes: dict[PerToken, PerToken], batch: Batch) -> Tensor:
            cache = substitutes[pooled]
            queries = change_basis(q[-16:].reshape(-1, pooled.width), cache)
            return queries @ _read_cache(cache, batch).T

        self._measure([pooled], dot_products, batch)
        return self._ops.select_pools(q, head_weights, pooled, budget, batch)

    def _measure(self, caches: list[PerToken], read: ReadCaches, batch: Batch) -> Tensor:
        """Records the error of quantising each of the caches alone. Returns the output with none of them quantised."""
        unchanged = {cache: cache for cache in caches}  # MLA's keys and values are one cache, which appears once here.
        exact = read(unchanged, batch)
        for cache in unchanged:
            for format in CANDIDATE_FORMATS:
                substitutes = unchanged | {cache: replace(cache, format=format)}
                copy = single_span_batch(StateLayout(substitutes.values()), batch.spans[0].tokens, self._ops.device)
                for original, substitute in substitutes.items():
                    write_entries(copy.pool, substitute, copy.spans[0], 0, _read_cache(original, batch))
                error = float((read(substitutes, copy) - exact).norm() / exact.norm())
                self.errors.setdefault(cache.name, {})[format] = error if math.isfinite(error) else math.inf
        return exact


def measure_errors(build: Callable[[Ops], tuple[Model, StateLayout]], ops: Ops, folder: Path) -> CacheErrors:
    """Builds the model on `CalibrationOps`, and runs one forward pass on the text that ships beside this file."""
    text = (resources.files("headrace.service") / "calibration.txt").read_text(encoding="utf-8")
    tokens = Tokenizer(folder).encode(text, add_special_tokens=True)[:CALIBRATION_TOKENS]
    calibration_ops = CalibrationOps(ops)
    model, layout = build(cast(Ops, calibration_ops))
    model(single_span_batch(layout, tuple(tokens), ops.device))
    return calibration_ops.errors


def load_or_calibrate(path: Path, measure: Callable[[], CacheErrors]) -> dict[str, Format]:
    """Returns the format of each cache, from the file at `path` or else by calling `measure`.

    The first start saves its choice in that file. So the choice never varies, and later starts need not wait for it.
    """
    if path.exists():
        try:
            return _load(path)
        except (LoadError, KeyError, AttributeError) as error:
            log.warning("Cannot use %s: %s", path, error)
    log.info("Measuring which cache format each layer needs; the choice is kept in %s", path)
    formats = {}
    for name, errors in measure().items():
        best = min(errors, key=lambda format: errors[format])
        formats[name] = best if errors[best] <= MAX_RELATIVE_ERROR else Format.BFLOAT16
    try:
        _save(path, formats)
    except OSError as error:
        log.warning("Cannot keep the choice, so every start will measure again: %s", error)
    return formats


def _load(path: Path) -> dict[str, Format]:
    stored = read_json(path)
    if stored["version"] != FILE_VERSION:
        raise LoadError(f"its version is {stored['version']}")
    return {name: Format[format.upper()] for name, format in stored["formats"].items()}


def _save(path: Path, formats: dict[str, Format]) -> None:
    fields = {"version": FILE_VERSION, "formats": {name: format.name.lower() for name, format in formats.items()}}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(".tmp")
    temporary.write_text(json.dumps(fields, indent=1))
    temporary.rename(path)


def _read_cache(cache: PerToken, batch: Batch) -> Tensor:
    """Returns all the entries that the batch's one sequence has in this cache, as [entries, parts * width]."""
    indices = torch.arange(batch.rows // cache.tokens_per_entry, device=batch.pool.memory.device)
    return read_entries(batch.pool, cache, batch.spans[0], indices).flatten(1)
