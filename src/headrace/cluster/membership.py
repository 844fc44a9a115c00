"""What front ends, the supervisor and workers tell each other through Ray. None of it is in the token loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

from headrace.comm.channel import Address
from headrace.core.disagg import DisaggConfig, Role
from headrace.core.load import SchedulerStats
from headrace.core.options import Options

WorkerState = Literal["starting", "ready", "draining"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class ClusterConfig:
    """All that is needed to start a service's workers. Front ends with equal configs share the same workers."""

    model: str
    options: Options
    disagg: DisaggConfig
    # Each worker calls this before it loads the model.
    prepare: Callable[[], object] | None = field(default=None, compare=False)
    # The commit of a hub model. It is fixed here because a branch can move between two workers' starts.
    revision: str | None = None


@dataclass(frozen=True)
class RankResources:
    """The CPUs that each rank reserves from Ray, and the threads and memory that it may then use."""

    cpus: float
    threads: int
    memory_bytes: int


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker reports once it has loaded. The supervisor also merges these into one for the whole service."""

    model_identity: bytes  # A hash of the weights, and of all else that decides the bits of the model's results.
    max_image_tokens: int | None  # The size of the largest image that fits, or None if the model takes no images.
    # An encode worker leaves the remaining fields at their defaults.
    state_identity: bytes = b""  # The same as `model_identity`, but also covering the layout of the KV state.
    max_model_len: int = 0
    has_recurrent_state: bool = False
    num_blocks: int = 0
    rank_sizes: tuple[tuple[int, float], ...] = ()  # For each rank, its bytes of weights and of KV cache per token.


@dataclass(frozen=True)
class WorkerEntry:
    """One worker in the supervisor's list."""

    name: str
    role: Role
    ranks: int
    state: WorkerState = "starting"
    # The process and its node are known once Ray has placed the worker, and the address once it has loaded.
    pid: int | None = None
    node: str | None = None
    address: Address | None = None
    load: SchedulerStats = field(default_factory=SchedulerStats)


@dataclass(frozen=True)
class Membership:
    """The supervisor's current list of workers, which front ends poll."""

    secret: bytes  # Both ends of every link must prove that they know it.
    workers: list[WorkerEntry]
    info: WorkerInfo | None  # This is None until the first start has brought up every role's minimum of workers.
    failure: str | None  # Why that first start failed, if it did.


class ClusterClient(Protocol):
    """A front end's access to the supervisor."""

    def membership(self) -> Membership | None:
        """Returns the current workers, or None in the moment between one supervisor's end and the next one's start."""

    def call_workers(self, function: Callable[..., Result], *arguments: Any) -> dict[str, Result]:
        """Has each prefill and decode worker call `function(worker_host, *arguments)`.

        Returns the results by worker name, leaving out the workers on which the call failed.
        """

    def leave(self) -> None:
        """Tells the supervisor that this front end is stopping. The workers stop when the last one has left."""
