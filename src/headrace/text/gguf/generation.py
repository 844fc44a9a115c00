"""Derives generation_config.json: the tokens that end a reply, and the model's sampling defaults."""

from typing import Any

import numpy as np

from headrace.core.errors import RequestError
from headrace.core.fields import Json
from headrace.core.sampling import SamplingParams
from headrace.text.gguf.metadata import Metadata, invalid, read_value
from headrace.text.gguf.vocabulary import Vocabulary

# The converter keeps only one of a model's EOS tokens. As in llama.cpp, the others are recognised by their text.
_END_TOKENS = (
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_GLM_END_TOKENS = ("<|user|>", "<|observation|>")  # GLM ends its turn by starting the next one.
# The names in generation_config.json, by the names under `general.sampling`.
_SAMPLING_FIELDS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def generation_config(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    return {"eos_token_id": _find_end_tokens(vocabulary)} | _read_sampling_defaults(metadata)


def _find_end_tokens(vocabulary: Vocabulary) -> list[int]:
    ids = {vocabulary.roles[role] for role in ("eos", "eot", "eom") if role in vocabulary.roles}
    names = [*_END_TOKENS, *_GLM_END_TOKENS] if vocabulary.architecture.startswith("glm") else _END_TOKENS
    # An ordinary token with such a text is only text: </s> also closes an HTML element.
    ids |= {vocabulary.ids[name] for name in names if name in vocabulary.added}
    return sorted(ids)


def _read_sampling_defaults(metadata: Metadata) -> Json:
    defaults = {}
    for name, field in _SAMPLING_FIELDS.items():
        key = f"general.sampling.{name}"
        value: Any = read_value(metadata, key, int) if name == "top_k" else read_value(metadata, key, float)
        if value is None:
            continue
        try:
            SamplingParams(**{field: value})
        except RequestError as error:
            raise invalid(key, f"is out of range: {error}") from error
        # The file has float32, in which 0.95 is 0.949999988. Its shortest decimal form is the original value.
        defaults[field] = value if name == "top_k" else float(str(np.float32(value)))
    return defaults
