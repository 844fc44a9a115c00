"""The planner on machines whose memory cannot hold all of a model's experts."""

import json
import shutil

import pytest

from headrace import LLM, LoadError
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.feedback.bench.workload import Workload
from headrace.feedback.page import render
from headrace.feedback.plan import disk, run, simulation
from headrace.feedback.plan.cost_model import DECODE_UNOVERLAPPED_FRACTION, PREFILL_UNOVERLAPPED_FRACTION
from headrace.feedback.plan.design import WorkerDesigner
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.run import PlanRequest, plan
from headrace.feedback.target import Target
from headrace.offload.estimates import ExpertReads
from headrace.weights.folder import ModelFolder
from standins import TOY

NUM_EXPERTS = 2048
DISK_BANDWIDTH = 100_000
CPU = dict(memory="100MB", bandwidth="100GB", int8_tops=10, cores=2, disk_bandwidth="100kB", per_node=1)
ONE_REQUEST = Workload(input_len=400, output_len=20, concurrency=1, requests=1)


@pytest.fixture
def run_plan(tmp_path):
    """A function that plans for the toy model with 218 MB of experts, on the CPU device with some fields changed."""
    config = json.loads((TOY / "config.json").read_text())
    config["text_config"]["n_routed_experts"] = NUM_EXPERTS
    (tmp_path / "config.json").write_text(json.dumps(config))

    def run_plan(workload=ONE_REQUEST, device=None, options=None, disagg=None, **request):
        fields = {name: value for name, value in (CPU | (device or {})).items() if value}
        profile = tmp_path / "device.toml"
        profile.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in fields.items()))
        options = Options(speculate="off", max_num_batched_tokens=512, **options or {})
        target = Target(str(tmp_path), options, disagg=DisaggConfig(**disagg or {}))
        return plan(target, workload, PlanRequest(profile, **request))

    return run_plan


@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_placement_is_that_of_a_real_start(is_streamed):
    designer = WorkerDesigner(ModelFolder(TOY), DeviceProfile(**CPU), None, 0, lambda: DISK_BANDWIDTH)

    def design(memory):
        return designer.design(Options(memory=memory, threads=2), 1, transfers_kv=False, ranks_per_disk=1)

    memory = 60_000_000
    if is_streamed:
        resident = design(memory).placement
        memory = resident.weight_bytes + resident.scratch_bytes + 200_000  # One request's state needs a little more.
    planned = design(memory)
    with LLM(TOY, memory=memory, threads=2) as llm:
        assert planned.placement == llm._service.loaded.placement
        assert planned.placement.scheduler_config == llm._service.engine.scheduler.config
    assert planned.is_streaming == is_streamed


def test_with_a_slow_disk_a_step_takes_as_long_as_its_reads(run_plan):
    tables = run_plan(as_given=True).tables
    (placement,) = tables["placement"]
    (alone,) = tables["single_request"]
    (simulated,) = tables["load"]
    cached_fraction = placement["cached_experts_share"]
    assert 0.05 < cached_fraction < 0.4
    reads = ExpertReads(placement["on_disk_bytes"], 2 / NUM_EXPERTS, cached_fraction)
    assert alone["decode_tokens_per_second"] == pytest.approx(DISK_BANDWIDTH / reads.decode_bytes(), rel=0.01)
    assert alone["prefill_tokens_per_second"] == pytest.approx(512 * DISK_BANDWIDTH / reads.prefill_bytes(512), 0.01)
    assert simulated["tpot_seconds"] == pytest.approx(reads.decode_bytes() / DISK_BANDWIDTH, rel=0.01)
    assert simulated["ttft_seconds"] == pytest.approx(reads.prefill_bytes(400) / DISK_BANDWIDTH, rel=0.01)
    assert simulated["seconds"] == pytest.approx(alone["seconds"], rel=0.01)
    assert alone["decode_limit"].startswith("disk")


