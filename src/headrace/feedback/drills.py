"""Faults to practise on. Each is one that a real port or server shipped, planted from outside the serving code."""

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.comm.follower import RankWorker
from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.core.errors import LoadError
from headrace.core.state import PerToken, PerWindow, ReplayBuffer
from headrace.feedback.patching import replaced
from headrace.layers.build_context import BuildContext
from headrace.models.glm5_next.model import GlmModel
from headrace.ops.batch import Batch, StatePool
from headrace.ops.matrix import STRIP
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import read_slot, write_slot
from headrace.ops.types import Norm, Selection
from headrace.ranks import context_parallel
from headrace.service.loading import Loader
from headrace.weights.weights import Weights

Patch = contextlib.AbstractContextManager[Any]
Original = Callable[..., Any]


@dataclass(frozen=True)
class Drill:
    patches: Callable[[], Sequence[Patch]]
    command: str  # that should find it
    place: str  # which its first finding should name
    options: dict[str, int]  # that it needs


DRILLS: dict[str, Drill] = {}


@contextlib.contextmanager
def plant(name: str) -> Iterator[None]:
    """In this whole process and the ranks that it starts, for models that are built meanwhile."""
    if name not in DRILLS:
        raise LoadError(f"there is no drill {name!r}; there are {', '.join(DRILLS)}")

    def start_ranks(original: Original, rank_executor: MultiprocExecutor, *values: Any) -> None:
        original(rank_executor, *values)
        rank_executor.call_followers(_plant_in_a_rank, name)

    with contextlib.ExitStack() as stack:
        for patch in (*DRILLS[name].patches(), _around(MultiprocExecutor, "__init__", start_ranks)):
            stack.enter_context(patch)
        yield


def plant_for_good(name: str) -> object:
    """For as long as the result is kept."""
    planted = plant(name)
    planted.__enter__()
    return planted


def _plant_in_a_rank(rank_worker: RankWorker, name: str) -> None:
    vars(rank_worker)["drill"] = plant_for_good(name)


def _drill(command: str, place: str, **options: int) -> Callable[[Callable[[], Sequence[Patch]]], None]:
    def register(patches: Callable[[], Sequence[Patch]]) -> None:
        DRILLS[patches.__name__.strip("_").replace("_", "-")] = Drill(patches, command, place, options)

    return register


def _around(owner: type, name: str, faulty: Callable[..., Any]) -> Patch:
    """`faulty` takes the real method first."""
    original = getattr(owner, name)
    return replaced(owner, name, lambda *values, **named: faulty(original, *values, **named))


def _unrecorded(op: str, faulty: Callable[..., Any]) -> list[Patch]:
    """A fault that is written in torch cannot be part of a recorded program, so the ops then run one by one."""

    def unless_listing(original: Original, ops: NativeOps, *values: Any) -> Any:
        return original(ops, *values) if ops.is_recording else faulty(original, ops, *values)

    return [_around(NativeOps, op, unless_listing), replaced(NativeOps, "stage", Ops.stage)]


def _as_tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)


@_drill("check", "merge_state", context_parallel_size=2)
def _tf32_merge() -> list[Patch]:
    """The product that chains the ranks' pieces of a prompt takes its inputs as TF32."""
    merge = context_parallel.merge_state
    return [
        replaced(
            context_parallel, "merge_state", lambda state, kept, added: merge(_as_tf32(state), _as_tf32(kept), added)
        )
    ]


@_drill("trace", "rank 1", tensor_parallel_size=2)
def _slow_rank() -> list[Patch]:
    """One rank's device is throttled, so that its products take several times as long."""

    def build(original: Original, loader: Loader, folder: Any, options: Any, rank: int = 0) -> None:
        original(loader, folder, options, rank)
        linear = loader.ops.linear

        def slow(x: Tensor, matrix: Any) -> Tensor:
            return [linear(x, matrix) for _ in range(5 if rank == 1 else 1)][-1]

        vars(loader.ops)["linear"] = slow

    return [_around(Loader, "__init__", build)]


@_drill("check", "delta_rule")
def _low_precision_merge() -> list[Patch]:
    """Where one span's state meets the next span, it passes through TF32's 10 bits."""

    def delta_rule(original: Original, ops: Ops, *values: Any) -> Any:
        ring: ReplayBuffer = values[-2]
        for span in (batch := values[-1]).spans:
            if span.start and len(span.tokens) > 1:
                write_slot(batch.pool, ring.state, span.slot, _as_tf32(read_slot(batch.pool, ring.state, span.slot)))
        return original(ops, *values)

    return _unrecorded("delta_rule", delta_rule)


@_drill("trace", "sample")
def _held_gil() -> list[Patch]:
    """A native call waits for its device without letting go of the GIL, while a thread has transfers to start."""

    def sample(original: Original, *values: Any) -> Any:
        ctypes.PyDLL(None).usleep(30_000)
        return original(*values)

    return [_around(NativeOps, "sample", sample), _transfers()]


@_drill("trace", "experts", prefill=1, decode=1)
def _gil_beside_transfer() -> list[Patch]:
    """The experts' dispatch waits for its device with the GIL held, so the pages that are ready cannot leave."""

    def experts(original: Original, ops: Ops, x: Tensor, *values: Any) -> Any:
        ctypes.PyDLL(None).usleep(500 * len(x))
        return original(ops, x, *values)

    return _unrecorded("experts", experts)


