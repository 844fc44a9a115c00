"""The expert cache and its policy, on a file of numbered records and with Python in the kernel's place."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.expert_policy import lru_misses, policy_misses
from headrace.core.state import Format
from headrace.offload import reader
from headrace.offload.cache import ExpertCache
from headrace.offload.look_ahead import LookAhead
from headrace.offload.policy import NO_SLOT
from headrace.offload.reader import DirectFile, Record, RecordReader
from headrace.offload.store import LayerStream
from headrace.ops.expert_stream import NOT_ARRIVED, SKIPPED
from headrace.ops.matrix import MatrixShape
from headrace.weights.manifest import checksum_of
from headrace.weights.stores import ExpertShapes

LAYERS, EXPERTS, CHOSEN = 3, 40, 4
MATRIX = MatrixShape(EXPERTS, 16, 128, Format.BFLOAT16, Format.BFLOAT16)
SHAPES = ExpertShapes(MATRIX, MATRIX, 0)
DAMAGED = (1, 7)


def contents(layer, expert):
    return np.full(SHAPES.record_bytes // 4, layer * EXPERTS + expert, np.int32).tobytes()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "packed.bin"
    path.write_bytes(b"".join(contents(layer, expert) for layer in range(LAYERS) for expert in range(EXPERTS)))
    return path


def open_cache(path, num_slots, damaged=None):
    cache = ExpertCache(RecordReader(DirectFile(path)), num_slots, [SHAPES] * LAYERS)
    size = SHAPES.record_bytes

    def record(layer, expert):
        checksum = "wrong" if (layer, expert) == damaged else checksum_of([contents(layer, expert)])
        return Record((layer * EXPERTS + expert) * size, size, checksum)

    layers = [[record(layer, expert) for expert in range(EXPERTS)] for layer in range(LAYERS)]
    return cache, [LayerStream(cache, f"layer {index}", records, []) for index, records in enumerate(layers)]


def run_layer(stream, layer, chosen, predicted=None):
    """Follows the kernel's protocol, and checks each record for as long as the kernel may read it."""
    stream.begin(chosen, predicted)
    unfinished = np.unique(chosen).tolist()
    used = []
    while unfinished:
        stream.wait(unfinished[0])
        for expert in unfinished:
            if stream.addresses[expert] not in (NOT_ARRIVED, SKIPPED):
                assert stream.record(expert).data_ptr() == stream.addresses[expert]
                assert stream.record(expert).numpy().tobytes() == contents(layer, expert)
        while unfinished and stream.addresses[unfinished[0]] != NOT_ARRIVED:
            expert = unfinished.pop(0)
            if stream.addresses[expert] != SKIPPED:
                used.append(expert)
    stream.wait(EXPERTS)
    return used


def choose(rng, rows):
    return np.array([rng.sample(range(EXPERTS), CHOSEN) for _ in range(rows)], np.int32)


class FakeStep:
    def __init__(self, rows, polls_until_cancelled):
        self.failed = np.zeros(rows, bool)
        self.polls_left = polls_until_cancelled

    def live_rows(self):
        self.polls_left -= 1
        return np.zeros_like(self.failed) if self.polls_left < 0 else ~self.failed

    def fail_rows(self, rows, cause):
        assert "expert 7 of layer 1 from disk: its checksum is wrong" in cause
        self.failed |= rows


@settings(max_examples=30)
@given(seed=st.integers(0, 1 << 30), num_slots=st.sampled_from([1, 2, 3, 7, 16, 50, 120]))
def test_every_live_row_gets_all_its_experts_with_the_right_bytes(path, seed, num_slots):
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "CHUNK_BYTES", 4096)
        cache, streams = open_cache(path, num_slots, DAMAGED)
        for _ in range(8):
            rows = rng.choice([1, 1, 2, 30])
            step = cache.step = FakeStep(rows, rng.choice([1000, 1000, rng.randrange(12)]))
            choices = [choose(rng, rows) for _ in streams]
            for layer, stream in enumerate(streams):
                predicted = rng.choice([choices[layer + 1], choose(rng, rows)]) if layer + 1 < LAYERS else None
                used = run_layer(stream, layer, choices[layer], predicted)
                if step.polls_left >= 0:
                    assert set(choices[layer][~step.failed].ravel()) <= set(used)
            if step.polls_left >= 0:
                assert (step.failed == (choices[1] == DAMAGED[1]).any(1)).all()
        while cache._reads:
            cache._wait_for_read()
    assert cache.slots.num_pinned == 0


def test_a_long_prefill_leaves_most_of_what_decoding_uses(path):
    rng = random.Random(0)
    cache, streams = open_cache(path, 32)
    token = [choose(rng, 1) for _ in streams]

    def step(choices):
        before = cache.stats
        for layer, stream in enumerate(streams):
            run_layer(stream, layer, choices[layer])
        return cache.stats - before

    for _ in range(3):
        step(token)
    assert step([choose(rng, 500) for _ in streams]).queries == LAYERS * EXPERTS
    assert step(token).read_bytes == 0


def test_prefetched_experts_are_read_once_and_are_not_hits(path):
    rng = random.Random(0)
    cache, streams = open_cache(path, 120)
    choices = [choose(rng, 200) for _ in streams]
    run_layer(streams[0], 0, choices[0], choices[1])
    assert cache.slots.slot_of(EXPERTS) != NO_SLOT
    run_layer(streams[1], 1, choices[1])
    assert (cache.stats.hits, cache.stats.read_bytes) == (0, 2 * EXPERTS * SHAPES.record_bytes)


def test_look_ahead_prefetches_only_the_choices_that_come_true():
    look_ahead = LookAhead(num_layers=2, num_experts=100)
    for first in range(20):
        likely = look_ahead.likely_experts(1, np.array([[first + 50, first, 99]], np.int32))
        look_ahead.observe(1, np.array([[first, 98, first + 50]], np.int32))
    assert likely == [19, 69]


def skewed_trace(num_layers, num_experts, num_tokens=150):
    """Each token repeats some of the last one's experts, and draws the rest by a popularity that drifts."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(num_layers, num_experts))
    noise = rng.gumbel(size=logits.shape)
    for _ in range(num_tokens):
        logits = 0.99 * logits + 0.14 * rng.normal(size=logits.shape)
        noise = np.where(rng.random(logits.shape) < 0.3, noise, rng.gumbel(size=logits.shape))
        yield np.argsort(-logits - noise)[:, :CHOSEN]


@pytest.mark.parametrize("steps_cached", [0.9, 2, 4, 8])
def test_the_policy_beats_lru(steps_cached):
    trace = np.array(list(skewed_trace(num_layers=10, num_experts=128)))
    num_slots = int(steps_cached * trace[0].size)
    misses = policy_misses(trace, 128, num_slots).sum()
    assert misses < lru_misses(trace, 128, num_slots).sum()
    assert 1 - misses / trace.size > 2 * num_slots / (10 * 128)  # A fixed set of experts would get half of this.
