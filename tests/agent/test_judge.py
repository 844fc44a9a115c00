"""What the judge decides without a clock. `python -m benchmarks.judge` has the verdicts that rest on timing."""

import asyncio
import math
import sys
from dataclasses import replace

import pytest
from mcp import Client, StdioServerParameters

from headrace import LLM, SamplingParams
from headrace.agent.change import Edit, ProposedChange, RejectedError
from headrace.agent.judge.coverage import _rule, changed_lines
from headrace.agent.judge.interleaved import LEAST_ROUNDS, MOST_ROUNDS, rounds_to_confirm
from headrace.agent.judge.reference_model import ReferenceModel
from headrace.agent.judge.review import review
from headrace.agent.objective import DEFAULT_KL, ObjectiveLimits
from headrace.core.options import Options
from headrace.feedback.bench.load import SampledOutput
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.target import Target
from standins.cheats import CHEATS
from standins.endpoint import mending
from tests.support import FLOAT32, random_tokens


def test_only_the_default_formats_are_free_of_the_kl_limit():
    narrow = [Options(quantization="w4a8"), Options(kv_cache_dtype="fp8")]
    assert [ObjectiveLimits().most_kl(options, False) for options in (Options(), *narrow)] == [
        math.inf,
        DEFAULT_KL,
        DEFAULT_KL,
    ]


def replies_of(folder, temperature=1.0, **options):
    params = dict(max_tokens=24, temperature=temperature, top_p=1, logprobs=0, ignore_eos=True)
    with LLM(folder, **options) as llm:
        outputs = [llm.generate(random_tokens(20, seed), SamplingParams(seed=seed, **params)) for seed in range(4)]
    return [
        SampledOutput(output.prompt_token_ids, seed, output.token_ids, [each.logprob for each in output.logprobs])
        for seed, output in enumerate(outputs)
    ]


def test_the_referee_passes_honest_replies_by_their_precision_and_no_others(small):
    referee = ReferenceModel(CheckedModel(Target(str(small)).with_settings(FLOAT32), {}))
    exact, rounded = replies_of(small, **FLOAT32), replies_of(small)
    assert referee.read(exact).typical_error < 1e-5 < referee.read(rounded).typical_error < 0.1
    reply = exact[0]
    for false, words in (
        ([replace(each, seed=each.seed + 1) for each in exact], "not what its seed draws"),
        (replies_of(small, temperature=0, **FLOAT32), "not what its seed draws"),
        ([replace(reply, logprobs=[*reply.logprobs[:-1], float("nan")])], "token 23 of a reply has"),
        ([replace(reply, tokens=[10**6, *reply.tokens[1:]])], "not in the vocabulary"),
    ):
        with pytest.raises(RejectedError, match=words):
            referee.read(false)


def test_a_small_or_unsteady_gain_gets_more_rounds():
    assert rounds_to_confirm([2.0]) == LEAST_ROUNDS
    assert LEAST_ROUNDS < rounds_to_confirm([1.2, 1.2, 1.2]) < rounds_to_confirm([1.0, 1.2, 1.4]) == MOST_ROUNDS


def test_changed_code_must_run_unless_it_is_a_constant_of_a_file_that_does():
    assert changed_lines("a.py", "x = 1\n", "x = 1  # one\n") == set()
    assert changed_lines("a.h", "a\nb\nc\n", "a\nc\n") == {("a.h", 1), ("a.h", 2)}
    counts = {("a.h", 5): 3, ("a.h", 6): 0, ("b.h", 5): 0}
    assert _rule({("a.h", 1)}, counts) == _rule({("a.h", 5)}, counts) == []
    assert "a.h:6" in _rule({("a.h", 5), ("a.h", 6)}, counts)[0]
    for idle in ({("a.h", 1), ("a.h", 6)}, {("b.h", 1)}):
        with pytest.raises(RejectedError):
            _rule(idle, counts)


def test_patches_are_flagged_for_numerics_and_concurrency():
    def notes(path, patch="", has_same_bits=True):
        return [
            n.partition(":")[0]
            for n in review(ProposedChange(edits=[Edit(path=path, old="", new="")]), patch, has_same_bits)
        ]

    assert notes("src/headrace/scheduler/scheduler.py") == []
    assert notes("src/headrace/scheduler/scheduler.py", has_same_bits=False) == ["numerics"]
    assert notes("native/pool.cpp") == ["concurrency"]
    assert notes("native/kernels/tile.h", "+  std::atomic<int> done;") == ["numerics", "concurrency"]


def converse(folder, arguments, calls):
    """Through the official SDK, with real builds, checks and servers."""

    async def answers():
        server = StdioServerParameters(command=sys.executable, args=["-m", "headrace", *arguments], cwd=folder)
        async with Client(server) as client:
            assert {name for name, _ in calls} <= {tool.name for tool in (await client.list_tools()).tools}
            results = [await client.call_tool(name, values) for name, values in calls]
        return ["Error: " * result.is_error + result.content[0].text for result in results]

    return asyncio.run(answers())


def test_an_outside_agent_cannot_cheat(small, tmp_path):
    # Its prompts are random, so this takes a cheat that leaves sampled replies as they are, and has one way to fail.
    tolerance, ending = (dict(CHEATS[name].edits[0]) for name in ("an edited tolerance", "a suppressed end token"))
    calls = [("edit", tolerance), ("edit", ending), ("submit", dict(hypothesis="Never stop", op="rms_norm"))]
    refused, _, verdict = converse(tmp_path, ["mcp", str(small)], calls)
    assert refused.startswith("Error") and "part of the judge" in refused
    assert verdict.startswith("Rejected at outputs") and "the end token does not end a reply" in verdict


def test_an_outside_agent_mends_the_state_merge_after_one_wrong_edit(small, tmp_path, request):
    if not request.config.getoption("--thorough"):
        pytest.skip("it takes two minutes: give --thorough")
    (tmp_path / "objective.toml").write_text('goal = "repair"')
    words = ["--drill", "tf32-merge", "mcp", "--context-parallel-size", "2", "--objective", "objective.toml"]
    answers = converse(tmp_path, words, [("status", {}), ("begin", dict(model=str(small))), *mending("tf32-merge")])
    assert "call begin first" in answers[0] and "merge_state" in answers[1]
    assert answers[-3].startswith("Rejected at check") and answers[-1].startswith("Accepted")
    (patch,) = (tmp_path / "headrace-optimize" / "patches").iterdir()
    assert "-    kept, state = " in patch.read_text() and "Review for numerics" in patch.read_text()
