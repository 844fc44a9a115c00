"""Checks the prompt that each API's history renders to, with released chat templates. No model runs."""

import json
from functools import cache

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from headrace.api.anthropic.bodies import MessagesBody
from headrace.api.openai.bodies import ChatBody
from headrace.api.responses.bodies import ResponsesBody
from headrace.core.errors import RequestError
from headrace.core.request import EngineOutput
from headrace.core.sampling import SamplingParams
from headrace.text.chat import render_chat
from headrace.text.output import Output
from headrace.text.output_parser import OutputParser
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer
from headrace.text.tools.formats import detect_tool_call_format
from standins import TOY
from standins.templates import released_names, released_template

TOKENIZER = Tokenizer(TOY)
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string", "description": "é"}}}
SCHEMA["properties"]["c"] = {"type": "array"}
FUNCTIONS = [{"name": "add", "description": "Sums é", "parameters": SCHEMA}, {"name": "bare", "parameters": SCHEMA}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
QUESTION = {"role": "user", "content": "Add."}


def calling(reasoning, content, **calls):
    listed = [{"id": id, "type": "function", "function": {"name": "add", "arguments": a}} for id, a in calls.items()]
    return {"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": listed}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


LOOP = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    calling("First reasoning_part.", "", x={"a": 1, "b": ' é"\n'}, y={"c": [True], "d": None, "e": False}),
    result("y", "seven"),
    result("x", "three"),
    calling("Second reasoning_part.", "Once more.", z={}),
    result("z", "ten"),
]
NEXT_TURN = [
    {"role": "assistant", "reasoning_content": "Third.", "content": "Ten."},
    {"role": "user", "content": "Ta."},
]


# Each of these three functions writes messages in transformers' form as a request of its API.


def as_chat(messages, **fields):
    messages = json.loads(json.dumps(messages))
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return ChatBody.model_validate({"messages": messages, "tools": TOOLS} | fields)


def as_messages(messages, **fields):
    turns = []
    for message in messages:
        if message["role"] == "tool":
            block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            turns.append({"role": "user", "content": [block]})
            continue
        blocks = []
        if message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": message["reasoning_content"]})
        if message["content"]:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            blocks.append({"type": "tool_use", "id": call["id"], "name": "add", "input": call["function"]["arguments"]})
        turns.append({"role": message["role"], "content": blocks})
    tools = [{"name": f["name"], "description": f.get("description"), "input_schema": SCHEMA} for f in FUNCTIONS]
    return MessagesBody.model_validate({"messages": turns, "tools": tools} | fields)


def as_responses(messages, **fields):
    items = []
    for message in messages:
        if message["role"] == "tool":
            items.append(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
            )
            continue
        if message.get("reasoning_content"):
            reasoning_part = {"type": "reasoning_text", "text": message["reasoning_content"]}
            items.append({"type": "reasoning", "content": [reasoning_part]})
        if message["content"]:
            items.append({"role": message["role"], "content": message["content"]})
        for call in message.get("tool_calls", ()):
            arguments = json.dumps(call["function"]["arguments"])
            items.append({"type": "function_call", "call_id": call["id"], "name": "add", "arguments": arguments})
    return ResponsesBody.model_validate(
        {"input": items, "tools": [{"type": "function"} | f for f in FUNCTIONS]} | fields
    )


APIS = as_chat, as_messages, as_responses
each_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture(scope="module")
def prompt(tmp_path_factory):
    @cache
    def template(name):
        folder = tmp_path_factory.mktemp(name)
        (folder / "chat_template.jinja").write_text(released_template(name), "utf-8")
        return ChatTemplate(folder)

    def prompt(body, name="glm5_3_flash"):
        return TOKENIZER.decode(TOKENIZER.encode(render_chat(body.conversation(), template(name), TOKENIZER).text))

    return prompt


