"""Writes the small files of a GLM stand-in: its tokenizer, template and configuration."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer

from headrace.core.sizes import round_up
from standins import TOY
from standins.release import IMAGE_PROCESSOR, Json, configuration

SPECIAL_TOKENS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
SPECIAL_TOKENS += [f"<|{edge}_of_{kind}|>" for kind in ("image", "video") for edge in ("begin", "end")]
# As in the release, these are tokens of their own, but they are not marked as special.
ADDED_TOKENS = [
    f"<{slash}{tag}>" for tag in ("think", "tool_call", "tool_response", "arg_key", "arg_value") for slash in ("", "/")
]
ADDED_TOKENS += ["<|image|>", "<|video|>"]


def load_tokenizer(path: Path | None = None) -> Tokenizer:
    """The default is SmolLM2's tokenizer, from the hub."""
    return Tokenizer.from_file(str(path or hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")))


def pad_vocabulary(tokenizer: Tokenizer, size: int) -> Tokenizer:
    """Adds made-up words to a BPE tokenizer until it has `size` tokens. They decode, but no text encodes to them."""
    vocabulary = tokenizer.get_vocab()
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), size)}
    fields = json.loads(tokenizer.to_str())
    fields["model"]["vocab"] = vocabulary
    return Tokenizer.from_str(json.dumps(fields))


def write_small_files(size: Json, tokenizer: Tokenizer, out: Path) -> Json:
    """Adds GLM's special tokens to a byte-level tokenizer. Returns the configuration for `size`, with their ids."""
    out.mkdir(parents=True, exist_ok=True)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in ADDED_TOKENS])
    tokenizer.save(str(out / "tokenizer.json"))
    (out / "chat_template.jinja").write_bytes((TOY / "chat_template.jinja").read_bytes())

    token_id = tokenizer.token_to_id
    end_tokens = dict(
        eos_token_id=[token_id("<|endoftext|>"), token_id("<|user|>"), token_id("<|observation|>")],
        pad_token_id=token_id(SPECIAL_TOKENS[0]),
    )
    config = configuration(**size)
    config["text_config"] |= end_tokens | dict(vocab_size=round_up(tokenizer.get_vocab_size(), 128))
    for kind in ("image", "video"):
        config[f"{kind}_token_id"] = token_id(f"<|{kind}|>")
        config[f"{kind}_start_token_id"] = token_id(f"<|begin_of_{kind}|>")
        config[f"{kind}_end_token_id"] = token_id(f"<|end_of_{kind}|>")
    files = dict(
        config=config,
        generation_config=end_tokens | dict(temperature=1.0, top_p=0.95),
        tokenizer_config=dict(
            tokenizer_class="PreTrainedTokenizerFast", eos_token=SPECIAL_TOKENS[0], pad_token=SPECIAL_TOKENS[0]
        ),
        processor_config=dict(image_processor=IMAGE_PROCESSOR),
    )
    for name, fields in files.items():
        (out / f"{name}.json").write_text(json.dumps(fields, indent=1))
    return config
