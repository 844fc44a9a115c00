"""The `ops` stage: compares every op call of a few difficult steps with the reference.

The reference gets the very same inputs, so an error in one op is not blamed on the ops after it.
"""

import io
import logging
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image

from headrace.core.errors import LoadError
from headrace.core.multimodal import ImageInput
from headrace.core.plan import DEFAULT_STEP_TOKENS, SamplingMetadata, SnapshotSave, Span, StepPlan
from headrace.feedback.calls import DISK_OPS, OpCall, intercept
from headrace.feedback.check import reproducer
from headrace.feedback.check.case import OpCase, outputs_and_state
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.replay import CheckRunner
from headrace.feedback.check.verdict import REFERENCE, OpVerdict, judge
from headrace.feedback.report import Finding, Report, Row
from headrace.feedback.target import Target
from headrace.models.multimodal import VisionTower
from headrace.ops.backends import open_backend
from headrace.ops.reference import Ops

log = logging.getLogger(__name__)

# The lengths of the long prompt's first and last chunks. Neither fills its last tile of rows, and the last chunk
# crosses from one tile of attention keys into the next.
FIRST_CHUNK_TOKENS = 37
LAST_CHUNK_TOKENS = 140
DECODE_TOKENS = 12  # The text's last tokens are kept for the decode steps.
# The back end computes every row. Where rows are independent, the slower reference checks only this many of them.
MAX_SAMPLED_ROWS = 48
MAX_SAMPLED_ROWS_OF_LARGE_EXPERTS = 4
LARGE_EXPERTS_BYTES = 16 << 20
# The reference would take hours for a model that is larger than memory. There, only one call in this many is checked,
# among a step's calls of one op with one shape.
STREAMED_CALL_INTERVAL = 20
# These ops take a list of row numbers, so a case of theirs cannot be cut down to some of its rows.
_OPS_WITH_ROW_LISTS = ("take_rows", "sample", "log_probabilities")
# These only move bytes. The `weights` stage checks the rows that are read from disk.
UNCHECKED_OPS = ("copy_blocks", *DISK_OPS)
_DUMMY_IMAGE_KEY = b""

# Which ops of a step are checked: all, those that use no KV cache or recurrent state, or none.
CheckedOps = Literal["all", "stateless", "none"]


@dataclass
class _OpSummary:
    """The results of all checked calls of one op."""

    worst: OpVerdict
    shapes: set[str] = field(default_factory=set)
    num_calls: int = 0
    num_wrong_calls: int = 0
    num_near_ties: int = 0

    def add(self, verdict: OpVerdict, shape: str) -> None:
        self.worst = max(self.worst, verdict, key=lambda each: each.error_ratio)
        self.shapes.add(shape)
        self.num_calls += 1
        self.num_near_ties += verdict.near_ties
        if verdict.wrong_rows:
            self.num_wrong_calls += 1

    def row(self, op: str) -> Row:
        return dict(
            op=op,
            calls=self.num_calls,
            shapes=len(self.shapes),
            wrong=self.num_wrong_calls,
            near_ties=self.num_near_ties,
            error=self.worst.error,
            tolerance=self.worst.tolerance,
        )


