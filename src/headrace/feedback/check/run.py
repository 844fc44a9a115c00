"""Runs the stages of `headrace check`.

They go from single ops to the whole engine, so that the first finding is the one nearest to a fault's cause.
"""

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
from headrace.feedback.check.ops import check_ops, check_reproducer
from headrace.feedback.check.oracle import check_oracle
from headrace.feedback.check.pipeline import check_pipeline
from headrace.feedback.check.quality import check_layers, check_quality
from headrace.feedback.check.ranks import check_ranks
from headrace.feedback.check.scratch import check_scratch
from headrace.feedback.check.splits import check_splits
from headrace.feedback.check.summary import summarize
from headrace.feedback.check.texts import Texts, standard_texts
from headrace.feedback.check.weights import check_weights
from headrace.feedback.report import Report
from headrace.feedback.target import Target

log = logging.getLogger(__name__)

STAGES = ("ops", "weights", "oracle", "splits", "ranks", "pipeline", "scratch", "quality", "layers")


@dataclass(frozen=True)
class CheckOptions:
    """The flags of `headrace check`."""

    stages: Collection[str] = ()  # If this is empty, all stages run until one raises an alarm.
    op: str | None = None  # If this is set, only this op is checked.
    length: int | None = None  # The length in tokens of the long input. By default it is chosen from the model.
    text: Path | None = None  # A file to use in place of the standard texts.
    text_length: int = 96  # How many tokens of each text the `quality` stage uses.
    folder: Path = field(default_factory=Path)  # Reproducers are saved here.


def check(target: Target, options: CheckOptions) -> Report:
    """Checks a model, or runs a reproducer if the target is a `.case` file."""
    report = Report(command="check", target=str(target))
    unknown_stages = set(options.stages) - set(STAGES)
    if unknown_stages:
        raise LoadError(f"there is no stage {min(unknown_stages)!r}; there are {', '.join(STAGES)}")
    if target.is_url:
        raise LoadError("check needs a model's name or folder, and cannot look inside a running server")
    if target.name.endswith(reproducer.SUFFIX):
        _run_stage("ops", partial(check_reproducer, target), report)
        return report

    text_length = None if options.text_length == CheckOptions.text_length else options.text_length
    target = target.repeating("check", length=options.length, text=options.text, text_length=text_length)
    checked = CheckedModel(target, _read_texts(options.text), options.length, may_stream=True)
    report.setup = dict(backend=checked.ops.describe(), tokens=len(checked.tokens))
    if checked.expert_host:
        report.setup["experts"] = "on the CPU, read from disk" if checked.streams_experts else "on the CPU"
    elif checked.streams_experts:
        report.setup["experts"] = "read from disk"
    # A stage adds its findings and tables to the report, and returns a line that sums up its result.
    stages: dict[str, Callable[[CheckedModel, Report], str]] = {
        "ops": partial(check_ops, only=options.op, folder=options.folder),
        "weights": check_weights,
        "oracle": check_oracle,
        "splits": check_splits,
        "ranks": check_ranks,
        "pipeline": check_pipeline,
        "scratch": check_scratch,
        "quality": partial(check_quality, length=options.text_length),
        "layers": check_layers,
    }
    for name in _selected_stages(target, options):
        if report.alarms and not options.stages:
            report.skipped["the later stages"] = "they would repeat this fault; --only runs them all the same"
            break
        _run_stage(name, partial(stages[name], checked), report)
    report.sort_findings()
    report.summary = summarize(report, target.options, checked.is_gguf)
    return report


def _read_texts(path: Path | None) -> Texts:
    if path is None:
        return standard_texts()
    text = read_text(path)
    if len(text.split()) < 2:
        raise LoadError(f"{path} holds no text to check on")
    return {path.name: [text]}


def _selected_stages(target: Target, options: CheckOptions) -> list[str]:
    if options.op:
        return ["ops"]
    if options.stages:
        return [name for name in STAGES if name in options.stages]
    applies = dict(ranks=target.options.ranks > 1, pipeline=target.options.pipeline_parallel_size > 1)
    return [name for name in STAGES if applies.get(name, True)]


def _run_stage(name: str, stage: Callable[[Report], str], report: Report) -> None:
    log.info("Checking %s", name)
    started = time.perf_counter()
    try:
        result = stage(report)
    except SkippedError as reason:
        report.skipped[name] = str(reason)
        return
    seconds = time.perf_counter() - started
    report.tables.setdefault("stages", []).append(dict(stage=name, result=result, seconds=seconds))
