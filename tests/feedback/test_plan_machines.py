"""`headrace plan --machines`: its file, its agreement with a real start, its estimates and its commands."""

import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from headrace import LLM, LoadError
from headrace.cli.instruments import commands
from headrace.core.options import Options
from headrace.feedback.bench.workload import Workload
from headrace.feedback.page import render
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.machines import run as machines_run
from headrace.feedback.plan.machines import this_machine
from headrace.feedback.plan.machines.arrangement import ProcessSizes, arrange
from headrace.feedback.plan.machines.description import MachinesFile, OwnedMachine
from headrace.feedback.plan.machines.run import plan_machines
from headrace.feedback.plan.machines.sizing import ModelSizer
from headrace.feedback.plan.run import PlanRequest, plan
from headrace.feedback.report import Report
from headrace.feedback.target import Target
from headrace.weights.folder import ModelFolder
from standins import TOY
from tests.pipeline.conftest import stages_in_threads  # noqa: F401

ROOT = Path(__file__).parents[2]
NO_PROCESSES = ProcessSizes(0, 0, 0)
REQUEST = Workload(input_len=1024, output_len=20)
CROWD = Workload(input_len=1024, output_len=200, concurrency=16)
AT_THE_ROOFLINE = SimpleNamespace(slowdown=lambda *arguments: 1, page_fault_seconds_per_byte=0)
TIGHT_BYTES = 60e6
FAST_NETWORK = 'bandwidth = "1000GB/s"\nlatency_milliseconds = 0'


def machine(name, memory, more=""):
    return f'[[machines]]\nname = "{name}"\nmemory = "{memory}"\ncores = 1\nmemory_bandwidth = "1GB/s"\n{more}\n'


def read(tmp_path, text):
    (tmp_path / "machines.toml").write_text(text)
    return MachinesFile.read(tmp_path / "machines.toml")


@pytest.fixture
def run_plan(tmp_path):
    """A function that plans for the toy's configuration with 41 MB of experts in w8a8."""
    config = json.loads((TOY / "config.json").read_text())
    config["text_config"]["n_routed_experts"] = 512
    (tmp_path / "config.json").write_text(json.dumps(config))

    def run_plan(*machines, network=FAST_NETWORK, workload=REQUEST, **flags):
        (tmp_path / "machines.toml").write_text(f"[network]\n{network}\n" + "".join(machines))
        options = Options(**dict(max_num_batched_tokens=512, speculate="off") | flags)
        target = Target(str(tmp_path), options)
        return plan_machines(target, workload, tmp_path / "machines.toml", options.model_fields_set, NO_PROCESSES)

    return run_plan


@pytest.mark.parametrize(
    ("text", "bytes_per_second"),
    [("10Gbit/s", 1.25e9), ("10 Gbps", 1.25e9), ("2.5GbE", 312.5e6), ("10Gb", 1.25e9), ("110 MB/s", 110e6)],
)
def test_a_network_may_be_in_bits_and_memory_is_as_sold(tmp_path, text, bytes_per_second):
    owned = read(tmp_path, f'\ufeff[network]\r\nbandwidth = "{text}"\r\n[[machines]]\r\nmemory = "96 GB"\r\n')
    assert owned.network.bandwidth == bytes_per_second and owned.machines[0].memory == 96 << 30


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[[machines]]\nmemory = 96", 'such as "96GB"'),
        ('[network]\nbandwidth = "10G"\n' + machine("a", "1GB"), "network.bandwidth: give a bandwidth with its unit"),
        ('[[machines]]\nmemory = "1GB"\nmemory_bandwidth = "80Gb/s"', "memory_bandwidth: give"),
        (machine("a", "1GB", 'free_memory = "2GB"'), "more than memory"),
        (machine("a", "1GB", "ram = 1"), "machines.0.ram"),
        (machine("a", "1GB") * 2, "several machines have the name 'a'"),
        (machine("a", "1GB") + machine("old box", "1GB"), "give it an address"),
        ("version = 2\n" + machine("a", "1GB"), "version"),
        ("", "machines: Field required"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, error):
    with pytest.raises(LoadError, match=error):
        read(tmp_path, text)


