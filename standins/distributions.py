"""The distributions of the stand-ins' random weights.

The weights are drawn so that every mechanism matters to the logits: norms are not 1, the stream mixers are not
uniform, and the linear-attention gates keep some channels alive for thousands of tokens. Transformers' own
initialisation makes norms 1 and several terms zero, which hides mistakes.
"""

import math

import torch

from headrace.weights.schema import TensorSpec

# A gain of 4 takes about 1% of the MLPs' activations past the clamp at 10.
GAINS = {"gate_proj": 4.0, "up_proj": 4.0, "down_proj": 0.01, "o_proj": 0.3, "out_proj": 0.3, "lm_head": 3.0}
GAINS |= {"input_mix_weight_down": 4.0, "input_mix_weight_up": 2.0, "block_inject_weight": 4.0}
# Tensors with these suffixes are drawn from a normal distribution with this standard deviation, or from a range.
NORMAL_STDS = {
    "A_log": 0.2,
    "_base": 0.5,
    "correction_bias": 0.02,
    "_ape": 1.0,
    "embed_tokens.weight": 1.0,
    ".bias": 0.1,
}
UNIFORM_RANGES = {"dt_bias": (-11.0, 2.0), "_scale": (0.3, 1.0)}


def zero_mean_std(name: str, spec: TensorSpec) -> float | None:
    """Returns the standard deviation of a tensor whose values are normal around 0, and None for any other tensor."""
    normal_suffix = next(filter(name.endswith, NORMAL_STDS), None)
    if normal_suffix:
        return NORMAL_STDS[normal_suffix]
    if len(spec.shape) == 1:
        return None
    gain = 1.0 if spec.optional_module == "vision tower" else GAINS.get(name.split(".")[-2], 1.0)
    return gain / math.pow(spec.columns, 0.5)


def random_tensor(name: str, spec: TensorSpec, generator: torch.Generator) -> torch.Tensor:
    values = torch.empty(spec.shape)
    uniform_suffix = next(filter(name.endswith, UNIFORM_RANGES), None)
    std = zero_mean_std(name, spec)
    if uniform_suffix:
        values.uniform_(*UNIFORM_RANGES[uniform_suffix], generator=generator)
    elif std:
        values.normal_(0, std, generator=generator)
    else:
        values.normal_(1, 0.1, generator=generator)
    return values if spec.dtype == "F32" else values.bfloat16()