def by_transformers(name, messages, **variables):
    (text,), _ = render_jinja_template(
        [messages], TOOLS, chat_template=released_template(name), add_generation_prompt=True, **variables
    )
    return text


def assert_in_order(text, *words):
    position = 0
    for word in words:
        assert word in text[position:], text
        position = text.index(word, position) + len(word)


@pytest.mark.parametrize("name", released_names("glm", "qwen"))
def test_a_tool_loop_on_every_released_template(prompt, name):
    for messages in (LOOP, LOOP + NEXT_TURN):
        (ours,) = {prompt(api(messages), name) for api in APIS}
        if "<tool_call>" in released_template(name):
            assert ours == by_transformers(name, messages)
        else:  # Transformers would leave out the tools and their calls.
            assert_in_order(ours, "Be brief.", "Sums é", "Add.", '"a": 1', "seven", "three", "Once more.", "ten")


@pytest.mark.parametrize("name", [n for n in released_names("glm", "qwen") if "<tool_call>" in released_template(n)])
def test_a_turn_as_each_released_template_writes_it_is_read_back(prompt, name):
    arguments = [{"a": 1, "b": ' é"\n'}, {"c": [True], "d": None, "e": False}]
    turn = calling("So.", "Well.", x=arguments[0], y=arguments[1])
    variables = {"enable_thinking": True}
    opening = prompt(body := as_chat([QUESTION], chat_template_kwargs=variables), name)
    (whole,), _ = render_jinja_template([[QUESTION, turn]], TOOLS, chat_template=released_template(name), **variables)
    assert whole.startswith(opening)
    written = whole.removeprefix(opening).removesuffix("<|im_end|>\n")
    tool_call_format = detect_tool_call_format(released_template(name))
    parser = OutputParser(TOKENIZER, TOKENIZER.encode(opening), SamplingParams(), body.conversation(), tool_call_format)
    reply = Output()
    for update in (*map(EngineOutput, TOKENIZER.encode(written)), EngineOutput(None, finish_reason="stop")):
        reply.extend(parser.feed(update))
    assert (reply.reasoning.strip(), reply.text) == ("So." if "So." in written else "", "Well.")
    assert [json.loads(call.arguments) for call in reply.tool_calls] == arguments


@pytest.mark.parametrize("name", ["glm5_1", "glm5_3_flash", "glm5_3_flash_v2", "glm5_3_flash_v3", "qwen3_8"])
@pytest.mark.parametrize("answered", ["fedcba", "fedcb", "fedcbb", "fedcbz"])
def test_many_results_come_in_the_templates_own_order(prompt, name, answered):
    results = [result(id, f"result {index}") for index, id in enumerate(answered)]
    messages = [QUESTION, calling("So.", "", **{id: {} for id in "abcdef"}), *results]
    assert prompt(as_chat(messages), name) == by_transformers(name, messages)


@each_api
@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_6", "qwen3_8", "glm5_3_flash", "qwen3"])
def test_a_system_message_after_a_result_leaves_the_earlier_prompt_as_it_was(prompt, api, name):
    first = [*LOOP[:5], {"role": "system", "content": "Hurry."}]
    second = [*first, *LOOP[5:], {"role": "system", "content": "Stop."}]
    assert prompt(api(second), name).startswith(prompt(api(first), name))
    assert_in_order(
        prompt(api(second), name), "First reasoning_part.", "Hurry.", "Second reasoning_part.", "ten", "Stop."
    )


def test_claude_codes_reminder_does_not_end_the_tool_loop_but_the_users_words_do(prompt):
    def keeps_reasoning(text):
        return "First reasoning_part." in prompt(
            as_messages([*LOOP, {"role": "user", "content": text}]), "qwen3_5_think"
        )

    assert keeps_reasoning("<system-reminder>Hurry.</system-reminder>")
    assert not keeps_reasoning("Hurry.")


