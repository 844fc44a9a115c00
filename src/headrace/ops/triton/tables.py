"""A step's tables on the device, at fixed addresses."""

import weakref

import numpy as np
import torch
from torch import Tensor

from headrace.core.plan import MAX_SEQUENCES, MAX_STEP_TOKENS
from headrace.ops.batch import Batch, StepTables
from headrace.ops.triton.arguments import HEADER, SAVE_TABLE, TABLE

_SIZES = MAX_STEP_TOKENS, MAX_STEP_TOKENS, MAX_SEQUENCES * HEADER.value


def staged(values: Tensor, device: torch.device) -> Tensor:
    """A copy in pinned memory goes to the device without a wait, and torch keeps it until it has arrived."""
    return values.pin_memory() if device.type == "cuda" else values


class DeviceTables:
    """On the host, each span has room for the longest context. Here the lists are packed, and sent in one copy."""

    def __init__(self, tables: StepTables, device: torch.device) -> None:
        self._words = torch.empty(sum(_SIZES) + len(tables.blocks), dtype=torch.int32, device=device)
        self.arrays = self._words.split([*_SIZES, len(tables.blocks)])  # as in `Step`
        self.given, self.places = (torch.empty_like(table, device=device) for table in (tables.given, tables.places))
        self._holds: weakref.ref[Batch] | None = None

    def send(self, batch: Batch) -> None:
        if self._holds and self._holds() is batch:
            return
        self._holds, tables = weakref.ref(batch), batch.tables
        headers, blocks, lists, used = tables.spans.numpy().copy(), tables.blocks.numpy(), [], 0
        for header, span in zip(headers, batch.spans, strict=False):
            sizes = len(span.slot) + len(span.pages), sum(1 + len(save.blocks) for save in span.saves)
            for column, size in zip((TABLE.value, SAVE_TABLE.value), sizes, strict=True):
                lists.append(blocks[header[column] : header[column] + size])
                header[column], used = used, used + size
        tokens = tables.tokens.numpy()
        self._copy(
            torch.from_numpy(np.concatenate([tokens, tables.span_of.numpy(), headers.ravel(), *lists])), self._words
        )
        if tokens[: batch.rows].min() < 0:
            self._copy(tables.given[: batch.rows], self.given)
            self._copy(tables.places[: batch.rows], self.places)

    @staticmethod
    def _copy(source: Tensor, target: Tensor) -> None:
        target[: len(source)].copy_(staged(source, target.device), non_blocking=True)
