"""Write a checkpoint of GLM-5.3-Flash's or a Qwen hybrid's design with random weights, under the released tensor names.

The size `full` is written as a packed copy, and the others as safetensors.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file

from headrace.models.qwen4_exp.config import Qwen4ExpConfig
from headrace.models.registry import Architecture
from headrace.weights.schema import TensorSpec
from headrace.weights.shards import INDEX_FILE
from standins import qwen, qwen4
from standins.distributions import random_tensor
from standins.files import load_tokenizer, write_small_files
from standins.full import FULL, generate_packed
from standins.release import Json

# "mini" and "slice" keep the release's head sizes and top-k budgets.
SIZES: dict[str, Json] = {
    "tiny": dict(
        layers=8,
        dense=1,
        heads=4,
        linear_head_dim=32,
        text=dict(
            hidden_size=128,
            intermediate_size=256,
            moe_intermediate_size=64,
            n_routed_experts=8,
            num_experts_per_tok=2,
            q_lora_rank=64,
            kv_lora_rank=64,
            qk_nope_head_dim=32,
            v_head_dim=32,
            index_n_heads=32,
            index_head_dim=32,
            index_topk=32,
        ),
        vision=dict(depth=2, hidden_size=64, num_heads=2, intermediate_size=128, projection_intermediate_size=128),
    ),
    "mini": dict(
        layers=12,
        dense=1,
        heads=16,
        text=dict(
            hidden_size=1024,
            intermediate_size=3072,
            moe_intermediate_size=512,
            n_routed_experts=64,
            q_lora_rank=384,
            index_n_heads=8,
        ),
        vision=dict(depth=6, hidden_size=512, num_heads=8, intermediate_size=2048, projection_intermediate_size=2560),
    ),
    # This one has the release's 11 attention layers and the widths of its KV cache, and is otherwise small.
    "eleven": dict(
        layers=22,
        period=2,
        dense=1,
        heads=4,
        linear_head_dim=32,
        text=dict(
            hidden_size=128,
            intermediate_size=256,
            moe_intermediate_size=64,
            n_routed_experts=8,
            num_experts_per_tok=2,
            q_lora_rank=64,
            qk_nope_head_dim=32,
            v_head_dim=32,
            index_n_heads=4,
            index_topk=64,
        ),
        vision=dict(depth=1, hidden_size=64, num_heads=2, intermediate_size=128, projection_intermediate_size=128),
    ),
    "slice": dict(layers=4, dense=1, text=dict(n_routed_experts=24), vision=dict(depth=2)),
}
SIZES |= qwen.SIZES | qwen4.SIZES


def generate(size: Json, out: Path, seed: int = 0, tokenizer_file: Path | None = None) -> Path:
    """Writes a shard for each layer and one for the rest. The index comes last, so it marks a complete checkpoint."""
    tokenizer = load_tokenizer(tokenizer_file)
    is_qwen = "qwen" in size
    if is_qwen:
        qwen.write_small_files(size, tokenizer, out)
    else:
        write_small_files(size, tokenizer, out)
    architecture = Architecture.read(out)
    schema = architecture.schema
    shards: dict[str | None, dict[str, TensorSpec]] = defaultdict(dict)
    for name, spec in schema.tensors.items():
        if name == "lm_head.weight" and schema.tied:
            continue
        layer = re.search(r"\.layers\.(\d+)\.", name)
        shards[layer[1] if layer else None][name] = spec
    generator = torch.Generator().manual_seed(seed)
    config = architecture.config
    constants = qwen4.hash_constants(config, generator) if isinstance(config, Qwen4ExpConfig) else {}
    weight_map = {}
    total_size = 0
    for number, specs in enumerate(shards.values(), 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {
            name: constants[name] if name in constants else random_tensor(name, spec, generator)
            for name, spec in specs.items()
        }
        if is_qwen:
            tensors = qwen.as_released(tensors, schema)
        save_file(tensors, out / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (out / INDEX_FILE).write_text(json.dumps(index))
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=[*SIZES, "full"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.size == "full":
        print(generate_packed(FULL, arguments.out, arguments.seed))
    else:
        print(generate(SIZES[arguments.size], arguments.out, arguments.seed))


if __name__ == "__main__":
    main()
