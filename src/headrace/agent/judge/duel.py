"""A script that benchmarks one op in two builds of the native library, alternating between them in one process.

It runs in the sandbox, from the candidate's worktree. A resumed run keeps the source that it began with, so this
module's name and its arguments are part of a run's stored format and must not change.
"""

import sys

from headrace.core.options import Options
from headrace.feedback.bench.ops import compare_ops, load_outline
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.patching import replaced
from headrace.feedback.target import Target
from headrace.ops.native import library


def main(model: str, options_json: str, scenario_json: str, op: str, baseline_library: str) -> None:
    target = Target(model, Options.model_validate_json(options_json))
    with replaced(library, "PATH", baseline_library):
        baseline = load_outline(target)
    candidate = load_outline(target)
    report = compare_ops(target, baseline, candidate, Scenario.model_validate_json(scenario_json), op)
    print(report.model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
