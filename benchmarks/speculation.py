"""Measures what `--speculate auto` gains when an output copies its prompt, and costs when no draft is accepted."""

import argparse
import inspect
import random
import statistics
import string
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

from benchmarks.models import SMOLLM2, model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio
from headrace import LLM, Output, SamplingParams

TASKS = {
    "Edit code": "Rename the function `capwords` to `capitalize_words` in this code, and give the whole function "
    f"again with its docstring.\n\n```python\n{inspect.getsource(string.capwords)}```",
    "Quote a text": f"Repeat the following text word for word.\n\n{' '.join(topics['break'].split())}",
    "Write freely": "Write a short story about a lighthouse keeper.",
}
Stream = Callable[[LLM, int], Iterator[Output]]  # The integer is the round's number.


def decode_rate(pieces: Iterator[Output]) -> float:
    times = [time.perf_counter() for _ in pieces]
    return (len(times) - 1) / (times[-1] - times[0])


def compare(name: str, engines: dict[str, LLM], stream: Stream, rounds: int) -> list[str]:
    def measure(llm: LLM) -> Callable[[], float]:
        numbers = iter(range(rounds + 1))
        return lambda: decode_rate(stream(llm, next(numbers)))

    def count(kind: str) -> float:
        service = engines["auto"]._service
        return service.metrics.registry.get_sample_value(
            f"vllm:spec_decode_num_{kind}_tokens_total", {"model_name": service.metrics.model_name}
        )

    before = count("accepted"), count("draft")
    rates = interleave({mode: measure(llm) for mode, llm in engines.items()}, rounds)
    accepted = f"{count('accepted') - before[0]:,.0f} of {count('draft') - before[1]:,.0f}"
    return [
        name,
        *(f"{statistics.median(own):.0f}" for own in rates.values()),
        ratio(rates["auto"], rates["off"]),
        accepted,
    ]


def engines_by_mode(model: str) -> dict[str, LLM]:
    return {mode: LLM(model_folder(model), speculate=mode, prefix_cache=False) for mode in ("off", "auto")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    rows = []

    engines = engines_by_mode(SMOLLM2)
    greedy = SamplingParams(temperature=0, max_tokens=160)
    for name, task in TASKS.items():
        messages = [{"role": "user", "content": task}]
        rows.append(compare(f"SmolLM2: {name}", engines, lambda llm, _, m=messages: llm.stream_chat(m, greedy), rounds))

    def sample(llm: LLM, number: int) -> Iterator[Output]:
        # With random weights, greedy decoding would loop.
        params = SamplingParams(max_tokens=65, ignore_eos=True, seed=number)
        return llm.stream(random_prompt(16, random.Random(number)), params)

    rows.append(compare("mini: random tokens", engines_by_mode("mini"), sample, 8 * rounds))
    print_table(["Tokens a second", "off", "auto", "Ratio", "Drafts accepted"], rows)


if __name__ == "__main__":
    main()
