"""Tests how requests are routed, and what is transferred between workers."""

import pytest

from benchmarks.routing import RoundRobin
from headrace.cluster import dispatcher, endpoint
from headrace.cluster.router import MAX_LOCAL_PREFILL_TOKENS
from headrace.core.errors import OverloadError
from tests.cluster.support import Cluster, text
from tests.engine.pictures import IMAGES, client_of
from tests.engine.support import ATTENTION_ONLY, HYBRID, Client

LAYOUTS = pytest.mark.parametrize("layout", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention"])


def pages_sent(cluster):
    """Returns the indices of the pages that have been sent since the last call."""
    pages = [chunk.index for _, chunk in cluster.pieces if chunk.kind == "page"]
    cluster.pieces = []
    return pages


@LAYOUTS
@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("length", [128, 129, 130, 500])
def test_every_token_is_computed_once_and_the_last_prompt_token_on_the_decode_worker(layout, reuse, length):
    cluster = Cluster(layout=layout, reuse=reuse)
    assert cluster.serve(Client(text(length), 10)).cached_tokens == 0
    assert (cluster.computed("prefill"), cluster.computed("decode")) == ([length - 1], [10])
    assert cluster.metric("headrace:handoffs_total") == 1 and cluster.metric("headrace:resumed_requests_total") == 0


def test_pages_are_sent_while_later_ones_are_computed():
    cluster = Cluster()
    client = Client(text(1000), 2)
    cluster.front.add([client.request])
    cluster.run(until=lambda: cluster.computed("prefill") == [999])
    assert len(cluster.pieces) >= 13
    cluster.settle([client])


@LAYOUTS
def test_only_the_pages_that_the_receiver_lacks_are_sent(layout):
    cluster = Cluster(layout=layout)
    cluster.serve(Client(text(400), 3))
    assert pages_sent(cluster) == list(range(7))
    cluster.serve(Client(text(400)[:330] + text(300, 1), 3))
    assert pages_sent(cluster) == [5, 6, 7, 8, 9]
    cluster.serve(Client(text(400), 3, salt=b"another tenant"))
    assert pages_sent(cluster) == list(range(7))


@LAYOUTS
@pytest.mark.parametrize(("added", "at_prefill"), [(MAX_LOCAL_PREFILL_TOKENS, 0), (200, 200)])
def test_state_made_in_decode_serves_the_next_turn(layout, added, at_prefill):
    cluster = Cluster(prefill=2, decode=2, layout=layout)
    first = cluster.serve(Client(text(300), 200))
    second = cluster.serve(Client(text(300) + first.tokens + text(added, 1), 5))
    assert second.cached_tokens == 499
    assert sum(cluster.computed("prefill")) == 299 + at_prefill


@pytest.mark.parametrize("prefill", [0, 2], ids=["replicas", "split"])
def test_conversations_are_routed_to_their_snapshots_unlike_with_round_robin(prefill):
    reused = []
    for router in (None, RoundRobin()):
        cluster = Cluster(prefill=prefill, decode=1 if prefill else 2)
        cluster.front.router = router or cluster.front.router
        cluster.serve(*(Client(text(500, seed), 2) for seed in range(3)))
        assert all(cluster.computed("prefill" if prefill else "decode"))
        turns = [Client(text(500, seed)[:-2] + [1] * 200, 2) for seed in range(3)]
        cluster.serve(*turns)
        reused.append([turn.cached_tokens for turn in turns])
    assert reused == [[492] * 3, [0] * 3]


def test_an_idle_worker_fetches_a_cached_prefix_from_a_busy_one():
    cluster = Cluster(prefill=2)
    cluster.serve(Client(text(900), 2))
    long = Client(text(900)[:-1] + text(3000, 1), 2)
    cluster.front.add([long.request])
    turn = cluster.serve(Client(text(900)[:-2] + text(200, 2), 2))
    long.check()
    assert turn.cached_tokens == 892 and cluster.computed("prefill")[1] == 1097 - 892


def test_prompts_that_arrive_together_compute_their_shared_prefix_once():
    cluster = Cluster(prefill=2)
    cluster.serve(*(Client(text(1000) + text(70, seed), 2) for seed in range(1, 4)))
    assert sum(cluster.computed("prefill")) < 1300


def test_requests_that_never_decode_or_want_prompt_logprobs_are_not_handed_off():
    cluster = Cluster()
    cluster.serve(Client(text(300), 1), Client(text(200, 1), 0, prompt_logprobs=0))
    cluster.serve(Client(text(300), 5, prompt_logprobs=0))
    assert (cluster.computed("prefill"), cluster.computed("decode"), cluster.pieces) == ([500], [304], [])


def test_an_image_is_encoded_once_and_text_skips_the_encoder():
    cluster = Cluster(encode=2)
    cluster.serve(Client(text(300), 2))
    assert not any(worker.encoder.encoded for worker in cluster.of("encode"))
    for seed in range(3):
        cluster.serve(client_of([text(100, seed), IMAGES[3], text(50)], 4))
    assert sum(worker.encoder.encoded for worker in cluster.of("encode")) == 1
    assert not cluster.of("decode")[0].stepper.encoder.embeddings


def test_an_image_that_cannot_be_encoded_fails_only_its_request():
    cluster = Cluster(encode=1)
    cluster.of("encode")[0].encoder.embeddings.room = 40
    bad, good = client_of([IMAGES[3], text(99)], 4), client_of([IMAGES[1], text(99)], 4)
    cluster.front.add([bad.sent, good.sent])
    cluster.settle([good])
    assert "no memory" in bad.updates[-1].error


def test_state_of_another_model_is_refused_and_recomputed(caplog):
    caplog.set_level("INFO")
    cluster = Cluster(prefill=0)
    cluster.start("prefill", identity=b"other")
    cluster.run()
    cluster.serve(Client(text(300), 5))
    assert not cluster.pieces and cluster.computed("decode") == [304] and "other weights" in caplog.text


def test_a_cache_lease_that_is_never_fetched_expires():
    cluster = Cluster()
    first = cluster.serve(Client(text(300), 200))
    (sender,) = cluster.of("decode")
    (receiver,) = cluster.of("prefill")
    receiver.is_frozen = True
    began = cluster.timeline.now
    cluster.front.add([Client(text(300) + first.tokens + text(200, 1), 5).request])
    cluster.run()
    assert sender.stepper.scheduler.cache.num_used_blocks == 0
    assert cluster.timeline.now - began > endpoint.CACHE_LEASE_SECONDS


def test_a_draining_worker_finishes_its_requests_and_gets_no_new_ones():
    cluster = Cluster(decode=2)
    running = Client(text(20), 50)
    cluster.front.add([running.request])
    cluster.run(until=lambda: running.tokens)
    next(worker for worker in cluster.front.workers.values() if worker.load.running).is_draining = True
    cluster.serve(*(Client(text(20), 3) for _ in range(8)))
    running.check()
    assert cluster.computed("decode")[0] == 69


def test_overload_is_refused_before_any_work():
    cluster = Cluster()
    long = Client(text(3000), 2)
    cluster.front.add([long.request])
    next(iter(cluster.front.workers.values())).token_seconds = dispatcher.MAX_QUEUE_SECONDS / 2000
    with pytest.raises(OverloadError, match="900 seconds"):
        cluster.front.add([Client(text(300, 1), 2).request])
    cluster.settle([long])
    assert cluster.computed("prefill") == [2999]
