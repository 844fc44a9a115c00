"""The tensors of an Idefics3 checkpoint."""

from dataclasses import replace

from headrace.models import llama
from headrace.models.idefics3.config import Idefics3Config
from headrace.weights.schema import Schema, TensorSpec

TEXT, VISION, PROJECTION = "model.text_model", "model.vision_model", "model.connector.modality_projection.proj"


def schema(c: Idefics3Config) -> Schema:
    v, text = c.vision, llama.schema(c, TEXT)
    hidden, width = v.hidden_size, v.intermediate_size
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": (hidden, hidden) for x in ("q", "k", "v", "out")}
    layer |= {
        "layer_norm1": (hidden,),
        "layer_norm2": (hidden,),
        "mlp.fc1": (width, hidden),
        "mlp.fc2": (hidden, width),
    }
    biased = {f"encoder.layers.{n}.{name}": shape for n in range(v.num_hidden_layers) for name, shape in layer.items()}
    biased |= {"embeddings.patch_embedding": (hidden, 3, v.patch_size, v.patch_size), "post_layernorm": (hidden,)}
    shapes = {f"{VISION}.{name}.weight": shape for name, shape in biased.items()}
    shapes |= {f"{VISION}.{name}.bias": shape[:1] for name, shape in biased.items()}
    shapes[f"{VISION}.embeddings.position_embedding.weight"] = ((v.image_size // v.patch_size) ** 2, hidden)
    shapes[f"{PROJECTION}.weight"] = (c.hidden_size, hidden * c.scale_factor**2)
    return replace(text, tensors=text.tensors | {name: TensorSpec(shape) for name, shape in shapes.items()})
