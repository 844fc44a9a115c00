"""The messages of a pipeline.

The driver has a link to every stage, and sends each of them all plans and block operations in the same order. A stage
runs them in that order, so an operation on a block always finds what the plans before it have written. Activations go
directly from each stage to the next, and the last stage sends the results to the driver.
"""

import msgspec

from headrace.comm.channel import Address, WireMessage
from headrace.core.load import ExpertCacheStats
from headrace.core.plan import StepResult
from headrace.core.state import BlockKind
from headrace.worker.block_table_diffs import EncodedPlan

# TCP carries a link through a shorter cut with nothing lost. A process that dies closes its links at once.
MAX_MISSED_HEARTBEATS = 30


# Messages from the driver to a stage. A `call_id` is larger than all before it.


class Connect(WireMessage, frozen=True):
    """The first on a link. The stage forgets its earlier links and work, and answers once it has reached the next."""

    call_id: int
    next_stage: Address | None


class ImageEmbeddings(WireMessage, frozen=True):
    """The payload has an image's embeddings for the next step, [tokens, width] in float32."""

    key: bytes
    width: int


class RunStep(WireMessage, frozen=True):
    """A plan for the MTP layer goes only to the last stage."""

    call_id: int
    plan: EncodedPlan
    image_keys: list[bytes] | None  # The images whose embeddings the stage keeps from now on. None changes nothing.


class CancelSpans(WireMessage, frozen=True):
    """Nobody wants these spans of a step any more. Unlike the other messages, this one acts at once."""

    call_id: int
    indices: list[int]


class CopyBlocks(WireMessage, frozen=True):
    source: list[int]
    target: list[int]


class SettleSlot(WireMessage, frozen=True):
    slot: tuple[int, ...]
    position: int
    pending: int


class ReadBlocks(WireMessage, frozen=True):
    call_id: int
    kind: BlockKind
    blocks: list[int]


class WriteBlocks(WireMessage, frozen=True):
    """The payload has this stage's part of a page or a snapshot."""

    call_id: int
    kind: BlockKind
    blocks: list[int]


# Messages between neighbouring stages.


class Hello(WireMessage, frozen=True):
    """A stage's first message to the next, which answers with `Done`."""

    call_id: int


class Activations(WireMessage, frozen=True):
    """The payload has the residual stream of a step, [tokens, width] in float32, unless no span is left to compute."""

    call_id: int
    span_errors: dict[int, str]  # The spans that have dropped out so far, by their indices.


# Messages from a stage to the driver.


class Done(WireMessage, frozen=True):
    """The answer to `Connect`, `WriteBlocks` or `ReadBlocks`. For the last, the payload has the bytes."""

    call_id: int


class StepDone(WireMessage, frozen=True):
    call_id: int
    results: StepResult


class Progress(WireMessage, frozen=True):
    """A stage that streams experts sends this while a step runs, and after it."""

    call_id: int
    expert_stats: ExpertCacheStats


OrderedMessage = ImageEmbeddings | RunStep | CopyBlocks | SettleSlot | ReadBlocks | WriteBlocks
StageMessage = Connect | OrderedMessage | CancelSpans | Hello | Activations | Done
DriverMessage = Done | StepDone | Progress
STAGE_DECODER = msgspec.msgpack.Decoder(StageMessage)
DRIVER_DECODER = msgspec.msgpack.Decoder(DriverMessage)
