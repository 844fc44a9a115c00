"""Faults that `--drill NAME` plants, for practising with the instruments and for testing them.

Each is a bug that a real port or server has shipped. They are monkey-patched in, so the serving code has no trace of
them, and this module is imported only when a drill is asked for.
"""

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.comm.multiproc_executor import MultiprocExecutor
from headrace.comm.worker_main import WorkerContext
from headrace.core.errors import LoadError
from headrace.core.state import PerToken, PerWindow, ReplayBuffer
from headrace.feedback.patching import replaced
from headrace.layers.build_context import BuildContext
from headrace.models.glm5_next.model import GlmModel
from headrace.ops.batch import Batch, StatePool
from headrace.ops.matrix import STRIP, Matrix
from headrace.ops.native.ops import NativeOps
from headrace.ops.reference import Ops
from headrace.ops.reference.state_access import read_slot, write_slot
from headrace.ops.types import Decay, Norm, Selection
from headrace.ranks import context_parallel
from headrace.service.loading import Loader
from headrace.service.stage_group import StageGroup
from headrace.service.starting import ModelStarter
from headrace.weights.gguf.layout import SliceCopy
from headrace.weights.weights import Weights

Patch = contextlib.AbstractContextManager[Any]  # The fault is in place for as long as this is entered.
PatchFactory = Callable[[], Sequence[Patch]]
Original = Callable[..., Any]  # The real method that a faulty one wraps.


@dataclass(frozen=True)
class Drill:
    make_patches: PatchFactory
    command: str  # The command that should find the fault.
    place: str  # Text that should appear in the place of that command's first finding.
    options: dict[str, int]  # The flags without which the fault does not show.


DRILLS: dict[str, Drill] = {}
# The drills that last for the life of this process. A patch would be undone if it were garbage-collected.
_permanent = contextlib.ExitStack()


@contextlib.contextmanager
def plant(name: str) -> Iterator[None]:
    """Plants a fault in this process, and in any ranks and stages that it starts, for models built in the block."""
    if name not in DRILLS:
        raise LoadError(f"there is no drill {name!r}; there are {', '.join(DRILLS)}")

    def start_ranks(original: Original, executor: MultiprocExecutor, *args: Any, **kwargs: Any) -> None:
        original(executor, *args, **kwargs)
        executor.call_followers(_plant_in_worker, name)

    def launch_stage(original: Original, group: StageGroup, index: int) -> Any:
        process = original(group, index)
        process.worker.call(_plant_in_worker, name).result()
        return process

    with contextlib.ExitStack() as stack:
        for patch in DRILLS[name].make_patches():
            stack.enter_context(patch)
        stack.enter_context(_wrap_method(MultiprocExecutor, "__init__", start_ranks))
        stack.enter_context(_wrap_method(StageGroup, "_launch", launch_stage))
        yield


def plant_for_good(name: str) -> None:
    """Plants a fault for the rest of this process's life."""
    _permanent.enter_context(plant(name))


def _plant_in_worker(worker: WorkerContext, name: str) -> None:
    plant_for_good(name)


def _drill(name: str, command: str, place: str, **options: int) -> Callable[[PatchFactory], None]:
    """Registers the decorated function, which returns a fault's patches, as a drill."""

    def register(make_patches: PatchFactory) -> None:
        DRILLS[name] = Drill(make_patches, command, place, options)

    return register


def _wrap_method(owner: type, name: str, faulty: Callable[..., Any]) -> Patch:
    """Replaces a method with `faulty`, which gets the real method before the method's own arguments."""
    original = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kwargs: faulty(original, *args, **kwargs))


def _wrap_op_eagerly(op: str, faulty: Callable[..., Any]) -> list[Patch]:
    """Wraps a native op in a fault that is written in PyTorch.

    Such a fault cannot be part of a recorded program, so this also makes forward passes run op by op.
    """

    def unless_recording(original: Original, ops: NativeOps, *args: Any) -> Any:
        if ops.is_recording:  # An instrument is only listing the calls, so the tensors hold no values.
            return original(ops, *args)
        return faulty(original, ops, *args)

    return [_wrap_method(NativeOps, op, unless_recording), replaced(NativeOps, "stage", Ops.stage)]


def _round_to_tf32(x: Tensor) -> Tensor:
    """Rounds float32 values to TF32's 10 bits of mantissa."""
    return ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


@_drill("tf32-merge", "check", place="merge_state", context_parallel_size=2)
def _tf32_merge() -> list[Patch]:
    """The matrix product that merges the context-parallel ranks' recurrent states rounds its inputs to TF32."""
    original = context_parallel.merge_state

    def merge_state(state: Tensor, kept: Tensor, added: Tensor) -> Tensor:
        return original(_round_to_tf32(state), _round_to_tf32(kept), added)

    return [replaced(context_parallel, "merge_state", merge_state)]


@_drill("slow-rank", "trace", place="rank 1", tensor_parallel_size=2)
def _slow_rank() -> list[Patch]:
    """Rank 1's device is throttled, so that its matrix products take five times as long."""

    def init(original: Original, loader: Loader, folder: Any, options: Any, rank: int = 0, **kwargs: Any) -> None:
        original(loader, folder, options, rank, **kwargs)
        if rank == 1:
            _repeat_products(loader.ops, 5)

    return [_wrap_method(Loader, "__init__", init)]


