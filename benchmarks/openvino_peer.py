"""The second peer, OpenVINO GenAI, with INT8 weights. It has an environment of its own, for its older transformers.

It has no server, so it is timed in its process, and is spared the HTTP that Headrace's times include.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from benchmarks.models import WORK

HOME = WORK / "openvino"
PACKAGES = "openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "openvino-telemetry==2026.5.1"
# Without this setting, these packages would report their use to their maker.
ENVIRONMENT = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "1"}
# OpenVINO runs with each of these settings, and its best result on each measure counts. By default, its attention is
# paged and its activations are quantised to INT8 in groups.
SETTINGS: dict[str, dict[str, int | str]] = {
    "defaults": {},
    "unpaged attention": {"ATTENTION_BACKEND": "SDPA"},
    "activations scaled by token": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 2**64 - 1},
    "activations not quantised": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
}
WORKER = """
import json, sys, time
import numpy, openvino, openvino_genai as genai
settings = {name: str(value) for name, value in json.loads(sys.argv[2]).items()}
pipeline = genai.LLMPipeline(sys.argv[1], "CPU", **settings)
print(flush=True)
for line in sys.stdin:
    prompts, tokens = json.loads(line)
    config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True, do_sample=False)
    ids = numpy.array(prompts, numpy.int64)
    inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(numpy.ones_like(ids)))
    started = time.perf_counter()
    replies = pipeline.generate(inputs, config).tokens
    seconds = time.perf_counter() - started
    assert list(map(len, replies)) == [tokens] * len(prompts)
    print(seconds, flush=True)
"""


@dataclass
class Pipeline:
    name: str
    process: subprocess.Popen[str]

    def seconds_for(self, prompts: list[list[int]], tokens: int) -> float:
        print(json.dumps([prompts, tokens]), file=self.process.stdin, flush=True)
        return float(self.answer())

    def answer(self) -> str:
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.name} ended")
        return line


@contextlib.contextmanager
def pipeline(folder: Path, threads: int, setting: str) -> Iterator[Pipeline]:
    settings = json.dumps(SETTINGS[setting] | {"INFERENCE_NUM_THREADS": threads})
    command = [HOME / "bin" / "python", "-c", WORKER, _converted(folder), settings]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as process:
        started = Pipeline(f"OpenVINO INT8, {setting}", process)
        started.answer()
        yield started


def _converted(folder: Path) -> Path:
    converter, out = HOME / "bin" / "optimum-cli", HOME / folder.name
    if not converter.exists():
        _run(sys.executable, "-m", "venv", HOME)
        _run(HOME / "bin" / "pip", "install", "--quiet", f"torch=={version('torch').split('+')[0]}", *PACKAGES)
        # A text model does not need torchvision, and PyPI's build fails to load beside a torch for CPUs.
        _run(HOME / "bin" / "pip", "uninstall", "--quiet", "--yes", "torchvision")
    if not out.exists():
        task, partial = ("--task", "text-generation-with-past"), out.with_suffix(".partial")
        _run(converter, "export", "openvino", "--model", folder, *task, "--weight-format", "int8", partial)
        partial.rename(out)
    return out


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr, env=ENVIRONMENT)
