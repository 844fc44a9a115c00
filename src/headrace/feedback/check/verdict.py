"""Judging what a back end made of a case against what the reference makes of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.feedback.check.case import OpCase, Outcome
from headrace.feedback.check.choices import CHOOSING_OPS, regrets
from headrace.feedback.check.precision import MARGIN, ROUNDOFF, row_errors, tolerance, working_format
from headrace.ops.reference import Ops

REFERENCE = Ops(torch.device("cpu"))


@dataclass(frozen=True)
class Verdict:
    """Of the row that comes closest to its tolerance, or passes it furthest."""

    part: str  # of the outcome
    row: int
    error: float
    tolerance: float
    wrong_rows: int
    rows: int
    near_ties: int = 0  # rows that chose otherwise than the reference, and were no worse for it

    @property
    def excess(self) -> float:
        return self.error / self.tolerance

    def __str__(self) -> str:
        measure = "passes over a score that is better by" if self.part == "choice" else "is off by"
        return (
            f"Given the same inputs as the reference, row {self.row} of its {self.part} {measure} {self.error:.1e} "
            f"of its size, where the number formats allow {self.tolerance:.1e}. "
            f"{self.wrong_rows} of {self.rows} rows are out."
        )


def judge(case: OpCase, got: Outcome) -> Verdict:
    wanted, allowed = case.run(REFERENCE), tolerance(case.call)
    errors = {part: row_errors(got[part], rows) for part, rows in wanted.items() if len(rows)}
    near_ties = 0
    if case.call.op in CHOOSING_OPS:
        differs = (got["choice"].sort().values != wanted["choice"].sort().values).any(1)
        regret = regrets(case.bind(REFERENCE), got["choice"]) if errors["choice"].any() else errors["choice"]
        errors = {part: rows.masked_fill(differs, 0) for part, rows in errors.items()} | {"choice": regret}
        near_ties = int((differs & (regret <= allowed)).sum())
    limits = {part: torch.full_like(rows, allowed) for part, rows in errors.items()}
    if any((rows > allowed).any() for part, rows in errors.items() if part != "choice"):
        # The row may be ill conditioned. If so, rounding the inputs moves the reference's own answer as far.
        shaken = case.run(REFERENCE, jitter=2 * ROUNDOFF[working_format(case.call)])
        for part in limits.keys() - {"choice"}:
            limits[part] += MARGIN / 2 * row_errors(shaken[part], wanted[part]).nan_to_num(posinf=0)
    verdicts = [_worst(part, errors[part], limits[part], near_ties) for part in errors]
    return max(verdicts, key=lambda verdict: verdict.excess, default=Verdict("output", 0, 0.0, allowed, 0, 0))


def _worst(part: str, errors: Tensor, limits: Tensor, near_ties: int) -> Verdict:
    row = int((errors / limits).argmax())
    return Verdict(
        part, row, float(errors[row]), float(limits[row]), int((errors > limits).sum()), len(errors), near_ties
    )
