"""The tensor-parallel and context-parallel groups that a rank belongs to."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import get_args

from headrace.comm.communicator import Communicator, SharedRegion
from headrace.core.options import Options
from headrace.core.sizes import ceil_div
from headrace.core.state import RankGroupName

# A channel is a set of mailboxes, named by its group and by whether it is for background use. Every group has both
# kinds, so that a background thread's collectives do not mix with those of the forward pass.
CHANNELS = [(name, is_background) for name in get_args(RankGroupName) for is_background in (False, True)]


@dataclass(frozen=True)
class RankGroup:
    """Ranks that run collectives together, as one of them sees it. `rank` is that one's index in the group.

    Without a `link`, a model can be built and its size counted, but it cannot run.
    """

    rank: int = 0
    size: int = 1
    link: Communicator | None = field(default=None, compare=False)

    def shard_ranges(self, count: int, unit: int = 1) -> list[range]:
        """Splits `range(count)` into one shard for each rank, cutting only at multiples of `unit`.

        The shards are as even as that allows, so `count` need not be divisible by the number of ranks.
        """
        num_units = ceil_div(count, unit)
        edges = [min(count, num_units * rank // self.size * unit) for rank in range(self.size + 1)]
        return [range(start, stop) for start, stop in pairwise(edges)]

    def shard_range(self, count: int, unit: int = 1) -> range:
        """Returns this rank's entry of `shard_ranges`."""
        return self.shard_ranges(count, unit)[self.rank]


class Mesh:
    """One rank's place in the grid of [context_parallel_size, tensor_parallel_size] ranks.

    The ranks of a `tensor` group have consecutive numbers, and each holds a different shard of the weights. The ranks
    of a `context` group hold the same shard of the weights, and each computes a different shard of a prompt.
    """

    def __init__(
        self, options: Options | None = None, rank: int = 0, shared_region: SharedRegion | None = None
    ) -> None:
        options = options or Options()
        self.rank = rank
        self.size = options.ranks
        self.layer_split = options.layer_split

        tensor_size = options.tensor_parallel_size
        tensor_rank = rank % tensor_size
        first_tensor_member = rank - tensor_rank
        members_by_group = {
            "tensor": range(first_tensor_member, first_tensor_member + tensor_size),
            "context": range(tensor_rank, self.size, tensor_size),
            "all": range(self.size),
        }
        self.groups: dict[tuple[RankGroupName, bool], RankGroup] = {}  # The keys are those of `CHANNELS`.
        for channel, (name, is_background) in enumerate(CHANNELS):
            members = members_by_group[name]
            link = Communicator(shared_region, channel, members, rank) if shared_region else None
            self.groups[name, is_background] = RankGroup(rank=members.index(rank), size=len(members), link=link)
        self.tensor = self.group("tensor")
        self.context = self.group("context")

    def group(self, name: RankGroupName, *, is_background: bool = False) -> RankGroup:
        """Returns the group of this name, for use by the forward pass or by a background thread."""
        return self.groups[name, is_background]
