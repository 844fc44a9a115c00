"""From a model's name to a runner that keeps within its memory."""

import hashlib
import json
import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.files import read_json
from headrace.core.options import Options
from headrace.core.state import Format, StateLayout
from headrace.layers.kit import CacheFormats, Kit
from headrace.models.base import Model
from headrace.models.registry import Architecture
from headrace.models.sight import Sight
from headrace.ops.backends import open_backend
from headrace.ops.reference import Ops
from headrace.service import formats
from headrace.service.budget import Budget
from headrace.service.progress import progress
from headrace.weights import packed
from headrace.weights.checkpoint import Checkpoint
from headrace.weights.folder import ModelFolder
from headrace.weights.schema import Schema
from headrace.weights.shards import list_tensors
from headrace.weights.stores import Packer, Store, Tally, Watched
from headrace.weights.weights import Weights
from headrace.worker.runner import Runner

log = logging.getLogger(__name__)

# Of the meaning and the bits of cached state. State of another version would break the promise of the same tokens.
STATE_VERSION = 1
KEPT_PICTURE_TOKENS = 16_384  # embeddings, where memory allows

Reader = Callable[[Schema, Store, Ops, Format, Format], Weights]


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    layout: StateLayout
    blocks: int
    max_model_len: int
    weight_bytes: int
    identity: bytes  # of all that decides the bits of its state; the weights count only with a cache_dir
    sight: Sight | None
    picture_tokens: int  # the most of one picture that there is memory for


