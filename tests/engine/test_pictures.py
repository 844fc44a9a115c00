"""The real scheduler, cache and encoder with pictures, against a worker whose state hashes what it was shown."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.pictures import Picture, Placement
from headrace.core.plan import StepPlan
from headrace.worker.encoder import PictureEncoder
from tests.engine.support import ATTENTION_ONLY, HYBRID, Client, HashWorker, count_every_block, make_engine

MARKER, PLACEHOLDER, SIZES = 8, 9, (1, 30, 30, 70)
PICTURES = [Picture(bytes([n]), np.zeros((1, size), np.uint8), (), ()) for n, size in enumerate(SIZES)]


def embeddings(picture):
    return [1000 * (1 + picture.key[0]) + row for row in range(picture.tokens)]


def tower(picture):
    yield
    return embeddings(picture)


class Seeing(HashWorker):
    def run(self, plan):
        assert sum(map(len, self.encoder.embeddings.values())) <= max(SIZES)
        return super().run(StepPlan(tuple(map(self._shown, plan.spans)), plan.drafting))

    def _shown(self, span):
        given = {at: row for start, key in span.pictures for at, row in enumerate(self.encoder.embeddings[key], start)}
        return replace(span, tokens=tuple(given.get(at, token) for at, token in enumerate(span.tokens, span.start)))


def client_of(parts, max_tokens):
    """It expects the reply to its prompt as the model should see it, and asks with placeholders."""
    seen, asked, placements = [], [], []
    for part in parts:
        if isinstance(part, Picture):
            placements.append(Placement(len(asked) + 1, part))
        seen += [MARKER, *embeddings(part)] if isinstance(part, Picture) else part
        asked += [MARKER, *[PLACEHOLDER] * part.tokens] if isinstance(part, Picture) else part
    client = Client(seen, max_tokens)
    return client, replace(client.request, prompt=Client(asked, 0).request.prompt, pictures=placements)


PARTS = st.lists(st.sampled_from([*PICTURES, [1], [2] * 40]), min_size=1, max_size=4)


@given(
    prompts=st.lists(st.tuples(PARTS, st.integers(1, 70), st.integers(0, 9)), min_size=1, max_size=6),
    layout=st.sampled_from([HYBRID, ATTENTION_ONLY]),
    blocks=st.sampled_from([10, 100]),
    step_tokens=st.sampled_from([7, 512]),
)
def test_every_reply_follows_from_its_own_pictures(prompts, layout, blocks, step_tokens):
    engine = make_engine(blocks, layout, Seeing, reuse=True, speculate="lookup", step_tokens=step_tokens)
    engine.encoder = engine.scheduler.encoded = engine.worker.encoder = PictureEncoder(tower, max(SIZES))
    clients = []
    for parts, max_tokens, steps in prompts:
        client, request = client_of(parts, max_tokens)
        clients.append(client)
        engine.add(request)
        for _ in range(steps):
            engine.step()
            count_every_block(engine)
    for _ in range(5000):
        if engine.busy:
            engine.step()
    for client in clients:
        client.check()
    assert engine.scheduler.cache.used == 0