def test_the_examples_are_valid():
    examples = sorted(ROOT.glob("benchmarks/machines-*.toml"))
    assert [len(MachinesFile.read(path).machines) for path in examples] == [1, 2]


@pytest.mark.usefixtures("stages_in_threads")
@pytest.mark.parametrize("num_stages", [1, 2])
def test_the_layers_and_placements_are_those_of_a_real_start(num_stages):
    def arranged(memory):
        options = Options(memory=memory, threads=1)
        machines = [OwnedMachine(name=name, memory="1GB") for name in "ab"[:num_stages]]
        return arrange(ModelSizer(ModelFolder(TOY), options), options, machines, NO_PROCESSES)

    # With a little less than the fullest stage needs, one process streams experts, and a pipeline moves a layer.
    roomy = arranged(100_000_000).stages
    planned = arranged(max(each.placement.weight_bytes + each.placement.scratch_bytes for each in roomy) - 50_000)
    assert planned.is_streaming if num_stages == 1 else planned.stages[0].layers != roomy[0].layers
    with LLM(TOY, **dict(planned.options)) as llm:
        service = llm._service
        if num_stages == 1:
            started = [(range(4), service.loaded.placement)]
        else:
            started = [(stage.layers.layers(4), stage.placement) for stage in service.stage_group.stages]
    assert [(stage.layers, stage.placement) for stage in planned.stages] == started


def test_the_split_between_a_gpu_and_its_cpu_is_that_of_a_real_start():
    """The start has the torch back end on the CPU in the GPU's place."""

    def arranged(memory):
        sizes = dict(memory=memory, host_memory="100MB", threads=1, max_num_batched_tokens=512)
        options = Options(device="cuda", backend="torch", **sizes)
        machines = [OwnedMachine(memory="1GB", gpu=dict(memory="2GB"))]
        return arrange(ModelSizer(ModelFolder(TOY), options), options, machines, NO_PROCESSES)

    roomy = arranged(1_000_000_000).stages[0].placement
    planned = arranged(roomy.weight_bytes + roomy.scratch_bytes)
    with LLM(TOY, **dict(planned.options) | dict(device="cpu")) as llm:
        assert planned.stages[0].placement == llm._service.loaded.placement
    assert planned.stages[0].placement.host


def test_one_machine_gets_the_estimates_of_its_device_profile(run_plan, tmp_path):
    flags = dict(memory="40MB", quantization="w8a8")
    (choice,) = run_plan(machine("a", "1GB", 'disk_bandwidth = "10MB/s"'), **flags).tables["choices"]
    profile = tmp_path / "device.toml"
    profile.write_text('memory = "1GB"\nbandwidth = "1GB"\nint8_tops = 0.4\ncores = 1\ndisk_bandwidth = "10MB"')
    target = Target(str(tmp_path), Options(max_num_batched_tokens=512, speculate="off", **flags))
    workload = REQUEST.model_copy(update=dict(concurrency=1, requests=1))
    (alone,) = plan(target, workload, PlanRequest(profile, as_given=True)).tables["single_request"]
    assert "from disk" in choice["placement"]
    assert choice["one_stream_per_second"] == pytest.approx(alone["decode_tokens_per_second"])
    assert choice["request_seconds"] == pytest.approx(alone["seconds"], rel=0.05)


