"""Tests that the engine goes on while the disk is slow, and that late reads and writes harm nothing."""

import contextlib
import threading

import pytest

from headrace.scheduler.sequence import RequestStatus
from tests.engine.support import (
    ATTENTION_ONLY,
    HYBRID,
    Client,
    count_every_block,
    drain,
    flush_disk_cache,
    make_engine,
    serve,
)
from tests.support import random_tokens

LAYOUTS = pytest.mark.parametrize("layout", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention-only"])
PROMPT = random_tokens(1000)


def engine_on(folder, layout, blocks=100):
    return make_engine(blocks, layout, reuse=True, disk=(folder, 10**9))


def restarted_after(prompt, folder, layout):
    engine = engine_on(folder, layout)
    serve(engine, Client(prompt, 1))
    flush_disk_cache(engine)
    return engine_on(folder, layout)


@contextlib.contextmanager
def stalled_disk(engine):
    is_released = threading.Event()
    engine.scheduler.connectors[0]._io.submit(is_released.wait)
    try:
        yield
    finally:
        is_released.set()


@LAYOUTS
def test_a_stream_gets_a_token_in_every_step_while_a_read_and_a_write_are_stalled(tmp_path, layout):
    engine = restarted_after(PROMPT, tmp_path, layout)
    stream = Client([1], 50)
    reader = Client(PROMPT, 5)
    with stalled_disk(engine):
        serve(engine, Client(random_tokens(200, seed=1), 1))
        assert engine.scheduler.cache.unsaved_snapshots
        engine.add_request(stream.request)
        loading = engine.add_request(reader.request)
        for _ in range(30):
            engine.step()
        assert len(stream.tokens) == 30
        assert loading.status is RequestStatus.WAITING_FOR_REMOTE_KVS
    drain(engine)
    reader.check()
    assert reader.cached_tokens >= 960


@LAYOUTS
def test_a_request_that_is_aborted_during_its_read_leaves_its_blocks_to_the_next(tmp_path, layout):
    engine = restarted_after(PROMPT, tmp_path, layout)
    aborted = Client(PROMPT, 5)
    successor = Client(random_tokens(1000, seed=1), 200)
    with stalled_disk(engine):
        engine.add_request(aborted.request)
        engine.step()
        engine.abort_request(aborted.request)
        engine.add_request(successor.request)
        while not successor.tokens:
            engine.step()
    drain(engine)
    flush_disk_cache(engine)
    successor.check()
    count_every_block(engine)


def test_a_queued_read_is_dropped_if_its_request_has_been_preempted_and_has_resumed(tmp_path):
    engine = restarted_after(PROMPT, tmp_path, ATTENTION_ONLY)
    client = Client(PROMPT[:300], 20)
    with stalled_disk(engine):
        engine.add_request(Client(PROMPT, 1).request)
        sequence = engine.add_request(client.request)
        engine.step()
        assert sequence.status is RequestStatus.WAITING_FOR_REMOTE_KVS
        engine.scheduler._preempt_request(sequence)
        serve_without_loads(engine, client)
    while engine.has_requests:
        engine.step()
        count_every_block(engine)
    flush_disk_cache(engine)
    count_every_block(engine)
    client.check()


def serve_without_loads(engine, client):
    """Runs a request until its first token, as if the disk cache had no prefix for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine.scheduler.connectors[0], "get_num_matched_tokens", lambda sequence, num_local_tokens: 0)
        while not client.tokens:
            engine.step()


def test_a_prompt_waits_for_unsaved_snapshots_even_if_the_attempt_evicts_its_own_prefix(tmp_path):
    engine = engine_on(tmp_path, ATTENTION_ONLY, blocks=10)
    serve(engine, Client([1] * 256, 1))
    flush_disk_cache(engine)
    client = Client([1] * 128 + [3] * 400, 1)
    with stalled_disk(engine):
        serve(engine, Client([2] * 320, 1))
        engine.add_request(client.request)
        engine.step()
        assert len(engine.scheduler.waiting) == 1
    drain(engine)
    client.check()
    count_every_block(engine)
