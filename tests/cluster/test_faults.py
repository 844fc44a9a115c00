"""Workers that die or stall, and requests that are cancelled, at every stage."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.cluster.dispatcher import MAX_FAILURES
from headrace.cluster.messages import KVChunk
from tests.cluster.support import Cluster, text
from tests.engine.pictures import IMAGES, client_of
from tests.engine.support import ATTENTION_ONLY, HYBRID, Client, PipelinedExecutor, call_of


def running_stages(worker):
    return [stage for stage in worker.endpoint.stages.values() if stage.sequence and stage.sequence.block_table]


def is_encoding(worker):
    return worker.endpoint.has_requests


def is_prefilling(worker):
    sequences = [stage.sequence for stage in running_stages(worker)]
    return any(sequence.num_computed_tokens and sequence.num_remaining_tokens for sequence in sequences)


def is_sending_kv(worker):
    return any(link.unsent_bytes for link in worker.endpoint.peers)


def is_receiving_kv(worker):
    receivers = [stage.receiver for stage in running_stages(worker) if stage.receiver]
    return any(receiver.received_bytes and not receiver.is_done for receiver in receivers)


def is_decoding(worker):
    return any(stage.sequence.num_output_tokens > 5 for stage in running_stages(worker))


# For each phase of a request: the role that does it, and a test of whether a worker is in the middle of it.
PHASES = {
    "encode": ("encode", is_encoding),
    "prefill": ("prefill", is_prefilling),
    "send KV": ("prefill", is_sending_kv),
    "receive KV": ("decode", is_receiving_kv),
    "decode": ("decode", is_decoding),
}


@pytest.mark.parametrize("workers_per_role", [1, 2], ids=["the only worker", "one of two"])
@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("fault", ["kill", "stall", "cancel"])
def test_every_other_request_completes_unchanged_and_every_block_is_freed(fault, phase, workers_per_role):
    cluster = Cluster(encode=workers_per_role, prefill=workers_per_role, decode=workers_per_role, speculate="auto")
    role, is_in_phase = PHASES[phase]
    clients = [client_of([text(150, n), IMAGES[n % 4], text(200, n)], 40) for n in range(6)]
    cluster.front.add([client.sent for client in clients])
    cluster.run(until=lambda: any(map(is_in_phase, cluster.of(role))))
    worker = next(filter(is_in_phase, cluster.of(role)))
    if fault == "cancel":
        for client in clients[::2]:
            cluster.front.abort(client.sent)
    else:
        getattr(cluster, fault)(worker)
    cluster.settle(clients)
    aborted = [client.finish_reason == "abort" for client in clients]
    assert aborted == [fault == "cancel", False] * 3
    assert bool(cluster.metric("headrace:resumed_requests_total")) == (fault != "cancel" and phase != "encode")


def is_reading_last_chunk(worker):
    senders = [stage.sender for stage in worker.endpoint.stages.values() if stage.sender]
    return any(sender.is_done and not sender.is_sent for sender in senders)


@pytest.mark.parametrize(
    ("role", "is_in_phase"),
    [*(PHASES[phase] for phase in PHASES if phase != "encode"), ("prefill", is_reading_last_chunk)],
)
def test_a_worker_that_is_a_pipeline_may_lose_its_state_in_any_phase(role, is_in_phase):
    cluster = Cluster(executor=PipelinedExecutor, speculate="auto")
    clients = [Client(text(400, n), 40) for n in range(3)]
    cluster.front.add([client.sent for client in clients])
    (worker,) = cluster.of(role)
    cluster.run(until=lambda: is_in_phase(worker))
    assert is_in_phase(worker)
    worker.stepper.executor.lose_state()
    cluster.settle(clients)
    assert [client.finish_reason for client in clients] == ["length"] * 3


def test_a_late_write_cannot_reach_a_pages_next_owner():
    cluster = Cluster(blocks=12)
    (worker,) = cluster.of("decode")
    on_message = worker.on_message
    delayed = []

    def delay_kv_chunks(link, message, payload):
        if isinstance(message, KVChunk):
            delayed.append((link, message, payload))
        else:
            on_message(link, message, payload)

    worker.on_message = delay_kv_chunks
    aborted = Client(text(400), 5)
    cluster.front.add([aborted.request])
    cluster.run(until=lambda: len(delayed) == 8)  # All seven pages and the state snapshot are now in flight.
    worker.on_message = on_message
    (stage,) = worker.endpoint.stages.values()
    receiver = stage.receiver
    target_blocks = set(stage.sequence.block_table.slot + stage.sequence.block_table.pages)

    # The link stays open for now, as it does in effect when its reading thread has the bytes already.
    receiver.link.close = lambda: None
    cluster.front.abort(aborted.request)
    successor = Client(text(400, 1), 30)
    cluster.front.add([successor.request])
    cluster.run(until=lambda: successor.tokens)
    (owner,) = worker.stepper.scheduler.running
    assert target_blocks & set(owner.block_table.slot)
    assert target_blocks & set(owner.block_table.pages)

    runner = worker.stepper.executor.runner
    memory_before = runner.memory.copy()
    for link, message, payload in delayed:
        worker.endpoint.on_message(link, message, payload)
        assert not receiver.receive(message, payload, worker.endpoint.config.chunk_bytes)
    assert (runner.memory == memory_before).all()
    del receiver.link.close
    receiver.link.close()
    cluster.settle([aborted, successor])


def test_a_request_that_kills_every_worker_is_given_up():
    cluster = Cluster(prefill=0)
    client = Client(text(30), 5)
    cluster.front.add([client.request])
    for _ in range(MAX_FAILURES):
        cluster.run(until=lambda: any(worker.endpoint.stages and not worker.is_frozen for worker in cluster.workers))
        cluster.kill(cluster.workers[0])
    cluster.settle([])
    assert f"failed on {MAX_FAILURES} workers in a row" in client.updates[-1].error


def test_a_front_end_that_is_lost_leaves_nothing_behind():
    cluster = Cluster(encode=1, fronts=2)
    other = Client(text(300, 1), 20)
    lost = cluster.fronts.pop()
    lost.add([client_of([text(300, n), IMAGES[1]], 500).sent for n in range(3)])
    cluster.front.add([other.request])
    cluster.run(until=lambda: cluster.pieces)
    # The front end dies without a word: it aborts nothing, and does not react when its links close.
    lost.on_disconnect = lambda link: None
    for link in lost.workers:
        link.send = lambda message, payload=b"": None
        link.close()
    cluster.settle([other])
    assert cluster.computed("decode")[0] < 100


PARTS = st.lists(st.sampled_from([*IMAGES, [1], text(40), text(150, 1), text(64, 2)]), min_size=1, max_size=5)
MOMENT = st.floats(0, 4)
CALLS = st.fixed_dictionaries(
    {
        "parts": PARTS,
        "max_tokens": st.integers(1, 90),
        "cancel_after": st.none() | MOMENT,
        "has_next_turn": st.booleans(),
        "n": st.sampled_from([1, 1, 4]),
    }
)


@settings(max_examples=100)
@given(
    sizes=st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 2)),
    arrivals=st.lists(st.tuples(MOMENT, st.integers(0, 1), CALLS), min_size=1, max_size=7),
    faults=st.lists(st.tuples(MOMENT, st.sampled_from(["kill", "stall"]), st.integers(0, 5)), max_size=3),
    layout=st.sampled_from([HYBRID, ATTENTION_ONLY]),
    blocks=st.sampled_from([22, 100]),
    reuse=st.booleans(),
    speculate=st.sampled_from([None, "lookup"]),
)
def test_any_traffic_with_any_faults(sizes, arrivals, faults, **engine):
    cluster = Cluster(*sizes, fronts=2, **engine)
    clients = []

    def submit(front, parts, max_tokens, cancel_after=None, has_next_turn=False, n=1):
        choices = call_of(len(clients), [client_of(parts, max_tokens) for _ in range(n)])
        clients.extend(choices)
        front.add([choice.sent for choice in choices])
        client = choices[0]
        if cancel_after is not None:
            cluster.later(cancel_after, lambda: front.abort(client.sent))
        if has_next_turn:
            cluster.later(5, lambda: submit(front, [*parts, client.tokens, text(70)], max_tokens=10))

    for moment, front_index, call in arrivals:
        cluster.later(moment, partial(submit, cluster.fronts[front_index], **call))
    for moment, fault, victim in faults:
        worker = cluster.workers[victim % len(cluster.workers)]
        cluster.later(moment, partial(getattr(cluster, fault), worker))
    cluster.settle(clients)
