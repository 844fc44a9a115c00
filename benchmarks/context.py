"""Decoding speed at a short and a long context, for each cache format."""

import argparse
import random
import statistics
from functools import partial

from benchmarks.models import model_folder, random_prompt
from benchmarks.report import interleave, print_table, ratio
from benchmarks.speculation import decode_rate
from headrace import LLM, SamplingParams
from headrace.core.state import PAGE_TOKENS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="mini")
    parser.add_argument("--lengths", type=int, nargs=2, default=[4096, 32768])
    parser.add_argument("--formats", nargs="+", default=["bfloat16", "mixed"])
    parser.add_argument("--rounds", type=int, default=12)
    arguments = parser.parse_args()
    (short, long), folder = arguments.lengths, model_folder(arguments.model)
    prompt, params = (
        random_prompt(long, random.Random(0)),
        SamplingParams(max_tokens=33, temperature=0, ignore_eos=True),
    )
    engines = {format: LLM(folder, kv_cache_dtype=format, speculate="off") for format in arguments.formats}

    def rate(format: str, length: int) -> float:
        return decode_rate(engines[format].stream(prompt[:length], params))  # only the first round prefills

    rates = interleave({(f, n): partial(rate, f, n) for f in engines for n in (short, long)}, arguments.rounds)
    rows = []
    for format, llm in engines.items():
        page_bytes = llm._service.engine.scheduler.cache.layout.page_bytes
        speeds = [f"{statistics.median(rates[format, length]):.0f}" for length in (short, long)]
        against_first = ratio(rates[format, long], rates[arguments.formats[0], long])
        rows.append(
            [
                format,
                f"{page_bytes // PAGE_TOKENS:,}",
                *speeds,
                ratio(rates[format, long], rates[format, short]),
                against_first,
            ]
        )
    print_table(
        ["Cache", "Bytes a token", f"At {short:,}", f"At {long:,}", "Long over short", "Long over the first format"],
        rows,
    )


if __name__ == "__main__":
    main()
