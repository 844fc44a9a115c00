"""The weight loader that layers use. It turns slices of a checkpoint's tensors into packed matrices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.core.errors import LoadError
from headrace.core.state import Format
from headrace.ops.gguf_matrix import GgufType, block_size
from headrace.ops.matrix import STRIP, Matrix, MatrixShape, Table
from headrace.ops.reference import Ops
from headrace.weights.checkpoint import Checkpoint, ResolvedSlice, WeightSlice, row_chunks
from headrace.weights.disk_rows import DiskRows
from headrace.weights.gguf.experts import ConvertedExperts, GgufExperts
from headrace.weights.gguf.layout import GgufFill, lay_out
from headrace.weights.gguf.tensor import StoredSlice
from headrace.weights.schema import Schema
from headrace.weights.stores import CountingStore, ExpertShapes, MatrixFill, TensorFill, WeightStore

ExpertSlices = tuple[WeightSlice, WeightSlice, WeightSlice]  # One expert's gate, up and down projections.


@dataclass(frozen=True)
class Weights:
    """Loads the weights of one module, whose tensors' names begin with `prefix`.

    A matrix's `label` becomes part of its key in a packed copy, so changing one would break the copies that users have.
    """

    schema: Schema
    store: WeightStore
    ops: Ops
    precision: Format  # The format of quantised matrices. With INT4, those that do not allow it are stored in INT8.
    dtype: Format  # The format of weights that are not quantised.
    prefix: str = ""
    # A GGUF file's embedding table, by its name in the file. A tied LM head is the same matrix. Children share this.
    gguf_tables: dict[str, Matrix] = field(default_factory=dict)

    @property
    def module_name(self) -> str:
        return self.prefix.removesuffix(".")

    def child(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def shapes_only(self) -> "Weights":
        """Returns a loader whose weights have their shapes, and are neither read nor counted."""
        return replace(self, store=CountingStore(self.store), gguf_tables={})

    @property
    def head_is_table(self) -> bool:
        """Whether the LM head is the very matrix that `table` loads, as it is in a GGUF file with tied weights."""
        return self._keeps_stored_values and bool(self.schema.tied)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.schema.tensors[self.prefix + name].shape

    def has_tensor(self, name: str) -> bool:
        """Returns whether the checkpoint has an optional tensor. It must be one that `floats` would load."""
        full_name = self.prefix + name
        return full_name in self.schema.tensors and self.store.has_tensor(full_name)

    def floats(self, name: str) -> Tensor:
        """Loads a small tensor, such as a bias or a norm's weight, in float32."""
        return self._plain_tensor(name, torch.float32, self.ops.device)

    def integers(self, name: str) -> NDArray[np.int64]:
        """Loads a small tensor of 64-bit integers, for the host's use."""
        return self._plain_tensor(name, torch.int64, torch.device("cpu")).numpy()

    def disk_rows(self, label: str, names: Sequence[str]) -> DiskRows | None:
        """Opens an embedding table that stays on disk, and has the rows of these tensors one after another.

        It returns None for a model that will never be run.
        """
        shards = [self.store.stored_rows(self.prefix + name, *self.shape(name)) for name in names]
        found = [shard for shard in shards if shard]
        return DiskRows(self.prefix + label, found) if found else None

    def block_size(self, name: str) -> int:
        """Returns how many of a matrix's columns share a quantisation block, and so cannot be divided among ranks."""
        stored = self._locate(self.resolve(name))
        return block_size(stored.tensor.type) if stored else 1

    def table(self, name: str) -> Table:
        """Loads an embedding table. It is in BF16, unless `dtype` is float32 and BF16 would lose bits.

        A GGUF file's table keeps its type.
        """
        key = self.prefix + name
        stored = self._locate(self.resolve(name))
        fill = lay_out(key, [[stored]], gated=False) if stored else None
        if stored and fill:
            table = self._load(key, fill)
            self.gguf_tables[stored.tensor.name] = table
            return table
        needs_float32 = self.dtype is Format.FLOAT32 and not self.store.fits_bfloat16(key, [key])
        return self._plain_tensor(name, torch.float32 if needs_float32 else torch.bfloat16, self.ops.device)

    def matrix(self, label: str, *slices: str | WeightSlice, **options: bool) -> Matrix:
        """Loads one matrix that has the slices' rows one after another. It takes the options of `grouped`."""
        return self.grouped(label, [slices], **options)

    def grouped(
        self,
        label: str,
        groups: Sequence[Sequence[str | WeightSlice]],
        *,
        float32: bool = False,
        gated: bool = False,
        allow_int4: bool = False,
    ) -> Matrix:
        """Loads several matrices of one shape, such as one for each head, that one op multiplies by together.

        With `float32`, products are computed in float32 whatever the options. With `gated`, the rows are a gate
        projection and then an up projection. With `allow_int4`, --quantization w4a8 stores the weights in 4 bits.
        """
        key = self.prefix + label
        tied_table = self._tied_table(groups)
        if tied_table:
            return replace(tied_table, name=key)
        return self._load(key, self._matrix_fill(key, groups, float32=float32, gated=gated, allow_int4=allow_int4))

    def experts(self, experts: Sequence[ExpertSlices], num_shared: int) -> tuple[Matrix, Matrix]:
        """Takes each expert's gate, up and down projections, and returns the grouped matrices `gate_up` and `down`.

        The last `num_shared` are shared experts, which stay in memory even if the others are streamed from disk.
        """
        key = self.module_name
        shapes, fills = self._lay_out_experts(key, experts, num_shared)
        stream = self.store.expert_stream(key, shapes)
        if stream:
            shapes = shapes.as_streamed
        gate_up_blob, down_blob = (None, None) if stream else self.store.experts(key, *fills)
        gate_up_matrix = self._matrix_on_device(f"{key}.gate_up", shapes.gate_up, gate_up_blob)
        down_matrix = self._matrix_on_device(f"{key}.down", shapes.down, down_blob)
        return replace(gate_up_matrix, stream=stream), replace(down_matrix, stream=stream)

    def resolve(self, weight_slice: str | WeightSlice) -> ResolvedSlice:
        """A plain name stands for the whole tensor."""
        if isinstance(weight_slice, str):
            weight_slice = WeightSlice(weight_slice)
        full_name = self.prefix + weight_slice.name
        spec = self.schema.tensors[full_name]
        return ResolvedSlice(
            full_name,
            rows=range(spec.shape[0]) if weight_slice.rows is None else weight_slice.rows,
            columns=range(spec.columns) if weight_slice.columns is None else weight_slice.columns,
            transposed=weight_slice.transposed,
        )

    def _lay_out_experts(
        self, key: str, experts: Sequence[ExpertSlices], num_shared: int
    ) -> tuple[ExpertShapes, tuple[MatrixFill, MatrixFill]]:
        if self._keeps_stored_values:
            num_routed = len(experts) - num_shared
            gate_up, down = self._expert_fills(key, [experts[0], *experts[num_routed - 1 :]])
            if isinstance(gate_up, GgufFill) and isinstance(down, GgufFill):
                stored = GgufExperts.from_sample(gate_up, down, num_routed)
                return stored, stored.fills
        gate_up, down = self._expert_fills(key, experts)
        shapes_type = ConvertedExperts if self.store.gguf else ExpertShapes
        return shapes_type(gate_up.shape, down.shape, num_shared), (gate_up, down)

    def _expert_fills(self, key: str, experts: Sequence[ExpertSlices]) -> tuple[MatrixFill, MatrixFill]:
        gate_up_groups = [(gate, up) for gate, up, _ in experts]
        down_groups = [(down,) for _, _, down in experts]
        return (
            self._matrix_fill(f"{key}.gate_up", gate_up_groups, gated=True, allow_int4=True, experts=True),
            self._matrix_fill(f"{key}.down", down_groups, allow_int4=True, experts=True),
        )

    def _matrix_fill(
        self,
        key: str,
        groups: Sequence[Sequence[str | WeightSlice]],
        *,
        float32: bool = False,
        gated: bool = False,
        allow_int4: bool = False,
        experts: bool = False,
    ) -> MatrixFill:
        resolved = [[self.resolve(weight_slice) for weight_slice in group] for group in groups]
        _check_widths(key, resolved[0], gated)
        if float32:
            return self._packing_fill(key, resolved, Format.FLOAT32, gated)
        if not self._keeps_stored_values:
            return self._packing_fill(key, resolved, self.precision, gated, allow_int4)

        located = [[self._locate(weight_slice) for weight_slice in group] for group in resolved]
        types = {stored.tensor.type if stored else None for group in located for stored in group}
        # Packing loses nothing of BF16 or F32, and has the faster kernels. Experts are never packed, because they must
        # give the same bits as when they are streamed from the file.
        if types == {GgufType.BF16} and not experts:
            return self._packing_fill(key, resolved, self.dtype, gated)
        fill: GgufFill | None = None
        if None not in types and (experts or types != {GgufType.F32}):
            fill = lay_out(key, [[stored for stored in group if stored] for group in located], gated)
        return fill or self._packing_fill(key, resolved, Format.FLOAT32, gated)

    @property
    def _keeps_stored_values(self) -> bool:
        """With --quantization none, and in a vision tower, a GGUF file's weights are converted to `dtype`."""
        return self.store.gguf is not None and self.precision in (Format.INT8, Format.INT4)

    def _locate(self, weight_slice: ResolvedSlice) -> StoredSlice | None:
        checkpoint = self.store.gguf
        return checkpoint.locate(weight_slice) if checkpoint and self._keeps_stored_values else None

    def _tied_table(self, groups: Sequence[Sequence[str | WeightSlice]]) -> Matrix | None:
        """Returns the GGUF file's embedding table, if these slices are the whole of it."""
        if not self.gguf_tables or len(groups) != 1 or len(groups[0]) != 1:
            return None
        stored = self._locate(self.resolve(groups[0][0]))
        if stored is None or len(stored.rows) != stored.tensor.rows:
            return None
        return self.gguf_tables.get(stored.tensor.name)

    def _packing_fill(
        self, key: str, resolved: list[list[ResolvedSlice]], precision: Format, gated: bool, allow_int4: bool = False
    ) -> MatrixFill:
        storage = precision
        if precision is Format.INT4:
            precision = Format.INT8  # 4-bit weights are expanded to INT8 for the product.
            storage = Format.INT4 if allow_int4 else Format.INT8
        elif precision is Format.FLOAT32:
            names = [weight_slice.name for group in resolved for weight_slice in group]
            if self.store.fits_bfloat16(key, names):
                storage = Format.BFLOAT16

        rows = sum(weight_slice.shape[0] for weight_slice in resolved[0])
        columns = resolved[0][0].shape[1]
        shape = MatrixShape(len(resolved), rows, columns, storage, precision, gated)

        def write(blob: Tensor, checkpoint: Checkpoint) -> None:
            matrix = Matrix.from_buffer(blob, shape)
            for group_index, group in enumerate(resolved):
                row = 0
                for weight_slice in group:
                    for values in weight_slice.read(checkpoint, self.schema.tensors[weight_slice.name].columns):
                        channels = shape.channel_indices(range(row, row + len(values)))
                        self.ops.pack_rows(matrix, group_index, channels, values)
                        row += len(values)

        return MatrixFill(shape, write)

    def _load(self, key: str, fill: MatrixFill) -> Matrix:
        return self._matrix_on_device(key, fill.shape, self.store.blob(key, fill.shape.bytes, fill))

    def _matrix_on_device(self, key: str, shape: MatrixShape, blob: Tensor | None) -> Matrix:
        """Without a blob, it returns a matrix that has a shape and no data."""
        if blob is None:
            return Matrix(shape, torch.empty(0), None, None, key)
        return replace(self.ops.place(Matrix.from_buffer(blob, shape)), name=key)

    def _plain_tensor(self, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        key = self.prefix + name
        shape = self.shape(name)

        def read(checkpoint: Checkpoint) -> Iterator[Tensor]:
            for rows in row_chunks(range(shape[0]), math.prod(shape[1:])):
                yield checkpoint.read(key, rows)

        blob = self.store.blob(key, math.prod(shape) * dtype.itemsize, TensorFill(dtype, read))
        if blob is None:
            return torch.zeros((), dtype=dtype).expand(shape)  # This has the shape, and takes no memory.
        return blob.view(dtype).view(shape).to(device)


def _check_widths(key: str, group: list[ResolvedSlice], gated: bool) -> None:
    rows = sum(weight_slice.shape[0] for weight_slice in group)
    columns = group[0].shape[1]
    remainder = columns % STRIP
    if gated and not remainder:
        remainder = rows // 2 % STRIP
    if remainder:
        raise LoadError(
            f"{key} is {rows} x {columns}: a width leaves {remainder} over, and must be a multiple of {STRIP}"
        )
