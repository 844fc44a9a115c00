"""Puts together the files in which transformers keeps a tokenizer, from the metadata of a GGUF file."""

import json

from headrace.core.fields import Json
from headrace.text.gguf.byte_level import byte_level_fields, read_pre_tokenizer
from headrace.text.gguf.generation import generation_config
from headrace.text.gguf.metadata import Metadata, invalid, quote, read_flag, read_value
from headrace.text.gguf.sentencepiece import sentencepiece_fields
from headrace.text.gguf.vocabulary import Vocabulary

_MODEL_KEY = "tokenizer.ggml.model"
_TEMPLATE_KEY = "tokenizer.chat_template"
_UNSUPPORTED_FLAGS = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")
# The names in tokenizer_config.json, by the roles in a GGUF file.
_TOKEN_FIELDS = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def tokenizer_files(metadata: Metadata) -> dict[str, str]:
    """Returns the text of each file by its name. There is no chat_template.jinja if the model has no template."""
    model = read_value(metadata, _MODEL_KEY, str)
    if model is None:
        raise invalid(_MODEL_KEY, "is missing, so it has no tokenizer")
    if model not in ("gpt2", "llama"):
        raise invalid(_MODEL_KEY, f"is {quote(model)}, and Headrace knows only gpt2 (BPE) and llama (SentencePiece)")
    for name in _UNSUPPORTED_FLAGS:
        if read_flag(metadata, f"tokenizer.ggml.{name}", False):
            raise invalid(f"tokenizer.ggml.{name}", "is set, and Headrace does not support it")

    vocabulary = Vocabulary.read(metadata)
    contents = {
        "tokenizer.json": _tokenizer(metadata, model, vocabulary),
        "tokenizer_config.json": _tokenizer_config(metadata, vocabulary),
        "generation_config.json": generation_config(metadata, vocabulary),
    }
    files = {name: json.dumps(fields, ensure_ascii=False) for name, fields in contents.items()}
    template = read_value(metadata, _TEMPLATE_KEY, str)
    if template:
        files["chat_template.jinja"] = template
    return files


def _tokenizer(metadata: Metadata, model: str, vocabulary: Vocabulary) -> Json:
    if model == "llama":
        fields = sentencepiece_fields(metadata, vocabulary)
        adds_bos = True
    else:
        pre_tokenizer = read_pre_tokenizer(metadata, vocabulary.architecture)
        fields = byte_level_fields(metadata, vocabulary, pre_tokenizer)
        adds_bos = pre_tokenizer.adds_bos
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added_tokens = [
        {"id": vocabulary.ids[token], "content": token, "special": is_special} | matching
        for token, is_special in vocabulary.added.items()
    ]
    post_processor = _post_processor(metadata, vocabulary, adds_bos and "bos" in vocabulary.roles)
    return {"version": "1.0", "added_tokens": added_tokens, "post_processor": post_processor} | fields


def _post_processor(metadata: Metadata, vocabulary: Vocabulary, adds_bos_by_default: bool) -> Json | None:
    """Returns the step that puts BOS before a plain prompt and EOS after it, if the model expects either."""
    special_tokens = {}
    for role, default in (("bos", adds_bos_by_default), ("eos", False)):
        key = f"tokenizer.ggml.add_{role}_token"
        if not read_flag(metadata, key, default):
            continue
        if role not in vocabulary.roles:
            raise invalid(key, f"is set, and tokenizer.ggml.{role}_token_id is missing")
        special_tokens[role] = {"id": role, "ids": [vocabulary.roles[role]], "tokens": [vocabulary.text_of(role)]}
    if not special_tokens:
        return None

    def template(sequence: str) -> list[Json]:
        parts = [{"Sequence": {"id": sequence, "type_id": 0}}]
        if "bos" in special_tokens:
            parts.insert(0, {"SpecialToken": {"id": "bos", "type_id": 0}})
        if "eos" in special_tokens:
            parts.append({"SpecialToken": {"id": "eos", "type_id": 0}})
        return parts

    pair = template("A") + template("B")
    return {"type": "TemplateProcessing", "single": template("A"), "pair": pair, "special_tokens": special_tokens}


def _tokenizer_config(metadata: Metadata, vocabulary: Vocabulary) -> Json:
    config: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    for role, field in _TOKEN_FIELDS.items():
        if vocabulary.text_of(role) in vocabulary.ids:
            config[field] = vocabulary.text_of(role)
    # A model with several templates, such as `default` and `tool_use`, lists them all by name.
    keys = {key.removeprefix(f"{_TEMPLATE_KEY}."): key for key in metadata if key.startswith(f"{_TEMPLATE_KEY}.")}
    if keys:
        if _TEMPLATE_KEY in metadata:
            keys["default"] = _TEMPLATE_KEY
        config["chat_template"] = [
            {"name": name, "template": read_value(metadata, key, str)} for name, key in sorted(keys.items())
        ]
    return config
