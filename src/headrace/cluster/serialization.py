"""Turns requests and images into messages on a front end, and back again on a worker."""

import math
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from headrace.cluster.messages import AddRequest, ImageHeader, Link, ReleaseShared, SharedPrompt, SharedSampling
from headrace.comm.channel import Address, Payload
from headrace.core.multimodal import ImageInput, ImagePlaceholder
from headrace.core.request import EngineOutput, GrammarMatcher, GrammarSpec, KVTransferParams, PromptProgress, Request
from headrace.core.sampling import SamplingParams
from headrace.core.tokens import Tokens

# The fields of `SamplingParams` that a worker gets unchanged. The front end detokenises the output, so stop strings
# stay there.
_WORKER_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "prompt_logprobs",
)
# A client may send integers of any size, which MessagePack cannot hold. Any count above this acts like this one.
_MAX_COUNT = 2**31 - 1


class _SamplingFields(NamedTuple):
    """The contents of a `SharedSampling`, in a form that is quick to compare."""

    params: dict[str, Any]
    stop_tokens: frozenset[int]
    grammar_spec: GrammarSpec | None
    banned_tokens: tuple[int, ...]


@dataclass
class _SharedEntry:
    """A prompt or a set of sampling parameters that stages on one worker have in common."""

    shared_id: int
    key: Hashable
    request: Request  # The first to use it. Keeping it alive also keeps the object ids in `key` unique.
    num_stages: int = 0
    is_sent: bool = False


class _Reservation(NamedTuple):
    request: Request
    with_pixels: bool
    prompt: _SharedEntry
    sampling: _SharedEntry | None


class RequestSerializer:
    """Sends stages to one worker, with each prompt and each call's sampling parameters sent only once.

    A stage is reserved when it is routed, which may be long before it is sent. The worker keeps a shared prompt or
    set of parameters until every stage that reserved it has been released.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._shared_ids = count()
        self._entries: dict[Hashable, _SharedEntry] = {}
        self._reservations: dict[str, _Reservation] = {}  # The keys are stage ids.

    def reserve(self, stage_id: str, request: Request, *, with_pixels: bool, with_sampling: bool) -> None:
        """Notes what a stage will need on this worker, and sends nothing yet."""
        prompt = self._prompt_entry(request, with_pixels)
        prompt.num_stages += 1
        sampling = None
        if with_sampling:
            sampling = self._sampling_entry(request)
            sampling.num_stages += 1
        self._reservations[stage_id] = _Reservation(request, with_pixels, prompt, sampling)

    def send(
        self,
        stage_id: str,
        output_tokens: Tokens,
        kv_transfer_params: KVTransferParams,
        source: tuple[Address, str] | None,
    ) -> None:
        """Sends a reserved stage, after its prompt and sampling parameters if the worker does not have them yet."""
        request, with_pixels, prompt, sampling = self._reservations[stage_id]
        if not prompt.is_sent:
            self._send_prompt(prompt, with_pixels)
        if sampling and not sampling.is_sent:
            self._send_sampling(sampling)
        message = AddRequest(
            stage_id=stage_id,
            parent_id=request.parent_id,
            prompt_id=prompt.shared_id,
            sampling_id=sampling.shared_id if sampling else None,
            output_tokens=output_tokens.tobytes(),
            max_tokens=request.max_tokens,
            seed=request.seed % 2**64,
            cache_salt=request.cache_salt,
            kv_transfer_params=kv_transfer_params,
            source=source,
            reports_progress=request.on_progress is not None and not output_tokens,
        )
        self._link.send(message)

    def release(self, stage_id: str) -> None:
        """Ends a stage's reservation, whether or not the stage was ever sent."""
        reservation = self._reservations.pop(stage_id)
        self._release_entry(reservation.prompt)
        if reservation.sampling:
            self._release_entry(reservation.sampling)

    def _prompt_entry(self, request: Request, with_pixels: bool) -> _SharedEntry:
        key = (prompt_identity(request), with_pixels)
        return self._entries.get(key) or self._add_entry(key, request)

    def _sampling_entry(self, request: Request) -> _SharedEntry:
        # Requests that belong to no call all have the same key, so the contents must be compared too.
        key = ("sampling", request.parent_id)
        entry = self._entries.get(key)
        if entry and _sampling_fields(entry.request) == _sampling_fields(request):
            return entry
        return self._add_entry(key, request)

    def _add_entry(self, key: Hashable, request: Request) -> _SharedEntry:
        entry = _SharedEntry(next(self._shared_ids), key, request)
        self._entries[key] = entry
        return entry

    def _release_entry(self, entry: _SharedEntry) -> None:
        entry.num_stages -= 1
        if entry.num_stages > 0:
            return
        if self._entries.get(entry.key) is entry:
            del self._entries[entry.key]
        if entry.is_sent:
            self._link.send(ReleaseShared(entry.shared_id))

    def _send_prompt(self, entry: _SharedEntry, with_pixels: bool) -> None:
        request = entry.request
        message = SharedPrompt(
            shared_id=entry.shared_id,
            tokens=request.prompt.tobytes(),
            message_ends=list(request.message_ends),
            images=[(start, image_header(image, with_pixels)) for start, image in request.images],
        )
        patches = b"".join(image.patches.tobytes() for _, image in request.images) if with_pixels else b""
        self._link.send(message, patches)
        entry.is_sent = True

    def _send_sampling(self, entry: _SharedEntry) -> None:
        fields = _sampling_fields(entry.request)
        message = SharedSampling(
            shared_id=entry.shared_id,
            params=fields.params,
            stop_tokens=sorted(fields.stop_tokens),
            rules=fields.grammar_spec,
            banned_tokens=list(fields.banned_tokens),
        )
        self._link.send(message)
        entry.is_sent = True


