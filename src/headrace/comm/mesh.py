"""This rank's place among those that share a model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Mesh:
    """Layers load their `share` of heads or channels and `sum` their output, whatever the number of ranks.

    This class is the mesh of one rank. A group of ranks overrides `sum`.
    """

    rank: int = 0
    size: int = 1

    def share(self, count: int) -> range:
        """This rank's run of `count` indivisible units. They need not divide evenly."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, partial: Tensor) -> Tensor:
        """The sum of every rank's tensor, added in rank order."""
        return partial
