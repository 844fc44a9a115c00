"""The `pipeline` stage: serves requests from real pipeline stages, and scores the same tokens without a pipeline."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.core.plan import DEFAULT_STEP_TOKENS, PromptLogprobsRequest, StepPlan
from headrace.core.sampling import SamplingParams
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.precision import row_errors
from headrace.feedback.check.rank_runs import span_of, start_ranks
from headrace.feedback.check.replay import CheckRunner
from headrace.feedback.report import Finding, Report
from headrace.service.llm import LLM
from headrace.text.output import Output
from headrace.worker.runner import ModelRunner

DECODE_TOKENS = 8
SHORT_PROMPT_TOKENS = (37, 70)  # These prompts run beside the long one, so that several batches are in flight.


@dataclass(frozen=True)
class _Served:
    """One request that the pipeline has answered."""

    label: str
    tokens: tuple[int, ...]  # The prompt and the reply.
    logprobs: Tensor  # Of the last tokens: the reply's, and the prompt's if the request asked for them.


def check_pipeline(checked: CheckedModel, report: Report) -> str:
    num_stages = checked.target.options.pipeline_parallel_size
    if num_stages == 1:
        raise SkippedError("there is no pipeline; give --pipeline-parallel-size")
    requests = _serve_from_pipeline(checked)
    with _without_pipeline(checked) as runner:
        expected = {tokens: _score(checked, runner, tokens) for tokens in {request.tokens for request in requests}}

    tolerance = 0.0 if checked.ops.same_tokens else checked.tolerance
    errors = [_compare(checked, request, expected[request.tokens], tolerance, report) for request in requests]
    num_logprobs = sum(len(request.logprobs) for request in requests)
    if max(errors) == 0:
        return f"{num_stages} stages give the bits of one, in {num_logprobs:,} log-probabilities"
    return f"{num_stages} stages differ from one by {max(errors):.0e}, in {num_logprobs:,} log-probabilities"


def _serve_from_pipeline(checked: CheckedModel) -> list[_Served]:
    tokens = checked.tokens
    options = checked.target.with_settings(dict(max_model_len=len(tokens), cache_dir=None)).options
    prompts = [tokens[:-DECODE_TOKENS], *(tokens[-length:] for length in SHORT_PROMPT_TOKENS)]
    params = SamplingParams(max_tokens=DECODE_TOKENS, temperature=0, ignore_eos=True, logprobs=0)
    with LLM(checked.target.name, **dict(options)) as llm:
        outputs = llm.generate_batch(prompts, replace(params, prompt_logprobs=0), progress=False)
        served = [_served(f"a prompt of {len(each.prompt_token_ids):,} tokens in a batch", each) for each in outputs]
        again = llm.generate(prompts[0], params)
    return [*served, _served("a cached prompt" if again.cached_tokens else "a prompt alone", again)]


def _served(label: str, output: Output) -> _Served:
    logprobs = [each.logprob for each in (*output.prompt_logprobs, *output.logprobs)]
    return _Served(label, (*output.prompt_token_ids, *output.token_ids), torch.tensor(logprobs))


@contextlib.contextmanager
def _without_pipeline(checked: CheckedModel) -> Iterator[ModelRunner]:
    """Tensor parallelism changes the bits, so the model runs on as many ranks as one stage has."""
    if checked.target.options.ranks == 1:
        yield CheckRunner(checked, num_sequences=1)
    else:
        with start_ranks(checked, len(checked.tokens)) as driver:
            yield driver


def _score(checked: CheckedModel, runner: ModelRunner, tokens: tuple[int, ...]) -> Tensor:
    """Returns the log-probability of every token but the first."""
    step_tokens = checked.step_tokens if isinstance(runner, CheckRunner) else DEFAULT_STEP_TOKENS
    num_inputs = len(tokens) - 1
    logprobs = []
    for start in range(0, num_inputs, step_tokens):
        step = range(start, min(start + step_tokens, num_inputs))
        scoring = PromptLogprobsRequest(0, tokens[step.start + 1 : step.stop + 1], 0)
        span = replace(span_of(runner, list(tokens), step), scoring=scoring)
        (result,) = runner.run(StepPlan((span,)))
        logprobs += [scored.logprob for scored in result.scored]
    return torch.tensor(logprobs)


def _compare(checked: CheckedModel, request: _Served, expected: Tensor, tolerance: float, report: Report) -> float:
    """Adds the request's row to the report, and an alarm if it is the first that is wrong. Returns its error."""
    actual = request.logprobs
    expected = expected[-len(actual) :]
    errors = row_errors(actual[:, None], expected[:, None])
    # Where the bits may differ, a flipped near-tie may move any single token a long way, so the median is compared.
    error = float(errors.median() if tolerance else errors.max())
    is_wrong = error > tolerance
    wrong_indices = (errors > tolerance).nonzero()[:, 0].tolist() if is_wrong else []
    report.tables.setdefault("splits", []).append(
        dict(split=f"in a pipeline, {request.label}", error=error, tolerance=tolerance, wrong_parts=len(wrong_indices))
    )
    if is_wrong and not any(finding.kind == "pipeline" for finding in report.findings):
        first = wrong_indices[0]
        position = len(request.tokens) - len(actual) + first
        allowed = f"The median may differ by {tolerance:.1e}" if tolerance else "This back end promises the same bits"
        report.findings.append(
            Finding(
                severity="alarm",
                kind="pipeline",
                title="The pipeline's log-probabilities differ from those without one",
                evidence=f"For {request.label}, {len(wrong_indices):,} of {len(actual):,} differ. The first is at "
                f"position {position:,}: {actual[first]:.9g} instead of {expected[first]:.9g}. {allowed}.",
                limits="It does not show which stage. A fault that the splits stage finds also shows here.",
                next=checked.target.command("check", "--only", "pipeline"),
            )
        )
    return error
