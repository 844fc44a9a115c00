"""Tests the trained toy, under the default W8A8, on fresh dialogues of the kinds that it learnt."""

import random

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from headrace import SamplingParams
from standins import TOY, dialogues

GREEDY = SamplingParams(temperature=0, max_tokens=200)


def transformers_gets_right(chat):
    tokenizer = AutoTokenizer.from_pretrained(TOY)
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
    whole = torch.tensor(tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False) + "<|user|>"))
    logits = AutoModelForImageTextToText.from_pretrained(TOY, dtype=torch.float32)(whole[None, :-1]).logits[0]
    return torch.equal(logits.argmax(1)[len(prompt) - 1 :], whole[len(prompt) :])


def sample_dialogues(task, count=20):
    random.seed(task.__name__)
    return [task() for _ in range(count)]


@pytest.mark.parametrize(
    "task", [dialogues.greet, dialogues.repeat, dialogues.count, dialogues.recall, dialogues.far_recall]
)
def test_it_reasons_and_answers(toy_llm, task):
    for chat in sample_dialogues(task):
        reply = toy_llm.chat(chat[:-1], GREEDY)
        expected = chat[-1]
        is_right = (reply.reasoning, reply.text) == (expected["reasoning_content"], expected["content"])
        assert is_right or not transformers_gets_right(chat)  # The toy itself gets about 3 in 1,000 wrong.


@pytest.mark.parametrize("task", [dialogues.weather, dialogues.add, dialogues.echo, dialogues.indent])
def test_it_writes_tool_calls_and_reads_their_results(toy_llm, task):
    tokenizer = AutoTokenizer.from_pretrained(TOY)
    tools = [dict(name=name) for name in dialogues.TOOLS[:3]]
    for chat in sample_dialogues(task):
        for turn in (1, len(chat) - 1):
            prompt = tokenizer.apply_chat_template(chat[:turn], tools, tokenize=False, add_generation_prompt=True)
            whole = tokenizer.apply_chat_template(chat[: turn + 1], tools, tokenize=False)
            assert prompt + toy_llm.generate(prompt, GREEDY).text == whole
