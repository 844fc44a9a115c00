"""The context in which a layer is built: it supplies the layer's weights and records the state that the layer keeps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from headrace.comm.mesh import Mesh
from headrace.core.errors import LoadError
from headrace.core.stage import WHOLE_MODEL, PipelineStage
from headrace.core.state import (
    MAX_UNCOMMITTED_TOKENS,
    REPLAY_BUFFER_TOKENS,
    Format,
    PerSequence,
    PerToken,
    PerWindow,
    ReplayBuffer,
    StateSpec,
)
from headrace.ops.host_experts import ExpertHost
from headrace.ops.matrix import STRIP, Matrix, Table
from headrace.ops.reference import Ops
from headrace.ops.types import Norm
from headrace.ranks.kv_owners import owners_of_per_head_cache, owners_of_shared_cache
from headrace.weights.checkpoint import WeightSlice
from headrace.weights.weights import Weights

MAX_PART_WIDTH = 512


@dataclass(frozen=True)
class CacheFormats:
    """The number format of each paged KV cache."""

    default: Format
    by_name: Mapping[str, Format] = field(default_factory=dict)  # Overrides the default, by the cache's full name.

    def of(self, name: str) -> Format:
        return self.by_name.get(name, self.default)


@dataclass(frozen=True)
class BuildContext:
    """What a layer's constructor needs: its weights, this rank's place among the ranks, and the caches' formats.

    Names are relative to `weights.prefix`. The full name of a state goes into the identity of disk caches, and states
    are stored in the order of their declaration, so neither may change.
    """

    weights: Weights
    mesh: Mesh
    cache_formats: CacheFormats
    load_mtp: bool  # Whether to build the model's multi-token prediction layer, if it has one.
    load_vision_tower: bool  # Whether to build the model's vision tower, if it has one.
    stage: PipelineStage = WHOLE_MODEL  # A model builds only this stage's layers.
    expert_host: ExpertHost | None = None  # This is set if some layers' routed experts do not fit on the device.
    states: list[StateSpec] = field(default_factory=list)  # Every state declared so far. Child contexts share the list.

    @property
    def ops(self) -> Ops:
        return self.weights.ops

    def child(self, name: str) -> "BuildContext":
        """Returns the context of a submodule, such as `layers.3` or `self_attn`."""
        return replace(self, weights=self.weights.child(name))

    def unquantized(self) -> "BuildContext":
        """Returns a context whose matrices stay in --dtype. Vision towers need it, as docs/design.md measures."""
        return replace(self, weights=replace(self.weights, precision=self.weights.dtype))

    def norm(self, name: str, eps: float) -> Norm:
        return Norm(self.weights.floats(f"{name}.weight"), eps, self.weights.prefix + name)

    def embed_tokens(self, has_mtp_layer: bool = False) -> Table:
        """Loads the embedding table. A pipeline stage that has no use for it gets only its shape."""
        is_lm_head = self.stage.is_last and self.mesh.tensor.size == 1 and self.weights.head_is_table
        is_used = self.stage.is_first or has_mtp_layer or is_lm_head
        return (self.weights if is_used else self.weights.shapes_only()).table("embed_tokens.weight")

    def lm_head(self) -> Matrix:
        """Loads this rank's rows of the output projection, [its share of the vocabulary, hidden].

        Every pipeline stage but the last gets only its shape.
        """
        vocab_size = self.weights.shape("lm_head.weight")[0]
        rows = self.shard(vocab_size, "tokens", unit=STRIP)
        weights = self.weights if self.stage.is_last else self.weights.shapes_only()
        return weights.matrix("head", WeightSlice("lm_head.weight", rows))

    def shard(self, count: int, description: str, unit: int = 1) -> range:
        """Returns which of `count` heads or channels this tensor-parallel rank computes, in multiples of `unit`.

        A layer loads the weights of only those, and combines the ranks' partial outputs with `all_reduce`.
        """
        shards = self.mesh.tensor.shard_ranges(count, unit)
        if not all(shards):
            runs = f", in runs of {unit}" if unit > 1 else ""
            raise LoadError(
                f"--tensor-parallel-size {len(shards)} cannot share out this model's {count} {description}{runs}"
            )
        return shards[self.mesh.tensor.rank]

    @property
    def all_reduce(self) -> Callable[[Tensor], Tensor]:
        """The function that sums a tensor over the tensor-parallel ranks."""
        ops = self.ops
        group = self.mesh.tensor
        if group.size == 1:
            return lambda x: x
        return lambda x: ops.sum_ranks(x, group)

    def per_head_cache(self, name: str, heads: range, head_dim: int, lag: int = 0) -> PerToken:
        """Declares a paged cache of keys or values for this rank's KV heads, [len(heads), head_dim] a token."""
        if self.mesh.layer_split and self.mesh.context.size == 1:
            raise LoadError(
                "--layer-split has nothing to split: each tensor rank already keeps only its own heads' cache in this "
                "model; it needs --context-parallel-size"
            )
        full_name = self.weights.prefix + name
        cache = PerToken(
            full_name,
            parts=len(heads),
            width=head_dim,
            format=self.cache_formats.of(full_name),
            lag=lag,
            first_part=heads.start,
            keepers=owners_of_per_head_cache(self.mesh, self._num_caches_named(name)),
        )
        self.states.append(cache)
        return cache

    def shared_cache(
        self, name: str, width: int, *, num_heads: int, pool_size: int, tokens_per_entry: int, lag: int
    ) -> PerToken:
        """Declares a paged cache whose entries all `num_heads` heads read, such as MLA's latents.

        A tensor-parallel group stores it only once, spread over its ranks. `pool_size` is the number of consecutive
        tokens that the indexer selects together, which limits how finely the cache can be spread.
        """
        full_name = self.weights.prefix + name
        cache = PerToken(
            full_name,
            parts=1,
            width=width,
            format=self.cache_formats.of(full_name),
            tokens_per_entry=tokens_per_entry,
            lag=lag,
            keepers=owners_of_shared_cache(self.mesh, self._num_caches_named(name), num_heads, pool_size),
        )
        self.states.append(cache)
        return cache

    def window(
        self, name: str, parts: range, width: int, *, lookback: int, sections: int = 1, format: Format | None = None
    ) -> PerWindow:
        """Declares a state that keeps the rows of a sequence's last `lookback` tokens, as a short convolution needs.

        A row has `sections` equal sections, such as q, k and v. Of each, this rank keeps the `parts`, which are `width`
        values wide.
        """
        window = PerWindow(
            self.weights.prefix + name,
            parts=sections * len(parts),
            entries=lookback + MAX_UNCOMMITTED_TOKENS,
            width=width,
            format=self.cache_formats.default.for_windows if format is None else format,
            sections=sections,
            first_part=parts.start,
        )
        self.states.append(window)
        return window

    def wide_window(self, name: str, width: int, *, lookback: int) -> PerWindow:
        """Declares a window whose rows every rank keeps whole. They are cut into parts that fit within a block."""
        part_width = math.gcd(width, MAX_PART_WIDTH)
        return self.window(name, range(width // part_width), part_width, lookback=lookback)

    def recurrent_state(self, name: str, heads: range, head_dim: int) -> ReplayBuffer:
        """Declares a delta rule's state for this rank's heads. Returns its replay buffer, which refers to the state."""
        replay_buffer = delta_rule_buffer(self.weights.prefix + name, len(heads), head_dim, heads.start)
        self.states.extend([replay_buffer.state, replay_buffer])
        return replay_buffer

    def _num_caches_named(self, name: str) -> int:
        """Counts the earlier layers with a paged cache of this name, which decides whose turn it is to own one."""
        return sum(1 for spec in self.states if isinstance(spec, PerToken) and spec.kind == name)


def delta_rule_buffer(name: str, num_heads: int, head_dim: int, first_head: int = 0) -> ReplayBuffer:
    """Describes a delta rule's state, a [head_dim, head_dim] matrix a head, and the replay buffer in front of it.

    Both are always float32, because a state that is rounded again at every token drifts.
    """
    state = PerSequence(
        name,
        parts=num_heads * head_dim // STRIP,
        entries=head_dim,
        width=STRIP,
        format=Format.FLOAT32,
        first_part=first_head * head_dim // STRIP,
    )
    return ReplayBuffer(
        f"{name}.ring",
        parts=num_heads,
        entries=REPLAY_BUFFER_TOKENS,
        width=3 * head_dim,
        format=Format.FLOAT32,
        state=state,
    )


def head_channels(heads: range, head_dim: int) -> range:
    """Returns the channels that consecutive heads cover, when each is `head_dim` wide."""
    return range(heads.start * head_dim, heads.stop * head_dim)


def nth_range(index: int, size: int) -> range:
    """Returns the range at `index` among consecutive ranges of this size, such as the channels of one head."""
    return range(index * size, (index + 1) * size)