def test_a_pipeline_overlaps_chunks_and_streams_but_not_one_stream_and_pays_for_its_network(run_plan):
    machines = machine("a", "1GB"), machine("b", "1GB")
    two, one = run_plan(*machines, quantization="w8a8", workload=CROWD).tables["choices"]
    assert (two["machines"], one["machines"]) == ("a + b", "a")
    assert 0.8 < two["one_stream_per_second"] / one["one_stream_per_second"] < 1
    assert 1.2 < two["all_streams_per_second"] / one["all_streams_per_second"] < 2

    network = 'bandwidth = "8Mbit/s"\nlatency_milliseconds = 50'
    report = run_plan(*machines, network=network, workload=CROWD, quantization="w8a8", pipeline_parallel_size=2)
    (slow,) = report.tables["choices"]
    config = json.loads((TOY / "config.json").read_text())["text_config"]
    transfer_seconds = 4 * config["hc_mult"] * config["hidden_size"] / 1e6
    added_seconds = 1 / slow["one_stream_per_second"] - 1 / two["one_stream_per_second"]
    assert added_seconds == pytest.approx(0.1 + transfer_seconds, rel=1e-3)
    assert slow["prefill_per_second"] < 1 / transfer_seconds < two["prefill_per_second"]


def test_unequal_machines_get_their_own_memory_and_one_instruction_set(run_plan):
    slow_disk = 'disk_bandwidth = "1MB/s"\n'
    report = run_plan(
        machine("small", "50MB", slow_disk + 'instruction_set = "avx2_vnni"'),
        machine("large", "80MB", slow_disk + 'instruction_set = "avx512_bf16"\naddress = "10.0.0.7"'),
        machine("mac", "1MB", 'instruction_set = "neon"'),
        quantization="w8a8",
    )
    large, small = report.tables["memories"]
    assert (large["machine"], small["machine"]) == ("large", "small") and large["limit_bytes"] > small["limit_bytes"]
    assert "does not fit" in report.skipped["mac with w8a8 weights"]
    assert "Arm and x86" in report.skipped["small + large + mac with w8a8 weights"]

    *ray_lines, serve = [row["command"] for row in report.tables["commands"]]
    documented = (ROOT / "docs/scaling.md").read_text().replace("HEAD", "10.0.0.7").splitlines()
    assert [line for line in ray_lines if line not in documented] == [
        "mkdir -p ~/.ray && scp 10.0.0.7:.ray/auth_token ~/.ray/"
    ]
    assert serve == report.findings[0].next and "--memory" not in serve
    assert shlex.split(serve)[:3] == ["HEADRACE_MAX_CPU_ISA=avx2", "headrace", "serve"]
    assert serve.endswith("--pipeline-parallel-size 2 --ray-address auto") and "What lives where" in render([report])


def test_w4a8_is_chosen_only_where_w8a8_does_not_fit(run_plan):
    def best(memory):
        choice = run_plan(machine("a", memory, 'disk_bandwidth = "10MB/s"')).tables["choices"][0]
        return choice["weights"], choice["placement"]

    assert best("1GB") == ("w8a8", "in memory")
    assert best("80MB") == ("w4a8", "in memory")
    with pytest.raises(LoadError, match="for a with w4a8 weights: the model does not fit"):
        best("1MB")


def test_a_gpu_takes_what_fits_and_leaves_the_other_experts_to_its_cpu(run_plan):
    def tables(free_memory):
        gpu = f'gpu = {{ memory = "2GB", free_memory = "{free_memory}", bandwidth = "100GB/s" }}'
        return run_plan(machine("a", "1GB", gpu), quantization="w8a8", device="cuda").tables

    whole = tables("2GB")
    split = tables("700MB")
    (alone,) = whole["memories"]
    device, host = split["memories"]
    assert (alone["device"], device["device"], host["device"]) == ("GPU", "GPU", "CPU")
    assert device["weight_bytes"] + host["weight_bytes"] == pytest.approx(alone["weight_bytes"], rel=0.01)
    assert device["weight_bytes"] + device["state_bytes"] + device["scratch_bytes"] <= device["limit_bytes"] < 700e6
    assert split["choices"][0]["one_stream_per_second"] < whole["choices"][0]["one_stream_per_second"]
    assert "--host-memory" in split["choices"][0]["command"] and "--host-memory" not in whole["choices"][0]["command"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("plan --pipeline-parallel-size 2", "only with --machines"),
        ("plan --ray-address auto", "--ray-address needs --decode"),
        ("plan --machines FILE --pipeline-parallel-size 2", "one stage on each machine"),
        ("plan --machines FILE --demand 5/s", "does not go with"),
        ("plan --machines FILE --decode 1", "plans one server"),
        ("plan --machines FILE --device cuda", "need a GPU"),
        ("plan --machines FILE --input-len 9999999", "the context is"),
        ("bench --pipeline-parallel-size 2 --ray-address auto --op all", "does not go with --ray-address"),
        ("bench --pipeline-parallel-size 2 --ray-address auto --against speculate=off", "three servers"),
    ],
)
def test_flags_that_cannot_be_honored_are_refused(tmp_path, arguments, error):
    read(tmp_path, machine("a", "1GB"))
    command, *flags = arguments.replace("FILE", str(tmp_path / "machines.toml")).split()
    with pytest.raises(LoadError, match=error):
        CliRunner().invoke(commands, [command, str(TOY), *flags], catch_exceptions=False)


