"""A step's tables on the device, at fixed addresses, so that a captured graph can read them."""

import weakref

import numpy as np
import torch
from torch import Tensor

from headrace.ops.batch import Batch, StepTables
from headrace.ops.triton.arguments import BLOCK_TABLE, HEADER_WORDS, SNAPSHOT_TABLE


def pinned(values: Tensor, device: torch.device) -> Tensor:
    """Returns a pinned copy if the device is a GPU. It is sent without a wait, and torch keeps it until it arrives."""
    return values.pin_memory() if device.type == "cuda" else values


class DeviceTables:
    """The device's copy of `StepTables`.

    On the host, each span's block table has room for the longest context. Here the block tables are packed end to end,
    and all the tables are sent in one copy.
    """

    def __init__(self, tables: StepTables, device: torch.device) -> None:
        sizes = [tables.max_rows, tables.max_rows, len(tables.spans) * HEADER_WORDS.value, len(tables.blocks)]
        self._words = torch.empty(sum(sizes), dtype=torch.int32, device=device)
        self.arrays = self._words.split(sizes)  # `tokens`, `span_of`, `spans` and `blocks`, as in `StepArguments`.
        self.input_embeddings = torch.empty_like(tables.given, device=device)
        self.input_positions = torch.empty_like(tables.places, device=device)
        self._last_sent: weakref.ref[Batch] | None = None

    def send(self, batch: Batch) -> None:
        """Copies a batch's tables to the device, unless they are already there."""
        if self._last_sent and self._last_sent() is batch:
            return
        self._last_sent = weakref.ref(batch)
        tables = batch.tables
        headers = tables.spans.numpy().copy()
        blocks = tables.blocks.numpy()
        packed = []
        used = 0
        for header, span in zip(headers, batch.spans, strict=False):
            sizes = {
                BLOCK_TABLE.value: len(span.slot) + len(span.pages),
                SNAPSHOT_TABLE.value: sum(1 + len(snapshot.blocks) for snapshot in span.saves),
            }
            for column, size in sizes.items():
                packed.append(blocks[header[column] : header[column] + size])
                header[column] = used
                used += size
        tokens = tables.tokens.numpy()
        words = np.concatenate([tokens, tables.span_of.numpy(), headers.ravel(), *packed])
        self._copy(torch.from_numpy(words), self._words)
        if tokens[: batch.rows].min() < 0:
            self._copy(tables.given[: batch.rows], self.input_embeddings)
            self._copy(tables.places[: batch.rows], self.input_positions)

    @staticmethod
    def _copy(source: Tensor, target: Tensor) -> None:
        target[: len(source)].copy_(pinned(source, target.device), non_blocking=True)
