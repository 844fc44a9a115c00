"""Measures decoding speed at a short and a long context, for each cache format."""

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
    short, long = arguments.lengths
    folder = model_folder(arguments.model)
    prompt = random_prompt(long, random.Random(0))
    params = SamplingParams(max_tokens=33, temperature=0, ignore_eos=True)
    llms = {dtype: LLM(folder, kv_cache_dtype=dtype, speculate="off") for dtype in arguments.formats}

    def rate(dtype: str, length: int) -> float:
        # Only the first round prefills the prompt. Later rounds find it in the prefix cache.
        return decode_rate(llms[dtype].stream(prompt[:length], params))

    runs = {(dtype, length): partial(rate, dtype, length) for dtype in llms for length in (short, long)}
    rates = interleave(runs, arguments.rounds)
    rows = []
    for dtype, llm in llms.items():
        bytes_per_token = llm._service.engine.scheduler.cache.layout.page_bytes // PAGE_TOKENS
        speeds = [f"{statistics.median(rates[dtype, length]):.0f}" for length in (short, long)]
        long_over_short = ratio(rates[dtype, long], rates[dtype, short])
        long_over_first_format = ratio(rates[dtype, long], rates[arguments.formats[0], long])
        rows.append([dtype, f"{bytes_per_token:,}", *speeds, long_over_short, long_over_first_format])
    header = ["Cache", "Bytes a token", f"At {short:,}", f"At {long:,}", "Long over short"]
    print_table([*header, "Long over the first format"], rows)


if __name__ == "__main__":
    main()
