"""The small files of a stand-in: its tokenizer, template and configuration."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from headrace.core.sizes import round_up
from standins import TOY
from standins.release import IMAGE_PROCESSOR, Json, configuration

CONTROL = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
CONTROL += [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
MARKUP = [f"<{s}{t}>" for t in ("think", "tool_call", "tool_response", "arg_key", "arg_value") for s in ("", "/")]
MARKUP += ["<|image|>", "<|video|>"]


def write_small_files(size: Json, tokenizer: Tokenizer, out: Path) -> Json:
    """Adds GLM's markers to a byte-level tokenizer, and returns the configuration for `size` with its ids."""
    out.mkdir(parents=True, exist_ok=True)
    tokenizer.add_special_tokens(CONTROL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKUP])
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_bytes((TOY / "chat_template.jinja").read_bytes())

    ids = tokenizer.token_to_id
    ends = dict(
        eos_token_id=[ids("<|endoftext|>"), ids("<|user|>"), ids("<|observation|>")], pad_token_id=ids(CONTROL[0])
    )
    config = configuration(**size)
    config["text_config"] |= ends | dict(vocab_size=round_up(tokenizer.get_vocab_size(), 128))
    for kind in ("image", "video"):
        config[f"{kind}_token_id"] = ids(f"<|{kind}|>")
        config[f"{kind}_start_token_id"] = ids(f"<|begin_of_{kind}|>")
        config[f"{kind}_end_token_id"] = ids(f"<|end_of_{kind}|>")
    for name, fields in dict(
        config=config,
        generation_config=ends | dict(temperature=1.0, top_p=0.95),
        tokenizer_config=dict(tokenizer_class="PreTrainedTokenizerFast", eos_token=CONTROL[0], pad_token=CONTROL[0]),
        processor_config=dict(image_processor=IMAGE_PROCESSOR),
    ).items():
        (out / f"{name}.json").write_text(json.dumps(fields, indent=1))
    return config
