"""Prints what `headrace plan` predicts for a released model on typical workstations. It loads no weights."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.feedback import units
from headrace.feedback.bench.workload import Workload
from headrace.feedback.plan.run import PlanRequest, plan
from headrace.feedback.target import Target
from standins import qwen, qwen4, release

INT8_TOPS_PER_CORE = 0.4  # A little under the least that docs/performance.md measures for a core with AVX-512 VNNI.
AGENT_TURN = Workload(input_len=2000, output_len=200, concurrency=1, requests=1)
# Each has the gigabytes of RAM and of --memory, the cores, and the gigabytes a second of memory and of the disk.
MACHINES = [(32, 26, 8, 60, 3.5), (64, 56, 16, 80, 7), (128, 116, 32, 150, 7), (256, 240, 32, 150, 7)]
SMALL_FILES = {
    "GLM-5.3-Flash": dict(
        config=release.configuration(), processor_config=dict(image_processor=release.IMAGE_PROCESSOR)
    ),
    "Qwen3.8-Flash-Next": dict(config=qwen4.released_configuration(), preprocessor_config={}),
    "Qwen3-Coder-Next": dict(config=qwen.RELEASED_NEXT | dict(mtp_num_hidden_layers=0)),
    "Qwen3-Coder-30B-A3B": dict(config=qwen.RELEASED_MOE),
}


def predict(folder: Path, machine: tuple[int, int, int, int, float], quantization: str) -> list[str]:
    ram, memory, cores, bandwidth, disk_bandwidth = machine
    fields = dict(
        memory=f"{ram}GB",
        bandwidth=f"{bandwidth}GB",
        int8_tops=INT8_TOPS_PER_CORE * cores,
        cores=cores,
        disk_bandwidth=f"{disk_bandwidth}GB",
        per_node=1,
    )
    profile = folder / "device.toml"
    profile.write_text("\n".join(f"{name} = {json.dumps(value)}" for name, value in fields.items()))
    target = Target(str(folder), Options(memory=f"{memory}GB", quantization=quantization))
    tables = plan(target, AGENT_TURN, PlanRequest(profile, as_given=True)).tables
    (placement,) = tables["placement"]
    (speeds,) = tables["single_request"]
    return [
        f"{ram} GB, {cores} cores, {bandwidth} GB/s, disk {disk_bandwidth} GB/s",
        f"`--memory {memory}GB --quantization {quantization}`",
        f"{placement['cached_experts_share']:.0%}",
        f"{placement['context_tokens']:,}",
        f"{placement['step_tokens']:,}",
        f"{speeds['prefill_tokens_per_second']:.0f}",
        f"{speeds['decode_tokens_per_second']:.1f}",
        units.seconds(round(speeds["seconds"])),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=SMALL_FILES, default="GLM-5.3-Flash")
    arguments = parser.parse_args()
    header = ["Machine", "Flags", "Experts in memory", "Context", "Step", "Prefill", "Decode", "A turn of 2,000 + 200"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file, fields in SMALL_FILES[arguments.model].items():
            (folder / f"{file}.json").write_text(json.dumps(fields))
        print_table(header, (predict(folder, machine, each) for machine in MACHINES for each in ("w4a8", "w8a8")))


if __name__ == "__main__":
    main()