def check_ops(checked: CheckedModel, report: Report, only: str | None, folder: Path) -> str:
    """Checks every op, or `only` one, and saves a reproducer of each wrong op in `folder`. Returns a summary line."""
    if type(checked.ops) is Ops and checked.ops.device == REFERENCE.device:
        raise SkippedError("this back end is the reference")
    summaries: dict[str, _OpSummary] = {}
    findings: dict[str, Finding] = {}

    calls_in_step = Counter[tuple[str, str]]()
    interval = STREAMED_CALL_INTERVAL if checked.streams_experts else 1

    def check_call(which_ops: CheckedOps, call: OpCall, run: Callable[..., Any]) -> Any:
        kind = call.op, call.shape
        is_due = calls_in_step[kind] % interval == 0
        calls_in_step[kind] += 1
        is_wanted = is_due and (which_ops == "all" or not call.states)
        if not is_wanted or only not in (None, call.op) or call.op in UNCHECKED_OPS:
            return run(*call.arguments.values())
        place = call.place
        result, case, verdict = run_and_judge(call, run)
        summaries.setdefault(call.op, _OpSummary(verdict)).add(verdict, str(place.shape))
        if verdict.wrong_rows and call.op not in findings:
            findings[call.op] = _finding(case, verdict, checked.target).model_copy(update={"place": place})
            _save_reproducer(case, verdict, checked, findings[call.op], report, folder)
        return result

    runner = CheckRunner(checked, num_sequences=3)
    runner.hooks.enforce_eager = True
    # These are the embeddings of a dummy image. They are whole numbers, because some columns are M-RoPE offsets.
    image_shape = (3, checked.loader.architecture.config.image_embedding_size)
    generator = torch.Generator().manual_seed(0)
    runner.embeddings[_DUMMY_IMAGE_KEY] = torch.randint(-4, 5, image_shape, generator=generator).float()
    for step, which_ops in _steps(checked.tokens, runner, checked.step_tokens):
        calls_in_step.clear()
        if which_ops == "none":
            step()
        else:
            with intercept(checked.ops, partial(check_call, which_ops)):
                step()
    if checked.model.vision_tower:
        with intercept(checked.ops, partial(check_call, "all")):
            _encode_noise_image(checked, checked.model.vision_tower)
    if only and not summaries:
        model_ops = sorted({listed.call.op for listed in checked.calls})
        raise LoadError(f"this model runs no op {only!r}; it has {', '.join(model_ops)}")

    for op, finding in findings.items():
        summary = summaries[op]
        finding.evidence += (
            f" {summary.num_wrong_calls} of its {summary.num_calls} calls are wrong, and this is the first."
        )
    report.findings += findings.values()
    report.tables["op_errors"] = [summary.row(op) for op, summary in summaries.items()]
    num_calls = sum(summary.num_calls for summary in summaries.values())
    num_near_ties = sum(summary.num_near_ties for summary in summaries.values())
    return f"{num_calls:,} calls of {len(summaries)} ops, {len(findings)} ops wrong, {num_near_ties} near-ties flipped"


def check_reproducer(target: Target, report: Report) -> str:
    """Runs the `.case` file that the target names, and compares the result with the reference's."""
    case = reproducer.load(Path(target.name))
    verdict = judge(case, case.run(open_backend(target.options)))
    if verdict.wrong_rows:
        report.findings.append(_finding(case, verdict, target))
    return f"{case.call.op} is off by {verdict.error:.1e}, and {verdict.tolerance:.1e} is allowed"


def run_and_judge(call: OpCall, run: Callable[..., Any]) -> tuple[Any, OpCase, OpVerdict]:
    """Makes an op call. Returns its result, a case with a sample of its rows, and the verdict on those rows."""
    rows = _sample_rows(call)
    case = OpCase.of(call, rows)  # This must come first, because an op may change its inputs.
    result = run(*call.arguments.values())
    outputs = outputs_and_state(call, result)
    if rows:
        outputs = {part: values[rows] for part, values in outputs.items()}
    return result, case, judge(case, outputs)


def _steps(
    tokens: list[int], runner: CheckRunner, step_tokens: int
) -> Iterator[tuple[Callable[[], object], CheckedOps]]:
    """Yields steps that take a long and a short sequence through prefill, decoding and speculative decoding."""
    layout = runner.pool.layout
    prompt_length = len(tokens) - DECODE_TOKENS
    num_blocks = layout.blocks_for(len(tokens))
    long_blocks = tuple(range(num_blocks))
    short_blocks = tuple(range(num_blocks, 2 * num_blocks))
    snapshot_blocks = tuple(range(2 * num_blocks, 2 * num_blocks + layout.snapshot_blocks))

    def span(blocks: tuple[int, ...], text: list[int], start: int, length: int, samples: int = 0, **more: Any) -> Span:
        """Samples from the last `samples` rows, alternately greedily and at a temperature."""
        sampling = tuple(
            SamplingMetadata(
                seed=7,
                position=start + index,
                temperature=0.8 if index % 2 else 0.0,
                top_k=40,
                top_p=0.9,
                min_p=0.01,
                offsets=((1, 2.0),),
                logprobs=3,
            )
            for index in range(samples)
        )
        slot = blocks[: layout.slot_blocks]
        pages = blocks[layout.slot_blocks :]
        return Span(start, tuple(text[start : start + length]), slot, pages, sampling, **more)

    def step(*spans: Span, drafting: bool = False) -> Callable[[], object]:
        return partial(runner.run, StepPlan(spans, drafting))

    long = partial(span, long_blocks, tokens)
    short = partial(span, short_blocks, tokens[99:])

    # The first step saves a state snapshot in the middle of one prompt, and has an image in the other.
    first_chunk = long(0, FIRST_CHUNK_TOKENS, samples=1, saves=(SnapshotSave(21, snapshot_blocks),))
    yield step(first_chunk, short(0, 5, samples=2, images=((1, _DUMMY_IMAGE_KEY),))), "all"
    last_chunk_start = prompt_length - LAST_CHUNK_TOKENS
    second_chunk_end = min(FIRST_CHUNK_TOKENS + DEFAULT_STEP_TOKENS, last_chunk_start)
    yield step(long(FIRST_CHUNK_TOKENS, second_chunk_end - FIRST_CHUNK_TOKENS)), "stateless"
    for start in range(second_chunk_end, last_chunk_start, step_tokens):
        yield step(long(start, min(step_tokens, last_chunk_start - start))), "none"
    yield step(long(last_chunk_start, LAST_CHUNK_TOKENS)), "all"

    # One decoded token stays uncommitted in the replay buffers.
    yield step(long(prompt_length, 1, samples=1, unsettled=1)), "all"
    if runner.can_draft:
        yield step(long(prompt_length + 1, 1, samples=1), drafting=True), "all"
    # Three draft tokens follow the next token. The last two are wrong, and the step after that rolls them back.
    drafts = long(prompt_length + 1, 4, pending=1, unsettled=3)
    yield step(replace(drafts, tokens=(*drafts.tokens[:2], *tokens[7:9]))), "none"
    yield step(long(prompt_length + 3, 4, pending=1, unsettled=2), short(5, 1)), "all"
    yield partial(runner.blocks.settle, long_blocks[: layout.slot_blocks], prompt_length + 7, 2), "all"


