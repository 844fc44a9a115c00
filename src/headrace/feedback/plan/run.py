"""`headrace plan`."""

import math
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

from headrace.core.disagg import Role
from headrace.core.errors import LoadError
from headrace.core.system import resident_memory, usable_threads
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan import reporting, search
from headrace.feedback.plan.design import WorkerDesigner
from headrace.feedback.plan.device import DeviceProfile
from headrace.feedback.plan.simulation import Simulation
from headrace.feedback.plan.timings import MeasuredOps
from headrace.feedback.plan.traffic import Traffic, tokens_per_second
from headrace.feedback.report import Report
from headrace.feedback.target import Target
from headrace.ops.backends import open_backend
from headrace.weights.folder import ModelFolder

SEARCH_REQUESTS = 400  # in each simulation, unless --requests says


@dataclass(frozen=True)
class PlanRequest:
    profile: Path | None = None
    demand: str | None = None
    image_tokens: int = 0  # of the average request
    as_given: bool = False
    given: Set[str] = frozenset()  # the options that were set


def plan(target: Target, workload: Workload, brief: PlanRequest) -> Report:
    demand, options, pools = brief.demand and tokens_per_second(brief.demand), target.options, target.disagg
    as_given = brief.as_given or pools.is_enabled
    if as_given and (demand or brief.image_tokens):
        raise LoadError("--demand and --picture-tokens size a service, so they do not go with --as-given or --decode")
    device, folder = DeviceProfile.read(brief.profile) if brief.profile else None, ModelFolder.find(target.name)
    traffic = Traffic(workload.conversations(), None if as_given else workload.requests or SEARCH_REQUESTS)
    mean, timings, runtime_bytes = traffic.summary(options.prefix_cache), None, 0
    if not device:
        runtime_bytes = _runtime_bytes(folder)
        ranks = max(
            1, sum(pools.count(role).minimum * pools.ranks_for_role(role, options) for role in ("prefill", "decode"))
        )
        own = options.model_copy(
            update={"threads": options.threads or max(1, usable_threads() // max(ranks, options.ranks))}
        )
        device = DeviceProfile.here(own)
        timings = MeasuredOps(open_backend(own, 0), device.machine, round(mean.decode_context))
    designer = WorkerDesigner(folder, device, timings, runtime_bytes)
    report = reporting.opening(target, device, mean, workload, is_measured=bool(timings))
    if as_given:
        roles: list[Role] = ["prefill", "decode"] if pools.prefill.minimum else ["decode"]
        designs = {
            role: designer.design(pools.options_for_role(role, options), mean.longest, pools.is_enabled)
            for role in roles
        }
        cell = {role: (design, pools.count(role).minimum or 1) for role, design in designs.items()}
        reporting.prediction(
            report, target, cell, search.judge(Simulation(cell, device, traffic, workload).run(), workload)
        )
        return report
    image_seconds = brief.image_tokens * (designer.image_seconds(options) or 0)
    if brief.image_tokens and not image_seconds:
        raise LoadError("--picture-tokens needs a model that takes pictures")
    ranked = search.candidates(designer, options, brief.given, device, mean, workload)
    trials = search.trials(ranked[0], device, traffic, workload) if ranked[0].score < math.inf else []
    reporting.sizing(report, target, device, ranked, trials, mean, demand or None, image_seconds)
    return report


def _runtime_bytes(folder: ModelFolder) -> int:
    """What a server's process holds beside its model: this one imports the same, and reads the same tokenizer."""
    import headrace.api.app  # noqa: F401
    from headrace.text.tokenizer import Tokenizer

    kept = Tokenizer(folder.path) if (folder.path / "tokenizer.json").exists() else None
    size = resident_memory()
    del kept
    return size