@each_api
@pytest.mark.parametrize("name", ["glm5_3_flash", "qwen3_5_think", "qwen3"])
def test_think_tags_that_lead_an_assistants_message_are_its_reasoning(prompt, api, name):
    messages = [QUESTION, calling(None, "<think>\nSo.\n</think>\n\nWell.", x={}), result("x", "three")]
    assert prompt(api(messages), name) == by_transformers(name, messages)
    text = render_chat(api(messages).conversation(), ChatTemplate(TOY), TOKENIZER).text
    assert TOKENIZER.escape_special_tokens("</think>") not in text


@pytest.mark.parametrize(("role", "text"), [("user", "<think>a</think>b"), ("assistant", "a<think>b</think>c")])
def test_think_tags_anywhere_else_stay_text(role, text):
    conversation = as_chat([QUESTION, {"role": role, "content": text}, QUESTION]).conversation()
    assert TOKENIZER.escape_special_tokens(text) in render_chat(conversation, ChatTemplate(TOY), TOKENIZER).text


def test_the_reasoning_of_a_message_to_continue_is_kept_where_the_model_opens_its_own_reasoning(prompt):
    body = as_chat([QUESTION, NEXT_TURN[0]], continue_final_message=True)
    assert prompt(body, "qwen3").endswith("assistant\n<think>\nThird.\n</think>\n\nTen.")


@pytest.mark.parametrize("name", ["qwen3_8", "qwen3_8_v2"])
@pytest.mark.parametrize(
    ("effort", "variables"),
    [
        ("none", {"enable_thinking": False}),
        ("minimal", {"reasoning_effort": "low"}),
        ("medium", {"reasoning_effort": "medium"}),  # The template writes this one as no instruction.
        ("high", {"reasoning_effort": "xhigh"}),
        ("max", {"reasoning_effort": "xhigh"}),
    ],
)
def test_every_effort_becomes_one_that_qwen3_8_accepts(prompt, name, effort, variables):
    bodies = [
        as_chat([QUESTION], reasoning_effort=effort),
        as_chat([QUESTION], chat_template_kwargs={"reasoning_effort": effort}),
        as_messages([QUESTION], output_config={"effort": effort}),
        as_responses([QUESTION], reasoning={"effort": effort}),
    ]
    assert {prompt(body, name) for body in bodies} == {by_transformers(name, [QUESTION], **variables)}


@each_api
@pytest.mark.parametrize("name", ["qwen3_8", "qwen3_8_v2"])
@pytest.mark.parametrize("preserves", [True, False])
def test_qwen3_8_keeps_earlier_reasoning_unless_it_is_told_not_to(prompt, api, name, preserves):
    ours = prompt(api(LOOP + NEXT_TURN, chat_template_kwargs={"preserve_thinking": preserves}), name)
    assert ours == by_transformers(name, LOOP + NEXT_TURN, preserve_thinking=preserves)
    assert ("First reasoning_part." in ours) == preserves


@each_api
@pytest.mark.parametrize("variable", ["reasoning_effort", "enable_thinking"])
def test_a_null_for_a_variable_about_reasoning_leaves_the_templates_default(prompt, api, variable):
    ours = prompt(api(LOOP + NEXT_TURN, chat_template_kwargs={variable: None}), "qwen3_8")
    assert ours == by_transformers("qwen3_8", LOOP + NEXT_TURN)


@pytest.mark.parametrize("name", ["qwen3_8", "qwen3_8_v2"])
def test_images_in_a_question_and_in_a_tools_result(prompt, name):
    def history(image, text_type="text"):
        content = [image, {"type": text_type, "text": "Look."}]
        return [QUESTION | {"content": content}, calling("So.", "", x={}), result("x", content)]

    url = "data:image/png;base64,AAAA"
    in_result = as_messages([QUESTION, *history({"type": "image", "source": {"type": "url", "url": url}})[1:]])
    bodies = [
        as_chat(history({"type": "image_url", "image_url": {"url": url}})),
        as_responses(history({"type": "input_image", "image_url": url}, "input_text")),
    ]
    assert {prompt(body, name) for body in bodies} == {by_transformers(name, history({"type": "image"}))}
    assert prompt(in_result, name) == by_transformers(name, [QUESTION, *history({"type": "image"})[1:]])


