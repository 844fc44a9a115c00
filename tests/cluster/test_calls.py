"""Calls with many choices, or a batch of prompts, on their way through the workers."""

import msgspec
import pytest

from headrace.cluster import dispatcher
from tests.cluster.support import Cluster, text
from tests.engine.pictures import IMAGES, client_of
from tests.engine.support import Client, call_of


@pytest.mark.parametrize("prefill", [0, 1], ids=["replica", "split"])
def test_hello_is_answered_beside_a_call_that_never_ends(prefill):
    cluster = Cluster(prefill=prefill, blocks=500, sequences=8)
    endless = call_of(1, [Client(text(200), 10**6) for _ in range(40)])
    cluster.front.add([client.sent for client in endless])
    cluster.run(until=lambda: sum(bool(client.tokens) for client in endless) == 8)
    assert cluster.front.num_waiting_calls() == 1 + prefill

    hello = Client(text(300, 1), 3)
    began = cluster.timeline.now
    cluster.front.add([hello.request])
    cluster.run(until=lambda: hello.finish_reason or cluster.timeline.now > began + 5)
    assert hello.finish_reason == "length"
    for client in endless:
        cluster.front.abort(client.sent)
    cluster.settle([hello, *endless])


def test_a_call_that_is_preempted_again_and_again_still_gets_its_tokens():
    cluster = Cluster(blocks=60, sequences=4)
    clients = call_of(1, [Client(text(300), 30) for _ in range(10)])
    cluster.front.add([client.sent for client in clients])
    for number in range(40):
        clients.append(Client(text(200, number + 1), 4))
        cluster.later(number / 2, lambda client=clients[-1]: cluster.front.add([client.request]))
    cluster.settle(clients)
    assert cluster.front.preemptions > 0


def test_a_large_batch_does_not_get_other_calls_refused():
    cluster = Cluster(prefill=0, blocks=500)
    batch = call_of(1, [Client(text(300, seed), 1) for seed in range(30)])
    cluster.of("decode")[0].stepper.token_seconds = dispatcher.MAX_QUEUE_SECONDS / 1000
    (member,) = cluster.front.workers.values()
    member.token_seconds = dispatcher.MAX_QUEUE_SECONDS / 1000
    cluster.front.add([client.sent for client in batch])
    others = [Client([1], 1), Client([2], 1)]
    cluster.front.add([others[0].request])
    cluster.run(until=lambda: not member.unreported_tokens)
    assert member.backlog * member.token_seconds > dispatcher.MAX_QUEUE_SECONDS
    cluster.front.add([others[1].request])
    cluster.settle(batch + others)


@pytest.mark.parametrize("prefill", [0, 1], ids=["replica", "split"])
def test_choices_send_their_prompt_and_their_bias_once(prefill):
    cluster = Cluster(prefill=prefill, blocks=400)
    sent_bytes = dict.fromkeys(cluster.front.workers, 0)
    for link in sent_bytes:

        def count(message, payload=b"", link=link, send=link.send):
            sent_bytes[link] += len(msgspec.msgpack.encode(message)) + len(payload)
            send(message, payload)

        link.send = count
    bias = dict.fromkeys(range(1000, 2000), 0.5)
    clients = call_of(1, [client_of([text(2000), IMAGES[1]], 20, logit_bias=bias) for _ in range(16)])
    cluster.serve(*clients)
    once = 4 * 2000 + len(msgspec.msgpack.encode(bias))
    assert max(sent_bytes.values()) < 1.5 * once
