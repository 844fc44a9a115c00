"""Which shards of the weights and the cache each rank holds, and which CPUs it runs on. No rank is started."""

import json
import math
import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.ranks import weight_shares
from headrace import LLM, LoadError
from headrace.comm.mesh import Mesh
from headrace.comm.numa import cpus_for_rank, pinned
from headrace.core.options import Options
from headrace.core.plan import SnapshotSave, Span
from headrace.ranks.state_shards import extract_shard, merge_shards
from headrace.service.loading import Loader
from headrace.weights.stores import CountingStore
from headrace.worker.rank import split_into_segments
from standins import TOY
from standins.generate import SIZES
from standins.release import configuration
from tests.support import ranks


def loader_of(folder, size, **options):
    (folder / "config.json").write_text(json.dumps(configuration(**size)))
    return Loader(folder, Options(threads=1, **options))


@pytest.mark.parametrize(("size", "max_share"), [(2, 0.55), (4, 0.32)])
def test_a_rank_holds_little_more_than_its_share_of_the_weights(tmp_path, size, max_share):
    shares = weight_shares(loader_of(tmp_path, SIZES["mini"], **ranks(size)))
    assert all(1 / size < share <= max_share for share in shares)


ELEVEN = SIZES["eleven"] | dict(heads=8, text=SIZES["eleven"]["text"] | dict(moe_intermediate_size=128))


def page_bytes_by_rank(folder, **options):
    _, layouts = loader_of(folder, ELEVEN, **options).rank_sizes(lean=True)
    return [layout.page_bytes for layout in layouts]


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_a_tensor_group_stores_latents_and_indexer_keys_once(tmp_path, size):
    (full_page_bytes,) = page_bytes_by_rank(tmp_path)
    page_bytes = page_bytes_by_rank(tmp_path, **ranks(size))
    assert sum(page_bytes) == full_page_bytes
    assert max(page_bytes) <= 1.1 * full_page_bytes / size


@pytest.mark.parametrize(("tensor", "context"), [(1, 2), (2, 1), (1, 4), (2, 2), (2, 4)])
def test_layer_split_keeps_its_own_layers_and_room_for_one_more(tmp_path, tensor, context):
    (full_page_bytes,) = page_bytes_by_rank(tmp_path)
    page_bytes = page_bytes_by_rank(tmp_path, **ranks(tensor, context, True))
    assert max(page_bytes) == full_page_bytes // 11 * (math.ceil(11 / len(page_bytes)) + 1)


@pytest.mark.parametrize("options", [ranks(2), ranks(3), ranks(8), ranks(2, 2), ranks(2, 2, True)], ids=str)
def test_the_ranks_shards_of_a_page_or_a_snapshot_make_up_all_of_it(tmp_path, options):
    loader = loader_of(tmp_path, ELEVEN | dict(layers=6), kv_cache_dtype="int8", **options)
    _, full_layout = loader.build(CountingStore(None))
    layouts = [loader.build(CountingStore(None), Mesh(loader.options, rank))[1] for rank in range(loader.options.ranks)]
    for kind in ("page", "state"):
        data = np.random.default_rng(0).bytes(full_layout.serialized_bytes(kind))
        shards = [extract_shard(kind, full_layout, layout, memoryview(data)) for layout in layouts]
        assert [len(shard) for shard in shards] == [layout.serialized_bytes(kind) for layout in layouts]
        assert merge_shards(kind, full_layout, layouts, shards).tobytes() == data


@given(st.integers(0, 99), st.integers(1, 200), st.sets(st.integers(1, 200), max_size=8))
def test_segments_cover_a_span_and_long_ones_save_only_at_their_end(start, rows, offsets):
    saves = tuple(SnapshotSave(start + offset, ()) for offset in sorted(offsets) if offset <= rows)
    segments = list(split_into_segments(Span(start, tuple(range(rows)), (), (), saves=saves), 32))
    assert sum((segment.tokens for segment, _ in segments), ()) == tuple(range(rows))
    assert sum((segment.saves for segment, _ in segments), ()) == saves
    for segment, is_long in segments:
        assert segment.start == start + segment.tokens[0]
        if is_long:
            assert len(segment.tokens) >= 32
            assert all(save.position == segment.end for save in segment.saves)
    for (_, first_is_long), (_, second_is_long) in pairwise(segments):
        assert first_is_long or second_is_long


@pytest.mark.parametrize(
    ("count", "expected"),
    [
        (1, [None]),
        (2, [{0, 8, 2, 3}, {4, 5, 6, 7}]),
        (3, [None] * 3),
        (8, [{0, 8}, {0, 8}, {2, 3}, {2, 3}, {4, 5}, {4, 5}, {6, 7}, {6, 7}]),
    ],
)
def test_ranks_take_numa_nodes_in_order_within_the_affinity_mask(tmp_path, monkeypatch, count, expected):
    for node, cpus in {0: "0-1,8", 1: "2-3", 2: "4-5", 3: "", 10: "6-7"}.items():  # Node 3 has only memory.
        folder = tmp_path / f"sys/devices/system/node/node{node}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(cpus + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9)) - {1}, raising=False)
    assert [cpus_for_rank(rank, count, tmp_path) for rank in range(count)] == expected
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(9)) - {7})  # This leaves the nodes uneven.
    assert cpus_for_rank(0, count, tmp_path) is None


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux pins")
def test_a_process_that_is_started_while_pinned_stays_so():
    before = os.sched_getaffinity(0)
    command = [sys.executable, "-c", "import os; print(os.sched_getaffinity(0))"]
    with pinned({max(before)}):
        assert subprocess.check_output(command, text=True).strip() == str({max(before)})
    assert os.sched_getaffinity(0) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (ranks(4), "--tensor-parallel-size 4 cannot share out this model's 2 linear-attention heads"),
        (ranks(1, 1, True), "layer_split needs several ranks"),
        (ranks(16, 8), "at most 64"),
        (ranks(0), "tensor_parallel_size"),
        (ranks(2) | dict(memory="100TB"), "is free for each of 2 ranks"),
        (ranks(2) | dict(memory="1MB"), "does not fit.*for each of 2 ranks"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(options, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(TOY, **options)


def test_layer_split_is_refused_where_no_cache_is_shared(llama):
    with pytest.raises(LoadError, match="it needs --context-parallel-size"):
        LLM(llama, **ranks(2, 1, True))