class Loader:
    """Everything that can be checked is checked before the slow step that would waste it."""

    def __init__(self, model: str | Path, options: Options) -> None:
        self.folder, self.options = ModelFolder.find(model), options
        self.architecture = Architecture.read(self.folder.path)
        self.ops: Ops = open_backend(options)
        # Under `mixed`, a state that calibration never reads is a draft layer's, whose error cannot change a token.
        pages = {"auto": options.dtype, "mixed": "int8"}.get(options.kv_cache_dtype, options.kv_cache_dtype)
        self.formats = CacheFormats(Format[pages.upper()])
        self._drafts = options.speculate in ("auto", "mtp")

    def build(
        self, store: Store | None = None, mesh: Mesh | None = None, reader: Reader = Weights
    ) -> tuple[Model, StateLayout]:
        return self._build(store or self.source(), self.ops, self.formats, self._drafts, True, mesh, reader)

    def load(self, runtime_bytes: int = 0) -> Loaded:
        """`runtime_bytes` is memory that the process already holds and that counts against the budget."""
        budget = Budget(self.options, self.ops.device, self.architecture.config.max_position_embeddings, runtime_bytes)
        # Before any download, the least that it could need: a checkpoint may lack its draft layer and its tower.
        _, layout = self._build(least := Tally(None), self.ops, self.formats, drafts=False, pictures=False)
        budget.divide(least.bytes, 0, layout)
        model, layout = self.build(exact := Tally(self.source()))
        budget.divide(exact.bytes, 0, layout)
        if self.options.speculate == "mtp" and not model.draft:
            raise LoadError("--speculate mtp needs a draft layer, and this checkpoint has none")
        sight = self.architecture.sight(self.folder.path) if model.tower else None
        if self.options.kv_cache_dtype == "mixed":
            self.choose_formats()
        with progress("Loading", exact.bytes) as advance:
            model, layout = self.build(store := Watched(self.source(), advance, hashed=bool(self.options.cache_dir)))
        # Staging the model is the one way to learn its scratch, and a pool of one block is enough for that.
        scratch_bytes = Runner(model, self.ops, layout, 1, 1).scratch_bytes
        room, picture_bytes = _picture_room(model, sight, budget.for_pictures(exact.bytes, scratch_bytes, layout))
        scratch_bytes += picture_bytes
        blocks, max_model_len = budget.divide(exact.bytes, scratch_bytes, layout)
        log.info("%s; %s", self.ops.describe(), budget.describe(exact.bytes, scratch_bytes, layout))
        if sight and room < sight.most_tokens:
            log.warning("There is memory for pictures of %d tokens, and the model takes %d", room, sight.most_tokens)
        runner = Runner(model, self.ops, layout, blocks, max_model_len, room)
        return Loaded(runner, layout, blocks, max_model_len, exact.bytes, self._identity(store, layout), sight, room)

    def choose_formats(self) -> None:
        def build(ops: Ops) -> tuple[Model, StateLayout]:
            return self._build(self.source(), ops, CacheFormats(Format.BFLOAT16), drafts=False, pictures=False)

        place = self._asset("formats")
        chosen = formats.mixed_formats(
            place.with_name(f"{place.name}.json"), lambda: formats.measure(build, self.ops, self.folder.path)
        )
        self.formats = CacheFormats(Format.INT8, chosen)

    def store_packed(self, out: Path | None) -> Path:
        """Writes a packed copy: at `out`, or else where `load` will find it."""
        if packed.is_packed(self.folder.path):
            raise LoadError(f"{self.folder.path} is already a packed copy")
        out = out.expanduser().resolve() if out else self._asset("packed")
        self._build(tally := Tally(Packer(self.checkpoint, self.ops.allocate)), self.ops, self.formats, drafts=True)
        manifest = packed.Manifest(quantization=self.options.quantization, dtype=self.options.dtype)
        with (
            progress("Packing", tally.bytes) as advance,
            packed.write_copy(self.folder.path, self.checkpoint, manifest, out, tally.bytes) as writer,
        ):
            self._build(Watched(writer, advance), self.ops, self.formats, drafts=True)
        return out

    def _build(
        self, store: Store, ops: Ops, formats: CacheFormats, drafts: bool, pictures: bool = True,
        mesh: Mesh | None = None, reader: Reader = Weights,
    ) -> tuple[Model, StateLayout]:  # fmt: skip
        dtype = Format[self.options.dtype.upper()]
        precision = Format.INT8 if self.options.quantization == "w8a8" else dtype
        kit = Kit(
            reader(self.architecture.schema, store, ops, precision, dtype), mesh or Mesh(), formats, drafts, pictures
        )
        return self.architecture.build(kit), StateLayout(kit.states)

    def source(self) -> Store:
        return self._packed_copy or Packer(self.checkpoint, self.ops.allocate)

    def _asset(self, kind: str) -> Path:
        return self.folder.asset(kind, f"{self.options.quantization} {self.options.dtype}")

    def _identity(self, store: Watched, layout: StateLayout) -> bytes:
        """Disk caches are filed under this, so a change to how it is made orphans those that users have."""
        options, weights = self.options, store.digest.hexdigest() if store.digest else ""
        fields = read_json(self.folder.path / "config.json")
        states = [(spec.name, spec.parts, spec.entries, spec.width, spec.format.name) for spec in layout.specs]
        facts = [STATE_VERSION, weights, fields, options.quantization, options.dtype, self.ops.arithmetic, states]
        return hashlib.blake2b(json.dumps(facts, sort_keys=True).encode(), digest_size=32).digest()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(list_tensors(self.folder.shards()), self.architecture.schema, self.architecture.fp8_block)

    @cached_property
    def _packed_copy(self) -> packed.PackedCopy | None:
        if packed.is_packed(self.folder.path):
            copy = packed.PackedCopy(self.folder.path)
            made = copy.manifest.quantization, copy.manifest.dtype
            if made != (self.options.quantization, self.options.dtype):
                raise LoadError(f"{self.folder.path} was packed with --quantization {made[0]} --dtype {made[1]}")
            return copy
        if packed.is_packed(place := self._asset("packed")):
            try:
                copy = packed.PackedCopy(place)
                log.info("Using the packed copy in %s", place)
                return copy
            except LoadError as error:
                log.warning("Loading the checkpoint itself: %s", error)
        return None


def _picture_room(model: Model, sight: Sight | None, allowance: int) -> tuple[int, int]:
    """How many tokens' embeddings to keep, and the bytes of those and of encoding the largest picture among them."""
    if not (sight and (tower := model.tower)):
        return 0, 0

    def size(tokens: int) -> int:
        row_bytes = 4 * model.head.shape.columns
        return tokens * row_bytes + min(tokens, sight.most_tokens) * (tower.bytes_a_token + row_bytes)

    tokens = bisect_right(range(1, max(KEPT_PICTURE_TOKENS, sight.most_tokens) + 1), allowance, key=size)
    return tokens, size(tokens)