def _encode_noise_image(checked: CheckedModel, tower: VisionTower) -> None:
    """Runs the vision tower on a small image of random pixels, or on its first tile if the model cuts it up."""
    processor = checked.loader.architecture.multimodal_processor(checked.loader.folder.path)
    if not processor:
        return
    file = io.BytesIO()
    Image.frombytes("RGB", (90, 60), random.Random(0).randbytes(90 * 60 * 3)).save(file, "PNG")
    for part in processor.expand_placeholder("image", file.getvalue()):
        if isinstance(part, ImageInput):
            for _ in tower(part):  # The tower yields wherever it could be paused.
                pass
            return


def _sample_rows(call: OpCall) -> list[int] | None:
    """Returns evenly spaced rows for the reference to check, or None if it must check them all."""
    has_large_experts = call.op == "experts" and call.arguments["down"].shape.bytes > LARGE_EXPERTS_BYTES
    max_rows = MAX_SAMPLED_ROWS_OF_LARGE_EXPERTS if has_large_experts else MAX_SAMPLED_ROWS
    if "batch" in call.arguments or call.op in _OPS_WITH_ROW_LISTS or call.rows <= max_rows:
        return None
    return torch.linspace(0, call.rows - 1, max_rows).long().tolist()


def _finding(case: OpCase, verdict: OpVerdict, target: Target) -> Finding:
    is_reproducer = target.name.endswith(reproducer.SUFFIX)
    return Finding(
        severity="alarm",
        kind="op",
        title=f"{case.call.op} differs from its reference",
        place=case.bind(REFERENCE).place,
        evidence=str(verdict),
        limits="It does not show which line of the kernel is at fault, nor that the reference is the right one.",
        next=target.command("check") if is_reproducer else target.command("check", "--op", case.call.op),
    )


def _save_reproducer(
    case: OpCase, verdict: OpVerdict, checked: CheckedModel, finding: Finding, report: Report, folder: Path
) -> None:
    """Saves the smallest part of a failing case that still fails alone, and points the finding at that file."""
    call = case.bind(REFERENCE)
    call = replace(call, arguments=call.arguments | case.call.matrices)  # The file stores matrices in packed form.
    if "batch" in call.arguments:
        row_sets = [range(rows.start, rows.stop) for _, rows in call.arguments["batch"]]
    elif call.op in _OPS_WITH_ROW_LISTS:
        row_sets = []
    else:
        row_sets = [range(verdict.row, verdict.row + 1)]
    candidates = [OpCase.of(call, rows) for rows in sorted(row_sets, key=len)]
    candidates.append(case)
    failing = next((each for each in candidates if judge(each, each.run(checked.ops)).wrong_rows), None)
    if not failing:
        finding.limits = "Alone, the call comes out right, so the fault depends on other rows or on earlier calls."
        return
    path = folder / f"{call.op}{reproducer.SUFFIX}"
    try:
        reproducer.save(failing, path)
    except OSError as error:
        log.warning("Cannot save a reproducer at %s: %s", path, error)
        return
    report.files[f"a reproducer of {call.op}"] = str(path)
    finding.next = replace(checked.target, name=str(path), command_flags={}).command("check")
