"""Judges a back end's result for an op case against the reference's result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.feedback.check.case import OpCase, OpOutputs
from headrace.feedback.check.precision import MARGIN, ROUNDOFF, row_errors, tolerance, working_format
from headrace.feedback.check.top_k import TOP_K_OPS, choice_errors
from headrace.ops.reference import Ops

REFERENCE = Ops(torch.device("cpu"))


@dataclass(frozen=True)
class OpVerdict:
    """The result of judging one call. It describes the row whose error is largest relative to its tolerance."""

    part: str  # Which of the call's outputs and states the row is in.
    row: int
    error: float
    tolerance: float
    wrong_rows: int  # How many rows of that part exceed their tolerance.
    rows: int
    near_ties: int = 0  # How many rows of a top-k op chose differently from the reference, but with equal scores.

    @property
    def error_ratio(self) -> float:
        """The error as a multiple of the tolerance. Above 1, the call is wrong."""
        return self.error / self.tolerance

    def __str__(self) -> str:
        measure = "passes over a score that is better by" if self.part == "choice" else "is off by"
        return (
            f"Given the same inputs as the reference, row {self.row} of its {self.part} {measure} {self.error:.1e} "
            f"of its size, where the number formats allow {self.tolerance:.1e}. "
            f"{self.wrong_rows} of {self.rows} rows are wrong."
        )


def judge(case: OpCase, actual: OpOutputs) -> OpVerdict:
    """Runs the case on the reference, and compares `actual` with the result row by row."""
    expected = case.run(REFERENCE)
    allowed = tolerance(case.call)
    errors = {part: row_errors(actual[part], rows) for part, rows in expected.items() if len(rows)}

    near_ties = 0
    if case.call.op in TOP_K_OPS:
        # A row that chose differently is judged only by the scores of its choice, and not by its other outputs.
        chose_differently = (actual["choice"].sort().values != expected["choice"].sort().values).any(1)
        score_errors = errors["choice"]
        if score_errors.any():
            score_errors = choice_errors(case.bind(REFERENCE), actual["choice"])
        errors = {part: rows.masked_fill(chose_differently, 0) for part, rows in errors.items()}
        errors["choice"] = score_errors
        near_ties = int((chose_differently & (score_errors <= allowed)).sum())

    tolerances = {part: torch.full_like(rows, allowed) for part, rows in errors.items()}
    numeric_parts = [part for part in errors if part != "choice"]
    if any((errors[part] > allowed).any() for part in numeric_parts):
        # The row may be ill conditioned. If so, rounding its inputs moves the reference's own answer just as far.
        jittered = case.run(REFERENCE, jitter=2 * ROUNDOFF[working_format(case.call)])
        for part in numeric_parts:
            tolerances[part] += MARGIN / 2 * row_errors(jittered[part], expected[part]).nan_to_num(posinf=0)

    if not errors:
        return OpVerdict("output", row=0, error=0.0, tolerance=allowed, wrong_rows=0, rows=0)
    verdicts = [_judge_part(part, errors[part], tolerances[part], near_ties) for part in errors]
    return max(verdicts, key=lambda verdict: verdict.error_ratio)


def _judge_part(part: str, errors: Tensor, tolerances: Tensor, near_ties: int) -> OpVerdict:
    row = int((errors / tolerances).argmax())
    return OpVerdict(
        part,
        row=row,
        error=float(errors[row]),
        tolerance=float(tolerances[row]),
        wrong_rows=int((errors > tolerances).sum()),
        rows=len(errors),
        near_ties=near_ties,
    )