@pytest.fixture
def plan_here(run_plan, tmp_path, monkeypatch):
    """A function that runs a bare `plan` on a machine with so much free memory. Its measurements are made up."""
    disks_measured = []
    monkeypatch.setattr(DeviceProfile, "measure", lambda options: DeviceProfile(memory=1, bandwidth="1GB", int8_tops=1))
    monkeypatch.setattr(this_machine, "MeasuredOps", lambda *arguments: AT_THE_ROOFLINE)
    monkeypatch.setattr(machines_run, "_measure_processes", lambda folder: NO_PROCESSES)
    monkeypatch.setattr(machines_run, "measure_bandwidth_for", lambda folder: disks_measured.append(folder) or 1e7)

    def plan_here(free_bytes, *flags):
        monkeypatch.setattr(this_machine, "available_memory", lambda: int(free_bytes))
        arguments = ["plan", str(tmp_path), "--speculate", "off", "--max-num-batched-tokens", "512", *flags, "--json"]
        report = Report.model_validate_json(CliRunner().invoke(commands, arguments, catch_exceptions=False).stdout)
        assert bool(disks_measured) == ("disk_bytes_per_second" in report.setup)
        return report

    return plan_here


def test_a_bare_plan_says_what_fits_this_machine_and_with_which_flags(plan_here):
    roomy = plan_here(10e9)
    assert roomy.outcome == "it fits" and roomy.summary[0].startswith("Serve it with no further flags.")
    assert "full context" in roomy.summary[0] and "disk_bytes_per_second" not in roomy.setup
    assert roomy.findings[0].next == f"headrace serve {roomy.target}"
    assert {row["machines"] for row in roomy.tables["choices"]} == {"this machine"}

    tight = plan_here(TIGHT_BYTES)
    assert tight.summary[0].startswith("Serve it with --quantization w4a8.") and "cuts its context" in tight.summary[0]
    assert "--quantization w4a8" in tight.findings[0].next and tight.setup["disk_bytes_per_second"] == 1e7
    assert "Serve it with --quantization w4a8" in render([tight])
    streaming = plan_here(TIGHT_BYTES, "--quantization", "w8a8")
    assert streaming.outcome == "it runs with experts from disk" and "a packed copy of about" in streaming.summary[-1]
    with pytest.raises(LoadError, match=r"does not fit: it needs at least.*1\.0 MB of its .* is free now"):
        plan_here(1e6)


def test_a_bare_plan_tries_this_machines_gpu(plan_here, monkeypatch):
    """The GPU is simulated: only its free memory is asked for."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(LoadError, match="PyTorch finds none"):
        plan_here(10e9, "--device", "cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (8 * 10**9, 12 * 10**9))
    report = plan_here(10e9, "--quantization", "w8a8")
    assert "--backend triton --device cuda" in report.summary[0] and "GPU with 8.0 GB free" in report.summary[1]
