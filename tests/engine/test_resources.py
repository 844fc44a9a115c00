"""Tests the state layout, the parsing of sizes, and the detection of the machine's cores and memory."""

import os
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.core.sizes import parse_size
from headrace.core.state import Format, PerSequence, PerToken, StateLayout
from headrace.core.system import available_memory, memory_limit, usable_threads

NAMES, COUNTS, FORMATS = st.uuids().map(str), st.integers(1, 40), st.sampled_from(Format)
PAGED = st.builds(PerToken, NAMES, st.integers(1, 3), COUNTS, FORMATS, st.sampled_from([1, 4]))
FIXED = st.builds(PerSequence, NAMES, COUNTS, COUNTS, COUNTS, FORMATS)


@given(paged=st.lists(PAGED, min_size=1, max_size=4), fixed=st.lists(FIXED, max_size=5))
def test_no_state_overlaps_another_or_leaves_its_block(paged, fixed):
    layout = StateLayout(paged + fixed)
    regions = [(-1, layout.offsets[spec], spec.parts * spec.part_bytes) for spec in paged]
    regions += [(block, offset, spec.part_bytes) for spec in fixed for block, offset in layout.places[spec]]
    assert len(regions) == len(paged) + sum(spec.parts for spec in fixed)
    assert all(b < layout.slot_blocks and at % 64 == 0 and at + size <= layout.block_bytes for b, at, size in regions)
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(sorted(regions)))


@pytest.mark.parametrize(
    ("text", "size"), [("123", 123), ("8GB", 8 * 10**9), ("8g", 8 * 10**9), (" 1.5 GiB ", 3 << 29), ("512Mi", 1 << 29)]
)
def test_sizes_are_parsed_with_their_units(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "1,5GB", "80%", "8 gigs"])
def test_malformed_sizes_are_rejected(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


CGROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000",
        "sys/fs/cgroup/pod/memory.max": "5000",
        "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000",
    },
    "version 1, seen from inside": {
        "proc/self/cgroup": "4:cpu,cpuacct:/docker/1f\n3:memory:/docker/1f",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "300000",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
        "sys/fs/cgroup/memory/memory.stat": "total_rss 1000",
    },
}


def fake_machine(root, files, monkeypatch):
    """Fakes a machine with 16 hardware threads on 8 cores. The process may use 12 threads, which cover all 8 cores."""
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
    }
    for name, content in (files | siblings).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    return root


def test_one_thread_for_each_physical_core(tmp_path, monkeypatch):
    assert usable_threads(fake_machine(tmp_path, {}, monkeypatch)) == 8


@pytest.mark.parametrize("version", CGROUPS)
def test_cgroup_limits_bound_threads_and_memory(tmp_path, monkeypatch, version):
    root = fake_machine(tmp_path, CGROUPS[version], monkeypatch)
    assert (usable_threads(root), available_memory(root), memory_limit(root)) == (3, 4000, 5000)
