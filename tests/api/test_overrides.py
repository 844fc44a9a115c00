"""An operator's chat template, sampling defaults, template variables and served names."""

import json
import logging
import re

import httpx
import pytest
from transformers import AutoTokenizer

from benchmarks.hosting import serve_in_thread
from headrace import LLM, LoadError, SamplingParams
from headrace.cli.serving import open_service
from headrace.core.disagg import DisaggConfig
from headrace.core.options import Options
from headrace.text.chat import render_chat
from headrace.text.conversation import Conversation, Message
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from standins import TOY, TOY_GGUF
from tests.support import scored

HELLO = [{"role": "user", "content": "Hello"}]
# It writes Hermes's tool calls, and does not open the reasoning. The toy's own does, and writes GLM's.
TEMPLATE = """\
{% if tools %}<|system|>{{ tools | tojson }}<tool_call>{% endif %}
{% for message in messages %}<|{{ message.role }}|>é {{ message.content }}{% endfor %}<|assistant|>
"""


def test_a_template_replaces_a_gguf_files_own_and_the_formats_follow_it(tmp_path):
    (tmp_path / "mine.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}]
    tokenizer = AutoTokenizer.from_pretrained(TOY)
    with LLM(TOY_GGUF, chat_template=tmp_path / "mine.jinja") as llm:
        output = llm.chat(HELLO, SamplingParams(max_tokens=3, temperature=0), grammar='root ::= "the cat"')
        params = SamplingParams(max_tokens=100, temperature=0, thinking_token_budget=0)
        call = llm.chat(HELLO, params, tools=tools, tool_choice={"type": "function", "function": {"name": "now"}})
    assert output.prompt_token_ids == tokenizer.apply_chat_template(HELLO, chat_template=TEMPLATE)["input_ids"]
    assert not output.reasoning
    assert '<tool_call>\n{"name": "now", "arguments": {' in tokenizer.decode(call.token_ids)
    assert [each.name for each in call.tool_calls] == ["now"]


def test_a_template_may_be_text_or_in_a_json_file(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert Options(chat_template=str(tmp_path / "tokenizer_config.json")) == Options(chat_template=TEMPLATE)


def test_sampling_defaults_are_merged_and_max_new_tokens_limits_every_request(toy_copy, toy_llm):
    (toy_copy / "generation_config.json").write_text('{"temperature": 0, "top_k": 3, "max_new_tokens": 2}')
    with LLM(toy_copy, override_generation_config={"temperature": 50, "max_new_tokens": 12}) as llm:
        for max_tokens, length in ((None, 12), (100, 12), (5, 5)):
            output = llm.generate([1], scored(temperature=None, seed=0, max_tokens=max_tokens))
            assert output == toy_llm.generate([1], scored(temperature=50, top_k=3, top_p=1, seed=0, max_tokens=length))
        assert llm.generate([1], scored(min_tokens=50, max_tokens=50)).finish_reason == "length"
        assert llm.generate([1], scored(max_tokens=12)) == toy_llm.generate([1], scored(max_tokens=12))


@pytest.mark.parametrize(
    ("defaults", "request_fields", "expected"),
    [
        ({"reasoning_effort": "low", "x": 1}, {}, "True low 1"),
        ({"reasoning_effort": "low", "x": 1}, dict(template_kwargs={"x": 2, "reasoning_effort": None}), "True low 2"),
        ({"reasoning_effort": "low"}, dict(reasoning_effort="high"), "True high "),
        ({"reasoning_effort": "low"}, dict(enable_thinking=True), "True low "),
        ({"reasoning_effort": "low"}, dict(template_kwargs={"enable_thinking": False}), "False none "),
        ({"reasoning_effort": "none"}, dict(enable_thinking=True), "True  "),
        ({"enable_thinking": False}, {}, "False none "),
        ({"enable_thinking": False}, dict(reasoning_effort="high"), "True high "),
        ({"enable_thinking": False}, dict(template_kwargs={"enable_thinking": True}), "True  "),
        ({"enable_thinking": True}, dict(reasoning_effort="none"), "False none "),
    ],
)
def test_a_request_wins_over_the_default_reasoning_in_whichever_field(defaults, request_fields, expected):
    source = "{{ messages[-1].content }}{{ enable_thinking }} {{ reasoning_effort }} {{ x }}"
    conversation = Conversation([Message("user", ["?"])], **request_fields)
    assert render_chat(conversation, ChatTemplate(TOY, source, defaults), Tokenizer(TOY)).text == f"?{expected}"


def test_a_server_with_several_names_says_what_is_in_force(caplog):
    options = Options(
        override_generation_config='{"top_k": 20, "max_new_tokens": 7}',
        default_chat_template_kwargs='{"reasoning_effort": "low", "clear_thinkng": true}',
    )
    with (
        caplog.at_level(logging.INFO, "headrace"),
        open_service(str(TOY), options, DisaggConfig(), ["one", "org/two", "one"], (), None) as service,
        serve_in_thread(service) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["one", "org/two"]
        assert http.get("/v1/models/org/two").json()["id"] == "org/two"
        for route in ("/v1/chat/completions", "/v1/messages"):
            assert http.post(route, json={"model": "org/two", "messages": HELLO}).json()["model"] == "one"
        refusal = http.post("/v1/chat/completions", json={"model": "three", "messages": HELLO})
        assert refusal.status_code == 404 and "one, org/two" in refusal.text
        tokens = http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
        assert "Reasoning Effort: Low" in service.tokenizer.decode(tokens)
    assert "temperature 1, top_k 20, top_p 0.95; every reply ends after at most 7 tokens" in caplog.text
    assert re.search("the model's own; tool calls in GLM's format; .*by default .*low", caplog.text)
    assert "sets clear_thinkng, which the chat template does not read" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("chat_template", "chatml", "cannot read chatml: No such file"),
        ("chat_template", str(TOY / "config.json"), "holds no Jinja template"),
        ("chat_template", "a\n{{ .Prompt }}", "--chat-template has an error at line 2"),
        ("chat_template", "{{ prompt }}", "does not write the `content`"),
        ("chat_template", "{{ 1 / 0 }}", "fails on a single user message: division by zero"),
        ("override_generation_config", "{temperature: 1}", "not valid JSON"),
        ("override_generation_config", "[]", "must be a JSON object"),
        ("override_generation_config", {"max_tokens": 1}, "cannot set max_tokens, but only .*max_new_tokens"),
        ("override_generation_config", {"top_p": 2}, "top_p must be between 0 and 1"),
        ("override_generation_config", {"max_new_tokens": 0}, "max_new_tokens: .*greater than 0"),
        ("default_chat_template_kwargs", {"tools": []}, "cannot set tools"),
        ("default_chat_template_kwargs", {"enable_thinking": "false"}, "true or false"),
        ("default_chat_template_kwargs", {"reasoning_effort": "hihg"}, "must be one of none, minimal"),
        ("default_chat_template_kwargs", {"reasoning_effort": ""}, "must be one of none, minimal"),
    ],
)
def test_a_wrong_override_stops_the_start(name, value, cause):
    with pytest.raises(LoadError, match=cause):
        LLM(TOY, **{name: value})
