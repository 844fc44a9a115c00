"""The default size of a step, and the flags that set it."""

from types import SimpleNamespace

import pytest

from headrace import LLM
from headrace.core.options import Options
from headrace.core.plan import StepLimits
from headrace.service.token_budget import candidate_limits, choose_limits, ridge_point
from tests.support import random_tokens, ranks, scored


@pytest.mark.parametrize(
    ("active_expert_fraction", "device", "num_cores", "tokens"),
    [
        (1, "cpu", 2, 512),
        (1, "cpu", 128, 512),
        (1, "cuda", 2, 1024),
        (8 / 288, "cpu", 2, 1024),
        (8 / 288, "cpu", 32, 4096),
        (8 / 288, "cpu", 128, 8192),
        (8 / 288, "cuda", 2, 8192),
    ],
)
def test_sparser_models_and_larger_machines_get_larger_steps(active_expert_fraction, device, num_cores, tokens):
    config = SimpleNamespace(active_expert_fraction=active_expert_fraction)
    candidates = candidate_limits(Options(), config, ridge_point(device, num_cores))
    assert candidates[-1].max_num_batched_tokens == tokens


@pytest.mark.parametrize(("spare_bytes", "tokens"), [(-5, 512), (899, 512), (900, 1024), (2500, 2048)])
def test_a_larger_step_takes_only_an_eighth_of_the_spare_memory(spare_bytes, tokens):
    scratch_bytes = {StepLimits(512): 100, StepLimits(1024): 200, StepLimits(2048): 400}
    assert choose_limits(scratch_bytes, spare_bytes).max_num_batched_tokens == tokens


def run_and_record_steps(folder, prompts, **options):
    """Returns the outputs, and the most tokens and the most sequences in any step."""
    with LLM(folder, prefix_cache=False, speculate="off", **options) as llm:
        runner = llm._service.runner
        run = runner.run
        plans = []
        runner.run = lambda plan: plans.append(plan) or run(plan)
        outputs = llm.generate_batch(prompts, scored(max_tokens=12))
    most_tokens = max(sum(len(span.tokens) for span in plan.spans) for plan in plans)
    return outputs, most_tokens, max(len(plan.spans) for plan in plans)


@pytest.mark.parametrize("options", [{}, ranks(2)], ids=["one rank", "two ranks"])
def test_the_flags_bound_every_step_and_change_no_bit(tiny, options):
    prompts = [random_tokens(1800), *(random_tokens(2, seed) for seed in range(299))]
    small = run_and_record_steps(tiny, prompts, max_num_batched_tokens=100, max_num_seqs=30, **options)
    large = run_and_record_steps(tiny, prompts, max_num_batched_tokens=3000, max_num_seqs=300, **options)
    assert small[1] == 100 and small[2] <= 30
    assert large[1] > 1800 and large[2] == 300
    assert large[0] == small[0]