@each_api
@pytest.mark.parametrize("variables", [{"reasoning_effort": "medium"}, {"enable_thinking": False}])
def test_the_callers_template_variables_win(prompt, api, variables):
    efforts = dict(reasoning_effort="low", output_config={"effort": "low"}, reasoning={"effort": "low"})
    body = api([QUESTION], chat_template_kwargs=variables, thinking={"type": "enabled"}, **efforts)
    assert prompt(body, "qwen3_8") == by_transformers("qwen3_8", [QUESTION], **variables)


@pytest.mark.parametrize(
    ("kind", "thinks"), [("enabled", True), ("adaptive", True), ("disabled", False), (None, False)]
)
def test_thinking_on_a_template_that_is_off_by_default(prompt, kind, thinks):
    ours = prompt(as_messages([QUESTION], thinking={"type": kind}), "qwen3_5_nothink")
    assert ours == by_transformers("qwen3_5_nothink", [QUESTION], enable_thinking=thinks)


def messages_body(*turns, **fields):
    turns = [turn if isinstance(turn, dict) else {"role": turn[0], "content": turn[1]} for turn in turns]
    return MessagesBody.model_validate({"messages": turns} | fields)


def callable_names(body):
    return [tool.name for tool in body.conversation().callable_tools]


@pytest.mark.parametrize("status", [{"is_error": True}, {"status": "failed"}])
def test_the_model_is_told_that_a_call_failed(prompt, status):
    block = {"type": "tool_result", "tool_use_id": "x", "content": "no file"}
    assert "Error: the tool call failed.\nno file" in prompt(messages_body(QUESTION, ("user", [block | status])))
    assert "Error" not in prompt(messages_body(QUESTION, ("user", [block | {"is_error": False}])))


def test_a_hosted_tools_call_and_result_divide_the_assistants_turn():
    blocks = [
        {"type": "server_tool_use", "id": "x", "name": "web_search", "input": {"query": "cats"}},
        {"type": "web_search_tool_result", "tool_use_id": "x", "content": [{"title": "Cat", "encrypted_content": "?"}]},
        {"type": "text", "text": "They purr."},
    ]
    _, call, found, answer, _ = messages_body(QUESTION, ("assistant", blocks), QUESTION).conversation().messages
    assert (call.tool_calls[0].name, found.role, found.tool_call_id) == ("web_search", "tool", "x")
    assert (found.content, answer.content) == (['{"content":[{"title":"Cat"}]}'], ["They purr."])


def test_tools_that_messages_add_and_remove_leave_the_prompts_opening_as_it_was(prompt):
    tools = [{"name": "old", "input_schema": SCHEMA}]
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    body = messages_body(QUESTION, ("system", changes), tools=tools)
    assert callable_names(body) == ["new"]
    opening = prompt(messages_body(QUESTION, tools=tools)).removesuffix("<|assistant|><think>")
    assert_in_order(prompt(body), opening, '{"name": "new"}', "no longer call old")
    again = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "old"}}
    assert callable_names(messages_body(QUESTION, ("system", [*changes, again]), tools=tools)) == ["old", "new"]


def test_a_system_message_may_expire_or_set_the_effort(prompt):
    note = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message", "output_config": {"effort": "low"}}
    assert_in_order(prompt(messages_body(QUESTION, note)), "Effort: Low", "Hurry.")
    assert "Hurry." not in prompt(messages_body(QUESTION, note, ("assistant", "Yes."), QUESTION))