def test_reads_that_are_shorter_than_the_compute_add_only_a_part_of_their_time(run_plan):
    slow_memory = dict(bandwidth="10kB")
    tables = run_plan(device=slow_memory, as_given=True).tables
    (streamed,) = tables["load"]
    (resident,) = run_plan(device=slow_memory | dict(memory="1GB"), as_given=True).tables["load"]
    (placement,) = tables["placement"]
    reads = ExpertReads(placement["on_disk_bytes"], 2 / NUM_EXPERTS, placement["cached_experts_share"])
    extra_tpot = DECODE_UNOVERLAPPED_FRACTION * reads.decode_bytes() / DISK_BANDWIDTH
    extra_ttft = PREFILL_UNOVERLAPPED_FRACTION * reads.prefill_bytes(400) / DISK_BANDWIDTH
    assert streamed["tpot_seconds"] - resident["tpot_seconds"] == pytest.approx(extra_tpot, rel=0.01)
    assert streamed["ttft_seconds"] - resident["ttft_seconds"] == pytest.approx(extra_ttft, rel=0.01)


def test_the_workers_of_one_node_share_its_disk(run_plan):
    def tpot(per_node):
        report = run_plan(device=dict(per_node=per_node), disagg=dict(decode=2))
        return report.tables["load"][0]["tpot_seconds"]

    assert tpot(per_node=2) == pytest.approx(2 * tpot(per_node=1), rel=0.01)


def test_a_simulated_step_that_stands_for_several_reads_a_prompts_experts_once(run_plan, monkeypatch):
    crowd = Workload(input_len=1000, output_len=65, concurrency=2, requests=3)
    (exact,) = run_plan(crowd, as_given=True).tables["load"]
    monkeypatch.setattr(simulation, "MAX_SIMULATED_OUTPUT_TOKENS", 1)
    (strided,) = run_plan(crowd, as_given=True).tables["load"]
    assert strided["seconds"] == pytest.approx(exact["seconds"], rel=0.03)


def test_a_search_streams_only_if_nothing_else_fits_and_then_tries_four_bits(run_plan):
    roomy = run_plan(device=dict(memory="1GB"))
    assert {row["weights"] for row in roomy.tables["candidates"]} == {"w8a8"}
    assert roomy.tables["placement"][0]["on_disk_bytes"] == 0

    tight = run_plan()
    assert {row["weights"] for row in tight.tables["candidates"]} == {"w8a8", "w4a8"}
    assert tight.findings[0].title.startswith("Predicted") and "--quantization w4a8" in tight.findings[0].next
    assert tight.tables["placement"][0]["on_disk_bytes"] > 0
    assert "One request alone, predicted" in render([tight])
    # The default targets are missed, but only the user's own make that an alarm.
    assert not tight.alarms
    demanding = run_plan(ONE_REQUEST.model_copy(update=dict(slo_tpot=0.1)), fixed_options={"quantization"})
    assert demanding.alarms and demanding.tables["placement"][0]["weights"] == "w8a8"


def test_nothing_streams_without_a_disk_or_on_an_accelerator(run_plan):
    with pytest.raises(LoadError, match=r"does not fit.*add disk_bandwidth"):
        run_plan(device=dict(disk_bandwidth=None))
    with pytest.raises(LoadError, match=r"does not fit(?!.*disk_bandwidth)"):
        run_plan(options=dict(device="cuda"), as_given=True)


def test_this_machines_disk_is_measured_only_for_a_model_that_streams(run_plan, tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(disk, "measure_disk_bandwidth", lambda folder: measured.append(folder) or DISK_BANDWIDTH)
    folder = ModelFolder(tmp_path)
    designer = WorkerDesigner(folder, DeviceProfile(**CPU), None, 0, run._disk_bandwidth(Options(), None, folder))
    for memory, expected in (("1GB", []), ("100MB", [tmp_path]), ("120MB", [tmp_path])):
        designer.design(Options(memory=memory), 1, transfers_kv=False, ranks_per_disk=1)
        assert measured == expected


def test_measuring_the_disk_reads_a_packed_copy_or_else_a_file_that_it_removes(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "PROBE_BYTES", 2 * disk.CHUNK_BYTES)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    paths = []
    direct_file = disk.DirectFile
    monkeypatch.setattr(disk, "DirectFile", lambda path: paths.append(path) or direct_file(path))
    assert disk.measure_disk_bandwidth(TOY) > 0
    assert paths[0].parent == tmp_path and not list(tmp_path.iterdir())

    copy = tmp_path / "assets/headrace/packed/other-model"
    copy.mkdir(parents=True)
    shutil.copy(TOY / "config.json", copy / "packed.json")
    (copy / "packed.bin").write_bytes(bytes(disk.PROBE_BYTES + 5))
    assert disk.measure_disk_bandwidth(TOY) > 0
    assert paths[1] == copy / "packed.bin"
