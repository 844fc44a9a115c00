"""Requests that use every stage of a disaggregated service, so that its outputs can be compared with one process's."""

from standins.media import data_url, image_file
from tests.support import random_tokens

SCHEMA = {"type": "object", "properties": {"a": {"enum": list(range(50))}}, "required": ["a"]}
LONG = dict(prompt=random_tokens(300, 7), max_tokens=1500, ignore_eos=True, seed=3, temperature=1, logprobs=0)


def shown(color, question):
    """Returns a conversation of one user message, with an image of this colour and a question."""
    image = {"type": "image_url", "image_url": {"url": data_url(image_file(color, (280, 280)))}}
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def converse(http):
    """Sends the requests. Returns each response's choices, with their log-probabilities, and its cached tokens."""
    replies = []

    def ask(route, **body):
        response = http.post(f"/v1/{route}", json={"max_tokens": 24, "seed": 2**63 + 5, "temperature": 1} | body)
        assert response.status_code == 200, response.text
        replies.append(response.json())
        return replies[-1]["choices"][0]

    def complete(prompt, **body):
        named = dict(logprobs=2, ignore_eos=True, return_token_ids=True, frequency_penalty=0.2)
        return prompt + ask("completions", prompt=prompt, **named | body)["token_ids"]

    history = complete(random_tokens(200))
    history = complete(history + random_tokens(9, 1))  # This stays on the worker that decoded the first turn.
    # For this turn, the prefill worker fetches the cached prefix from the decode worker.
    complete(history + random_tokens(150, 2), max_tokens=90, temperature=0)
    complete(random_tokens(200)[:-3] + random_tokens(100, 3), n=2)
    complete(random_tokens(90, 4), echo=True)
    ask("completions", prompt=random_tokens(100, 5), stop=["e"], logprobs=1)
    for color, question in (("red", "What colour is this?"), ("blue", "What colour is this?"), ("red", "And now?")):
        ask("chat/completions", messages=shown(color, question), logprobs=True, top_logprobs=2)
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    ask(
        "chat/completions", messages=shown("green", "?"), response_format=format, thinking_token_budget=3, logprobs=True
    )
    choices = [reply["choices"] for reply in replies]
    cached_tokens = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    return choices, cached_tokens


def logprobs_of(events):
    return [value for event in events for value in (event["logprobs"] or {}).get("token_logprobs", ())]
