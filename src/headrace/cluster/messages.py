"""What front ends and workers say to each other. A message is typed data, and bulk bytes travel beside it."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from headrace.cache.prefixes import Change
from headrace.core.load import CallQueue, Load
from headrace.core.request import Handover, Rules, Update
from headrace.core.state import Kind

Payload = bytes | bytearray | memoryview


class Address(NamedTuple):
    host: str
    port: int


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True): ...


class Pixels(NamedTuple):
    """A picture. Its patches are in the payload, unless the last of their sizes is 0."""

    key: bytes
    shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


# From a front end to a worker. A leg is one worker's part in a request, and its name is also that of its lease.


class Hello(_Message, frozen=True): ...


class SharedPrompt(_Message, frozen=True):
    """Sent once for all the legs that use it, as is the next. The payload holds its pictures' patches."""

    name: int
    tokens: bytes
    boundaries: list[int]
    pictures: list[tuple[int, Pixels]]


class SharedSampling(_Message, frozen=True):
    name: int
    params: dict[str, Any]
    stop_tokens: list[int]
    rules: Rules | None
    banned: list[int]


class Unshare(_Message, frozen=True):
    """No later leg will use the shared prompt or sampling of this name."""

    name: int


class Submit(_Message, frozen=True):
    leg: str
    parent_id: int | None
    prompt: int  # The name of a SharedPrompt.
    sampling: int | None  # The name of a SharedSampling. A leg that only gives state has none.
    replied: bytes
    max_tokens: int
    seed: int
    salt: bytes
    handover: Handover
    source: tuple[Address, str] | None  # the worker and the leg that give what it takes


class Cancel(_Message, frozen=True):
    leg: str


class Encode(_Message, frozen=True):
    pixels: Pixels
    to: Address


class Forget(_Message, frozen=True):
    key: bytes
    to: Address


# From a worker to a front end.


class _Event(_Message, frozen=True):
    leg: str


class Queued(_Event, frozen=True):
    """It counts in the worker's load from now on."""


class Started(_Event, frozen=True):
    """It has its memory and all that it was to take."""

    restored: int  # tokens that it does not compute
    taken_bytes: int


class Wants(_Event, frozen=True):
    key: bytes  # of a picture; said again until it comes


class Updated(_Event, frozen=True):
    update: Update


class Gave(_Event, frozen=True):
    """It has ended, and its lease with it."""


class Lost(_Event, frozen=True):
    """It has ended, since what it was to take or give did not get through."""

    cause: str


Event = Queued | Started | Wants | Updated | Gave | Lost


class Report(_Message, frozen=True):
    load: Load
    events: list[Event] = []
    changes: list[Change] = []  # these come first, so a reply's end is known before its next turn can arrive
    token_seconds: float = 0.0
    preemptions: int = 0  # this and the next: since the last report
    verdicts: list[tuple[int, int]] = []  # drafts verified, and accepted
    queue: CallQueue = CallQueue()


class Encoded(_Message, frozen=True):
    key: bytes
    to: Address
    error: str | None = None


# Between workers. Each hand-off has a link of its own, which the receiver closes.


class Pull(_Message, frozen=True):
    leg: str
    identity: bytes  # of the model and the formats
    first_page: int
    tokens: int


class Piece(_Message, frozen=True):
    """Pages come in order, and the checkpoint last."""

    kind: Kind
    index: int


class Embeddings(_Message, frozen=True):
    identity: bytes
    key: bytes


class Refusal(_Message, frozen=True):
    cause: str


Message = (
    Hello | SharedPrompt | SharedSampling | Unshare | Submit | Cancel | Encode | Forget
    | Report | Encoded | Pull | Piece | Embeddings | Refusal
)  # fmt: skip


class Link(Protocol):
    """Messages arrive in order, until the link is lost. No call waits or fails."""

    @property
    def unsent_bytes(self) -> int: ...

    def send(self, message: Message, payload: Payload = b"") -> None: ...

    def close(self) -> None:
        """Drops what is unsent. Both ends then lose the link, though this one may first hear what had arrived."""


class Listener(Protocol):
    def hear(self, link: Link, message: Message, payload: Payload) -> None: ...

    def lose(self, link: Link) -> None: ...


Connect = Callable[[Address], Link]
Clock = Callable[[], float]