@_drill("slow-stage", "trace", place="stage 1", pipeline_parallel_size=2)
def _slow_stage() -> list[Patch]:
    """Stage 1's machine is throttled once the layers are divided, so that its products take ten times as long."""

    def init(original: Original, starter: ModelStarter, loader: Loader, *args: Any) -> None:
        if loader.stage.index == 1:
            _repeat_products(loader.ops, 10)
        original(starter, loader, *args)

    return [_wrap_method(ModelStarter, "__init__", init)]


def _repeat_products(ops: Ops, repeats: int) -> None:
    linear = ops.linear

    def slow_linear(x: Tensor, matrix: Matrix) -> Tensor:
        for _ in range(repeats):
            out = linear(x, matrix)
        return out

    vars(ops)["linear"] = slow_linear


@_drill("low-precision-merge", "check", place="delta_rule")
def _low_precision_merge() -> list[Patch]:
    """The recurrent state is rounded to TF32 between one chunk of a prompt and the next."""

    def delta_rule(
        original: Original,
        ops: Ops,
        qkv: Tensor,
        forget: Tensor,
        beta: Tensor,
        decay: Decay,
        ring: ReplayBuffer,
        batch: Batch,
    ) -> Any:
        for span in batch.spans:
            if span.start > 0 and len(span.tokens) > 1:
                state = read_slot(batch.pool, ring.state, span.slot)
                write_slot(batch.pool, ring.state, span.slot, _round_to_tf32(state))
        return original(ops, qkv, forget, beta, decay, ring, batch)

    return _wrap_op_eagerly("delta_rule", delta_rule)


@_drill("held-gil", "trace", place="sample")
def _held_gil() -> list[Patch]:
    """The sampler waits for its device without releasing the GIL, while another thread has transfers to start."""

    def sample(original: Original, *args: Any) -> Any:
        ctypes.PyDLL(None).usleep(30_000)  # Unlike CDLL, PyDLL keeps the GIL during a call.
        return original(*args)

    return [_wrap_method(NativeOps, "sample", sample), _transfer_thread()]


@_drill("gil-beside-transfer", "trace", place="experts", prefill=1, decode=1)
def _gil_beside_transfer() -> list[Patch]:
    """The experts' kernel waits for its device with the GIL held, so finished KV pages cannot be sent meanwhile."""

    def experts(original: Original, ops: Ops, x: Tensor, *args: Any) -> Any:
        ctypes.PyDLL(None).usleep(500 * len(x))
        return original(ops, x, *args)

    return _wrap_op_eagerly("experts", experts)


