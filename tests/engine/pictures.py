"""Pictures for the worker without tensors."""

from dataclasses import replace

import numpy as np

from headrace.core.multimodal import ImageInput, ImagePlaceholder
from headrace.core.plan import StepPlan
from tests.engine.support import Client, HashRunner

MARKER, PLACEHOLDER, SIZES = 8, 9, (1, 30, 30, 70)
IMAGES = [ImageInput(bytes([n]), np.zeros((1, size), np.uint8), (), ()) for n, size in enumerate(SIZES)]


def embeddings(image):
    return [1000 * (1 + image.key[0]) + row for row in range(image.tokens)]


def tower(image):
    yield
    return embeddings(image)


class Seeing(HashRunner):
    def run(self, plan):
        assert sum(map(len, self.encoder.embeddings.values())) <= max(SIZES)
        return super().run(StepPlan(tuple(map(self._shown, plan.spans)), plan.drafting))

    def _shown(self, span):
        given = {at: row for start, key in span.images for at, row in enumerate(self.encoder.embeddings[key], start)}
        return replace(span, tokens=tuple(given.get(at, token) for at, token in enumerate(span.tokens, span.start)))


def client_of(parts, max_tokens, **params):
    """It expects the reply to its prompt as the model should see it, and asks with placeholders."""
    seen, asked, placements = [], [], []
    for part in parts:
        if isinstance(part, ImageInput):
            placements.append(ImagePlaceholder(len(asked) + 1, part))
        seen += [MARKER, *embeddings(part)] if isinstance(part, ImageInput) else part
        asked += [MARKER, *[PLACEHOLDER] * part.tokens] if isinstance(part, ImageInput) else part
    client = Client(seen, max_tokens, **params)
    client.sent = replace(client.request, prompt=Client(asked, 0).request.prompt, images=placements)
    return client
