"""Calls with many choices, or a batch of prompts, on their way through the workers."""

import msgspec
import pytest

from headrace.cluster import dispatcher
from headrace.cluster.messages import SharedSampling
from tests.cluster.support import Cluster, text
from tests.engine.pictures import IMAGES, client_of
from tests.engine.support import Client, call_of


def record_sent(link):
    """Returns a list that gains each message and payload that is sent on this link."""
    sent = []
    send = link.send

    def record_and_send(message, payload=b""):
        sent.append((message, payload))
        send(message, payload)

    link.send = record_and_send
    return sent


@pytest.mark.parametrize("prefill", [0, 1], ids=["replica", "split"])
def test_hello_is_answered_beside_a_call_that_never_ends(prefill):
    cluster = Cluster(prefill=prefill, blocks=500, max_num_seqs=8)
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
    cluster = Cluster(blocks=60, max_num_seqs=4)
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
    (worker,) = cluster.front.workers.values()
    worker.token_seconds = dispatcher.MAX_QUEUE_SECONDS / 1000
    cluster.front.add([client.sent for client in batch])
    others = [Client([1], 1), Client([2], 1)]
    cluster.front.add([others[0].request])
    cluster.run(until=lambda: not worker.unreported_tokens)
    assert worker.backlog * worker.token_seconds > dispatcher.MAX_QUEUE_SECONDS
    cluster.front.add([others[1].request])
    cluster.settle(batch + others)


@pytest.mark.parametrize("prefill", [0, 1], ids=["replica", "split"])
def test_choices_send_their_prompt_and_their_bias_once(prefill):
    cluster = Cluster(prefill=prefill, blocks=400)
    sent_by_link = [record_sent(link) for link in cluster.front.workers]
    bias = dict.fromkeys(range(1000, 2000), 0.5)
    clients = call_of(1, [client_of([text(2000), IMAGES[1]], 20, logit_bias=bias) for _ in range(16)])
    cluster.serve(*clients)
    one_copy_bytes = 4 * 2000 + len(msgspec.msgpack.encode(bias))
    for sent in sent_by_link:
        sent_bytes = sum(len(msgspec.msgpack.encode(message)) + len(payload) for message, payload in sent)
        assert sent_bytes < 1.5 * one_copy_bytes


def test_a_calls_sampling_parameters_reach_each_worker_once_though_its_requests_come_with_pauses():
    """Prefill is slow and feeds two decode workers, so each often ends a request before it gets the call's next.

    A worker validates the parameters and compiles the grammar once for each `SharedSampling` that it gets.
    """
    cluster = Cluster(decode=2, max_num_seqs=2)
    sent_by_link = [record_sent(link) for link, worker in cluster.front.workers.items() if worker.role == "decode"]
    clients = []
    for parent_id in (1, 2):
        prompts = [text(900, 10 * parent_id + index) for index in range(6)]
        clients += call_of(parent_id, [Client(prompt, 2, logit_bias={1000: 0.5}) for prompt in prompts])
    cluster.serve(*clients)
    for sent in sent_by_link:
        assert sum(isinstance(message, SharedSampling) for message, _ in sent) == 2