@contextlib.contextmanager
def _transfers() -> Iterator[None]:
    def transfer() -> None:
        source, target = torch.zeros(2, 4096)
        while not stopped.wait(0.002):
            target.copy_(source)

    stopped, thread = threading.Event(), threading.Thread(target=transfer, name="transfer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@_drill("trace", "gated_norm")
def _repeated_normalisation() -> list[Patch]:
    """Each tile of 16 output columns normalises and gates the whole row again."""

    def gated_norm(original: Original, ops: Ops, x: Tensor, *values: Any) -> Any:
        for _ in range(x.shape[1] // STRIP):
            out = original(ops, x, *values)
        return out

    return [_around(NativeOps, "gated_norm", gated_norm)]


@_drill("check", "experts")
def _missing_clamp() -> list[Patch]:
    """One back end's experts leave out the clamp."""
    return [_around(NativeOps, "experts", lambda original, *values: original(*values[:-1], math.inf))]


@_drill("check", "o_norm")
def _swapped_epsilons() -> list[Patch]:
    """The model gives its RMS norms the layer norm's epsilon and the other way round, on every back end."""
    swap = {1e-5: 1e-6, 1e-6: 1e-5}
    return [_around(BuildContext, "norm", lambda original, kit, name, eps: original(kit, name, swap.get(eps, eps)))]


@_drill("check", "hc_attn")
def _bfloat16_gates() -> list[Patch]:
    """The float32 parameters of mHC and of the routers are loaded through BF16."""

    def floats(original: Original, weights: Weights, name: str) -> Any:
        values = original(weights, name)
        return values.bfloat16().float() if name.startswith("hc_") or "e_score" in name else values

    return [_around(Weights, "floats", floats)]


@_drill("check", "pool_keys")
def _stale_drafts() -> list[Patch]:
    """A rejected draft stays in the indexer's unfinished pool, in place of the token that follows."""
    reached: dict[tuple[str, tuple[int, ...]], int] = {}

    def pool_keys(original: Original, ops: Ops, x: Tensor, *values: Any) -> Any:
        window: PerWindow = values[-3]
        batch: Batch = values[-1]
        x = x.clone()
        for span, rows in batch:
            if 0 < reached.get((window.name, span.slot), 0) - span.start < window.entries and span.start:
                x[rows.start] = read_slot(batch.pool, window, span.slot)[span.start % window.entries]
            reached[window.name, span.slot] = span.end
        return original(ops, x, *values)

    return _unrecorded("pool_keys", pool_keys)


@_drill("check", "indexer.pooled")
def _restore_without_indexer() -> list[Patch]:
    """A page that is copied into the cache or out of it loses its indexer keys."""

    def copy_blocks(original: Original, ops: Ops, pool: StatePool, source: Sequence[int], target: Any) -> None:
        original(ops, pool, source, target)
        for spec in pool.layout.offsets:
            if len(target) == 1 and spec.name.endswith("pooled"):
                pool.pages(spec)[list(target)] = 0

    return [_around(NativeOps, "copy_blocks", copy_blocks)]


@_drill("check", "attention")
def _dropped_tail() -> list[Patch]:
    """Attention supposes that a sparse row has exactly the budget of tokens, and so misses its unfinished pool."""

    def attention(original: Original, ops: Ops, q: Tensor, *values: Any) -> Any:
        *settings, selection, batch = values
        out = original(ops, q, *values)
        for span, rows in batch if selection else ():
            for row, end in enumerate(range(span.start + 1, span.end + 1), rows.start):
                size, budget = selection.pool_size, selection.pools.shape[1]
                if end // size > budget and end % size and not settings[0].lag:
                    short = replace(span, start=end - end % size - 1, tokens=(0,))
                    own = Selection(selection.pools[row : row + 1], size), replace(batch, rows=1, spans=[short])
                    out[row] = Ops.attention(ops, q[row : row + 1], settings[0], settings[1], settings[2], *own)
        return out

    return _unrecorded("attention", attention)


@_drill("check", "attention")
def _rotary_part() -> list[Patch]:
    """Attention supposes that a quarter as much again of each key is rotary, and scales its scores for that."""

    def attention(original: Original, ops: Ops, q: Tensor, keys: PerToken, values: PerToken, *rest: Any) -> Any:
        return original(ops, q, keys, values, rest[0] / 1.25**0.5, *rest[1:])

    return [_around(NativeOps, "attention", attention)]


@_drill("check", "mlp.experts")
def _skipped_weights() -> list[Patch]:
    """No name matches the routed experts, so they stay zero while everything else looks healthy."""

    def experts(original: Original, weights: Weights, parts: Sequence[Any]) -> Any:
        with replaced(NativeOps, "pack_rows", lambda *_: None):
            return original(weights, parts)

    return [_around(Weights, "experts", experts)]


@_drill("check", "previous_rows")
def _draft_before_norm() -> list[Patch]:
    """The draft layer gets the trunk's output without the final norm's weights. Only its acceptance suffers."""

    def build(original: Original, model: GlmModel, *values: Any) -> None:
        original(model, *values)
        if draft := model.draft:
            follow, undo = draft.update_caches, Norm(1 / model.norm.weight, model.norm.eps)
            vars(draft)["follow"] = lambda hidden, batch: follow(model.ops.rms_norm(hidden, undo), batch)

    return [_around(GlmModel, "__init__", build)]


@_drill("check", "select_pools")
def _whole_score_matrix() -> list[Patch]:
    """The indexer makes room for every row's score of every pool at once."""

    def select_pools(original: Original, ops: Ops, q: Tensor, weights: Tensor, pooled: PerToken, *rest: Any) -> Any:
        torch.empty(len(q), weights.shape[1], max(span.end for span in rest[-1].spans) // pooled.tokens_per_entry)
        return original(ops, q, weights, pooled, *rest)

    return _unrecorded("select_pools", select_pools)
