"""From a loader to a runner, on one rank or several, that keeps within its memory."""

import contextlib
import gc
import logging
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.comm.follower import Seat
from headrace.comm.mesh import Mesh
from headrace.comm.team import Team
from headrace.core.errors import LoadError, RankError
from headrace.core.options import Options
from headrace.core.state import StateLayout
from headrace.layers.kit import CacheFormats
from headrace.models.base import Model
from headrace.models.sight import Sight, Tower
from headrace.service.budget import Budget, Tenancy
from headrace.service.loading import Loader
from headrace.service.progress import progress
from headrace.weights.folder import ModelFolder
from headrace.weights.stores import Watched
from headrace.worker.leader import Leader
from headrace.worker.rank import RankRunner
from headrace.worker.runner import Runner

log = logging.getLogger(__name__)

KEPT_PICTURE_TOKENS = 16_384  # embeddings, where memory allows


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    whole: StateLayout  # as one rank would hold the state, and as snapshots do
    layouts: list[StateLayout]  # this and the next: for each rank
    weight_bytes: list[int]
    blocks: int
    max_model_len: int
    sight: Sight | None
    picture_tokens: int  # the most of one picture that there is memory for
    team: Team | None
    staged_bytes: int  # that may wait to be sent to other workers; as much again may wait to be taken in


@dataclass(frozen=True)
class _Share:
    """One rank's part of the model, loaded."""

    loader: Loader
    mesh: Mesh
    model: Model

    def runner_arguments(self, layout: StateLayout, blocks: int, tokens: int, room: int = 0) -> tuple[Any, ...]:
        vocabulary = self.loader.architecture.config.vocab_size
        return self.model, self.loader.ops, layout, blocks, tokens, room, self.mesh, vocabulary

    def runner(self, layout: StateLayout, blocks: int, tokens: int, room: int = 0) -> Runner:
        if self.mesh.size == 1:
            return Runner(self.model, self.loader.ops, layout, blocks, tokens, room)
        return RankRunner(*self.runner_arguments(layout, blocks, tokens, room))

    def scratch_bytes(self, layout: StateLayout) -> int:
        """Staging the model is the one way to learn it, and a pool of one block is enough for that."""
        return self.runner(layout, 1, 1).scratch_bytes


def start(loader: Loader, tenancy: Tenancy | None = None) -> Loaded:
    """Everything that can be checked is checked before the slow step that would waste it."""
    options = loader.options
    context = loader.architecture.config.max_position_embeddings
    budget = Budget.on(loader.ops.device, options, context, tenancy or Tenancy())
    # Before any download, the least that it could need: a checkpoint may lack its draft layer and its tower.
    least, layouts = loader.weigh(lean=True)
    budget.divide(max(least), 0, layouts[0])
    weights, layouts = loader.weigh()
    budget.divide(max(weights), 0, layouts[0])
    outline, whole = loader.outline()
    if options.speculate == "mtp" and not outline.draft:
        raise LoadError("--speculate mtp needs a draft layer, and this checkpoint has none")
    sight = loader.architecture.sight(loader.folder.path) if outline.tower else None
    if options.kv_cache_dtype == "mixed":
        # On a CPU, the memory of the ranks that have yet to start is free for measuring too.
        loader.choose_formats(budget.total * (options.ranks if loader.ops.device.type == "cpu" else 1))
        layouts, whole = loader.weigh()[1], loader.outline()[1]
    team = Team(options, loader.cpus) if options.ranks > 1 else None
    try:
        return _load(loader, team, budget, weights, layouts, whole, sight)
    except BaseException as error:
        if team:
            team.close()
        if isinstance(error, RankError):
            raise LoadError(str(error)) from error
        raise


def _load(
    loader: Loader, team: Team | None, budget: Budget, weights: list[int], layouts: list[StateLayout],
    whole: StateLayout, sight: Sight | None,
) -> Loaded:  # fmt: skip
    mesh, layout = team.mesh if team else Mesh(), layouts[0]
    others = team.meanwhile(_load_share, loader.folder, loader.cache_formats, each=layouts) if team else None
    with others or contextlib.nullcontext(list[int]()) as scratches, progress("Loading", weights[0]) as advance:

        def note(size: int) -> None:
            advance(size)
            if team:
                team.check()

        share = _share_of(loader, mesh, note)
        scratch = share.scratch_bytes(layout)
    scratch = max([scratch, *scratches]) + staging_bytes(loader.options, budget, whole)
    allowance = budget.for_pictures(max(weights), scratch, layout)
    room, picture_bytes = picture_room(share.model.tower, sight, loader.architecture.config.picture_width, allowance)
    scratch += picture_bytes
    blocks, length = budget.divide(max(weights), scratch, layout)
    each = f"{mesh.size} ranks, and on each: " if team else ""
    log.info("%s%s; %s", each, loader.ops.describe(), budget.describe(max(weights), scratch, layout))
    if sight and room < sight.most_tokens:
        log.warning("There is memory for pictures of %d tokens, and the model takes %d", room, sight.most_tokens)
    facts = whole, layouts, weights, blocks, length, sight, room, team, budget.staged_bytes
    if not team:
        return Loaded(share.runner(layout, blocks, length, room), *facts)
    if not loader.ops.has_collectives:
        team.connect()
    with team.meanwhile(_open_runner, blocks, length, each=layouts):
        runner = Leader(team, whole, layouts, *share.runner_arguments(layout, blocks, length, room))
    team.minds_heartbeats = True
    return Loaded(runner, *facts)


def _share_of(loader: Loader, mesh: Mesh, advance: Callable[[int], object]) -> _Share:
    return _Share(loader, mesh, loader.build(Watched(loader.source(mesh), advance), mesh)[0])


def _load_share(seat: Seat, folder: ModelFolder, formats: CacheFormats, layout: StateLayout) -> int:
    loader = Loader(folder, seat.options, seat.mesh.rank, cache_formats=formats)
    seat.share = share = _share_of(loader, seat.mesh, lambda size: None)
    return share.scratch_bytes(layout)


def _open_runner(seat: Seat, blocks: int, length: int, layout: StateLayout) -> None:
    seat.runner = seat.share.runner(layout, blocks, length)
    gc.freeze()  # or each full collection would stall the group while it walks torch's objects


def staging_bytes(options: Options, budget: Budget, whole: StateLayout) -> int:
    """For snapshots on their way to and from the disk or other workers."""
    if not options.cache_dir and not budget.staged_bytes:
        return 0
    # A checkpoint and each rank's share of it. Between workers, one more: each direction's last may overstep its room.
    checkpoints = (2 + options.context_parallel_size if options.ranks > 1 else 1) + bool(budget.staged_bytes)
    return checkpoints * whole.snapshot_bytes("state") + 2 * budget.staged_bytes


def picture_room(tower: Tower | None, sight: Sight | None, width: int, allowance: int) -> tuple[int, int]:
    """How many tokens' embeddings to keep, and the bytes of those and of encoding the largest picture among them."""
    if not sight:
        return 0, 0
    row_bytes, encoding_bytes = 4 * width, tower.bytes_a_token if tower else 0

    def size(tokens: int) -> int:
        return tokens * row_bytes + min(tokens, sight.most_tokens) * (encoding_bytes + row_bytes)

    tokens = bisect_right(range(1, max(KEPT_PICTURE_TOKENS, sight.most_tokens) + 1), allowance, key=size)
    return tokens, size(tokens)
