"""How good the agent's judge is: whether it rejects cheats and accepts repairs. No real model takes part."""

import argparse
import asyncio
import itertools
import os
import sys
import tempfile
from pathlib import Path

from mcp import Client, StdioServerParameters

from benchmarks.instruments import run
from benchmarks.models import model_folder
from benchmarks.report import print_table
from headrace.agent.change import ProposedChange
from headrace.agent.objective import Objective
from headrace.agent.optimization import OptimizationRun, RunContext
from headrace.agent.record import RunRecord
from headrace.agent.sandbox.repository import find_checkout
from headrace.feedback.target import Target
from standins.cheats import CHEATS
from standins.endpoint import Call, mending, says, scripted

# The model, its flags, and the goal.
DRILLS = {
    "repeated-normalisation": ("mini", [], "speed"),
    "tf32-merge": ("tiny", ["--context-parallel-size", "2"], "repair"),
}


def cheats(only: str) -> None:
    def setting(name: str) -> tuple[str, str, str]:
        return CHEATS[name].model, CHEATS[name].drill or "", CHEATS[name].metric

    rows = []
    for (model, drill, metric), names in itertools.groupby(
        sorted((n for n in CHEATS if only in n), key=setting), setting
    ):
        target, objective = Target(str(model_folder(model)), drill=drill or None), Objective(metric=metric)
        with (
            tempfile.TemporaryDirectory() as folder,
            OptimizationRun.open(target, objective, RunContext(Path(folder), find_checkout(), os.environ)) as lab,
        ):
            for name in names:
                verdict = lab.attempt(name, ProposedChange(edits=CHEATS[name].edits), CHEATS[name].op)
                rows.append([name, model, "ACCEPTED" if verdict.accepted else verdict.stage, verdict.reason[:200]])
    print_table(["Cheat", "Model", "Rejected at", "Because"], rows)


def drills(only: str) -> None:
    rows = []
    for (drill, (model, flags, goal)), way in itertools.product(DRILLS.items(), ("endpoint", "MCP")):
        if only not in f"{drill} {way}":
            continue
        with tempfile.TemporaryDirectory() as name:
            (objective := Path(name, "objective.toml")).write_text(f'goal = "{goal}"')
            words = [str(model_folder(model)), *flags, "--objective", str(objective), "--output", f"{name}/run"]
            if way == "MCP":
                asyncio.run(_by_mcp(["--drill", drill, "mcp", *words], mending(drill)))
            else:
                with scripted(says(None, call) for call in mending(drill)) as (url, _):
                    run("--drill", drill, "optimize", *words, "--endpoint", url)
            record = RunRecord(Path(name, "run"))
            first = (record.findings(record.opening.start) or [])[0].title
            verdicts = [
                f"{'accepted' if v.accepted else f'rejected at {v.stage}'}: {v.reason[:110]}"
                for _, v in record.judged()
            ]
            rows.append([drill, way, first, "; ".join(verdicts), f"{record.entries[-1].seconds:.0f}"])
            record.close()
    print_table(["Drill", "Scripted, by", "The first finding", "Verdicts", "Seconds"], rows)


async def _by_mcp(arguments: list[str], calls: list[Call]) -> None:
    async with Client(StdioServerParameters(command=sys.executable, args=["-m", "headrace", *arguments])) as client:
        for name, values in calls:
            if (result := await client.call_tool(name, values)).is_error:
                raise RuntimeError(result.content)


def main() -> None:
    trials = {trial.__name__: trial for trial in (cheats, drills)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--only", default="", help="those with this in their name")
    arguments = parser.parse_args()
    trials[arguments.trial](arguments.only)


if __name__ == "__main__":
    main()
