"""What was loaded, against the checkpoint."""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.core.state import Format
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.precision import HALF_THE_DIGITS, MARGIN, ROUNDOFF, row_errors
from headrace.feedback.report import Finding, Place, Report
from headrace.ops.matrix import Matrix
from headrace.ops.memory import FORMATS
from headrace.weights.weights import ResolvedSlice

PROBES = 4  # random rows that each matrix is multiplied by
NIBBLE_ERROR = 2 / 15  # a step, as a share of the largest value: too coarse for a margin of several


def check_weights(subject: CheckedModel, report: Report) -> str:
    subject.need_checkpoint()
    compared = [
        entry
        for source, made in subject.made
        for entry in (_matrix(subject, source, made) if isinstance(made, Matrix) else _plain(subject, source, made))  # type: ignore[arg-type]
    ]
    if wrong := [(name, error, allowed) for name, error, allowed in compared if error > allowed]:
        name, error, allowed = wrong[0]
        report.findings.append(
            Finding(
                severity="alarm",
                kind="weight",
                title="Loaded weights differ from the checkpoint",
                place=Place(
                    layer=name, shape="x".join(map(str, subject.loader.architecture.schema.tensors[name].shape))
                ),
                evidence=f"It is off by {error:.1e} of its size, where its format allows {allowed:.1e}. "
                f"It is the first of {len(wrong):,} such among {len(compared):,}.",
                limits="Matrices are compared through a product, so a faulty `linear` shows here too.",
                next=subject.target.command("check", "--only", "weights"),
            )
        )
    return f"{len(compared) - len(wrong):,} of {len(compared):,} match the checkpoint"


def _plain(subject: CheckedModel, name: str, made: Tensor) -> Iterator[tuple[str, float, float]]:
    """Only an embedding table may be narrower than it was stored."""
    rows, worst = max(1, (1 << 22) // made[0].numel()), 0.0
    for first in range(0, len(made), rows):
        stored = subject.loader.checkpoint.read(name, range(len(made))[first : first + rows])
        if not torch.equal(own := made[first : first + rows].cpu(), stored.to(made.dtype)):
            worst = max(worst, float(row_errors(own.reshape(1, -1), stored.reshape(1, -1))))
    yield name, worst, 0.0 if FORMATS[made.dtype] is Format.FLOAT32 else ROUNDOFF[Format.BFLOAT16]


def _matrix(
    subject: CheckedModel, groups: list[list[ResolvedSlice]], matrix: Matrix
) -> Iterator[tuple[str, float, float]]:
    shape, schema = matrix.shape, subject.loader.architecture.schema
    allowed = max(HALF_THE_DIGITS, MARGIN * ROUNDOFF[shape.precision])
    allowed += NIBBLE_ERROR * (shape.storage is Format.INT4)
    x = torch.randn(PROBES, shape.groups, shape.columns, generator=torch.Generator().manual_seed(0))
    got = subject.ops.linear(x.flatten(1).to(subject.ops.device), matrix).cpu().unflatten(1, (shape.groups, -1))
    for group, blocks in enumerate(groups):
        row = 0
        for block in blocks:
            pieces = block.read(subject.loader.checkpoint, schema.tensors[block.name].columns)
            wanted = torch.cat([x[:, group] @ piece.float().T for piece in pieces], 1)
            own = got[:, group, shape.channel_indices(range(row, row + block.shape[0]))]
            row += block.shape[0]
            yield block.name, float(row_errors(own.reshape(1, -1), wanted.reshape(1, -1))), allowed
