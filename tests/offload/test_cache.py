"""The expert cache and its policy, on a file of numbered records and with Python in the kernel's place."""

import random
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.expert_policy import lru_misses, policy_misses
from headrace.offload import reader
from headrace.offload.cache import ExpertCache
from headrace.offload.look_ahead import LookAhead
from headrace.offload.policy import NO_SLOT
from headrace.offload.reader import Record
from headrace.offload.slot_sizes import MIN_SLOTS, cache_bytes, count_slots, slots_within
from headrace.offload.store import LayerStream
from headrace.ops.expert_stream import NOT_ARRIVED, SKIPPED
from headrace.weights.extents import Extent
from headrace.weights.manifest import checksum_of
from headrace.weights.stores import ExpertSizes

LAYERS, EXPERTS, CHOSEN = 3, 40, 4
RECORD_BYTES = 8192
DAMAGED = (1, 7)


class PackedRecords:
    """Records as a packed copy has them: aligned, of one size, and with checksums."""

    def __init__(self, folder):
        path = folder / "packed.bin"
        self.contents = np.random.default_rng(0).integers(256, size=(LAYERS, EXPERTS, 1, RECORD_BYTES), dtype=np.uint8)
        path.write_bytes(self.contents.tobytes())
        self.records = [
            [
                Record((Extent(path, (layer * EXPERTS + expert) * RECORD_BYTES, RECORD_BYTES),), checksum_of([*parts]))
                for expert, parts in enumerate(experts)
            ]
            for layer, experts in enumerate(self.contents)
        ]


class ScatteredRecords:
    """Records as GGUF files have them: unaligned extents in two files, and of another size in each layer."""

    def __init__(self, folder):
        rng = np.random.default_rng(0)
        paths = [folder / "first.gguf", folder / "second.gguf"]
        files = {path: bytearray(96) for path in paths}
        self.contents = [[[] for _ in range(EXPERTS)] for _ in range(LAYERS)]
        extents = [[[] for _ in range(EXPERTS)] for _ in range(LAYERS)]
        for layer, size in enumerate([2500, 6000, 330]):
            for path in (paths[0], paths[layer % 2], paths[1]):
                for expert in range(EXPERTS):
                    self.contents[layer][expert].append(rng.integers(256, size=size, dtype=np.uint8))
                    extents[layer][expert].append(Extent(path, len(files[path]), size))
                    files[path] += self.contents[layer][expert][-1].tobytes()
        for path, data in files.items():
            assert len(data) % 4096
            path.write_bytes(data)
        self.records = [[Record(tuple(each)) for each in layer] for layer in extents]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return PackedRecords(tmp_path_factory.mktemp("records"))


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    return ScatteredRecords(tmp_path_factory.mktemp("records"))


def open_cache(disk, num_slots, damaged=None):
    sizes = [ExpertSizes(EXPERTS, 0, max(record.padded_size for record in layer)) for layer in disk.records]
    cache = ExpertCache(num_slots, sizes)
    layers = [list(records) for records in disk.records]
    if damaged:
        layer, expert = damaged
        layers[layer][expert] = Record(layers[layer][expert].extents, "wrong")
    return cache, [LayerStream(cache, f"layer {index}", records, []) for index, records in enumerate(layers)]


def has_its_bytes(disk, layer, expert, slot):
    extents = disk.records[layer][expert].extents
    starts = accumulate((extent.padded_size for extent in extents[:-1]), initial=0)
    return all(
        np.array_equal(slot[start + extent.offset % 4096 :][: extent.size], part)
        for start, extent, part in zip(starts, extents, disk.contents[layer][expert], strict=True)
    )


def run_layer(disk, stream, layer, chosen, predicted=None):
    """Follows the kernel's protocol, and checks each record for as long as the kernel may read it."""
    stream.begin(chosen, predicted)
    unfinished = np.unique(chosen).tolist()
    used = []
    while unfinished:
        stream.wait(unfinished[0])
        for expert in unfinished:
            if stream.addresses[expert] not in (NOT_ARRIVED, SKIPPED):
                assert stream.record(expert).data_ptr() == stream.addresses[expert]
                assert has_its_bytes(disk, layer, expert, stream.record(expert).numpy())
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


