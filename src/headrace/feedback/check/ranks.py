"""The `ranks` stage: compares the outputs and state of several ranks with one rank's, and checks each rank's ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from headrace.core.plan import DEFAULT_STEP_TOKENS
from headrace.core.state import BlockKind
from headrace.feedback.check import rank_checker
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.precision import row_errors
from headrace.feedback.check.rank_checker import RankChecker, RankOpResult
from headrace.feedback.check.rank_runs import run_steps, span_of, start_ranks
from headrace.feedback.check.replay import CheckRunner
from headrace.feedback.check.states import all_states_after
from headrace.feedback.report import Finding, Place, Report
from headrace.worker.driver import DriverModelRunner
from headrace.worker.rank import min_long_segment_tokens

DECODE_TOKENS = 8  # This many tokens at the end of the text are decoded one by one.
OTHER_CHUNK_TOKENS = 91  # The text is run again in chunks of this odd size, which must not change a bit.


@dataclass
class _ParallelRun:
    """What several ranks made of the text."""

    tensors: dict[str, Tensor]  # The hidden states, the decoded tokens' log-probabilities, and each state at the end.
    op_errors: list[RankOpResult]
    # Whether other chunk sizes gave the same bits. It is None where the back end or the layout does not promise that.
    is_chunk_invariant: bool | None = None


def check_ranks(checked: CheckedModel, report: Report) -> str:
    """Compares the ranks first in the formats that are served, and then in float32, where rounding hides no fault."""
    num_ranks = checked.target.options.ranks
    if num_ranks == 1:
        raise SkippedError("there is one rank; give --tensor-parallel-size or --context-parallel-size")
    models = {"as served": checked}
    try:
        if checked.float32_model is not checked:
            models["in float32"] = checked.float32_model
    except SkippedError as reason:
        report.skipped["the ranks in float32"] = str(reason)

    single_runners = {label: CheckRunner(model, num_sequences=1) for label, model in models.items()}
    expected = {label: _run_on_one_rank(model, single_runners[label]) for label, model in models.items()}
    # Several ranks round other partial sums than one rank does, so their results may lie on opposite sides of the exact
    # answer. As served, they may therefore differ by twice as much as one rank differs from float32.
    outputs = [tensors["output"] for tensors in expected.values()]
    rounding_error = 2 * float(row_errors(outputs[0], outputs[-1]).median())

    summaries: list[str] = []
    for label, model in models.items():
        is_as_served = model is checked
        if report.alarms and not is_as_served:
            break
        run = _run_on_ranks(model, single_runners[label], check_ops=is_as_served)
        tolerance = max(model.tolerance, rounding_error) if is_as_served else model.tolerance
        error = _report_run(checked, run, expected[label], tolerance, label, report)
        summaries.append(f"{error:.0e} {label}")
    return f"{num_ranks} ranks differ from one by {' and '.join(summaries)}, over {len(checked.tokens):,} tokens"


def _run_on_one_rank(checked: CheckedModel, runner: CheckRunner) -> dict[str, Tensor]:
    outputs = run_steps(runner, checked.tokens, _steps(checked))
    return outputs | _final_states(runner, checked.tokens)


def _run_on_ranks(checked: CheckedModel, single_runner: CheckRunner, check_ops: bool) -> _ParallelRun:
    """Runs the text on all ranks. Their final state is read by copying it into `single_runner`'s pool."""
    tokens = checked.tokens
    with start_ranks(checked, len(tokens)) as driver:
        layout = driver.pool.layout
        num_blocks = layout.blocks_for(len(tokens))
        if len(driver.pool.memory) < num_blocks + layout.slot_blocks:
            raise SkippedError(f"--memory has no room for {len(tokens):,} tokens and a spare slot")
        if check_ops:
            spare_slot = tuple(range(num_blocks, num_blocks + layout.slot_blocks))
            outputs, op_errors = _run_and_check_ops(checked, driver, spare_slot)
        else:
            outputs = run_steps(driver, tokens, _steps(checked))
            op_errors = []
        _copy_state(driver, single_runner, tokens)
        run = _ParallelRun(outputs | _final_states(single_runner, tokens), op_errors)

        if check_ops and driver.ops.same_tokens and driver.mesh.context.size == 1:
            length = min(len(tokens) - 1, 4 * DEFAULT_STEP_TOKENS)
            steps = _steps_between([*range(0, length, OTHER_CHUNK_TOKENS), length])
            run.is_chunk_invariant = torch.equal(run_steps(driver, tokens, steps)["output"], outputs["output"][:length])
        return run


def _run_and_check_ops(
    checked: CheckedModel, driver: DriverModelRunner, spare_slot: tuple[int, ...]
) -> tuple[dict[str, Tensor], list[RankOpResult]]:
    """Runs the text with a checker on every rank. Returns the outputs, and the errors that the checkers found."""
    tokens = checked.tokens
    executor = driver.rank_executor
    executor.call_followers(rank_checker.start_on_follower, spare_slot, len(tokens))
    checker = RankChecker(driver, spare_slot, len(tokens))

    def before_step(step: range) -> None:
        # The reference is slow, so it checks only the first chunk of the prompt and the last decoded token.
        enabled = step.start in (0, len(tokens) - 2)
        executor.call_followers(rank_checker.set_reference_check_on_follower, enabled)
        checker.set_reference_check(enabled)

    outputs = run_steps(driver, tokens, _steps(checked), before_step)
    op_errors = checker.finish()
    for follower_errors in executor.call_followers(rank_checker.finish_on_follower):
        op_errors += follower_errors
    return outputs, op_errors


