"""One call may fill an idle engine, and must share it once other calls arrive."""

import random
import tracemalloc
from array import array
from collections import Counter
from dataclasses import replace

import pytest

from headrace.cluster.kv_transfer import CacheLease, RemoteKVConnector
from headrace.core.multimodal import ImagePlaceholder
from headrace.core.plan import SpanResult
from headrace.core.request import KVTransferParams
from headrace.scheduler.scheduler import PATIENCE_STEPS
from tests.engine.pictures import IMAGES
from tests.engine.support import (
    ATTENTION_ONLY,
    HYBRID,
    Client,
    HashRunner,
    call_of,
    count_every_block,
    drain,
    make_engine,
    serve,
)
from tests.support import random_tokens

ENDLESS = 10**6


def add(engine, clients):
    for client in clients:
        engine.add_request(client.sent)
    return clients


def run(engine, steps):
    for _ in range(steps):
        engine.step()


def choices(parent_id, count, prompt, max_tokens):
    return call_of(parent_id, [Client(prompt, max_tokens) for _ in range(count)])


def running_of_each_call(engine):
    return Counter(sequence.request.parent_id for sequence in engine.scheduler.running)


def abort_and_check(engine, clients):
    for client in clients:
        engine.abort_request(client.sent)
        client.check()
    assert engine.scheduler.cache.num_used_blocks == 0


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(
    ("count", "blocks"), [(256, 2000), (1024, 2000), (256, 200)], ids=["places", "queue", "memory"]
)
def test_a_short_request_is_answered_beside_a_call_that_never_ends(count, blocks, reuse):
    engine = make_engine(blocks, reuse=reuse)
    endless = add(engine, choices(1, count, [1, 2], ENDLESS))
    run(engine, 12)
    assert len(engine.scheduler.running) == min(256, blocks // (HYBRID.blocks_for(2) + 1))

    (short,) = add(engine, [Client(random_tokens(100), 3)])
    run(engine, 3)
    assert short.finish_reason == "length"
    assert engine.scheduler.preemptions <= 2
    abort_and_check(engine, [short, *endless])


def test_calls_end_up_with_equal_shares_and_then_leave_each_other_alone():
    engine = make_engine(1000, max_num_seqs=12)
    clients = []
    for parent_id in range(3):
        clients += add(engine, choices(parent_id, 20, [parent_id], ENDLESS))
        run(engine, 2)
    assert running_of_each_call(engine) == {0: 4, 1: 4, 2: 4}
    preemptions = engine.scheduler.preemptions
    run(engine, PATIENCE_STEPS + 10)
    assert engine.scheduler.preemptions == preemptions
    abort_and_check(engine, clients)


def test_the_largest_call_is_preempted_when_outputs_outgrow_the_block_pool():
    engine = make_engine(60)
    endless = add(engine, choices(1, 8, [1], 1000))
    run(engine, 1)
    (single,) = add(engine, [Client([2], 400)])
    run(engine, 400)
    assert engine.scheduler.preemptions > 0
    assert single.finish_reason == "length"
    abort_and_check(engine, [single, *endless])


def test_a_batch_of_short_prompts_does_not_keep_a_longer_one_from_being_computed():
    engine = make_engine(2000)
    batch = add(engine, call_of(1, [Client(random_tokens(100, seed), 1) for seed in range(200)]))
    (longer,) = add(engine, [Client(random_tokens(500), 1)])
    run(engine, 2)
    assert longer.finish_reason == "length"
    abort_and_check(engine, [longer, *batch])


def test_requests_that_fit_pass_a_huge_prompt_that_does_not():
    engine = make_engine(100)
    (first,) = add(engine, [Client(random_tokens(3500), ENDLESS)])
    run(engine, 8)
    (huge,) = add(engine, [Client(random_tokens(4000, 1), 1)])
    for _ in range(2):  # The second time, the huge prompt has waited for PATIENCE_STEPS.
        (short,) = add(engine, [Client([1], 1)])
        run(engine, 1)
        assert short.finish_reason == "length"
        run(engine, PATIENCE_STEPS)
    assert not huge.updates and engine.scheduler.preemptions == 0
    abort_and_check(engine, [first, huge])


@pytest.mark.parametrize("parent_id", [None, 1], ids=["many callers", "one call"])
def test_requests_that_pass_a_huge_prompt_cannot_starve_it(parent_id):
    engine = make_engine(100)
    (first,) = add(engine, [Client(random_tokens(1000), 20)])
    (huge,) = add(engine, [Client(random_tokens(5600, 1), 1)])
    overtaking = add(engine, call_of(parent_id, [Client([1], ENDLESS) for _ in range(6)]))
    run(engine, 5)
    assert all(client.tokens for client in overtaking) and not huge.updates
    run(engine, PATIENCE_STEPS + 50)
    assert huge.finish_reason == "length"
    abort_and_check(engine, [first, huge, *overtaking])


def test_nobody_is_preempted_for_a_prompt_that_would_still_not_fit():
    engine = make_engine(100, reuse=True)
    clients = add(engine, [Client(random_tokens(3000), ENDLESS), *choices(1, 4, [1], ENDLESS)])
    run(engine, 10)
    clients += add(engine, [Client(random_tokens(4000, 1), 1)])
    run(engine, PATIENCE_STEPS + 10)
    assert engine.scheduler.preemptions == 0
    abort_and_check(engine, clients)


class IdleRunner(HashRunner):
    """Computes nothing, so that prompts can be long."""

    def run(self, plan):
        return [SpanResult([0] * len(span.draws)) for span in plan.spans]


@pytest.mark.parametrize("images", [(), (ImagePlaceholder(1, IMAGES[0]),)], ids=["text", "image"])
def test_choices_share_one_copy_of_their_prompt(images):
    prompt = array("i", random_tokens(50_000))
    engine = make_engine(2000, runner=IdleRunner, reuse=True, max_num_seqs=64)
    engine.scheduler._encoded_images = {IMAGES[0].key}
    request = replace(Client([1], ENDLESS).request, prompt=prompt, images=images, parent_id=1)
    tracemalloc.start()
    try:
        sequences = [engine.add_request(replace(request, seed=seed)) for seed in range(128)]
        assert engine.scheduler.load().backlog == len(prompt)
        while not sequences[63].num_output_tokens:
            engine.step()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 * len(prompt.tobytes())


@pytest.mark.parametrize("layout", [HYBRID, ATTENTION_ONLY], ids=["hybrid", "attention"])
def test_a_lease_for_another_worker_is_given_up_before_any_request_is_preempted(layout):
    connector = RemoteKVConnector()
    num_blocks = layout.blocks_for(60) + layout.blocks_for(100) + layout.snapshot_blocks + 1
    engine = make_engine(num_blocks, layout, reuse=True, connectors=[connector])
    cached = serve(engine, Client(random_tokens(100, 1), 1)).request
    (running,) = add(engine, [Client(random_tokens(60), layout.tokens_in(num_blocks) - 60)])
    run(engine, 1)
    wanted = replace(cached, kv_transfer_params=KVTransferParams(num_tokens_to_send=100, is_cache_only=True))
    lease = CacheLease(engine.scheduler.cache, wanted, num_spare_blocks=0)
    connector.leases.add(lease)
    assert lease.num_computed_tokens > 64
    while not running.finish_reason:
        engine.step()
    assert engine.scheduler.preemptions == 0 and lease.block_table is None
    count_every_block(engine)
    running.check()


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_calls_keeps_its_tokens_and_serves_a_newcomer_at_once(seed):
    rng = random.Random(seed)
    layout = rng.choice([HYBRID, ATTENTION_ONLY])
    engine = make_engine(
        blocks=rng.choice([50, 80, 200]),
        layout=layout,
        reuse=rng.random() < 0.7,
        speculate=rng.choice([None, "lookup", "mtp"]),
        max_num_seqs=rng.choice([5, 9, 30]),
    )
    clients = []
    for parent_id in range(rng.randint(1, 3)):  # The oldest sequence of each leaves room for a newcomer.
        shared_prefix = random_tokens(rng.choice([1, 70, 200]), rng.randint(0, 1), 3)
        is_batch = rng.random() < 0.4
        call = []
        for index in range(rng.choice([1, 3, 25])):
            suffix = random_tokens(rng.randint(1, 100), index, 3) if is_batch else []
            call.append(Client(shared_prefix + suffix, rng.randint(1, 80)))
        clients += add(engine, call_of(parent_id, call))
        for _ in range(rng.choice([0, 3, 30])):
            engine.step()
            count_every_block(engine)
        if rng.random() < 0.3:
            engine.abort_request(rng.choice(clients).sent)

    short = Client([7], 1)
    sequence = engine.add_request(short.request)
    engine.step()
    assert sequence not in engine.scheduler.waiting
    count_every_block(engine)
    drain(engine)
    for client in [*clients, short]:
        client.check()
    assert engine.scheduler.cache.num_used_blocks == 0
