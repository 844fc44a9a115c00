"""Chat through the official SDK."""

import pytest

from tests.api.sdk_clients import TOOLS


def ask(client, text, **fields):
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="toy", messages=messages, **({"temperature": 0} | fields))


def test_reasoning_comes_apart_from_the_answer(client):
    reply = ask(client, "Hello", extra_body={"return_token_ids": True, "unheard_of": 1, "top_k": None})
    choice = reply.choices[0]
    usage = reply.usage
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (choice.message.reasoning_content, choice.message.content) == ("A greeting.", "Hello! 🙂 你好")
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(reply.prompt_token_ids), len(choice.token_ids))
    assert usage.completion_tokens_details.reasoning_tokens == 4


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": [" 4 5", "count"]},
        {"stop": "12 and"},
        {"max_completion_tokens": 3},
        {"n": 3, "temperature": 2, "seed": 5},
    ],
    ids=str,
)
def test_the_stream_joins_into_the_whole_output(client, fields):
    fields = {"max_tokens": 60, "logprobs": True, "top_logprobs": 2} | fields
    whole = ask(client, "Count to 12.", **fields)
    *chunks, last = ask(client, "Count to 12.", stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == []
    assert (last.usage.total_tokens, last.usage.completion_tokens_details) == (
        whole.usage.total_tokens,
        whole.usage.completion_tokens_details,
    )
    assert len({chunk.id for chunk in chunks}) == 1
    for wanted in whole.choices:
        pieces = [choice for chunk in chunks for choice in chunk.choices if choice.index == wanted.index]
        assert pieces[0].delta.role == "assistant" and pieces[0].logprobs.content  # No empty chunk comes first.
        assert "".join(piece.delta.content or "" for piece in pieces) == wanted.message.content
        reasoning = "".join(getattr(piece.delta, "reasoning_content", "") for piece in pieces)
        assert reasoning == getattr(wanted.message, "reasoning_content", "")
        assert [entry for piece in pieces for entry in piece.logprobs.content] == wanted.logprobs.content
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [wanted.finish_reason]


def test_a_stop_string_ends_the_answer_and_not_the_reasoning(client):
    choice = ask(client, "Count to 12.", stop=[" 4 5", "count"]).choices[0]
    assert (choice.message.reasoning_content, choice.message.content, choice.finish_reason) == (
        "I will count.",
        "1 2 3",
        "stop",
    )


def test_the_bytes_of_split_characters_join_into_the_text(client):
    entries = ask(client, "Hello", logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "A greeting.Hello! 🙂 你好"
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)


def test_seeds_repeat_and_choices_differ(client):
    def sample(**fields):
        reply = ask(
            client,
            "the cat",
            temperature=5,
            top_p=1,
            max_tokens=12,
            n=2,
            extra_body={"return_token_ids": True},
            **fields,
        )
        return [choice.token_ids for choice in reply.choices]

    first, second = sample(seed=1)
    assert [first, second] == sample(seed=1) and first != second
    assert sample() != sample()


def test_the_effort_reaches_the_template(client, service):
    reply = ask(client, "Hello", reasoning_effort="low", extra_body={"return_token_ids": True})
    assert "Reasoning Effort: Low" in service.tokenizer.decode(reply.prompt_token_ids)


def test_the_next_turn_hits_the_cache_under_its_own_salt(client):
    def turn(messages, salt):
        reply = client.chat.completions.create(
            model="toy", messages=messages, temperature=0, extra_body={"cache_salt": salt}
        )
        return reply.choices[0].message, reply.usage, reply.usage.prompt_tokens_details.cached_tokens

    opening = {"role": "user", "content": "The code is 48213. the cat"}
    question = {"role": "user", "content": "What is the code?"}
    answer, usage, cached = turn([opening], "tenant")
    assert cached == 0
    answer_again, _, cached = turn([opening, answer, question], "tenant")
    assert (answer_again.content, cached) == ("It is 48213.", usage.total_tokens - 1)
    # A client that drops the reasoning still reuses all of the first message.
    _, _, cached = turn([opening, {"role": "assistant", "content": answer.content}, question], "tenant")
    assert cached == usage.prompt_tokens - 1
    assert turn([opening, answer, question], "stranger")[2] == 0


def test_calls_stream_with_their_own_indices_in_each_choice(client):
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOLS]
    chunks = list(ask(client, "What is the weather in Oslo and Lima?", tools=tools, n=2, stream=True))
    ids = []
    for index in range(2):
        choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        deltas = [call for choice in choices for call in choice.delta.tool_calls or ()]
        for number, city in enumerate(["Oslo", "Lima"]):
            first, *rest = (delta for delta in deltas if delta.index == number)
            assert (first.type, first.function.name) == ("function", "get_weather") and not any(d.id for d in rest)
            assert "".join(delta.function.arguments for delta in (first, *rest)) == f'{{"city": "{city}"}}'
            ids.append(first.id)
        assert choices[-1].finish_reason == "tool_calls"
    assert len(set(ids)) == 4


def test_enable_thinking_false_leaves_the_content_clean(client):
    reply = ask(client, "Hello", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert reply.choices[0].message.content == "Hello! 🙂 你好"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prefix_that_three_requests_share_is_cached(client, stream):
    def cached(ending):
        fields = dict(max_tokens=1, stream=stream, stream_options={"include_usage": True})
        reply = ask(client, "1" * 470 + ending * 60, extra_body={"cache_salt": f"opening {stream}"}, **fields)
        return (list(reply)[-1] if stream else reply).usage.prompt_tokens_details.cached_tokens

    assert [cached(ending) for ending in "234"][-1] >= 470


@pytest.mark.parametrize(
    "spelling", [{"structured_outputs": {"choice": ["a", "b"]}}, {"guided_regex": "[ab]"}], ids=str
)
def test_vllms_fields_for_structured_output(client, spelling):
    assert ask(client, "Hello", extra_body=spelling).choices[0].message.content in ("a", "b")