class _ReceivedPrompt(NamedTuple):
    tokens: Tokens
    message_ends: list[int]
    images: list[ImagePlaceholder]


class _ReceivedSampling(NamedTuple):
    params: SamplingParams
    stop_tokens: frozenset[int]
    grammar_spec: GrammarSpec | None
    banned_tokens: tuple[int, ...]


_NO_SAMPLING = _ReceivedSampling(SamplingParams(), stop_tokens=frozenset(), grammar_spec=None, banned_tokens=())


class RequestDeserializer:
    """Turns the messages of one front end's `RequestSerializer` into requests."""

    def __init__(self, make_grammar_matcher: Callable[[GrammarSpec], GrammarMatcher]) -> None:
        self._make_grammar_matcher = make_grammar_matcher
        # The keys of both are shared ids.
        self.prompts: dict[int, _ReceivedPrompt] = {}
        self.samplings: dict[int, _ReceivedSampling] = {}

    def update_shared(self, message: SharedPrompt | SharedSampling | ReleaseShared, payload: Payload) -> None:
        """Stores or drops something that later stages refer to. Sampling parameters are validated here, once."""
        match message:
            case SharedPrompt():
                self.prompts[message.shared_id] = _read_prompt(message, payload)
            case SharedSampling():
                self.samplings[message.shared_id] = _ReceivedSampling(
                    params=SamplingParams(**message.params),
                    stop_tokens=frozenset(message.stop_tokens),
                    grammar_spec=message.rules,
                    banned_tokens=tuple(message.banned_tokens),
                )
            case ReleaseShared():
                self.prompts.pop(message.shared_id, None)
                self.samplings.pop(message.shared_id, None)

    def build_request(
        self,
        message: AddRequest,
        on_output: Callable[[EngineOutput], None],
        on_progress: Callable[[PromptProgress], None] | None = None,
    ) -> Request:
        prompt = self.prompts[message.prompt_id]
        sampling = _NO_SAMPLING if message.sampling_id is None else self.samplings[message.sampling_id]
        grammar_matcher = self._make_grammar_matcher(sampling.grammar_spec) if sampling.grammar_spec else None
        return Request(
            prompt=prompt.tokens,
            params=sampling.params,
            max_tokens=message.max_tokens,
            seed=message.seed,
            stop_tokens=sampling.stop_tokens,
            on_output=on_output,
            cache_salt=message.cache_salt,
            message_ends=prompt.message_ends,
            images=prompt.images,
            grammar_matcher=grammar_matcher,
            banned_tokens=sampling.banned_tokens,
            resumed_output=array("i", message.output_tokens),
            kv_transfer_params=message.kv_transfer_params,
            parent_id=message.parent_id,
            on_progress=on_progress if message.reports_progress else None,
        )


def prompt_identity(request: Request) -> Hashable:
    """Returns a key that is equal for requests that hold the very same prompt objects, as a call's choices do.

    It is made of object ids, so no token is compared, and it is valid only while the request is alive.
    """
    images_id = id(request.images) if request.images else None
    message_ends_id = id(request.message_ends) if request.message_ends else None
    return id(request.prompt), images_id, message_ends_id, request.cache_salt


def image_header(image: ImageInput, with_pixels: bool = True) -> ImageHeader:
    """Without pixels, the header's shape describes an empty array that still has the image's number of tokens."""
    shape = image.patches.shape if with_pixels else (1, image.tokens, 0)
    return ImageHeader(image.key, shape, image.mean, image.deviation)


def image_from_payload(header: ImageHeader, payload: Payload) -> ImageInput:
    """Rebuilds an image whose patches are at the start of `payload`, without copying them."""
    patches = np.frombuffer(payload, np.uint8)[: math.prod(header.shape)].reshape(header.shape)
    return ImageInput(header.key, patches, header.mean, header.deviation)


def _sampling_fields(request: Request) -> _SamplingFields:
    params = {name: getattr(request.params, name) for name in _WORKER_SAMPLING_FIELDS}
    params["top_k"] = min(request.params.top_k or 0, _MAX_COUNT)
    params["min_tokens"] = min(request.params.min_tokens, _MAX_COUNT)
    grammar_spec = request.grammar_matcher.rules if request.grammar_matcher else None
    return _SamplingFields(params, request.stop_tokens, grammar_spec, request.banned_tokens)


def _read_prompt(message: SharedPrompt, payload: Payload) -> _ReceivedPrompt:
    images = []
    remaining = memoryview(payload)
    for start, header in message.images:
        images.append(ImagePlaceholder(start, image_from_payload(header, remaining)))
        remaining = remaining[math.prod(header.shape) :]
    return _ReceivedPrompt(array("i", message.tokens), message.message_ends, images)
