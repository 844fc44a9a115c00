"""Requests and pictures as messages, and back."""

import math
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from headrace.cluster.messages import (
    AddRequest,
    Address,
    ImageHeader,
    Link,
    Payload,
    ReleaseShared,
    SharedPrompt,
    SharedSampling,
)
from headrace.core.multimodal import ImageInput, ImagePlaceholder
from headrace.core.request import EngineOutput, GrammarMatcher, GrammarSpec, KVTransferParams, Request
from headrace.core.sampling import SamplingParams
from headrace.core.tokens import Tokens

# What a worker needs in order to draw. The front end reads the reply, so stop strings stay there.
_DRAWING = (
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
    "logprobs", "prompt_logprobs",
)  # fmt: skip
_LARGEST = 2**31 - 1


class _ReceivedPrompt(NamedTuple):
    tokens: Tokens
    boundaries: list[int]
    images: list[ImagePlaceholder]


class _ReceivedSampling(NamedTuple):
    params: SamplingParams
    stop_tokens: frozenset[int]
    rules: GrammarSpec | None
    banned: tuple[int, ...]


_NO_SAMPLING = _ReceivedSampling(SamplingParams(), frozenset(), None, ())


@dataclass
class _SharedEntry:
    name: int
    key: Hashable
    source: Request  # Kept, so that no other object can take the identities in its key.
    stages: int = 0


class RequestSerializer:
    """Sends legs over one link. The choices of a call share one copy of their prompt and their sampling parameters."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._names = count()
        self._shares: dict[Hashable, _SharedEntry] = {}
        self._used_by_leg: dict[str, list[_SharedEntry]] = {}

    def submit(
        self,
        request: Request,
        replied: Tokens,
        stage: str,
        kv_transfer_params: KVTransferParams,
        source: tuple[Address, str] | None,
        with_pixels: bool,
    ) -> None:
        prompt = self._share_prompt(request, with_pixels and not kv_transfer_params.is_cache_only)
        sampling = self._share_sampling(request) if kv_transfer_params.num_tokens_to_send is None else None
        self._used_by_leg[stage] = [prompt, sampling] if sampling else [prompt]
        for share in self._used_by_leg[stage]:
            share.stages += 1
        message = AddRequest(
            stage_id=stage,
            parent_id=request.parent_id,
            prompt_id=prompt.name,
            sampling_id=sampling.name if sampling else None,
            output_tokens=replied.tobytes(),
            max_tokens=request.max_tokens,
            seed=request.seed % 2**64,
            salt=request.cache_salt,
            kv_transfer_params=kv_transfer_params,
            source=source,
        )
        self._link.send(message)

    def release(self, stage: str) -> None:
        """For a leg that has ended, whether or not it was ever sent."""
        for share in self._used_by_leg.pop(stage, ()):
            share.stages -= 1
            if not share.stages:
                if self._shares.get(share.key) is share:
                    del self._shares[share.key]
                self._link.send(ReleaseShared(share.name))

    def _share_prompt(self, request: Request, with_pixels: bool) -> _SharedEntry:
        key = (prompt_identity(request), with_pixels)
        if key not in self._shares:
            share = self._shares[key] = _SharedEntry(next(self._names), key, request)
            images = [(start, image_header(image, with_pixels)) for start, image in request.images]
            patches = b"".join(image.patches.tobytes() for _, image in request.images if with_pixels)
            self._link.send(
                SharedPrompt(share.name, request.prompt.tobytes(), list(request.message_ends), images), patches
            )
        return self._shares[key]

    def _share_sampling(self, request: Request) -> _SharedEntry:
        key = ("sampling", request.parent_id)
        fields = _sampling_fields(request)
        if key not in self._shares or _sampling_fields(self._shares[key].source) != fields:
            share = self._shares[key] = _SharedEntry(next(self._names), key, request)
            params, stop_tokens, rules, banned = fields
            self._link.send(SharedSampling(share.name, params, sorted(stop_tokens), rules, list(banned)))
        return self._shares[key]


class RequestDeserializer:
    """Turns the messages of one front end's `Packer` into requests."""

    def __init__(self, make_guide: Callable[[GrammarSpec], GrammarMatcher]) -> None:
        self._make_guide = make_guide
        self.prompts: dict[int, _ReceivedPrompt] = {}
        self.samplings: dict[int, _ReceivedSampling] = {}

    def update_shared(self, message: SharedPrompt | SharedSampling | ReleaseShared, payload: Payload) -> None:
        match message:
            case SharedPrompt():
                images = []
                rest = memoryview(payload)
                for start, pixels in message.images:
                    images.append(ImagePlaceholder(start, image_from_payload(pixels, rest)))
                    rest = rest[math.prod(pixels.shape) :]
                self.prompts[message.shared_id] = _ReceivedPrompt(
                    array("i", message.tokens), message.boundaries, images
                )
            case SharedSampling():
                params = SamplingParams(**message.params)
                stop_tokens = frozenset(message.stop_tokens)
                self.samplings[message.shared_id] = _ReceivedSampling(
                    params, stop_tokens, message.rules, tuple(message.banned)
                )
            case ReleaseShared():
                self.prompts.pop(message.shared_id, None)
                self.samplings.pop(message.shared_id, None)

    def build_request(self, message: AddRequest, listener: Callable[[EngineOutput], None]) -> Request:
        prompt = self.prompts[message.prompt_id]
        sampling = _NO_SAMPLING if message.sampling_id is None else self.samplings[message.sampling_id]
        return Request(
            prompt=prompt.tokens,
            params=sampling.params,
            max_tokens=message.max_tokens,
            seed=message.seed,
            stop_tokens=sampling.stop_tokens,
            on_output=listener,
            cache_salt=message.salt,
            message_ends=prompt.boundaries,
            images=prompt.images,
            grammar_matcher=self._make_guide(sampling.rules) if sampling.rules else None,
            banned_tokens=sampling.banned,
            resumed_output=array("i", message.output_tokens),
            kv_transfer_params=message.kv_transfer_params,
            parent_id=message.parent_id,
        )


def prompt_identity(request: Request) -> Hashable:
    """Equal for requests that hold the very same prompt, for as long as they live. No token is compared."""
    images = id(request.images) if request.images else None
    boundaries = id(request.message_ends) if request.message_ends else None
    return id(request.prompt), images, boundaries, request.cache_salt


def _sampling_fields(request: Request) -> tuple[dict[str, Any], frozenset[int], GrammarSpec | None, tuple[int, ...]]:
    params = {name: getattr(request.params, name) for name in _DRAWING}
    params["top_k"] = min(request.params.top_k or 0, _LARGEST)
    params["min_tokens"] = min(request.params.min_tokens, _LARGEST)
    return (
        params,
        request.stop_tokens,
        request.grammar_matcher.rules if request.grammar_matcher else None,
        request.banned_tokens,
    )


def image_header(image: ImageInput, with_pixels: bool = True) -> ImageHeader:
    shape = image.patches.shape if with_pixels else (1, image.tokens, 0)
    return ImageHeader(image.key, shape, image.mean, image.deviation)


def image_from_payload(pixels: ImageHeader, payload: Payload) -> ImageInput:
    patches = np.frombuffer(payload, np.uint8)[: math.prod(pixels.shape)].reshape(pixels.shape)
    return ImageInput(pixels.key, patches, pixels.mean, pixels.deviation)
