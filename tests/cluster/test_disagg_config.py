"""The flags of disaggregated serving, the resources that each worker gets, and autoscaling."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from headrace.cluster.autoscaler import GROW_SECONDS, SHRINK_SECONDS, Autoscaler
from headrace.cluster.joining import ray_session
from headrace.cluster.resources import NodeSize, plan_rank_resources, round_cpus_for_ray
from headrace.core.disagg import DisaggConfig, WorkerCount
from headrace.core.errors import LoadError
from headrace.core.load import SchedulerStats
from headrace.core.options import Options
from headrace.feedback.target import Target


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (dict(prefill=1), "decode must be at least 1"),
        (dict(decode="two"), "a number of workers"),
        (dict(decode="-1"), "a number of workers"),
        (dict(decode="3-2"), "go upwards"),
        (dict(decode="0-2"), "start at 1"),
        (dict(decode=5000), "at most 1,024"),
        (dict(decode=1, decode_tensor_parallel_size=2), "needs --prefill"),
    ],
)
def test_worker_counts_that_cannot_work_are_refused(fields, cause):
    with pytest.raises(ValidationError, match=cause):
        DisaggConfig(**fields)


@pytest.mark.parametrize(("address", "cause"), [("ray://127.0.0.1:1", "host and port"), ("nowhere", "HOST:PORT")])
def test_a_wrong_address_is_refused_at_once(address, cause):
    with pytest.raises(LoadError, match=cause), ray_session(address):
        pass


@pytest.mark.parametrize(
    ("before", "after"), [(signal.SIG_IGN, signal.SIG_IGN), (signal.SIG_DFL, signal.default_int_handler)]
)
def test_a_worker_that_joins_ray_still_ignores_sigterm(monkeypatch, before, after):
    """The stand-in for Ray installs a handler, as Ray does."""

    def init(address, **settings):
        signal.signal(signal.SIGTERM, lambda number, frame: None)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init, shutdown=lambda: None, __spec__=True))
    original = signal.signal(signal.SIGTERM, before)
    try:
        with ray_session("auto"):
            assert signal.getsignal(signal.SIGTERM) == after
    finally:
        signal.signal(signal.SIGTERM, original)


def test_only_prefill_workers_split_the_context():
    options = Options(tensor_parallel_size=2, context_parallel_size=2, layer_split=True)
    disagg = DisaggConfig(encode=1, prefill=1, decode=1, decode_tensor_parallel_size=8)
    assert [disagg.ranks_for_role(role, options) for role in ("encode", "prefill", "decode")] == [1, 4, 8]
    assert not disagg.options_for_role("decode", options).layer_split
    assert DisaggConfig(decode=2).options_for_role("decode", options) == options


def test_a_variant_may_change_the_worker_counts():
    target = Target("m", disagg=DisaggConfig(decode=1)).with_settings({"prefill": "1-3", "threads": 1})
    assert target.flags == ["--threads", "1", "--prefill", "1-3", "--decode", "1"]


@given(st.lists(st.integers(1, 96), min_size=1, max_size=5), st.integers(1, 9), st.integers(1, 4))
def test_every_worker_finds_a_place(cores, workers, ranks):
    nodes = [NodeSize(count, count, 2**30 * count) for count in cores]
    resources = plan_rank_resources(nodes, Options(tensor_parallel_size=ranks), DisaggConfig(decode=workers))
    cpus_per_worker = round_cpus_for_ray(resources.cpus * ranks)
    assert sum(int(count / cpus_per_worker + 1e-9) for count in cores) >= workers
    assert resources.threads * ranks * workers <= max(sum(cores), ranks * workers)
    assert 0 < resources.memory_bytes * ranks * workers <= 2**30 * sum(cores)


def test_threads_that_are_given_are_asked_of_ray_in_full():
    assert plan_rank_resources([NodeSize(16, 16, 2**30)], Options(threads=8), DisaggConfig(decode="1-100")).cpus == 8
    assert plan_rank_resources([NodeSize(16, 16, 2**30)], Options(), DisaggConfig(decode="1-4")).threads == 4


def test_workers_get_the_memory_that_ray_keeps_for_its_object_store():
    ray_resources = {"CPU": 8, "memory": 70 << 30, "object_store_memory": 30 << 30}
    node = NodeSize.from_ray_resources(ray_resources, cores=8, memory_limit=128 << 30)
    assert plan_rank_resources([node], Options(), DisaggConfig(decode=2)).memory_bytes == 50 << 30
    assert NodeSize.from_ray_resources(ray_resources, cores=8, memory_limit=70 << 30).memory == 70 << 30


def test_workers_get_one_thread_for_each_physical_core():
    node = NodeSize(cpus=96, cores=48, memory=2**30)
    resources = plan_rank_resources([node], Options(), DisaggConfig(decode=2))
    assert (resources.cpus, resources.threads) == (48, 24)
    resources = plan_rank_resources([node], Options(threads=24), DisaggConfig(decode="1-9"))
    assert (resources.cpus, resources.threads) == (48, 24)
    limited_node = NodeSize(cpus=8, cores=48, memory=2**30)
    assert plan_rank_resources([limited_node], Options(), DisaggConfig(decode=1)).threads == 8


def test_a_head_without_a_gpu_does_not_affect_a_gpu_workers_cpus():
    nodes = [NodeSize(64, 64, 2**30), NodeSize(16, 16, 2**30, gpus=4)]
    options = Options(device="cuda", tensor_parallel_size=2)
    resources = plan_rank_resources(nodes, options, DisaggConfig(prefill=1, decode=2, decode_tensor_parallel_size=1))
    assert resources.cpus == 4


@pytest.mark.parametrize(("gpus", "ranks", "workers"), [([0], 1, 1), ([0, 2], 1, 3), ([2, 2], 4, 1), ([3, 3], 2, 3)])
def test_too_few_gpus_are_refused_at_once(gpus, ranks, workers):
    nodes = [NodeSize(16, 16, 2**30, count) for count in gpus]
    with pytest.raises(LoadError, match=f"too few GPUs: the workers need {ranks * workers},"):
        plan_rank_resources(nodes, Options(device="cuda", tensor_parallel_size=ranks), DisaggConfig(decode=workers))


def test_the_autoscaler_follows_a_lasting_queue_within_its_range():
    autoscaler = Autoscaler("prefill", WorkerCount(1, 3))
    now = 0.0
    targets = []
    for load, seconds in (
        (SchedulerStats(running=1, waiting=9), GROW_SECONDS - 1),
        (SchedulerStats(running=1), 10),
        (SchedulerStats(running=4, backlog=9000), GROW_SECONDS + 2),
        (SchedulerStats(running=4, backlog=9000), 100),
        (SchedulerStats(running=1, backlog=1500), 1000),
        (SchedulerStats(), SHRINK_SECONDS + 2),
        (SchedulerStats(), 1000),
    ):
        for _ in range(int(seconds)):
            now += 1
            autoscaler.observe([load] * autoscaler.target, now)
        targets.append(autoscaler.target)
    assert targets == [1, 1, 2, 3, 3, 2, 1]


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(LoadError, match=r"pip install 'headrace\[cluster\]'"), ray_session(None):
        pass


def test_a_ray_address_needs_workers_or_stages_to_place():
    disagg = DisaggConfig(ray_address="auto")
    disagg.check_with(Options(pipeline_parallel_size=2))
    with pytest.raises(LoadError, match="--ray-address needs --decode or --pipeline-parallel-size"):
        disagg.check_with(Options())
