"""The planner against arithmetic done by hand, and against the real engine. benchmarks/planner.py checks speeds."""

import json
import shlex
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from headrace import LLM, LoadError, SamplingParams
from headrace.cli.main import app
from headrace.core.costs import Extent, Formula
from headrace.core.options import Options
from headrace.feedback.bench.workload import Workload
from headrace.feedback.page import render
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.run import PlanRequest, plan
from headrace.feedback.plan.traffic import parse_demand
from headrace.feedback.target import Target
from standins import TOY
from tests.support import random_tokens

FAST = dict(memory="1GB", bandwidth="1000GB", int8_tops=1000, per_node=2, price_per_hour=2.0)
LOAD = Workload(input_len=300, output_len=20, requests=40)


@pytest.fixture
def run_plan(tmp_path):
    """A function that plans from the toy model's config.json alone, on the FAST device with some fields changed."""
    shutil.copy(TOY / "config.json", tmp_path)

    def run_plan(workload=LOAD, device=None, options=None, **request):
        fields = FAST | (device or {})
        profile = tmp_path / "device.toml"
        profile.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in fields.items()))
        return plan(Target(str(tmp_path), Options(**options or {})), workload, PlanRequest(profile, **request))

    return run_plan


def test_a_decode_step_on_a_device_with_slow_memory_takes_as_long_as_reading_the_weights(run_plan, llama, tmp_path):
    shutil.copy(llama / "config.json", tmp_path)
    report = run_plan(Workload(input_len=1, output_len=9, concurrency=1), dict(bandwidth="10MB"), as_given=True)
    num_layers = json.loads((llama / "config.json").read_text())["num_hidden_layers"]
    hidden_size = 576
    kv_size = 192
    intermediate_size = 1536
    vocab_size = 49152
    weights_per_layer = hidden_size * (2 * hidden_size + 2 * kv_size + 3 * intermediate_size)
    weights = num_layers * weights_per_layer + hidden_size * vocab_size  # Each is one byte in W8A8.
    assert report.tables["load"][0]["tpot_seconds"] == pytest.approx(weights / (0.8 * 10e6), rel=0.03)


def test_it_divides_memory_and_fills_the_block_pool_as_the_real_engine_does(tmp_path):
    profile = tmp_path / "device.toml"
    profile.write_text('memory = "1GB"\nbandwidth = "10GB"\nint8_tops = 1')
    options = Options(memory="400MB", speculate="off")
    workload = Workload(input_len=700, concurrency=1, requests=3)
    (workers,) = plan(Target(str(TOY), options), workload, PlanRequest(profile, as_given=True)).tables["pools"]
    with LLM(TOY, **options.model_dump()) as llm:
        for seed in range(3):
            llm.generate(random_tokens(700, seed), SamplingParams(max_tokens=64, ignore_eos=True))
        cache = llm._service.engine.scheduler.cache
        weights = llm._service.loaded.weight_bytes[0]
    assert workers["weight_bytes"] == pytest.approx(weights, rel=0.01)
    assert workers["state_bytes"] == pytest.approx(cache.num_blocks * cache.layout.block_bytes, rel=0.01)
    assert workers["peak_bytes"] - weights > cache.num_touched_blocks * cache.layout.block_bytes > 0


def test_a_service_is_sized_for_its_demand_and_priced(run_plan):
    small = run_plan(demand="1B/s")
    (one,) = small.tables["plan"]
    (ten,) = run_plan(demand="10B/s").tables["plan"]
    assert one["tokens_per_second"] == pytest.approx(1e9) and ten["devices"] == pytest.approx(10 * one["devices"], 0.01)
    assert one["cost_a_million_tokens"] == pytest.approx(2.0 * one["devices"] / (1e9 * 3600) * 1e6)
    assert any(row["holds"] for row in small.tables["loads"]) and small.findings[0].title.startswith("Simulated")
    assert CliRunner().invoke(app, [*shlex.split(small.findings[0].next, comments=True)[1:], "--help"]).exit_code == 0
    assert render([small]).count("<svg") == 4


@pytest.mark.parametrize("per_node", [1, 4])
def test_without_a_demand_a_service_stays_within_one_node(run_plan, per_node):
    report = run_plan(device=dict(per_node=per_node))
    assert 1 <= report.tables["plan"][0]["devices"] <= per_node
    assert "--ray-address" not in report.findings[0].next and ("--decode" in report.findings[0].next) == (per_node > 1)


def test_a_model_too_large_for_one_device_gets_more_ranks_or_a_refusal(run_plan, llama, tmp_path):
    config = json.loads((llama / "config.json").read_text())
    config["num_hidden_layers"] = 30  # Half of the weights must outweigh the buffers that a second rank needs.
    (tmp_path / "config.json").write_text(json.dumps(config))
    whole = run_plan(as_given=True).tables["pools"][0]
    tight = dict(memory=round((whole["scratch_bytes"] + 0.9 * whole["weight_bytes"]) / 0.9))
    assert {row["ranks"] for row in run_plan(device=tight).tables["pools"]} == {"2 tensor"}
    with pytest.raises(LoadError, match="does not fit"):
        run_plan(device=tight | dict(per_node=1))


def test_targets_that_nothing_meets_are_an_alarm(run_plan):
    assert "No layout" in run_plan(LOAD.model_copy(update=dict(slo_tpot=1e-6))).alarms[0].title


def test_a_conversations_later_turns_come_from_the_cache(run_plan, tmp_path):
    turns = [dict(session_id=1, input_length=n, output_length=4, hash_ids=[*range(n // 16)]) for n in (640, 800)]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, turns)))

    def cached_share(prefix_cache):
        report = run_plan(Workload(trace=trace), options=dict(prefix_cache=prefix_cache), as_given=True)
        return report.tables["load"][0]["cached_share"]

    assert 600 / 1440 < cached_share(prefix_cache=True) <= 640 / 1440
    assert cached_share(prefix_cache=False) == 0


@given(st.integers(1, 8), st.integers(0, 20), st.integers(0, 20), st.integers(0, 300), st.integers(1, 50))
def test_the_closed_form_counts_the_entries_that_each_row_reads(size, least, more, start, rows):
    most = least + more if more else 0
    formula = Formula(entry_operations=1, entry_bytes=1, tokens_per_entry=size, least_entries=least, most_entries=most)
    known = [end // size for end in range(start + 1, start + rows + 1)]
    assert formula.cost(rows, [Extent(start, rows)]).operations == sum(min(n, most or n) for n in known if n > least)


def test_demands():
    assert parse_demand("62T/6d") == 62e12 / (6 * 86400) and parse_demand(" 1.5k / min") == 25
    for wrong in ("62T", "0/s", "5/0d", "-1/s", "1e9/s", "lots"):
        with pytest.raises(LoadError, match="tokens over a time"):
            parse_demand(wrong)


@pytest.mark.parametrize(
    ("line", "cause"), [("version = 2", "version"), ("tops = 1", "tops"), ("memory_efficiency = 80", "memory_effic")]
)
def test_a_wrong_profile_names_its_key(tmp_path, line, cause):
    path = tmp_path / "p.toml"
    path.write_text(f'memory = "1GB"\nbandwidth = "1GB"\nint8_tops = 1\n{line}')
    with pytest.raises(LoadError, match=cause):
        DeviceProfile.read(path)
