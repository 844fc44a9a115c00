"""Tests of a back end that another package registers through an entry point."""

import sys

import pytest
import torch

from headrace import LLM, LoadError
from headrace.core.options import Options
from headrace.core.state import Format
from headrace.feedback.check.run import CheckOptions, check
from headrace.feedback.target import Target
from headrace.feedback.trace.rank_recorder import RankRecorder
from headrace.ops.backends import open_backend
from headrace.ops.gguf_matrix import GgufType
from headrace.ops.types import Staged
from standins import TOY
from tests.ops.support import REFERENCE, pack
from tests.ops.test_gguf_reference import quantized
from tests.support import random_tokens, scored

PLUGIN = """
import torch.nn.functional as F
from headrace.ops.reference import Ops

class AcmeOps(Ops):
    name, calls = "acme 1", 0

    def rms_norm(self, x, norm):
        AcmeOps.calls += 1
        heads = x.unflatten(1, (-1, len(norm.weight)))
        return F.rms_norm(heads, norm.weight.shape, norm.weight, norm.eps).flatten(1)

class Careless(AcmeOps):
    def rms_norm(self, x, norm):
        return 1.001 * super().rms_norm(x, norm)

class Doubling(Ops):
    def linear(self, x, matrix):
        return 2 * super().linear(x, matrix)

class DoublingGguf(Doubling):
    handles_gguf = True
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "acme.py").write_text(PLUGIN)
    dist_info = tmp_path / "acme-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    names = dict(acme="acme:AcmeOps", careless="acme:Careless", absent="acme_driver:Ops", other="acme:F")
    names |= dict(doubling="acme:Doubling", doubling_gguf="acme:DoublingGguf")
    (dist_info / "entry_points.txt").write_text(
        "[headrace.backends]\n" + "".join(f"{k} = {v}\n" for k, v in names.items())
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme", None)


def test_a_plugin_serves_and_says_which_op_runs_where():
    with LLM(TOY, backend="acme") as llm:
        assert len(llm.generate(random_tokens(5), scored(max_tokens=2)).token_ids) == 2
    ops = open_backend(Options(backend="acme"))
    assert ops.calls
    assert ops.describe() == "rms_norm in acme 1 and the other ops in torch, on cpu"
    # No two back ends may share cached state, so each needs its own `arithmetic`.
    names = ("acme", "careless", "torch")
    assert len({open_backend(Options(backend=name)).arithmetic for name in names}) == 3


@pytest.mark.parametrize(("name", "wrong"), [("acme", []), ("careless", ["rms_norm"])])
def test_check_compares_a_plugins_op_with_the_reference(name, wrong, tmp_path):
    report = check(Target(str(TOY), Options(backend=name)), CheckOptions(op="rms_norm", length=256, folder=tmp_path))
    assert [finding.place.op for finding in report.alarms] == wrong
    assert report.tables["op_errors"]


def test_a_plugin_gets_gguf_matrices_only_if_it_says_that_it_handles_them(caplog):
    x = torch.randn(2, 32)
    weights = torch.randn(1, 16, 32)
    _, packed = pack(REFERENCE, weights, Format.INT8, Format.INT8)
    stored, _ = quantized(weights, GgufType.Q8_0)
    unaware = open_backend(Options(backend="doubling"))
    assert torch.equal(unaware.linear(x, packed), 2 * REFERENCE.linear(x, packed))
    for _ in range(2):
        assert torch.equal(unaware.linear(x, stored), REFERENCE.linear(x, stored))
    aware = open_backend(Options(backend="doubling_gguf"))
    assert torch.equal(aware.linear(x, stored), 2 * REFERENCE.linear(x, stored))
    assert caplog.text.count("does not set handles_gguf, so torch runs GGUF matrices") == 1


def test_a_trace_sees_the_ops_of_a_pass_that_a_back_end_replays_without_python(monkeypatch):
    with LLM(TOY, backend="acme", speculate="off") as llm:
        runner = llm._service.runner
        monkeypatch.setattr(runner, "_forward", Staged(lambda batch: torch.zeros(batch.rows, 128), 0))
        recorder = RankRecorder(runner)
        llm.generate([1], scored(max_tokens=1))
        recorder.detach()
    assert "delta_rule" in {site.place.op for site in recorder.capture(0).sites}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("acne", "there are auto, native, torch, triton, absent, acme"),
        ("absent", "did not load from acme_driver:Ops"),
        ("other", "must be a subclass of Ops"),
    ],
)
def test_an_unknown_or_broken_plugin_gives_a_clear_error(name, words):
    with pytest.raises(LoadError, match=words):
        LLM(TOY, backend=name)
