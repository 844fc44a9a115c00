"""Workers that die or stall, and requests that are cancelled, at every stage."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.cluster.dispatcher import MAX_FAILURES
from headrace.cluster.messages import AbortRequest, KVChunk
from tests.cluster.support import Cluster, text
from tests.engine.pictures import IMAGES, client_of
from tests.engine.support import ATTENTION_ONLY, HYBRID, Client, call_of


def legs_of(worker):
    return [stage for stage in worker.endpoint.stages.values() if stage.sequence.block_table]


# Each stage's role, and whether a worker is in the middle of it.
STAGES = {
    "encode": ("encode", lambda worker: worker.endpoint.has_requests),
    "prefill": (
        "prefill",
        lambda w: any(
            stage.sequence.num_computed_tokens and stage.sequence.num_remaining_tokens for stage in legs_of(w)
        ),
    ),
    "giving": ("prefill", lambda worker: any(link.unsent_bytes for link in worker.endpoint.peers)),
    "taking": (
        "decode",
        lambda w: any(l.taking and l.taking.received_bytes and not l.taking.is_done for l in legs_of(w)),
    ),  # noqa: E741
    "decode": ("decode", lambda worker: any(stage.sequence.num_output_tokens > 5 for stage in legs_of(worker))),
}


@pytest.mark.parametrize("each", [1, 2], ids=["the only worker", "one of two"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["kill", "stall", "cancel"])
def test_every_other_request_completes_unchanged_and_every_pool_returns_to_zero(fault, stage, each):
    cluster, (role, is_at_it) = Cluster(each, each, each, speculate="auto"), STAGES[stage]
    clients = [client_of([text(150, n), IMAGES[n % 4], text(200, n)], 40) for n in range(6)]
    cluster.front.add([client.sent for client in clients])
    cluster.run(until=lambda: any(map(is_at_it, cluster.of(role))))
    worker = next(filter(is_at_it, cluster.of(role)))
    if fault == "cancel":
        for client in clients[::2]:
            cluster.front.abort(client.sent)
    else:
        getattr(cluster, fault)(worker)
    cluster.settle(clients)
    aborted = [client.finish_reason == "abort" for client in clients]
    assert aborted == [fault == "cancel", False] * 3
    assert bool(cluster.metric("headrace:resumed_requests_total")) == (fault != "cancel" and stage != "encode")


def test_a_late_write_cannot_reach_a_pages_next_owner():
    cluster = Cluster(blocks=12)
    (worker,), held = cluster.of("decode"), []
    hear = worker.on_message
    worker.on_message = lambda *arrival: held.append(arrival) if isinstance(arrival[1], KVChunk) else hear(*arrival)
    cluster.front.add([(aborted := Client(text(400), 5)).request])
    cluster.run(until=lambda: len(held) == 8)  # all seven pages and the checkpoint are in flight
    (stage,) = worker.endpoint.stages.values()
    meant_for, worker.on_message = set(stage.sequence.block_table.slot + stage.sequence.block_table.pages), hear

    # The link is not yet known to be lost, as when a reader has the bytes already.
    stage.taking.link.close = lambda: None
    cluster.front.abort(aborted.request)
    cluster.front.add([(successor := Client(text(400, 1), 30)).request])
    cluster.run(until=lambda: successor.tokens)
    (owner,) = worker.stepper.scheduler.running
    assert meant_for & set(owner.block_table.slot) and meant_for & set(owner.block_table.pages)

    before = worker.stepper.worker.memory.copy()
    for arrival in held:
        worker.endpoint.on_message(*arrival)
        assert not stage.taking.take(*arrival[1:], worker.stepper.worker, worker.endpoint._terms.sizes)
    assert (worker.stepper.worker.memory == before).all()
    del stage.taking.link.close
    stage.taking.link.close()
    cluster.settle([aborted, successor])


def test_a_request_that_kills_every_worker_is_given_up():
    cluster, client = Cluster(prefill=0), Client(text(30), 5)
    cluster.front.add([client.request])
    for _ in range(MAX_FAILURES):
        cluster.run(until=lambda: any(w.endpoint.stages and not w.is_frozen for w in cluster.workers))
        cluster.kill(cluster.workers[0])
    cluster.settle([])
    assert f"failed on {MAX_FAILURES} workers in a row" in client.updates[-1].error


def test_a_front_end_that_is_lost_leaves_nothing_behind():
    cluster, other = Cluster(encode=1, fronts=2), Client(text(300, 1), 20)
    lost = cluster.fronts.pop()
    lost.add([client_of([text(300, n), IMAGES[1]], 500).sent for n in range(3)])
    cluster.front.add([other.request])
    cluster.run(until=lambda: cluster.pieces)
    lost.on_disconnect = lambda link: None
    for link in lost.workers:
        link.send = lambda message, payload=b"": isinstance(message, AbortRequest)
        link.close()
    cluster.settle([other])
    assert cluster.computed("decode")[0] < 100


PARTS = st.lists(st.sampled_from([*IMAGES, [1], text(40), text(150, 1), text(64, 2)]), min_size=1, max_size=5)
MOMENT = st.floats(0, 4)
ASKS = st.tuples(
    MOMENT, PARTS, st.integers(1, 90), st.none() | MOMENT, st.booleans(), st.sampled_from([1, 1, 4]), st.integers(0, 1)
)


@settings(max_examples=100)
@given(
    sizes=st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 2)),
    asks=st.lists(ASKS, min_size=1, max_size=7),
    faults=st.lists(st.tuples(MOMENT, st.sampled_from(["kill", "stall"]), st.integers(0, 5)), max_size=3),
    layout=st.sampled_from([HYBRID, ATTENTION_ONLY]),
    blocks=st.sampled_from([22, 100]),
    reuse=st.booleans(),
    speculate=st.sampled_from([None, "lookup"]),
)
def test_any_traffic_with_any_faults(sizes, asks, faults, **engine):
    cluster, clients = Cluster(*sizes, fronts=2, **engine), []

    def ask(front, parts, max_tokens, cancel_after, goes_on, n):
        choices = call_of(len(clients), [client_of(parts, max_tokens) for _ in range(n)])
        clients.extend(choices)
        front.add([choice.sent for choice in choices])
        client = choices[0]
        if cancel_after is not None:
            cluster.later(cancel_after, lambda: front.abort(client.sent))
        if goes_on:
            cluster.later(5, lambda: ask(front, [*parts, client.tokens, text(70)], 10, None, False, 1))

    for moment, *what, front in asks:
        cluster.later(moment, partial(ask, cluster.fronts[front], *what))
    for moment, fault, victim in faults:
        worker = cluster.workers[victim % len(cluster.workers)]
        cluster.later(moment, partial(getattr(cluster, fault), worker))
    cluster.settle(clients)
