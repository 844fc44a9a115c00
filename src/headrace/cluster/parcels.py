"""Requests and pictures as messages, and back."""

import math
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from headrace.cluster.messages import Address, Payload, Pixels, Submit
from headrace.core.pictures import Picture, Placement
from headrace.core.request import Guide, Handover, Request, Rules, Update
from headrace.core.sampling import SamplingParams

# What a worker needs in order to draw. The front end reads the reply, so stop strings stay there.
_DRAWING = (
    "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias",
    "logprobs",
)  # fmt: skip
_LARGEST = 2**31 - 1


def pack(
    request: Request, replied: Sequence[int], leg: str, handover: Handover, source: tuple[Address, str] | None,
    with_pixels: bool,
) -> tuple[Submit, bytes]:  # fmt: skip
    """To a worker that only gives, the reply so far is just more prompt."""
    params, prompt, reply = request.params, request.prompt.tobytes(), array("i", replied).tobytes()
    sampling = {name: getattr(params, name) for name in _DRAWING}
    sampling |= dict(top_k=min(params.top_k or 0, _LARGEST), min_tokens=min(params.min_tokens, _LARGEST))
    sampling |= dict(prompt_logprobs=None if replied else params.prompt_logprobs)
    rules = request.guide.rules if request.guide else None
    if handover.gives is not None:
        prompt, reply, sampling, rules = prompt + reply, b"", {}, None
    with_pixels &= not handover.lends
    pictures = [(start, describe(picture, with_pixels)) for start, picture in request.pictures]
    message = Submit(
        leg, prompt, reply, sampling, request.max_tokens, request.seed % 2**64, sorted(request.stop_tokens),
        request.salt, list(request.boundaries), pictures, rules, list(request.banned), handover, source,
    )  # fmt: skip
    return message, b"".join(picture.patches.tobytes() for _, picture in request.pictures if with_pixels)


def unpack(
    message: Submit, payload: Payload, listener: Callable[[Update], None], guide: Callable[[Rules], Guide]
) -> Request:
    pictures, rest = [], memoryview(payload)
    for start, pixels in message.pictures:
        pictures.append(Placement(start, picture_of(pixels, rest)))
        rest = rest[math.prod(pixels.shape) :]
    return Request(
        array("i", message.prompt),
        SamplingParams(**message.sampling),
        message.max_tokens,
        message.seed,
        frozenset(message.stop_tokens),
        listener,
        message.salt,
        message.boundaries,
        pictures,
        guide(message.rules) if message.rules else None,
        tuple(message.banned),
        array("i", message.replied),
        message.handover,
    )


def describe(picture: Picture, with_pixels: bool = True) -> Pixels:
    shape = picture.patches.shape if with_pixels else (1, picture.tokens, 0)
    return Pixels(picture.key, shape, picture.mean, picture.deviation)


def picture_of(pixels: Pixels, payload: Payload) -> Picture:
    patches = np.frombuffer(payload, np.uint8)[: math.prod(pixels.shape)].reshape(pixels.shape)
    return Picture(pixels.key, patches, pixels.mean, pixels.deviation)