def _report_run(
    checked: CheckedModel, run: _ParallelRun, expected: dict[str, Tensor], tolerance: float, label: str, report: Report
) -> float:
    """Adds a run's table rows and alarms to the report, and returns its largest error against one rank."""
    for op_error in run.op_errors:
        report.tables.setdefault("rank_ops", []).append(
            dict(
                op=op_error.place.op,
                rank=op_error.place.rank,
                against=op_error.against,
                calls=op_error.num_calls,
                error=op_error.error,
                tolerance=op_error.tolerance,
            )
        )
    wrong_ops = [op_error for op_error in run.op_errors if op_error.error > op_error.tolerance]
    if wrong_ops:
        # A wrong state merge also makes the later ranks' rows wrong, so it is the one to report.
        first = next((op_error for op_error in wrong_ops if op_error.place.op == "merge_state"), wrong_ops[0])
        what = "The state merge of context parallelism" if first.place.op == "merge_state" else first.place.op
        title = f"{what} differs from {first.against}"
        limits = "It does not show which line is at fault."
        report.findings.append(_alarm(checked, title, first.place, first.evidence, limits))

    # A flipped near-tie may move any single row a long way, so the median row is compared.
    errors = {name: float(row_errors(run.tensors[name], rows).median()) for name, rows in expected.items() if len(rows)}
    # The states come first, in layer order, because the first wrong one shows in which layer the fault lies.
    names = sorted(errors, key=lambda name: name in ("output", "log-probabilities"))
    wrong_parts = [name for name in names if errors[name] > tolerance]
    report.tables.setdefault("splits", []).append(
        dict(split=f"on ranks, {label}", error=max(errors.values()), tolerance=tolerance, wrong_parts=len(wrong_parts))
    )
    if wrong_parts and not wrong_ops:
        part = wrong_parts[0]
        evidence = (
            f"{part} is the first thing to differ {label}: by {errors[part]:.1e}, and {tolerance:.1e} is allowed."
        )
        limits = "The fault lies before it: in a layer's weight shard, in a collective, or in gathering the state."
        report.findings.append(_alarm(checked, "Several ranks differ from one", Place(layer=part), evidence, limits))
    if run.is_chunk_invariant is False:
        title = "On these ranks, a text's outputs depend on its steps"
        evidence = f"The same text in steps of {OTHER_CHUNK_TOKENS} tokens gives other bits."
        report.findings.append(_alarm(checked, title, Place(), evidence, "It does not show which op."))
    return max(errors.values())


def _copy_state(driver: DriverModelRunner, single_runner: CheckRunner, tokens: list[int]) -> None:
    """Copies the text's state from all ranks to one, in the same way as the disk cache would store and restore it."""

    def copy(kind: BlockKind, source: Sequence[int], target: Sequence[int]) -> None:
        data = bytearray().join(driver.blocks.read(kind, source))
        single_runner.blocks.write(kind, target, memoryview(data))

    single_runner.poison_pool()
    source_span = span_of(driver, tokens, range(0))
    target_span = span_of(single_runner, tokens, range(0))
    copy("state", source_span.slot, target_span.slot)
    for source_page, target_page in zip(source_span.pages, target_span.pages, strict=True):
        copy("page", [source_page], [target_page])


def _steps(checked: CheckedModel) -> list[range]:
    """Cuts the text into prefill chunks and then decode steps.

    The first and the last chunk are the shortest that context parallelism divides. Little of the recurrent state
    decays in so few tokens, so an error in merging it stays visible.
    """
    short = min_long_segment_tokens(checked.target.options.context_parallel_size) + 1
    num_inputs = len(checked.tokens) - 1
    prompt_length = num_inputs - DECODE_TOKENS
    boundaries = {0, max(0, prompt_length - short)}
    boundaries.update(range(short, prompt_length - short, DEFAULT_STEP_TOKENS))
    boundaries.update(range(prompt_length, num_inputs + 1))
    return _steps_between(sorted(boundaries))


def _steps_between(boundaries: list[int]) -> list[range]:
    return [range(start, end) for start, end in pairwise(boundaries)]


def _final_states(runner: CheckRunner, tokens: list[int]) -> dict[str, Tensor]:
    """Reads every state of the text from the runner's pool, once all but the text's last token have been run."""
    num_inputs = len(tokens) - 1
    return all_states_after(runner.pool, span_of(runner, tokens, range(num_inputs, num_inputs)))


def _alarm(checked: CheckedModel, title: str, place: Place, evidence: str, limits: str) -> Finding:
    return Finding(
        severity="alarm",
        kind="ranks",
        title=title,
        place=place,
        evidence=evidence,
        limits=limits,
        next=checked.target.command("check", "--only", "ranks"),
    )
