"""The stages of a check, from the most local to the least, so that the first finding is the nearest to its cause."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from headrace.core.errors import LoadError
from headrace.core.files import read_text
from headrace.feedback.check import reproducer
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.ops import check_case, check_ops
from headrace.feedback.check.oracle import check_oracle
from headrace.feedback.check.quality import check_layers, check_quality
from headrace.feedback.check.ranks import check_ranks
from headrace.feedback.check.scratch import check_scratch
from headrace.feedback.check.splits import check_splits
from headrace.feedback.check.texts import standard_texts
from headrace.feedback.check.weights import check_weights
from headrace.feedback.report import Report
from headrace.feedback.target import Target

log = logging.getLogger(__name__)

STAGES = ("ops", "weights", "oracle", "splits", "ranks", "scratch", "quality", "layers")


@dataclass(frozen=True)
class CheckOptions:
    stages: Collection[str] = ()  # none is all, up to the first that raises an alarm
    op: str | None = None
    length: int | None = None
    text: Path | None = None
    text_length: int = 96
    folder: Path = field(default_factory=Path)  # for reproducers


def check(target: Target, scope: CheckOptions) -> Report:
    report = Report(command="check", target=str(target))
    if unknown := set(scope.stages) - set(STAGES):
        raise LoadError(f"there is no stage {min(unknown)!r}; there are {', '.join(STAGES)}")
    if target.is_url:
        raise LoadError("check needs a model's name or folder, and cannot look inside a running server")
    if target.name.endswith(reproducer.SUFFIX):
        _run("ops", partial(check_case, target), report)
        return report
    texts = {scope.text.name: [read_text(scope.text)]} if scope.text else standard_texts()
    if scope.text and len(texts[scope.text.name][0].split()) < 2:
        raise LoadError(f"{scope.text} holds no text to check on")
    subject = CheckedModel(target, texts, scope.length)
    report.setup = dict(backend=subject.ops.describe(), tokens=len(subject.tokens))
    stages: dict[str, Callable[[CheckedModel, Report], str]] = {
        "ops": partial(check_ops, only=scope.op, folder=scope.folder),
        "weights": check_weights,
        "oracle": check_oracle,
        "splits": check_splits,
        "ranks": check_ranks,
        "scratch": check_scratch,
        "quality": partial(check_quality, length=scope.text_length),
        "layers": check_layers,
    }
    usual = [name for name in STAGES if name != "ranks" or target.options.ranks > 1]
    for name in filter((("ops",) if scope.op else scope.stages or usual).__contains__, STAGES):
        if report.alarms and not scope.stages:
            report.skipped["the later stages"] = "they would echo this fault; --only runs them all the same"
            break
        _run(name, partial(stages[name], subject), report)
    report.sort_findings()
    return report


def _run(name: str, stage: Callable[[Report], str], report: Report) -> None:
    log.info("Checking %s", name)
    started = time.perf_counter()
    try:
        result = stage(report)
    except SkippedError as reason:
        report.skipped[name] = str(reason)
        return
    report.tables.setdefault("stages", []).append(
        dict(stage=name, result=result, seconds=time.perf_counter() - started)
    )
