"""Requests and pictures as messages, and back."""

import math
from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from headrace.cluster.messages import Address, Link, Payload, Pixels, SharedPrompt, SharedSampling, Submit, Unshare
from headrace.core.pictures import Picture, Placement
from headrace.core.request import Guide, Handover, Request, Rules, Update
from headrace.core.sampling import SamplingParams
from headrace.core.tokens import Tokens

# What a worker needs in order to draw. The front end reads the reply, so stop strings stay there.
_DRAWING = (
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
    "logprobs", "prompt_logprobs",
)  # fmt: skip
_LARGEST = 2**31 - 1


class _Prompt(NamedTuple):
    tokens: Tokens
    boundaries: list[int]
    pictures: list[Placement]


class _Sampling(NamedTuple):
    params: SamplingParams
    stop_tokens: frozenset[int]
    rules: Rules | None
    banned: tuple[int, ...]


_NO_SAMPLING = _Sampling(SamplingParams(), frozenset(), None, ())


@dataclass
class _Share:
    name: int
    key: Hashable
    source: Request  # Kept, so that no other object can take the identities in its key.
    legs: int = 0


class Packer:
    """Sends legs over one link. The choices of a call share one copy of their prompt and their sampling parameters."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._names = count()
        self._shares: dict[Hashable, _Share] = {}
        self._used_by_leg: dict[str, list[_Share]] = {}

    def submit(
        self,
        request: Request,
        replied: Tokens,
        leg: str,
        handover: Handover,
        source: tuple[Address, str] | None,
        with_pixels: bool,
    ) -> None:
        prompt = self._share_prompt(request, with_pixels and not handover.lends)
        sampling = self._share_sampling(request) if handover.gives is None else None
        self._used_by_leg[leg] = [prompt, sampling] if sampling else [prompt]
        for share in self._used_by_leg[leg]:
            share.legs += 1
        message = Submit(
            leg=leg,
            parent_id=request.parent_id,
            prompt=prompt.name,
            sampling=sampling.name if sampling else None,
            replied=replied.tobytes(),
            max_tokens=request.max_tokens,
            seed=request.seed % 2**64,
            salt=request.salt,
            handover=handover,
            source=source,
        )
        self._link.send(message)

    def release(self, leg: str) -> None:
        """For a leg that has ended, whether or not it was ever sent."""
        for share in self._used_by_leg.pop(leg, ()):
            share.legs -= 1
            if not share.legs:
                if self._shares.get(share.key) is share:
                    del self._shares[share.key]
                self._link.send(Unshare(share.name))

    def _share_prompt(self, request: Request, with_pixels: bool) -> _Share:
        key = (prompt_identity(request), with_pixels)
        if key not in self._shares:
            share = self._shares[key] = _Share(next(self._names), key, request)
            pictures = [(start, describe(picture, with_pixels)) for start, picture in request.pictures]
            patches = b"".join(picture.patches.tobytes() for _, picture in request.pictures if with_pixels)
            self._link.send(
                SharedPrompt(share.name, request.prompt.tobytes(), list(request.boundaries), pictures), patches
            )
        return self._shares[key]

    def _share_sampling(self, request: Request) -> _Share:
        key = ("sampling", request.parent_id)
        fields = _sampling_fields(request)
        if key not in self._shares or _sampling_fields(self._shares[key].source) != fields:
            share = self._shares[key] = _Share(next(self._names), key, request)
            params, stop_tokens, rules, banned = fields
            self._link.send(SharedSampling(share.name, params, sorted(stop_tokens), rules, list(banned)))
        return self._shares[key]


class Unpacker:
    """Turns the messages of one front end's `Packer` into requests."""

    def __init__(self, make_guide: Callable[[Rules], Guide]) -> None:
        self._make_guide = make_guide
        self.prompts: dict[int, _Prompt] = {}
        self.samplings: dict[int, _Sampling] = {}

    def take(self, message: SharedPrompt | SharedSampling | Unshare, payload: Payload) -> None:
        match message:
            case SharedPrompt():
                pictures = []
                rest = memoryview(payload)
                for start, pixels in message.pictures:
                    pictures.append(Placement(start, picture_of(pixels, rest)))
                    rest = rest[math.prod(pixels.shape) :]
                self.prompts[message.name] = _Prompt(array("i", message.tokens), message.boundaries, pictures)
            case SharedSampling():
                params = SamplingParams(**message.params)
                stop_tokens = frozenset(message.stop_tokens)
                self.samplings[message.name] = _Sampling(params, stop_tokens, message.rules, tuple(message.banned))
            case Unshare():
                self.prompts.pop(message.name, None)
                self.samplings.pop(message.name, None)

    def request(self, message: Submit, listener: Callable[[Update], None]) -> Request:
        prompt = self.prompts[message.prompt]
        sampling = _NO_SAMPLING if message.sampling is None else self.samplings[message.sampling]
        return Request(
            prompt=prompt.tokens,
            params=sampling.params,
            max_tokens=message.max_tokens,
            seed=message.seed,
            stop_tokens=sampling.stop_tokens,
            listener=listener,
            salt=message.salt,
            boundaries=prompt.boundaries,
            pictures=prompt.pictures,
            guide=self._make_guide(sampling.rules) if sampling.rules else None,
            banned=sampling.banned,
            replied=array("i", message.replied),
            handover=message.handover,
            parent_id=message.parent_id,
        )


def prompt_identity(request: Request) -> Hashable:
    """Equal for requests that hold the very same prompt, for as long as they live. No token is compared."""
    pictures = id(request.pictures) if request.pictures else None
    boundaries = id(request.boundaries) if request.boundaries else None
    return id(request.prompt), pictures, boundaries, request.salt


def _sampling_fields(request: Request) -> tuple[dict[str, Any], frozenset[int], Rules | None, tuple[int, ...]]:
    params = {name: getattr(request.params, name) for name in _DRAWING}
    params["top_k"] = min(request.params.top_k or 0, _LARGEST)
    params["min_tokens"] = min(request.params.min_tokens, _LARGEST)
    return params, request.stop_tokens, request.guide.rules if request.guide else None, request.banned


def describe(picture: Picture, with_pixels: bool = True) -> Pixels:
    shape = picture.patches.shape if with_pixels else (1, picture.tokens, 0)
    return Pixels(picture.key, shape, picture.mean, picture.deviation)


def picture_of(pixels: Pixels, payload: Payload) -> Picture:
    patches = np.frombuffer(payload, np.uint8)[: math.prod(pixels.shape)].reshape(pixels.shape)
    return Picture(pixels.key, patches, pixels.mean, pixels.deviation)
