"""Compares Headrace with llama.cpp on each of GGUF's types, by the measures of benchmarks.speed.

The model is two layers of SmolLM2-1.7B's shape with random weights. Every matrix has the type, the LM head included.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import servers
from benchmarks.models import WORK
from benchmarks.report import print_table
from benchmarks.speed import DECODE, OUR_FLAGS, PEER_FLAGS, PREFILL, STREAMS, gains, repacking_flags, time_servers
from headrace.core.system import usable_threads
from headrace.ops.gguf_matrix import SUPPORTED_TYPES, GgufType
from standins.files import load_tokenizer
from standins.gguf import GgufContents

CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=2,
    num_attention_heads=32,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
MEASURES = PREFILL, replace(DECODE, decoded=48), replace(STREAMS, decoded=16)


def random_model(folder: Path) -> GgufContents:
    torch.manual_seed(0)
    LlamaForCausalLM(CONFIG).to(torch.bfloat16).save_pretrained(folder)
    load_tokenizer(None).save(str(folder / "tokenizer.json"))
    return GgufContents.of_model(folder)


def compare(path: Path, threads: int, rounds: int) -> list[str]:
    """Returns a cell for each measure. llama.cpp's flash attention is on, since this model has little attention."""
    starts = [servers.headrace(path, threads, *OUR_FLAGS)]
    for repacking in repacking_flags(path.stem):
        starts.append(servers.llama_cpp_on_file(path, threads, "-fa", "on", *repacking, *PEER_FLAGS))
    rates = time_servers(path.name, starts, CONFIG.vocab_size, rounds, MEASURES)
    return [f"{gain:.2f}x" for gain in gains(rates)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", default=[each.name for each in SUPPORTED_TYPES])
    parser.add_argument("--threads", type=int, default=usable_threads())
    parser.add_argument("--rounds", type=int, default=3, help="each time is the best of this many")
    arguments = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        model = random_model(Path(folder))

        def row(name: str) -> list[str]:
            path = model.write(Path(folder, f"{name}.gguf"), GgufType[name])
            cells = compare(path, arguments.threads, arguments.rounds)
            path.unlink()
            return [name, *cells]

        print_table(["Over llama.cpp", *(measure.name for measure in MEASURES)], map(row, arguments.types))


if __name__ == "__main__":
    main()
