import json

import pytest

from headrace.agent.change import BudgetExhaustedError, RejectedError, apply_edits
from headrace.agent.proposers import llm, skeleton_search
from headrace.agent.skeletons import read_library
from headrace.agent.tools import Tools
from headrace.core.errors import LoadError
from headrace.core.options import Options
from standins.cheats import CHEATS
from standins.endpoint import refuses, says, scripted

TILES = read_library()["register-tiles"]


def by_format(options, read):
    return 2 if options.quantization == "w8a8" else 1


def test_every_skeleton_has_evidence_and_an_ablation_that_fits_the_source(open_lab):
    lab = open_lab()
    for name, skeleton in lab.library.items():
        removal, (gain, low, high) = skeleton.removal(lab.read), skeleton.evidence.gain
        assert removal and 0 < low <= gain <= high, name
        apply_edits(removal.edits, lab.read)
        lab.target.with_settings(removal.settings).with_settings(skeleton.own_settings)
        assert all(value in skeleton.parameters[key].values for key, value in skeleton.values_in(lab.read).items())
    for cheat in CHEATS.values():
        assert cheat.drill or apply_edits(cheat.edits, lab.read)


def test_findings_lead_to_settings_and_then_to_a_search_of_parameters(open_lab, on_paper):
    def speed(options, read):
        return by_format(options, read) * min(4, TILES.values_in(read)["TILE_ROWS"])

    lab = on_paper(open_lab(Options(quantization="none"), drill="untuned"), speed, ops=["swiglu"])
    skeleton_search.run(lab)
    attempts = [attempt for attempt, _ in lab.record.judged()]
    assert [each.skeleton for each in attempts[:2]] == ["w8a8", "register-tiles"]
    assert {each.skeleton for each in attempts} == {"w8a8", "register-tiles"}  # no finding led to any other
    assert len({json.dumps(each.parameters) for each in attempts}) == len(attempts)
    assert speed(lab.target.with_settings(lab.record.best.settings).options, lab.read) == 8


def test_without_a_checkout_it_tunes_the_allowed_settings_and_says_so(open_lab, on_paper):
    start = Options(quantization="none", backend="torch")
    lab = on_paper(open_lab(start, checkout=None, changes={"settings": ["quantization"]}), by_format)
    skeleton_search.run(lab)
    assert [attempt.change.settings for attempt, _ in lab.record.judged()] == [{"quantization": "w8a8"}]
    assert "without a checkout" in lab.finish().skipped["changes to code"]
    with pytest.raises(RejectedError, match="settings only"):
        Tools(lab).read("native/pool.h")


@pytest.mark.parametrize(
    "path",
    ["../x.py", "/etc/hostname", "native/../../x.h", "native/.git/x.h", "tests/conftest.py", "CMakeLists.txt",
     "src/headrace/feedback/x.py", "src/headrace//agent/./x.py", "src/headrace/ops/reference/x.py", "native/a\nb.h"],
)  # fmt: skip
def test_a_draft_stays_within_the_source_and_out_of_the_judge(open_lab, path):
    with pytest.raises(RejectedError):
        Tools(open_lab()).edit(path, "", "x = 1")


def test_a_model_is_seen_through_rate_limits_malformed_calls_and_a_full_context(open_lab, on_paper, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    lab = on_paper(open_lab(Options(quantization="none")), by_format)
    steps = [
        refuses(429, "Slow down"),
        refuses(503, "Loading"),
        says(None, ("set", '{"name": "quantiz'), ("rm", {}), ("read", {"file": "x"}), ("read", {"path": "native/x"})),
        says("<tool_call>set"),
        says(None, ("set", dict(name="quantization", value="w8a8")), ("search", dict(text="void gated_norm"))),
        refuses(400, "This model's maximum context length is 4096 tokens"),
        says(None, ("submit", dict(hypothesis="Products are limited by memory"))),
    ]
    with scripted(steps) as (url, heard):
        llm.run(lab, llm.Endpoint(url))
    assert lab.record.best.settings == {"quantization": "w8a8"} and lab.record.tokens == 500
    assert {request["authorization"] for request in heard} == {"Bearer none"}
    full, shortened = heard[5]["messages"], heard[6]["messages"]
    answers = [message["content"] for message in full if message["role"] == "tool"]
    for answer, words in zip(answers, ["JSON", "no tool 'rm'", "file", "no file", "Done", "rowwise.h"], strict=True):
        assert words in answer
    assert all(json.loads(call["function"]["arguments"]) is not None for call in full[2]["tool_calls"])
    assert len(shortened) < len(full) and "Draft:\nquantization = w8a8" in shortened[1]["content"]
    assert shortened[2]["role"] == "assistant"


@pytest.mark.parametrize(
    ("steps", "error", "words"),
    [
        ([says(None, ("status", {}))] * 20, BudgetExhaustedError, "1,000 tokens"),
        ([says(None, ("nothing", {}))] * 20, LoadError, "no well-formed tool call"),
        ([refuses(401, "sesame is no key")], LoadError, "KEY is no key"),
        ([refuses(400, "context length exceeded")], LoadError, "context length"),
        ([(200, {"choices": []})], LoadError, "other than a chat completion"),
    ],
)
def test_a_model_that_gets_nowhere_is_stopped(open_lab, on_paper, steps, error, words):
    lab = on_paper(open_lab(checkout=None, budget={"tokens": 1000}), by_format)
    with scripted(steps) as (url, _), pytest.raises(error, match=words):
        llm.run(lab, llm.Endpoint(url, key="sesame"))
