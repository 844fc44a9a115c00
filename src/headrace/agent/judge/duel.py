"""Times an op in two builds of the kernels, in turns within one process. It runs in the sandbox."""

import sys

from headrace.core.options import Options
from headrace.feedback.bench.ops import compare_ops, outline_of
from headrace.feedback.bench.scenario import Scenario
from headrace.feedback.patching import replaced
from headrace.feedback.target import Target
from headrace.ops.native import library


def main(model: str, options: str, scenario: str, op: str, rival: str) -> None:
    target = Target(model, Options.model_validate_json(options))
    with replaced(library, "PATH", rival):
        before = outline_of(target)
    print(compare_ops(target, before, outline_of(target), Scenario.model_validate_json(scenario), op).model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
