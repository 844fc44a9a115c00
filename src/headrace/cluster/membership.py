"""What front ends, the supervisor and workers tell each other through Ray. None of it is in the token loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from headrace.cluster.messages import Address
from headrace.core.disagg import DisaggConfig, Role
from headrace.core.load import SchedulerStats
from headrace.core.options import Options

WorkerState = Literal["starting", "ready", "draining"]
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class ClusterConfig:
    """A service. Front ends that come with the same one share its workers."""

    model: str
    options: Options
    disagg: DisaggConfig
    prepare: Callable[[], object] | None = field(default=None, compare=False)  # in each worker, before it loads
    revision: str | None = None  # The commit of a hub model. A branch can move between two workers' starts.


@dataclass(frozen=True)
class RankResources:
    """What each rank asks of Ray and may then use."""

    cpus: float
    threads: int
    memory_bytes: int


@dataclass(frozen=True)
class WorkerInfo:
    """Of a worker that has loaded, or what holds for all of them."""

    model_identity: bytes
    max_image_tokens: int | None  # the most of one picture; None if the model takes none
    # An encode worker has none of these.
    state_identity: bytes = b""
    max_model_len: int = 0
    has_recurrent_state: bool = False
    num_blocks: int = 0
    rank_sizes: tuple[tuple[int, float], ...] = ()  # each one's bytes of weights, and of pages a token


@dataclass(frozen=True)
class WorkerEntry:
    name: str
    role: Role
    ranks: int
    state: WorkerState = "starting"
    pid: int | None = None  # this and the next: once Ray has placed it
    node: str | None = None
    address: Address | None = None
    load: SchedulerStats = field(default_factory=SchedulerStats)


@dataclass(frozen=True)
class Membership:
    secret: bytes
    workers: list[WorkerEntry]
    info: WorkerInfo | None  # once each pool has first had its least number
    failure: str | None  # of that first start


class ClusterClient(Protocol):
    """How a front end learns of the workers."""

    def membership(self) -> Membership | None:
        """None for a moment between two supervisors."""

    def call_workers(self, work: Callable[..., Answer], *arguments: Any) -> dict[str, Answer]:
        """Each worker that holds the model calls `work(host, *arguments)`. Those that fail are left out."""

    def leave(self) -> None:
        """The workers stop when their last front end has left."""
