"""Checks that the tokenizers derived from GGUF files give the ids of the original ones. It fails if any does not."""

import argparse
import random
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import peer
from benchmarks.models import model_folder
from benchmarks.report import print_table
from headrace.core.errors import LoadError
from headrace.feedback.check.texts import standard_texts
from headrace.text.gguf import tokenizer_files
from headrace.text.tokenizer import Tokenizer
from headrace.weights.gguf.container import GgufFile

MODELS = ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct", "mini", "qwen-256", "toy")
# Random texts are made of these, and of the model's added tokens.
FRAGMENTS = (
    *(" ", "  ", " " * 17, "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "\x00", "\x04", "\x85", "\u200b", "\ufeff"),
    *("7", "42", "1234567", "3.14", "\u0663\u0664", "\u00bd", "\u2167", "\uff11\uff12", "x86_64"),
    *("the", "The", "HTTPServer", "camelCase", "'s", "'LL", "don't", "stra\u00dfe", "\u0130", "\u01c5"),
    *("(", "):", "->", "==", "...", "/", "\\", '"', "<", ">", "<|", "|>", "</", "[", "#", "_", "\u2581", "\u0120"),
    *("你好", "世界。", "こんにちは", "한국어", "\u1112\u1161\u11ab", "Привет", "مرحبا", "नमस्ते", "สวัสดี"),
    *("🙂", "👨\u200d👩\u200d👧", "🇬🇧", "❤\ufe0f", "\u00e9", "e\u0301", "a\u0323\u0308", "\u0301", "\U0001d400"),
)
NUM_RANDOM_TEXTS = 2000
CASE_SEPARATOR = "\n__ggml_vocab_test__\n"  # This ends each text in one of llama.cpp's .inp files.


def derive_tokenizer(metadata: dict[str, Any]) -> tuple[Tokenizer, float]:
    """Returns a GGUF file's tokenizer, and the seconds that it took to derive."""
    started = time.perf_counter()
    files = tokenizer_files(metadata)
    seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(files["tokenizer.json"], encoding="utf-8")
        return Tokenizer(Path(folder)), seconds


def varied_texts(tokenizer: Tokenizer) -> list[str]:
    rng = random.Random(0)
    added = sorted(token.content for token in tokenizer.backend.get_added_tokens_decoder().values())
    texts = [text for texts in standard_texts().values() for text in texts]
    texts += [*FRAGMENTS, *added, f"[PAD{tokenizer.vocab_size}]"]
    for _ in range(NUM_RANDOM_TEXTS):
        parts = rng.choices(FRAGMENTS, k=rng.randrange(1, 30)) + rng.choices(added, k=rng.randrange(3))
        rng.shuffle(parts)
        texts.append("".join(parts))
    return texts


def compare_with_original(model: str, format: str) -> list[object]:
    """Encodes each text as a plain prompt and as a user's message, and decodes every token of the vocabulary."""
    folder = model_folder(model)
    original = Tokenizer(folder)
    derived, seconds = derive_tokenizer(GgufFile.open(peer.converted(folder, format)).metadata)

    def encode(tokenizer: Tokenizer, text: str) -> tuple[list[int], list[int]]:
        return tokenizer.encode(text, add_special_tokens=True), tokenizer.encode(tokenizer.escape_special_tokens(text))

    def describe(tokenizer: Tokenizer, token: int) -> tuple[bytes, bool]:
        return tokenizer.token_bytes(token), tokenizer.is_special(token)

    texts = varied_texts(original)
    num_wrong = sum(encode(derived, text) != encode(original, text) for text in texts)
    tokens = range(max(original.vocab_size, derived.vocab_size))
    num_wrong += sum(describe(derived, token) != describe(original, token) for token in tokens)
    return [model, f"{derived.vocab_size:,}", f"{seconds:.2f} s", f"{len(texts):,}", num_wrong]


def compare_with_recorded_ids(path: Path) -> list[object]:
    """llama.cpp's tests have vocabularies, texts, and the ids that are expected for them."""
    # The ids for Qwen3.5 were recorded without NFC, which its tokenizer in transformers has.
    derived, seconds = derive_tokenizer(GgufFile.open(path).metadata | {"tokenizer.ggml.normalizer.nfc": False})
    texts = Path(f"{path}.inp").read_bytes().decode().split(CASE_SEPARATOR)[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    num_wrong = 0
    for text, line in zip(texts, lines, strict=True):
        ids = [int(word) for word in line.split()]
        decoded = derived.decode(ids).removeprefix(" ") if derived.adds_leading_space else derived.decode(ids)
        num_wrong += derived.encode(text) != ids or decoded != text
    return [path.name, f"{derived.vocab_size:,}", f"{seconds:.2f} s", len(texts), num_wrong]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="stand-ins, hub names or folders")
    parser.add_argument("--format", default="Q8_0", help="the GGUF file to read; all formats have the same tokenizer")
    arguments = parser.parse_args()

    rows = [compare_with_original(model, arguments.format) for model in arguments.models]
    for texts in sorted((peer.SOURCE / "models").glob("ggml-vocab-*.gguf.inp")):
        path = texts.with_suffix("")
        try:
            rows.append(compare_with_recorded_ids(path))
        except LoadError as error:
            print(f"{path.name} is refused: {error}")
    print_table(["Tokenizer", "Tokens", "Derived in", "Texts", "Differences"], rows)
    if any(row[-1] for row in rows):
        raise SystemExit("some tokenizers differ from their originals")


if __name__ == "__main__":
    main()
