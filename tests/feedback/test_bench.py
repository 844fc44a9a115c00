import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import LoadError
from headrace.core.options import Options
from headrace.core.sizes import ceil_div
from headrace.core.state import StateLayout
from headrace.feedback.bench import load, serving
from headrace.feedback.bench.comparison import CONTROL, A, B, Comparison, critical_t, interleave
from headrace.feedback.bench.ops import bench_ops
from headrace.feedback.bench.scenario import MetricBudget, Scenario
from headrace.feedback.bench.shapes import representative_steps, simulate_steps
from headrace.feedback.bench.workload import Workload
from headrace.feedback.dummy_inputs import Arena
from headrace.feedback.report import Report
from headrace.feedback.target import Target
from headrace.layers.build_context import delta_rule_buffer


def noisy_measurements(rng, factor, rounds=6):
    """Simulate a benchmark in which B's true value is `factor` times A's.

    The machine drifts by tens of percent between rounds, each server has a constant bias of 1%, and each measurement
    has 3% of noise.
    """
    drifts = [rng.lognormvariate(0, 0.3) for _ in range(rounds)]
    levels = {name: rng.lognormvariate(0, 0.01) for name in (A, CONTROL, B)}
    levels[B] *= factor
    return {name: [drift * level * rng.lognormvariate(0, 0.03) for drift in drifts] for name, level in levels.items()}


def test_students_t_matches_its_table():
    assert [critical_t(n) for n in (1, 2, 5, 30)] == pytest.approx([63.657, 9.925, 4.032, 2.750], abs=2e-3)


def test_equal_variants_are_rarely_called_different_and_unequal_ones_nearly_always():
    rng = random.Random(0)
    same = [Comparison.of(noisy_measurements(rng, 1), higher_is_better=True).verdict for _ in range(1000)]
    slower = [Comparison.of(noisy_measurements(rng, 1.2), higher_is_better=False).verdict for _ in range(200)]
    assert same.count("no difference") > 985 and slower.count("B is worse") > 190


def test_a_difference_no_larger_than_the_controls_is_none():
    values = {A: [1.0, 2.0, 3.0], CONTROL: [0.9, 1.8, 2.7], B: [1.1, 2.2, 3.3]}
    assert Comparison.of(values, higher_is_better=True).verdict == "no difference"
    assert Comparison.of(values | {CONTROL: values[A]}, higher_is_better=True).verdict == "B is better"


def test_every_variant_takes_every_position_in_the_order():
    order = []
    interleave({name: lambda name=name: order.append(name) for name in "abc"}, 6)
    assert all(sorted(order[position::3]) == list("aabbcc") for position in range(3))


@pytest.mark.parametrize(
    ("budget", "factor", "outcome"),
    [
        (dict(metric="throughput", within="20%"), 0.95, "met"),
        (dict(metric="throughput", within="5%"), 0.7, "broken"),
        (dict(metric="throughput", within="5%"), 0.95, "undecided"),
        (dict(metric="ttft", within="5%"), 0.7, "met"),
        (dict(metric="ttft", at_most=0.01), 1, "broken"),
        (dict(metric="throughput", at_least=0.01), 1, "met"),
    ],
)
def test_budgets(budget, factor, outcome):
    values = noisy_measurements(random.Random(1), factor)
    report = Report(command="bench", target="")
    rounds = {name: [dict(tokens_per_second=x, ttft_seconds=x) for x in series] for name, series in values.items()}
    assert serving.check_budget(MetricBudget(**budget), rounds, report, "")["outcome"] == outcome
    assert len(report.alarms) == (0 if outcome == "met" else 1)


def test_timings_are_summarized():
    timings = [
        load.RequestTiming(0, 1, 2, 10, 0, 11),
        load.RequestTiming(1, 4, 8, 30, 10, 5),
        load.RequestTiming(2, 4, 4, 10, 0, 1),
    ]
    assert load.summarize_timings(timings, Workload(slo_ttft=2.5, slo_tpot=0.5)) == pytest.approx(
        dict(ttft_seconds=2, ttft_p99_seconds=2.98, tpot_seconds=0.55, tpot_p99_seconds=0.991, seconds=8)
        | dict(tokens_per_second=17 / 8, goodput_per_second=2 / 8, cached_share=0.2)
    )


