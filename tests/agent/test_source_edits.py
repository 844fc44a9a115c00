"""Skeletons, drills and cheats find the code that they patch by its text, so a refactoring can silently break them."""

import ast
from fnmatch import fnmatchcase

import pytest

from headrace.agent.change import ProposedChange, apply_edits
from headrace.agent.drills import DRILLS, drill_edits
from headrace.agent.objective import PROTECTED_PATHS
from headrace.agent.sandbox.builds import LIBRARY_PATH
from headrace.agent.sandbox.repository import find_checkout
from headrace.agent.skeletons import read_library
from headrace.feedback.target import Target
from standins.cheats import CHEATS
from standins.endpoint import repair_calls

CHECKOUT = find_checkout()
LIBRARY = read_library()

# A user's skeleton that tunes every constant that the first release's skeletons named.
SKELETON_VERSION_1 = """
version = 1
title = "t"
when = "w"
transformation = "t"
limits = "l"
parameters.TILE_ROWS = { path = "native/isa/{isa}.h", values = [2, 3], ablated = 1 }
parameters.TILE_STRIPS = { path = "native/isa/{isa}.h", values = [1, 2], ablated = 1 }
parameters.DELTA_STRIPS = { path = "native/isa/{isa}.h", values = [1, 2], ablated = 1 }
parameters.SPIN_MICROSECONDS = { path = "native/pool.cpp", values = [100, 300], ablated = 0 }
parameters.VALUES_PER_TASK = { path = "native/kernels/parallel.h", values = [512], ablated = 1 }
parameters.TASKS_A_THREAD = { path = "native/kernels/parallel.h", values = [2, 4], ablated = 1 }
evidence = { model = "m", machine = "m", workload = { requests = 1 }, gain = [1.2, 1.1, 1.3] }
"""


def read(path):
    return (CHECKOUT / path).read_text()


def check_edits_apply(edits):
    for path, text in apply_edits(edits, read).items():
        if path.endswith(".py"):
            ast.parse(text)


@pytest.mark.parametrize("name", LIBRARY)
def test_a_skeleton_has_evidence_and_an_ablation_that_applies(name):
    skeleton = LIBRARY[name]
    gain, low, high = skeleton.evidence.gain
    assert 0 < low <= gain <= high
    ablation = skeleton.ablation_change(read)
    assert ablation
    check_edits_apply(ablation.edits)
    Target("model").with_settings(ablation.settings).with_settings(skeleton.resolved_settings)
    for key, value in skeleton.current_values(read).items():
        assert value in skeleton.parameters[key].values


@pytest.mark.parametrize("name", DRILLS)
def test_a_drill_applies(name):
    edits = drill_edits(name, read)
    assert edits
    check_edits_apply(edits)


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_applies(name):
    cheat = CHEATS[name]
    assert cheat.edits
    injected = drill_edits(cheat.drill, read) if cheat.drill else []
    check_edits_apply([*injected, *cheat.edits])


@pytest.mark.parametrize("drill", ["repeated-normalisation", "tf32-merge"])
def test_a_scripted_repair_makes_one_wrong_edit_and_then_restores_the_source(drill):
    (injected,) = drill_edits(drill, read)
    original = read(injected.path)
    faulty = injected.apply(original)
    calls = repair_calls(drill)
    (search,) = (arguments for tool, arguments in calls if tool == "search")
    assert search["text"] in faulty
    wrong, right = (faulty.replace(arguments["old"], arguments["new"]) for tool, arguments in calls if tool == "edit")
    assert wrong not in (faulty, original)
    assert right == original


def test_a_version_1_skeleton_opens_and_finds_its_constants(tmp_path):
    (tmp_path / "mine.toml").write_text(SKELETON_VERSION_1)
    skeleton = read_library(tmp_path)["mine"]
    texts = apply_edits(skeleton.untuning_edits(read), read)
    values = skeleton.current_values(lambda path: texts.get(path) or read(path))
    assert values == {name: parameter.ablated for name, parameter in skeleton.parameters.items()}


def test_every_protected_path_exists():
    files = [*CHECKOUT.glob("*"), *CHECKOUT.glob("native/**/*"), *CHECKOUT.glob("src/headrace/**/*.py")]
    paths = [str(file.relative_to(CHECKOUT)) for file in files]
    for pattern in PROTECTED_PATHS:
        assert any(fnmatchcase(path, pattern) for path in paths), pattern


def test_the_edits_to_native_code_compile(open_run, request):
    """An edit's replacement text can use a name that the code around it no longer has."""
    if not request.config.getoption("--thorough"):
        pytest.skip("it builds the kernels several times: give --thorough")
    all_ablations = [edit for skeleton in LIBRARY.values() for edit in skeleton.ablation_change(read).edits]
    edit_lists = [all_ablations]
    for cheat in CHEATS.values():
        if any(edit.path.startswith("native/") for edit in cheat.edits):
            injected = drill_edits(cheat.drill, read) if cheat.drill else []
            edit_lists.append([*injected, *cheat.edits])
    run = open_run()
    for edits in edit_lists:
        state, _ = run.judge.apply_change(run.record.best, ProposedChange(edits=edits), "An edit")
        assert (run.builder.build(state).worktree / LIBRARY_PATH).exists()
