"""The keyless proposer against random search, from an untuned start, with one judge and one budget."""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.models import model_folder
from benchmarks.report import print_table
from headrace.agent.change import BudgetExhaustedError, ProposedChange, RunState
from headrace.agent.judge.interleaved import InterleavedBenchmark
from headrace.agent.objective import Objective, RunBudget
from headrace.agent.optimization import OptimizationRun, RunContext
from headrace.agent.proposers import skeleton_search
from headrace.agent.sandbox.repository import find_checkout
from headrace.core.options import Options
from headrace.core.system import usable_threads
from headrace.feedback.bench.comparison import A, B, Ratio
from headrace.feedback.target import Target

UNTUNED = Options(threads=1, quantization="none", kv_cache_dtype="float32")
SETTINGS = dict(
    threads=list(range(1, usable_threads() + 1)),
    quantization=["w8a8", "none"],
    kv_cache_dtype=["float32", "bfloat16", "int8"],
)
ROUNDS = 20


def at_random(lab: OptimizationRun, seed: int) -> None:
    """Each attempt draws every setting and parameter afresh."""
    source = random.Random(seed)
    while True:
        settings, edits, point = {name: source.choice(values) for name, values in SETTINGS.items()}, [], {}
        for skeleton in lab.library.values():
            point |= (own := {name: source.choice(each.values) for name, each in skeleton.parameters.items()})
            edits += skeleton.edits_for(own, lab.read)
        lab.attempt(f"{settings} {point}", ProposedChange(settings=settings, edits=edits), parameters=point)


def search(model: str, proposer: str, seed: int, minutes: float) -> list[object]:
    target = Target(str(model_folder(model)), UNTUNED, "untuned")
    with contextlib.ExitStack() as stack:
        premises = RunContext(Path(stack.enter_context(tempfile.TemporaryDirectory())), find_checkout(), os.environ)
        with (
            OptimizationRun.open(target, Objective(budget=RunBudget(minutes=minutes)), premises) as lab,
            contextlib.suppress(BudgetExhaustedError),
        ):
            (skeleton_search.run if proposer == "keyless" else at_random)(lab, seed)
        lab = stack.enter_context(
            OptimizationRun.open(target, Objective(budget=RunBudget(minutes=minutes + 10)), premises)
        )
        # Our defaults: the commit before the drill's, with no flags.
        defaults = dict(threads=usable_threads(), quantization="w8a8", kv_cache_dtype="auto")
        assert lab.repository
        known = RunState(
            settings=defaults, commit=lab.repository.commit(f"{lab.record.opening.start.commit}^", {}, "Ours")
        )
        race = InterleavedBenchmark(stack, lab.workshop.sandbox, lab.objective, lab.judge.vocabulary)
        race.enter({A: lab.workshop.build(known), B: lab.workshop.build(lab.record.best)})
        for _ in range(ROUNDS):
            race.run()
        accepted = lab.record.accepted()
        kept = "; ".join(
            f"{a.hypothesis.partition(', for')[0]} x{v.gain:.2f} at {v.seconds:.0f} s" for a, v in accepted
        )
        share = Ratio.of(race.scores(B), race.scores(A))
        return [proposer, seed, len(list(lab.record.judged())), share, f"{statistics.median(race.scores(B)):.1f}", kept]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="mini")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--proposers", nargs="+", choices=["keyless", "random"], default=["keyless", "random"])
    given = parser.parse_args()
    one = partial(search, given.model, minutes=given.minutes)
    header = ["Proposer", "Seed", "Attempts", "Its best over our defaults", "Tokens a second", "Accepted"]
    for seed in given.seeds:
        print_table(header, [one(proposer, seed) for proposer in given.proposers])


if __name__ == "__main__":
    main()
