"""Checks the triton back end on a device, and experts on the CPU beside it. Then times it against the torch one."""

import argparse
import multiprocessing
import random
import subprocess
import sys

from benchmarks.models import model_folder
from benchmarks.report import print_table
from headrace import LLM, SamplingParams
from standins import TOY, dialogues

# Together these checks cover every op and every number format. The `splits` stage decodes through captured graphs.
CHECKS = [
    "tiny",
    "tiny --quantization w4a8 --kv-cache-dtype int8 --only ops,splits",
    "qwen-tiny-moe --quantization none --kv-cache-dtype fp8",
    "mini --only ops",
]
TIMINGS = [
    "mini --op all --against backend=torch",
    "mini --speculate off --concurrency 1 --against backend=torch --rounds 3",
    "mini --speculate off --concurrency 64",
]


def check_toy_answers(device: str) -> None:
    random.seed(0)
    chats = [task() for task in (dialogues.greet, dialogues.repeat, dialogues.count, dialogues.recall)]
    with LLM(TOY, backend="triton", device=device, max_model_len=1024) as llm:
        replies = [llm.chat(chat[:-1], SamplingParams(temperature=0, max_tokens=200)).text for chat in chats]
    print(replies)
    expected = [chat[-1]["content"] for chat in chats]
    sys.exit(0 if replies == expected else 1)


def command_passes(command: str, line: str, device: str) -> bool:
    model, *flags = line.split()
    words = [command, str(model_folder(model)), "--backend", "triton", "--device", device, *flags]
    print(f"\nheadrace {' '.join(words)}", flush=True)
    return subprocess.run([sys.executable, "-m", "headrace", *words], check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="the torch device; torch calls AMD GPUs `cuda` too")
    device = parser.parse_args().device
    # The toy model runs in its own process, which frees the device's memory afterwards and contains any crash.
    toy = multiprocessing.get_context("spawn").Process(target=check_toy_answers, args=(device,))
    toy.start()
    toy.join()
    results = {"The toy's answers": toy.exitcode == 0}
    results |= {f"check {line}": command_passes("check", line, device) for line in CHECKS}
    for backend in ("torch", "triton"):
        command = [sys.executable, "-m", "benchmarks.gpu_split", "--device", device, "--backend", backend]
        results[f"Experts on the CPU beside {backend}"] = subprocess.run(command, check=False).returncode == 0
    if all(results.values()):
        results |= {f"bench {line}": command_passes("bench", line, device) for line in TIMINGS}
    print_table(["Step", "Result"], [[step, "passed" if passed else "FAILED"] for step, passed in results.items()])
    sys.exit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
