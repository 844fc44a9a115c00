"""The messages between front ends and workers. A message is typed data, and bulk bytes travel in its payload.

A request runs as a chain of stages. A stage is one worker's part in the request, such as its prefill or its decode.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec

from headrace.cache.prefix_cache import KVCacheEvent
from headrace.comm.channel import Address, Payload, WireMessage
from headrace.core.load import CallQueue, ExpertCacheStats, MemoryUse, SchedulerStats
from headrace.core.request import EngineOutput, GrammarSpec, KVTransferParams, PromptProgress
from headrace.core.state import BlockKind


class ImageHeader(NamedTuple):
    """An `ImageInput` without its patches, which travel in a payload. If `shape` ends in 0, they are not sent."""

    key: bytes
    shape: tuple[int, ...]
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


# Messages from a front end to a worker.


class Hello(WireMessage, frozen=True):
    """A front end's first message. The worker answers with a `WorkerReport` that lists its whole prefix cache."""


class SharedPrompt(WireMessage, frozen=True):
    """A prompt, sent once for all the stages that use it. The payload holds its images' patches, in order."""

    shared_id: int
    tokens: bytes  # The token ids, as int32.
    message_ends: list[int]
    images: list[tuple[int, ImageHeader]]  # Each image comes with its first position in the prompt.


class SharedSampling(WireMessage, frozen=True):
    """A call's sampling parameters and grammar, sent once for all the stages that use them."""

    shared_id: int
    params: dict[str, Any]  # Keyword arguments for `SamplingParams`.
    stop_tokens: list[int]
    rules: GrammarSpec | None
    banned_tokens: list[int]


class ReleaseShared(WireMessage, frozen=True):
    """No later stage will use the `SharedPrompt` or `SharedSampling` with this id, so the worker may drop it."""

    shared_id: int


class AddRequest(WireMessage, frozen=True):
    """Gives a worker one stage of a request."""

    stage_id: str
    parent_id: int | None
    prompt_id: int  # The id of a `SharedPrompt`.
    sampling_id: int | None  # The id of a `SharedSampling`. A stage that only sends KV state samples nothing.
    output_tokens: bytes  # The tokens that another worker generated before it failed, as int32.
    max_tokens: int
    seed: int
    cache_salt: bytes
    kv_transfer_params: KVTransferParams
    source: tuple[Address, str] | None  # The worker and the stage id from which this stage pulls its KV state.
    reports_progress: bool = False  # Whether the front end wants `PrefillAdvanced` events.


class AbortRequest(WireMessage, frozen=True):
    """Ends a stage and frees its blocks. A worker ignores it if the stage has ended already."""

    stage_id: str


class EncodeImage(WireMessage, frozen=True):
    """Asks an encode worker to encode the patches in the payload, and send the embeddings to `destination`."""

    image: ImageHeader
    destination: Address


class CancelEncode(WireMessage, frozen=True):
    """Withdraws an `EncodeImage` that no request needs any more."""

    key: bytes
    destination: Address


# Messages from a worker to a front end.


class _Event(WireMessage, frozen=True):
    """Something that happened to one stage. Events travel inside a `WorkerReport`."""

    stage_id: str


class Queued(_Event, frozen=True):
    """The stage is in the worker's scheduler, so the load that the worker reports now includes it."""


class Started(_Event, frozen=True):
    """The stage has its blocks, and has received all the KV state that it was to pull."""

    num_cached_tokens: int  # The prompt tokens that it need not compute.
    received_bytes: int


class ImageNeeded(_Event, frozen=True):
    """The stage is waiting for an image's embeddings. The worker repeats this until they arrive."""

    key: bytes


class PrefillAdvanced(_Event, frozen=True):
    """The stage has begun to compute the prompt, or has finished a chunk of it."""

    progress: PromptProgress


class OutputReady(_Event, frozen=True):
    """The stage has produced a token, or has finished."""

    update: EngineOutput


class KVSent(_Event, frozen=True):
    """A stage that was to send KV state has ended, and no longer holds that state's blocks."""


class TransferFailed(_Event, frozen=True):
    """The stage has ended, because the KV state that it was to send or receive did not get through."""

    cause: str


Event = Queued | Started | ImageNeeded | PrefillAdvanced | OutputReady | KVSent | TransferFailed


class WorkerReport(WireMessage, frozen=True):
    """A worker's current load, and what has happened there since its last report."""

    load: SchedulerStats
    events: list[Event] = []
    # A front end applies these changes to the prefix cache before the events. So by the time a client has the end of a
    # reply, the router already knows where that conversation's state is.
    changes: list[KVCacheEvent] = []
    token_seconds: float = 0.0  # The time that the worker takes for one prompt token.
    preemptions: int = 0
    draft_results: list[tuple[int, int]] = []  # For each verification, the draft tokens proposed and accepted.
    queue: CallQueue = CallQueue()
    expert_stats: ExpertCacheStats = ExpertCacheStats()
    idle_memory: MemoryUse | None = None  # Only the first report has this.


class EncodeDone(WireMessage, frozen=True):
    """An encode worker has sent an image's embeddings, or has failed to compute them."""

    key: bytes
    destination: Address
    error: str | None = None


# Messages between workers. Each transfer has a link of its own, which the receiver closes.


class PullKV(WireMessage, frozen=True):
    """Asks for the KV state of a stage's first `num_tokens` tokens. The receiver has the pages before `first_page`."""

    stage_id: str
    identity: bytes  # A hash of the weights and the cache formats, which must equal the sender's.
    first_page: int
    num_tokens: int


class KVChunk(WireMessage, frozen=True):
    """The payload is one page or the state snapshot. Pages come in order, and the snapshot comes last."""

    kind: BlockKind
    index: int


class ImageEmbeddings(WireMessage, frozen=True):
    """The payload holds one image's embeddings: [tokens, width] in float32."""

    identity: bytes  # A hash of the weights, which must equal the receiver's.
    key: bytes


class PullRefused(WireMessage, frozen=True):
    """The answer to a `PullKV` that the sender cannot serve."""

    cause: str


FrontEndMessage = (
    Hello | SharedPrompt | SharedSampling | ReleaseShared | AddRequest | AbortRequest | EncodeImage | CancelEncode
)
WorkerMessage = WorkerReport | EncodeDone
PeerMessage = PullKV | KVChunk | ImageEmbeddings | PullRefused
Message = FrontEndMessage | WorkerMessage | PeerMessage
DECODER = msgspec.msgpack.Decoder(Message)


class Link(Protocol):
    """A two-way connection. Messages arrive in order until it is lost. No method blocks or raises."""

    @property
    def unsent_bytes(self) -> int:
        """The bytes of the payloads that are still waiting to be sent."""

    def send(self, message: Message, payload: Payload = b"") -> None: ...

    def close(self) -> None:
        """Drops whatever is unsent, and has both ends' handlers told of the disconnection.

        Before that, this end's handler may still get messages that had already arrived.
        """


class MessageHandler(Protocol):
    """Receives what arrives on links."""

    def on_message(self, link: Link, message: Message, payload: Payload) -> None: ...

    def on_disconnect(self, link: Link) -> None:
        """This is the last call for a link, whether it was closed or lost."""


Connect = Callable[[Address], Link]
Clock = Callable[[], float]  # Returns the time in seconds, which may be simulated.
