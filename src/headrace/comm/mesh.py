"""A rank's place among those that share a model."""

from dataclasses import dataclass, field
from typing import get_args

from headrace.comm.communicator import Communicator, SharedRegion
from headrace.core.options import Options
from headrace.core.sizes import ceil_div
from headrace.core.state import RankGroupName

# Each group has a second link, for a thread that works beside the step.
CHANNELS = [(among, aside) for among in get_args(RankGroupName) for aside in (False, True)]


@dataclass(frozen=True)
class RankGroup:
    """Some ranks that exchange tensors. A model can be built and counted without a `link`, but not run."""

    rank: int = 0
    size: int = 1
    link: Communicator | None = field(default=None, compare=False)

    def shard_ranges(self, count: int, unit: int = 1) -> list[range]:
        """Each rank's run of `count` things, cut only between units. They need not divide evenly."""
        edges = [min(count, ceil_div(count, unit) * rank // self.size * unit) for rank in range(self.size + 1)]
        return list(map(range, edges, edges[1:]))

    def shard_range(self, count: int, unit: int = 1) -> range:
        return self.shard_ranges(count, unit)[self.rank]


class Mesh:
    """A grid of ranks. Those of a `tensor` group, which are neighbours, each hold a share of the weights. Those of a
    `context` group hold the same share, and each take a piece of a prompt."""

    def __init__(
        self, options: Options | None = None, rank: int = 0, shared_region: SharedRegion | None = None
    ) -> None:
        options = options or Options()
        self.rank, self.size, self.layer_split = rank, options.ranks, options.layer_split
        width = options.tensor_parallel_size
        members = {
            "tensor": range(rank - rank % width, rank - rank % width + width),
            "context": range(rank % width, self.size, width),
            "all": range(self.size),
        }
        self.groups = {
            (among, aside): RankGroup(
                members[among].index(rank),
                len(members[among]),
                Communicator(shared_region, channel, members[among], rank) if shared_region else None,
            )
            for channel, (among, aside) in enumerate(CHANNELS)
        }
        self.tensor, self.context = self.groups["tensor", False], self.groups["context", False]
