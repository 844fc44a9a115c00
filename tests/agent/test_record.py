import subprocess
import tomllib

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.agent.change import Edit, ProposedChange, RunState
from headrace.agent.objective import Objective
from headrace.agent.record import FILE, AttemptEntry, OpeningEntry, RunRecord, VerdictEntry
from headrace.agent.sandbox.repository import find_checkout
from headrace.core.errors import LoadError
from headrace.core.options import Options

VERSION_1 = b"""\
{"seconds":0.0,"kind":"opening","version":1,"target":"m","terms":{},"start":{"settings":{},"commit":null}}
{"seconds":1.0,"kind":"observation","state":{"settings":{},"commit":null},"findings":[]}
{"seconds":2.0,"kind":"attempt","number":1,"hypothesis":"h","op":null,"skeleton":null,"parameters":{},\
"parent":{"settings":{},"commit":null},"change":{"settings":{"threads":2},"edits":[]}}
{"seconds":9.0,"kind":"verdict","number":1,"accepted":true,"stage":"limits","reason":"r",\
"state":{"settings":{"threads":2},"commit":null},"patch":"","review":[],"op_gain":null,"gain":1.5,\
"interval":[1.4,1.6],"before":{},"after":{}}
{"seconds":9.5,"kind":"spending","tokens":7}
"""


def reopened(folder, data):
    (folder / FILE).write_bytes(data)
    record = RunRecord(folder)
    record.close()
    return record


@pytest.mark.parametrize("data", [VERSION_1, b"\xef\xbb\xbf" + VERSION_1.replace(b"\n", b"\r\n\r\n"), VERSION_1[:-1]])
def test_version_1_opens_however_it_was_saved(tmp_path, data):
    record = reopened(tmp_path, data)
    assert (record.best, record.tokens, record.next_number) == (RunState(settings={"threads": 2}), 7, 2)
    assert record.seconds >= 9.5


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(VERSION_1)))
def test_cut_off_at_any_byte_it_keeps_every_whole_entry_and_takes_more(tmp_path, size):
    (tmp_path / FILE).write_bytes(VERSION_1[:size])
    record, whole = RunRecord(tmp_path), VERSION_1[: size + 1].count(b"\n")
    assert len(record.entries) == whole
    record.add(
        VerdictEntry(number=1, stage="s", reason="") if whole else OpeningEntry(target="m", terms={}, start=RunState())
    )
    record.close()
    assert reopened(tmp_path, (tmp_path / FILE).read_bytes()).entries == record.entries


def test_a_damaged_or_newer_record_is_refused_and_left_as_it_is(tmp_path):
    for data, words in ((VERSION_1.replace(b'"h"', b'"h'), "line 3"), (VERSION_1.replace(b'n":1', b'n":2'), "version")):
        with pytest.raises(LoadError, match=words):
            reopened(tmp_path, data)
        assert (tmp_path / FILE).read_bytes() == data


def test_a_folder_that_is_in_use_or_holds_other_things_is_refused(tmp_path):
    first = RunRecord(tmp_path / "run")
    with pytest.raises(LoadError, match="another run"):
        RunRecord(tmp_path / "run")
    first.close()
    with pytest.raises(LoadError, match="holds other files"):
        RunRecord(tmp_path)


def test_a_resumed_run_has_its_verified_results_and_not_the_attempt_that_was_cut_off(open_lab, on_paper):
    edit = Edit(path="native/pool.cpp", old="SPIN_MICROSECONDS = 1000", new="SPIN_MICROSECONDS = 7")
    lab = on_paper(open_lab(), lambda options, read: (options.threads or 1) + ("= 7;" in read(edit.path)))
    lab.attempt("<script>\ndiff --git a/x b/x", ProposedChange(edits=[edit]))
    lab.attempt("More threads", ProposedChange(settings={"threads": 3}))
    lab.record.add(AttemptEntry(number=3, hypothesis="Cut off", parent=lab.record.best, change=ProposedChange()))
    for path in (lab.folder / "serve.toml", *lab.folder.glob("patches/*"), *lab.folder.glob("skeletons/*")):
        path.unlink()
    (lab.folder / "source.git" / "index.lock").touch()

    lab = open_lab(budget={"minutes": 30})
    assert edit.new in lab.read(edit.path)
    assert lab.judge.state_after(
        lab.record.best, ProposedChange(edits=[Edit(path="native/a.h", old="", new="x")]), "On"
    )
    assert tomllib.loads((lab.folder / "serve.toml").read_text())["threads"] == 3
    (patch,) = lab.folder.glob("patches/*")
    subprocess.run(["git", "apply", "--check", patch], cwd=find_checkout(), check=True)
    assert edit.old in (find_checkout() / edit.path).read_text()
    page = (lab.folder / "report.html").read_text()
    assert "Trajectory" in page and "<script>" not in page
    (learned,) = (each for each in lab.library.values() if each.title == "<script>")
    assert learned.removal(lab.read).edits == [Edit(path=edit.path, old=edit.new, new=edit.old)]
    for other in (dict(options=Options(threads=1)), dict(metric="ttft")):
        with pytest.raises(LoadError, match="holds a run of"):
            open_lab(**other)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 2", "version"),
        ('metric = "speed"', "metric"),
        ("[limits]\nkl = -1", "limits.kl"),
        ('[changes]\nsettings = ["device"]', "changes.settings"),
        ("[budget]\nminutes = inf", "budget.minutes"),
        ("workload = 3", "workload"),
        ("goal =", "not valid TOML"),
    ],
)
def test_a_bad_objective_names_its_fault(tmp_path, text, words):
    (path := tmp_path / "objective.toml").write_text(text)
    with pytest.raises(LoadError, match=words):
        Objective.read(path)
