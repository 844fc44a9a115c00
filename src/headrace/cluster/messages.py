"""What front ends and workers say to each other. A message is typed data, and bulk bytes travel beside it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from headrace.cache.prefix_cache import KVCacheEvent
from headrace.core.load import CallQueue, SchedulerStats
from headrace.core.request import EngineOutput, GrammarSpec, KVTransferParams
from headrace.core.state import BlockKind

Payload = bytes | bytearray | memoryview


class Address(NamedTuple):
    host: str
    port: int


class _WireMessage(msgspec.Struct, frozen=True, tag=True, array_like=True): ...


class ImageHeader(NamedTuple):
    """A picture. Its patches are in the payload, unless the last of their sizes is 0."""

    key: bytes
    shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


# From a front end to a worker. A leg is one worker's part in a request, and its name is also that of its lease.


class Hello(_WireMessage, frozen=True): ...


class SharedPrompt(_WireMessage, frozen=True):
    """Sent once for all the legs that use it, as is the next. The payload holds its pictures' patches."""

    shared_id: int
    tokens: bytes
    boundaries: list[int]
    images: list[tuple[int, ImageHeader]]


class SharedSampling(_WireMessage, frozen=True):
    shared_id: int
    params: dict[str, Any]
    stop_tokens: list[int]
    rules: GrammarSpec | None
    banned: list[int]


class ReleaseShared(_WireMessage, frozen=True):
    """No later leg will use the shared prompt or sampling of this name."""

    shared_id: int


class AddRequest(_WireMessage, frozen=True):
    stage_id: str
    parent_id: int | None
    prompt_id: int  # The name of a SharedPrompt.
    sampling_id: int | None  # The name of a SharedSampling. A leg that only gives state has none.
    output_tokens: bytes
    max_tokens: int
    seed: int
    salt: bytes
    kv_transfer_params: KVTransferParams
    source: tuple[Address, str] | None  # the worker and the leg that give what it takes


class AbortRequest(_WireMessage, frozen=True):
    stage_id: str


class EncodeImage(_WireMessage, frozen=True):
    image: ImageHeader
    destination: Address


class CancelEncode(_WireMessage, frozen=True):
    key: bytes
    destination: Address


# From a worker to a front end.


class _Event(_WireMessage, frozen=True):
    stage_id: str


class Queued(_Event, frozen=True):
    """It counts in the worker's load from now on."""


class Started(_Event, frozen=True):
    """It has its memory and all that it was to take."""

    num_cached_tokens: int  # tokens that it does not compute
    received_bytes: int


class ImageNeeded(_Event, frozen=True):
    key: bytes  # of a picture; said again until it comes


class OutputReady(_Event, frozen=True):
    update: EngineOutput


class KVSent(_Event, frozen=True):
    """It has ended, and its lease with it."""


class TransferFailed(_Event, frozen=True):
    """It has ended, since what it was to take or give did not get through."""

    cause: str


Event = Queued | Started | ImageNeeded | OutputReady | KVSent | TransferFailed


class WorkerReport(_WireMessage, frozen=True):
    load: SchedulerStats
    events: list[Event] = []
    changes: list[KVCacheEvent] = []  # these come first, so a reply's end is known before its next turn can arrive
    token_seconds: float = 0.0
    preemptions: int = 0  # this and the next: since the last report
    draft_results: list[tuple[int, int]] = []  # drafts verified, and accepted
    queue: CallQueue = CallQueue()


class EncodeDone(_WireMessage, frozen=True):
    key: bytes
    destination: Address
    error: str | None = None


# Between workers. Each hand-off has a link of its own, which the receiver closes.


class PullKV(_WireMessage, frozen=True):
    stage_id: str
    identity: bytes  # of the model and the formats
    first_page: int
    num_tokens: int


class KVChunk(_WireMessage, frozen=True):
    """Pages come in order, and the checkpoint last."""

    kind: BlockKind
    index: int


class ImageEmbeddings(_WireMessage, frozen=True):
    identity: bytes
    key: bytes


class PullRefused(_WireMessage, frozen=True):
    cause: str


Message = (
    Hello | SharedPrompt | SharedSampling | ReleaseShared | AddRequest | AbortRequest | EncodeImage | CancelEncode
    | WorkerReport | EncodeDone | PullKV | KVChunk | ImageEmbeddings | PullRefused
)  # fmt: skip


class Link(Protocol):
    """Messages arrive in order, until the link is lost. No call waits or fails."""

    @property
    def unsent_bytes(self) -> int: ...

    def send(self, message: Message, payload: Payload = b"") -> None: ...

    def close(self) -> None:
        """Drops what is unsent. Both ends then lose the link, though this one may first hear what had arrived."""


class MessageHandler(Protocol):
    def on_message(self, link: Link, message: Message, payload: Payload) -> None: ...

    def on_disconnect(self, link: Link) -> None: ...


Connect = Callable[[Address], Link]
Clock = Callable[[], float]