@given(st.sampled_from([4, 16, 512]), st.lists(st.integers(2000, 5000), min_size=1, max_size=4), st.booleans())
def test_a_trace_gives_prompts_that_share_what_its_ids_share(tmp_path_factory, block_size, lengths, rounds_up):
    path = tmp_path_factory.mktemp("trace") / "t"
    counts = [ceil_div(length, block_size) if rounds_up else length // block_size for length in lengths]
    lines = [dict(input_length=n, output_length=1, hash_ids=[*range(c)]) for n, c in zip(lengths, counts, strict=True)]
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines))).encode())
    trace = Workload(trace=path).conversations()
    prompts = [trace.prompt(turns[0], str(number), "salt", 512) for number, turns in enumerate(trace.turns)]
    shared = min(*lengths, min(counts) * block_size)
    assert trace.block_size == block_size and list(map(len, prompts)) == lengths
    assert all(prompt[:shared] == prompts[0][:shared] for prompt in prompts)
    assert trace.prompt(trace.turns[0][0], "0", "other", 512)[:8] != prompts[0][:8]


def test_arrival_times(tmp_path):
    lines = [
        dict(session_id=s, timestamp=t, input_length=1, output_length=1)
        for s, t in (("a", 500), ("b", 900), ("a", 2500))
    ]
    path = tmp_path / "t"
    path.write_text("\n".join(map(json.dumps, lines)))

    def times(**fields):
        workload = Workload(**fields)
        return load.arrival_times(workload, workload.conversations().turns)

    assert times(trace=path) == [[0, 2], [0.4]] and times(trace=path, concurrency=2) == [[0, 0], [0]]
    assert times(request_rate=50, requests=2001)[-1][0] == pytest.approx(40, rel=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has 0 requests"),
        ('{"input_length": 1, "output_length": 1}\n[', "line 2: a trace has one JSON object a line"),
        ('{"input_length": 0, "output_length": 1}', "line 1: input_length"),
        ('{"input_length": 900, "output_length": 1, "hash_ids": [1]}', "give --block-size"),
    ],
)
def test_bad_traces(tmp_path, text, message):
    (tmp_path / "t").write_text(text)
    with pytest.raises(LoadError, match=message):
        Workload(trace=tmp_path / "t").conversations()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version"),
        ("rounds = 2\n[b]", "at least 3"),
        ("[workload]\nconcurency = 2", "workload.concurency"),
        ('[[budgets]]\nmetric = "ttft"\nwithin = "5%"', r"there is no \[b\]"),
        ('[b]\n[[budgets]]\nmetric = "ttft"\nwithin = 5', "within"),
        ("[a", "not valid TOML"),
    ],
)
def test_bad_scenarios(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(LoadError, match=message):
        Scenario.read(tmp_path / "s.toml")


def test_a_variant_becomes_the_flags_that_serve_it():
    target = Target("a model", Options(threads=2)).with_settings({"prefix-cache": "false", "memory": "1GB"})
    assert target.command("trace") == "headrace trace 'a model' --memory 1GB --threads 2 --no-prefix-cache"
    assert str(target.with_settings({"url": "http://127.0.0.1:1"})) == "http://127.0.0.1:1"
    with pytest.raises(LoadError, match="speculat: Extra"):
        target.with_settings({"speculat": "off"})


def test_shapes_come_from_the_scheduler():
    replay_buffer = delta_rule_buffer("state", 1, 16)
    workload = Workload(concurrency=2, requests=2, input_len=256, output_len=9)
    steps = simulate_steps(workload, StateLayout([replay_buffer.state, replay_buffer]), prefix_cache=False)
    shapes = representative_steps(steps, group_by_context=False)
    assert [(shape.num_rows, shape.num_sampled_rows, shape.count) for shape in shapes] == [(512, 2, 1), (2, 2, 8)]


def test_an_arena_reuses_no_bytes_until_it_has_used_them_all():
    arena = Arena(1 << 20)
    addresses = [arena.take(1 << 18).data_ptr() for _ in range(5)]
    assert len(set(addresses[:4])) == 4 and addresses[4] == addresses[0]


@pytest.mark.parametrize("variant", [dict(kv_cache_dtype="int8", quantization="none"), dict(backend="torch")], ids=str)
def test_every_op_can_be_timed_without_weights(small, tmp_path, monkeypatch, variant):
    monkeypatch.setattr("headrace.feedback.bench.ops.MAX_CASES_FOR_ALL_OPS", 1000)
    monkeypatch.setattr("headrace.feedback.bench.ops.MAX_CALLS_PER_SAMPLE", 1)
    (tmp_path / "config.json").write_bytes((small / "config.json").read_bytes())
    scenario = Scenario(rounds=3, b=variant, workload=Workload(concurrency=1, requests=1, input_len=40, output_len=2))
    rows = bench_ops(Target(str(tmp_path)), scenario, "all").tables["op_times"]
    assert {"experts", "attention", "select_pools", "delta_rule", "previous_rows", "sample"} < {r["op"] for r in rows}
    assert all(row["low"] <= row["b_over_a"] <= row["high"] and row["a_seconds"] > 0 for row in rows)
