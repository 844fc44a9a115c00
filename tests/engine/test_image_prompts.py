"""Tests the real scheduler, cache and encoder on images, with a model runner that hashes their embeddings."""

from hypothesis import given
from hypothesis import strategies as st

from headrace.core.multimodal import EncoderCache
from headrace.worker.encoder import VisionEncoder
from tests.engine.pictures import IMAGES, SIZES, MultimodalHashRunner, client_of, fake_vision_tower
from tests.engine.support import ATTENTION_ONLY, HYBRID, count_every_block, make_engine

PARTS = st.lists(st.sampled_from([*IMAGES, [1], [2] * 40]), min_size=1, max_size=4)


@given(
    prompts=st.lists(st.tuples(PARTS, st.integers(1, 70), st.integers(0, 9)), min_size=1, max_size=6),
    layout=st.sampled_from([HYBRID, ATTENTION_ONLY]),
    blocks=st.sampled_from([10, 100]),
    max_num_batched_tokens=st.sampled_from([7, 512]),
)
def test_every_reply_follows_from_its_own_images(prompts, layout, blocks, max_num_batched_tokens):
    encoder = VisionEncoder(fake_vision_tower, EncoderCache(max(SIZES)))
    engine = make_engine(
        blocks,
        layout,
        MultimodalHashRunner,
        reuse=True,
        speculate="lookup",
        encoder=encoder,
        max_num_batched_tokens=max_num_batched_tokens,
    )
    clients = []
    for parts, max_tokens, steps in prompts:
        client = client_of(parts, max_tokens)
        clients.append(client)
        engine.add_request(client.sent)
        for _ in range(steps):
            engine.step()
            count_every_block(engine)
    for _ in range(5000):
        if engine.has_requests:
            engine.step()
    for client in clients:
        client.check()
    assert engine.scheduler.cache.num_used_blocks == 0
