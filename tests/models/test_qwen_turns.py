"""Tests that each turn of an agent's conversation reuses the state of the turn before, with Qwen's newer templates."""

import pytest

from headrace import LLM
from standins.templates import released_template
from tests.support import scored

PARAMS = scored(max_tokens=4, prompt_logprobs=None)
OPENING = [{"role": "system", "content": "Be brief. " * 20}, {"role": "user", "content": "Add these. " * 30}]
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}}
TOOL_TURN = [
    {"role": "assistant", "content": "", "reasoning_content": "Let me see. " * 20, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "3 " * 40},
]
NEW_QUESTION = [{"role": "assistant", "content": "Three."}, {"role": "user", "content": "Again."}]
CHATS = [OPENING, OPENING + TOOL_TURN, OPENING + TOOL_TURN * 2, OPENING + TOOL_TURN * 2 + NEW_QUESTION]
MAX_RECOMPUTED_TOKENS = 16  # The opening of the assistant's turn, which the next prompt may write differently.


@pytest.mark.parametrize(
    ("template", "variables", "drops_reasoning"),
    [
        ("qwen3_8_v2", {}, False),
        ("qwen3_8", {"preserve_thinking": False}, True),
        ("qwen3_8", {"enable_thinking": False}, False),
        ("qwen3_coder_next", {}, False),
        ("qwen3_thinking_2507", {}, True),
    ],
)
def test_a_turn_resumes_where_its_prompt_departs_from_the_last(qwen4, template, variables, drops_reasoning):
    with LLM(qwen4, chat_template=released_template(template)) as llm:
        outputs = [llm.chat(chat, PARAMS, **variables) for chat in CHATS]
    # Where a new question makes the template drop the reasoning since the last one, only the opening is unchanged.
    resumed = [outputs[0], outputs[1], outputs[0] if drops_reasoning else outputs[2]]
    for earlier, output in zip(resumed, outputs[1:], strict=True):
        assert output.cached_tokens > len(earlier.prompt_token_ids) - MAX_RECOMPUTED_TOKENS
