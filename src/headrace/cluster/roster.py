"""What front ends, the supervisor and workers tell each other through Ray. None of it is in the token loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from headrace.cluster.messages import Address
from headrace.core.load import Load
from headrace.core.options import Options
from headrace.core.pools import Pools, Role

State = Literal["starting", "ready", "draining"]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Charter:
    """A service. Front ends that come with the same one share its workers."""

    model: str
    options: Options
    pools: Pools
    prepare: Callable[[], object] | None = field(default=None, compare=False)  # in each worker, before it loads
    revision: str | None = None  # The commit of a hub model. A branch can move between two workers' starts.


@dataclass(frozen=True)
class Claim:
    """What each rank asks of Ray and may then use."""

    cpus: float
    threads: int
    share_bytes: int


@dataclass(frozen=True)
class Facts:
    """Of a worker that has loaded, or what holds for all of them."""

    model_identity: bytes
    picture_tokens: int | None  # the most of one picture; None if the model takes none
    # An encode worker has none of these.
    state_identity: bytes = b""
    max_model_len: int = 0
    needs_checkpoints: bool = False
    blocks: int = 0
    ranks: tuple[tuple[int, float], ...] = ()  # each one's bytes of weights, and of pages a token


@dataclass(frozen=True)
class Entry:
    name: str
    role: Role
    ranks: int
    state: State = "starting"
    pid: int | None = None  # this and the next: once Ray has placed it
    node: str | None = None
    address: Address | None = None
    load: Load = field(default_factory=Load)


@dataclass(frozen=True)
class Roster:
    secret: bytes
    workers: list[Entry]
    facts: Facts | None  # once each pool has first had its least number
    failure: str | None  # of that first start


class Liaison(Protocol):
    """How a front end learns of the workers."""

    def roster(self) -> Roster | None:
        """None for a moment between two supervisors."""

    def ask(self, work: Callable[..., Answer], *arguments: Any) -> dict[str, Answer]:
        """Each worker that holds the model calls `work(host, *arguments)`. Those that fail are left out."""

    def leave(self) -> None:
        """The workers stop when their last front end has left."""
