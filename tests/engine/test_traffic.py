"""A property test of the engine: random traffic, with every feature, under memory pressure."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.engine.engine import MAX_STATE_LOSSES
from headrace.engine.executor import InlineExecutor
from tests.engine.support import (
    ATTENTION_ONLY,
    HYBRID,
    Client,
    PipelinedExecutor,
    call_of,
    count_every_block,
    flush_disk_cache,
    make_engine,
)
from tests.support import random_tokens

ARRIVALS = st.lists(
    st.fixed_dictionaries(
        dict(
            # A prompt is an earlier conversation (`parent`), less its last `dropped` tokens, plus `added` new ones.
            parent=st.integers(0, 20),
            dropped=st.sampled_from([0, 0, 1, 2, 9, 40, 100, 1000]),
            added=st.sampled_from([0, 1, 5, 63, 64, 150, 300]),
            reply=st.integers(0, 90),
            steps_before=st.sampled_from([0, 0, 1, 3, 10, 200]),
            abort=st.none() | st.none() | st.integers(0, 20),  # This picks a request to abort.
            stops=st.sampled_from([(), (), (0,)]),
            salt=st.sampled_from([b"", b"", b"", b"other"]),
            call=st.sampled_from([None, 0, 0, 1]),
            n=st.sampled_from([1, 1, 1, 3]),
            loses_state=st.sampled_from([False, False, False, True]),  # A pipeline stage dies before it arrives.
            prompt_logprobs=st.sampled_from([None, None, None, 0]),
        )
    ),
    min_size=2,
    max_size=12,
)
ENGINES = st.fixed_dictionaries(
    dict(
        blocks=st.sampled_from([11, 13, 18, 30, 200]),
        layout=st.sampled_from([HYBRID, HYBRID, ATTENTION_ONLY]),
        reuse=st.sampled_from([True, True, True, False]),
        speculate=st.sampled_from([None, "lookup", "mtp", "auto"]),
        max_num_batched_tokens=st.integers(8, 200),
        executor=st.sampled_from([InlineExecutor, PipelinedExecutor]),
        max_num_seqs=st.integers(1, 6),
        replay_tokens=st.sampled_from([None, 2, 6]),
        decode_steps_per_prefill=st.sampled_from([0, 0, 5]),
    )
)


@settings(max_examples=200)
@given(arrivals=ARRIVALS, setup=ENGINES, disk_bytes=st.sampled_from([0, 0, 40_000, 10**9]))
def test_every_request_gets_its_own_tokens_and_every_block_is_accounted_for(arrivals, setup, disk_bytes):
    with tempfile.TemporaryDirectory() as folder:
        disk = (Path(folder), disk_bytes) if disk_bytes and setup["reuse"] else None
        engine, clients = make_engine(disk=disk, **setup), []
        num_losses = 0

        def run(steps):
            for _ in range(steps):
                if not engine.has_requests:
                    engine.tidy()
                    break
                engine.step()
                count_every_block(engine)

        for seed, arrival in enumerate(arrivals):
            run(arrival["steps_before"])
            if arrival["loses_state"] and setup["executor"] is PipelinedExecutor and num_losses < MAX_STATE_LOSSES - 1:
                engine.executor.lose_state()
                num_losses += 1
            parent = clients and clients[arrival["parent"] % len(clients)]
            history = [*parent.request.prompt, *parent.tokens] if parent else []
            prompt = history[: max(0, len(history) - arrival["dropped"])] + random_tokens(arrival["added"], seed, 3)
            options = {name: arrival[name] for name in ("salt", "prompt_logprobs")}
            choices = [
                Client(prompt[:420] or [1], arrival["reply"], arrival["stops"], **options) for _ in range(arrival["n"])
            ]
            for client in call_of(arrival["call"], choices):
                clients.append(client)
                engine.add_request(client.request)
            if arrival["abort"] is not None:
                engine.abort_request(clients[arrival["abort"] % len(clients)].request)
        run(100_000)
        while setup["executor"] is PipelinedExecutor and engine.executor.statuses:
            engine.tidy()
        flush_disk_cache(engine)
        assert sum(path.stat().st_size for path in Path(folder).iterdir()) <= disk_bytes

    assert not engine.has_requests and engine.scheduler.cache.num_used_blocks == 0
    for client in clients:
        client.check()
        assert client.finish_reason != "error"
    for plan in engine.executor.runner.plans:
        assert 0 < sum(len(span.tokens) for span in plan.spans) <= setup["max_num_batched_tokens"]
        assert len(plan.spans) <= setup["max_num_seqs"]
