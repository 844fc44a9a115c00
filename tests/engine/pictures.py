"""Images and a fake vision tower, for the model runner without tensors."""

from dataclasses import replace

import numpy as np

from headrace.core.multimodal import ImageInput, ImagePlaceholder
from headrace.core.plan import StepPlan
from tests.engine.support import Client, HashRunner

IMAGE_START_TOKEN = 8
PLACEHOLDER_TOKEN = 9
SIZES = (1, 30, 30, 70)  # The number of tokens in each of the images.
IMAGES = [ImageInput(bytes([n]), np.zeros((1, size), np.uint8), (), ()) for n, size in enumerate(SIZES)]


def embeddings(image):
    """Returns one integer for each of the image's tokens, which no other image has."""
    return [1000 * (1 + image.key[0]) + row for row in range(image.tokens)]


def fake_vision_tower(image):
    yield
    return embeddings(image)


class MultimodalHashRunner(HashRunner):
    """Hashes an image's embeddings in place of its placeholder tokens."""

    def run(self, plan):
        assert sum(map(len, self.encoder.embeddings.values())) <= max(SIZES)
        return super().run(StepPlan(tuple(map(self._with_embeddings, plan.spans)), plan.drafting))

    def _with_embeddings(self, span):
        given = {at: row for start, key in span.images for at, row in enumerate(self.encoder.embeddings[key], start)}
        return replace(span, tokens=tuple(given.get(at, token) for at, token in enumerate(span.tokens, span.start)))


def client_of(parts, max_tokens, **params):
    """Returns a client that sends placeholder tokens, and expects the output for the images' embeddings.

    Each part is an image or a list of tokens.
    """
    embedded_prompt = []
    sent_prompt = []
    placeholders = []
    for part in parts:
        if isinstance(part, ImageInput):
            placeholders.append(ImagePlaceholder(len(sent_prompt) + 1, part))
            embedded_prompt += [IMAGE_START_TOKEN, *embeddings(part)]
            sent_prompt += [IMAGE_START_TOKEN, *[PLACEHOLDER_TOKEN] * part.tokens]
        else:
            embedded_prompt += part
            sent_prompt += part
    client = Client(embedded_prompt, max_tokens, **params)
    client.sent = replace(client.request, prompt=Client(sent_prompt, 0).request.prompt, images=placeholders)
    return client