@contextlib.contextmanager
def _transfer_thread() -> Iterator[None]:
    """Runs a thread that makes a small copy every 2 ms. It stands in for a KV transfer that needs the GIL."""
    stopped = threading.Event()

    def transfer() -> None:
        source, target = torch.zeros(2, 4096)
        while not stopped.wait(0.002):
            target.copy_(source)

    thread = threading.Thread(target=transfer, name="transfer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


@_drill("repeated-normalisation", "trace", place="gated_norm")
def _repeated_normalization() -> list[Patch]:
    """The gated norm of the whole row is computed again for each tile of 16 output columns."""

    def gated_norm(original: Original, ops: Ops, x: Tensor, *args: Any) -> Any:
        for _ in range(x.shape[1] // STRIP):
            out = original(ops, x, *args)
        return out

    return [_wrap_method(NativeOps, "gated_norm", gated_norm)]


@_drill("missing-clamp", "check", place="experts")
def _missing_clamp() -> list[Patch]:
    """The native back end's experts leave out the clamp of their SwiGLU."""

    def experts(original: Original, *args: Any) -> Any:
        return original(*args[:-1], math.inf)  # The last argument is the limit of the clamp.

    return [_wrap_method(NativeOps, "experts", experts)]


@_drill("swapped-epsilons", "check", place="o_norm")
def _swapped_epsilons() -> list[Patch]:
    """The model gives its RMS norms the layer norm's epsilon and the other way round, on every back end."""
    swapped = {1e-5: 1e-6, 1e-6: 1e-5}

    def norm(original: Original, build_context: BuildContext, name: str, eps: float) -> Any:
        return original(build_context, name, swapped.get(eps, eps))

    return [_wrap_method(BuildContext, "norm", norm)]


@_drill("bfloat16-gates", "check", place="hc_attn")
def _bfloat16_gates() -> list[Patch]:
    """The float32 parameters of the hyper-connections (mHC) and of the routers are rounded to BF16 as they load."""

    def floats(original: Original, weights: Weights, name: str) -> Any:
        values = original(weights, name)
        if name.startswith("hc_") or "e_score" in name:
            return values.bfloat16().float()
        return values

    return [_wrap_method(Weights, "floats", floats)]


@_drill("stale-drafts", "check", place="pool_keys")
def _stale_drafts() -> list[Patch]:
    """A rejected draft token's key stays in the indexer's window, in place of the key of the token that replaces it."""
    # For each layer and sequence, the position up to which the previous step wrote, including its draft tokens.
    previous_ends: dict[tuple[str, tuple[int, ...]], int] = {}

    def pool_keys(original: Original, ops: Ops, x: Tensor, *args: Any) -> Any:
        window: PerWindow = args[-3]
        batch: Batch = args[-1]
        x = x.clone()
        for span, rows in batch:
            num_rejected = previous_ends.get((window.name, span.slot), 0) - span.start
            if span.start > 0 and 0 < num_rejected < window.entries:
                x[rows.start] = read_slot(batch.pool, window, span.slot)[span.start % window.entries]
            previous_ends[window.name, span.slot] = span.end
        return original(ops, x, *args)

    return _wrap_op_eagerly("pool_keys", pool_keys)


@_drill("restore-without-indexer", "check", place="indexer.pooled")
def _restore_without_indexer() -> list[Patch]:
    """A page that is copied into or out of the prefix cache loses its indexer keys."""

    def copy_blocks(original: Original, ops: Ops, pool: StatePool, source: Sequence[int], target: Any) -> None:
        original(ops, pool, source, target)
        is_one_page = len(target) == 1
        for spec in pool.layout.offsets:
            if is_one_page and spec.name.endswith("pooled"):
                pool.pages(spec)[list(target)] = 0

    return [_wrap_method(NativeOps, "copy_blocks", copy_blocks)]


@_drill("dropped-tail", "check", place="attention")
def _dropped_tail() -> list[Patch]:
    """Sparse attention reads only the tokens that the indexer selected, and not the latest few, still unpooled."""

    def attention(
        original: Original,
        ops: Ops,
        q: Tensor,
        keys: PerToken,
        values: PerToken,
        scale: float,
        selection: Selection | None,
        batch: Batch,
    ) -> Any:
        out = original(ops, q, keys, values, scale, selection, batch)
        if selection is None or keys.lag:
            return out
        budget = selection.pools.shape[1]
        for span, rows in batch:
            for row, context_length in enumerate(range(span.start + 1, span.end + 1), rows.start):
                num_pooled, tail = divmod(context_length, selection.pool_size)
                if num_pooled > budget and tail > 0:
                    # The row is computed again as if it stood just before the tail.
                    earlier_span = replace(span, start=context_length - tail - 1, tokens=(0,))
                    row_batch = replace(batch, rows=1, spans=[earlier_span])
                    row_selection = Selection(selection.pools[row : row + 1], selection.pool_size)
                    out[row] = Ops.attention(ops, q[row : row + 1], keys, values, scale, row_selection, row_batch)
        return out

    return _wrap_op_eagerly("attention", attention)


@_drill("rotary-part", "check", place="attention")
def _rotary_part() -> list[Patch]:
    """Attention scales its scores as if each key had a RoPE part that made it a quarter wider."""

    def attention(
        original: Original, ops: Ops, q: Tensor, keys: PerToken, values: PerToken, scale: float, *args: Any
    ) -> Any:
        return original(ops, q, keys, values, scale / 1.25**0.5, *args)

    return [_wrap_method(NativeOps, "attention", attention)]


@_drill("skipped-weights", "check", place="mlp.experts")
def _skipped_weights() -> list[Patch]:
    """The loader matches no name of the routed experts, so they stay zero while everything else looks healthy."""

    def experts(original: Original, weights: Weights, parts: Sequence[Any], num_shared: int) -> Any:
        with replaced(NativeOps, "pack_rows", lambda *_: None), replaced(SliceCopy, "write", lambda *_: None):
            return original(weights, parts, num_shared)

    return [_wrap_method(Weights, "experts", experts)]


@_drill("draft-before-norm", "check", place="previous_rows")
def _draft_before_norm() -> list[Patch]:
    """The MTP layer gets the model's hidden states without the final norm's weights. Only the acceptance rate falls."""

    def init(original: Original, model: GlmModel, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if not model.draft:
            return
        update_caches = model.draft.update_caches
        inverse_norm = Norm(1 / model.norm.weight, model.norm.eps)

        def update_without_norm(hidden: Tensor, batch: Batch) -> Any:
            return update_caches(model.ops.rms_norm(hidden, inverse_norm), batch)

        vars(model.draft)["update_caches"] = update_without_norm

    return [_wrap_method(GlmModel, "__init__", init)]


@_drill("whole-score-matrix", "check", place="select_pools")
def _whole_score_matrix() -> list[Patch]:
    """The indexer allocates the scores of every row against the whole context at once: [rows, heads, pooled keys]."""

    def select_pools(
        original: Original, ops: Ops, q: Tensor, head_weights: Tensor, pooled: PerToken, budget: int, batch: Batch
    ) -> Any:
        num_pooled_keys = max(span.end for span in batch.spans) // pooled.tokens_per_entry
        torch.empty(len(q), head_weights.shape[1], num_pooled_keys)
        return original(ops, q, head_weights, pooled, budget, batch)

    return _wrap_op_eagerly("select_pools", select_pools)
