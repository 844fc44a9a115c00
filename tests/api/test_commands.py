"""The command line and the Python interface, as a user runs them."""

import contextlib
import re
import signal
import socket
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest

from headrace import LLM, EngineError, Output, RequestError, SamplingParams
from standins import TOY
from tests.api.support import eventually
from tests.support import random_tokens, scored

HEADRACE = Path(sys.executable).with_name("headrace")
ENDLESS = SamplingParams(max_tokens=500_000, ignore_eos=True)


def run(*arguments, text=""):
    return subprocess.run([HEADRACE, *arguments], input=text, capture_output=True, text=True, timeout=300)


@contextlib.contextmanager
def serving(*arguments):
    """Starts a server, and yields a client and the process. It is then stopped by SIGINT, and must exit cleanly."""
    with subprocess.Popen([HEADRACE, "serve", *arguments, "--port", "0"], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/v1", line)))
            yield openai.OpenAI(base_url=url, api_key="unused", max_retries=0), process
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read() and process.wait() == 0


def test_serving_a_real_model_by_its_hub_name():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with serving(name, "--memory", "2GB", "--speculate", "off", "--no-prefix-cache") as (client, _):
        request = dict(
            model=name, messages=[{"role": "user", "content": "What is the capital of France?"}], temperature=0
        )
        answer = client.chat.completions.create(**request).choices[0].message.content
        assert "Paris" in answer
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer


def test_stopping_ends_streams_with_an_error_and_a_restart_resumes_from_disk(tmp_path):
    flags = (TOY, "--cache-dir", tmp_path)
    request = dict(model=str(TOY), prompt=random_tokens(500))
    with ThreadPoolExecutor(1) as executor:
        with serving(*flags) as (client, _):
            stream = client.completions.create(
                **request, max_tokens=900_000, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
            rest = executor.submit(list, stream)
        with pytest.raises(openai.APIError, match="the engine has stopped"):
            rest.result()
    with serving(*flags) as (client, _):
        assert client.completions.create(**request).usage.prompt_tokens_details.cached_tokens >= 492


def test_sigterm_lets_running_requests_end_and_takes_no_new_ones():
    request = dict(model=str(TOY), prompt=[1], max_tokens=900_000, extra_body={"ignore_eos": True})
    with serving(TOY, "--shutdown-timeout", "600") as (client, process):
        endless = client.completions.create(**request, stream=True)
        short = client.completions.create(**request | {"max_tokens": 2000}, stream=True)
        process.send_signal(signal.SIGTERM)
        eventually(
            lambda: httpx.get(str(client.base_url.join("/health")), trust_env=False).json() == {"status": "draining"}
        )
        with pytest.raises(openai.InternalServerError, match="the server is stopping"):
            client.completions.create(**request)
        assert list(short)[-1].choices[0].finish_reason == "length"
        endless.close()
        assert process.wait(60) == 0


def test_quantize_and_then_chat_with_the_copy(tmp_path):
    assert run("quantize", TOY, "--output", tmp_path / "copy").stdout.strip() == str(tmp_path / "copy")
    lines = "\ufeffThe code is 48213. the cat\r\n\r\nWhat is the code?\n/clear\nHello\n"
    chat = run("chat", tmp_path / "copy", "--temperature", "0", text=lines)
    assert chat.stdout == "Noted.\nIt is 48213.\nHello! 🙂 你好\n"
    assert "It was given earlier." in chat.stderr


def test_a_refusal_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            (["--memory", "lots"], "--memory: 'lots' is not a size"),
            (["--port", str(taken.getsockname()[1])], "cannot listen on 127.0.0.1 port"),
        ):
            result = run("serve", TOY, *flags)
            assert result.returncode == 1
            assert result.stderr.startswith(f"error: {cause}") and result.stderr.count("\n") == 1


def test_a_stream_joins_into_the_whole(toy_llm):
    joined = Output()
    for piece in toy_llm.stream("the cat", scored()):
        joined.extend(piece)
    assert joined == toy_llm.generate("the cat", scored())


def test_threads_share_one_engine_and_two_engines_share_one_process(toy_llm):
    prompts = [random_tokens(30, seed) for seed in range(8)]
    with LLM(TOY) as other, ThreadPoolExecutor(8) as executor:
        outputs = executor.map(lambda llm, prompt: llm.generate(prompt, scored()), [toy_llm, other] * 4, prompts)
        assert list(outputs) == toy_llm.generate_batch(prompts, scored())


def test_closing_a_stream_cancels_it(toy_llm):
    stream = toy_llm.stream([1], ENDLESS)
    next(stream)
    stream.close()
    toy_llm.generate([1], scored())  # The engine takes commands in order, so the abort has been handled by now.
    assert not toy_llm._service.engine.has_requests


def test_closing_the_model_fails_its_streams():
    with LLM(TOY) as llm:
        stream = llm.stream([1], ENDLESS)
        next(stream)
    with pytest.raises(EngineError, match="stopped"):
        list(stream)


def test_python_callers_may_pass_none_and_numpy_values(toy_llm):
    loose = scored(
        min_tokens=None, presence_penalty=None, frequency_penalty=1, stop=None, logit_bias=None, seed=np.int64(1)
    )
    assert toy_llm.generate(np.array([1, 2]), loose) == toy_llm.generate([1, 2], scored(frequency_penalty=1, seed=1))
    with pytest.raises(TypeError, match="pass SamplingParams"):
        toy_llm.chat([{"role": "user", "content": "Hello"}], max_tokens=2)


def test_closing_the_model_frees_it():
    with LLM(TOY) as llm:
        llm.generate([1], scored())
        worker = weakref.ref(llm._service.runner)
    assert worker() is None


def test_a_output_is_clamped_to_the_room_left_and_a_prompt_is_never_cut():
    with LLM(TOY, max_model_len=20) as llm:
        assert len(llm.generate([1] * 15, ENDLESS).token_ids) == 5
        assert len(llm.generate([1] * 20, scored(max_tokens=0)).prompt_logprobs) == 19
        with pytest.raises(RequestError, match="maximum context length is 20 tokens"):
            llm.generate([1] * 20)


def test_the_models_own_sampling_defaults_apply(toy_copy, toy_llm):
    (toy_copy / "generation_config.json").write_text('{"temperature": 50, "top_k": 3}')
    with LLM(toy_copy) as llm:
        by_default = llm.generate([1], scored(temperature=None, seed=0))
    assert by_default == toy_llm.generate([1], scored(temperature=50, top_k=3, top_p=1, seed=0))
    assert by_default != toy_llm.generate([1], scored(temperature=None, seed=0))