@pytest.mark.parametrize("kind", ["packed", "scattered"])
@settings(max_examples=30)
@given(seed=st.integers(0, 1 << 30), num_slots=st.sampled_from([1, 2, 3, 7, 16, 50, 120]))
def test_every_live_row_gets_all_its_experts_with_the_right_bytes(packed, scattered, kind, seed, num_slots):
    disk = packed if kind == "packed" else scattered
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "CHUNK_BYTES", 4096)
        cache, streams = open_cache(disk, num_slots, DAMAGED)
        for _ in range(8):
            rows = rng.choice([1, 1, 2, 30])
            step = cache.step = FakeStep(rows, rng.choice([1000, 1000, rng.randrange(12)]))
            choices = [choose(rng, rows) for _ in streams]
            for layer, stream in enumerate(streams):
                predicted = rng.choice([choices[layer + 1], choose(rng, rows)]) if layer + 1 < LAYERS else None
                used = run_layer(disk, stream, layer, choices[layer], predicted)
                if step.polls_left >= 0:
                    assert set(choices[layer][~step.failed].ravel()) <= set(used)
            if step.polls_left >= 0:
                assert (step.failed == (choices[1] == DAMAGED[1]).any(1)).all()
        while cache._reads:
            cache._wait_for_read()
    assert cache.slots.num_pinned == 0


def test_a_long_prefill_leaves_most_of_what_decoding_uses(packed):
    rng = random.Random(0)
    cache, streams = open_cache(packed, 32)
    token = [choose(rng, 1) for _ in streams]

    def step(choices):
        before = cache.stats
        for layer, stream in enumerate(streams):
            run_layer(packed, stream, layer, choices[layer])
        return cache.stats - before

    for _ in range(3):
        step(token)
    assert step([choose(rng, 500) for _ in streams]).queries == LAYERS * EXPERTS
    assert step(token).read_bytes == 0


def test_prefetched_experts_are_read_once_and_are_not_hits(packed):
    rng = random.Random(0)
    cache, streams = open_cache(packed, 120)
    choices = [choose(rng, 200) for _ in streams]
    run_layer(packed, streams[0], 0, choices[0], choices[1])
    assert cache.slots.slot_of(EXPERTS) != NO_SLOT
    run_layer(packed, streams[1], 1, choices[1])
    assert (cache.stats.hits, cache.stats.read_bytes) == (0, 2 * EXPERTS * RECORD_BYTES)


def test_with_a_slot_for_each_expert_of_any_size_none_is_read_twice(scattered):
    rng = random.Random(0)
    cache, streams = open_cache(scattered, LAYERS * EXPERTS)
    for _ in range(3):
        for layer, stream in enumerate(streams):
            run_layer(scattered, stream, layer, choose(rng, 200))
    assert cache.stats.read_bytes == sum(record.padded_size for layer in scattered.records for record in layer)


@given(
    layers=st.lists(st.builds(ExpertSizes, st.integers(1, 300), st.just(0), st.integers(1, 9)), min_size=1),
    num_bytes=st.integers(0, 5000),
)
def test_the_slots_fill_their_memory_and_every_layer_has_enough(layers, num_bytes):
    num_experts = sum(layer.num_routed for layer in layers)
    num_slots = slots_within(layers, num_bytes)
    counts = count_slots(layers, num_slots)
    assert sum(counts.values()) == num_slots
    assert min(counts.values()) >= 0
    assert cache_bytes(layers, num_slots) <= num_bytes or num_slots <= MIN_SLOTS
    assert cache_bytes(layers, num_slots + 1) > num_bytes or num_slots == num_experts
    for layer in layers:
        num_fitting = sum(count for size, count in counts.items() if size >= layer.record_bytes)
        assert num_fitting >= min(MIN_SLOTS, layer.num_routed)


def test_one_layer_of_large_experts_does_not_make_every_slot_large():
    layers = [ExpertSizes(288, 0, 8)] * 42 + [ExpertSizes(288, 0, 27)]
    assert count_slots(layers, slots_within(layers, 8000)) == {27: 22, 8: 924}  # With one size, 296 would fit.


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