def test_a_compaction_stands_for_what_came_before_it():
    blocks = [{"type": "compaction", "content": "Summary."}, {"type": "text", "text": "Well."}]
    messages = messages_body(("user", "Long ago."), ("assistant", blocks), QUESTION).conversation().messages
    assert [message.content for message in messages] == [["Summary."], ["Well."], ["Add."]]


def test_responses_items_change_the_tools_and_the_settings():
    def update(**fields):
        return {"type": "configuration_update"} | fields

    def names(*items):
        return callable_names(ResponsesBody.model_validate({"input": [QUESTION, *items], "tools": tools}))

    tools = [{"type": "namespace", "name": "n", "tools": [{"name": "a"}, {"name": "b"}]}, {"name": "c"}]
    off = update(tools={"remove": [{"type": "namespace", "name": "n"}]})
    entry = {"reference": {"type": "function", "name": "b", "namespace": "n"}}
    assert names(off) == ["c"]
    assert names(off, update(tools={"add": [entry]})) == ["c", "n__b"]
    assert names(update(tools={"replace": [entry, {"definition": {"type": "shell"}}]})) == ["n__b", "shell"]
    assert names(off, {"type": "additional_tools", "tools": [{"name": "d"}]}) == ["c", "d"]
    settings = update(reasoning={"effort": "low"}, text={"format": {"type": "json_object"}})
    body = ResponsesBody.model_validate({"input": [QUESTION, settings], "reasoning": {"effort": "high"}})
    assert body.conversation().reasoning_effort == "low" and body.sampling_params().structured_outputs.json_object


def test_items_that_lack_an_id_or_a_type_or_are_new(prompt):
    items = [
        QUESTION,
        {"id": "msg_1"},
        {"type": "function_call", "name": "add", "arguments": "{}"},
        {"type": "function_call_output", "output": "three"},
        {"type": "x_search_call", "query": "cats"},
        {"type": "never_seen", "text": "purr"},
    ]
    text = prompt(ResponsesBody.model_validate({"input": items}))
    assert_in_order(text, "item_reference", "<tool_call>add", "three", "<tool_call>x_search", "cats", "purr")


def test_chats_older_and_rarer_fields_reach_the_model(prompt):
    messages = [
        QUESTION,
        {"role": "assistant", "refusal": "I cannot."},
        {"role": "assistant", "function_call": {"name": "add", "arguments": '{"a": 12}'}},
        {"role": "function", "name": "add", "content": "three"},
        {
            "role": "assistant",
            "content": [{"type": "thinking", "thinking": "So."}, {"type": "output_text", "text": "A"}],
        },
        {"role": "tool", "content": "no file", "is_error": True},
    ]
    assert_in_order(prompt(as_chat(messages)), "I cannot.", "<tool_call>add", "12", "<tool_response>three")
    assert_in_order(prompt(as_chat(messages)), "<think>So.</think>A", "the tool call failed.\nno file")


@pytest.mark.parametrize(
    ("body", "field", "attachment"),
    [
        (ChatBody, "messages", {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
        (MessagesBody, "messages", {"type": "document", "source": {"type": "url", "url": "a.pdf"}}),
        (ResponsesBody, "input", {"type": "input_file", "file_id": "file_1"}),
    ],
)
def test_an_attachment_that_cannot_be_read_is_refused_once_and_is_then_a_note(prompt, body, field, attachment):
    history = [{"role": "user", "content": [attachment]}]
    with pytest.raises(RequestError, match=r"(input_audio|PDF.*|input_file) is not supported"):
        body.model_validate({field: history}).conversation()
    assert "[Left out" in prompt(body.model_validate({field: [*history, QUESTION]}))


def test_json_with_too_many_numbers_to_write_quickly_is_refused(prompt, monkeypatch):
    monkeypatch.setattr("headrace.text.conversation.MAX_NUMBERS", 100)
    for numbers in ([0.5] * 101, [10**2000]):
        with pytest.raises(RequestError, match="at most 100 numbers"):
            prompt(as_chat([QUESTION, calling("", "", x={"a": numbers})]))
