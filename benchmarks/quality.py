"""How far a choice of number formats takes a model from transformers in float32, on prose and on code."""

import argparse
import inspect
import math
import smtplib
import zipfile
from collections import defaultdict
from dataclasses import replace
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.models import SMOLLM2, model_folder
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.core.plan import MAX_STEP_TOKENS
from headrace.ops.batch import one_span
from headrace.service.loading import Loader
from headrace.text.tokenizer import Tokenizer

# Python's own reference manual and library, which every machine that runs this has.
TEXTS = {
    "prose": [topics[name] for name in ("specialnames", "types", "compound")],
    "code": [inspect.getsource(module) for module in (argparse, smtplib, zipfile)],
}


class Logits:
    """Whole rows of logits from Headrace's model, which the API never returns."""

    def __init__(self, folder: Path, options: Options) -> None:
        loader = Loader(folder, options)
        self._ops = loader.ops
        if options.kv_cache_dtype == "mixed":
            loader.choose_formats()
        self._model, self._layout = loader.build()

    def __call__(self, tokens: list[int]) -> Tensor:
        whole, rows = one_span(self._layout, (0,), self._ops.device, room=len(tokens)), []
        for start in range(0, len(tokens), MAX_STEP_TOKENS):
            span = replace(whole.spans[0], start=start, tokens=tuple(tokens[start : start + MAX_STEP_TOKENS]))
            rows.append(self._ops.linear(self._model(whole.tables.fill([span], whole.pool)), self._model.head))
        return torch.cat(rows)


@torch.no_grad()
def compare(
    folder: Path, variants: list[Options], length: int, texts: dict[str, list[str]] = TEXTS
) -> list[dict[str, dict[str, float]]]:
    """For each variant: over the first `length` tokens of each text, by kind and in all."""
    oracle, tokenizer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), Tokenizer(folder)
    measured = {Logits(folder, options): defaultdict(list) for options in variants}
    for kind, documents in texts.items():
        for document in documents:
            tokens = torch.tensor(tokenizer.encode(document)[: length + 1])
            exact = oracle(tokens[None, :-1]).logits[0].log_softmax(1)
            for ours, by_kind in measured.items():
                got = ours(tokens[:-1].tolist()).log_softmax(1)
                kl, loss = (exact.exp() * (exact - got)).sum(1), (exact - got).gather(1, tokens[1:, None])[:, 0]
                by_kind[kind].append(torch.stack([kl, loss, exact.argmax(1) == got.argmax(1)], 1))
    return [
        {kind: _summary(torch.cat(rows)) for kind, rows in (*by_kind.items(), ("all", [*chain(*by_kind.values())]))}
        for by_kind in measured.values()
    ]


def _summary(rows: Tensor) -> dict[str, float]:
    kl, loss, agreement = rows.mean(0).tolist()
    return {"tokens": len(rows), "kl": kl, "perplexity": math.exp(loss), "agreement": agreement}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM2)
    parser.add_argument("--length", type=int, default=2048, help="tokens of each of the six texts")
    parser.add_argument("--quantization", default="w8a8")
    parser.add_argument("--kv-cache-dtype", nargs="+", default=["auto"])
    arguments = parser.parse_args()
    variants = [
        Options(quantization=arguments.quantization, kv_cache_dtype=cache) for cache in arguments.kv_cache_dtype
    ]
    rows = [
        [
            options.kv_cache_dtype,
            kind,
            f"{s['tokens']:,}",
            f"{s['kl']:.4f}",
            f"{s['perplexity'] - 1:+.2%}",
            f"{s['agreement']:.1%}",
        ]
        for options, result in zip(
            variants, compare(model_folder(arguments.model), variants, arguments.length), strict=True
        )
        for kind, s in result.items()
    ]
    print_table(["Cache", "Text", "Tokens", "Mean KL", "Perplexity", "Same top token"], rows)


if __name__ == "__main__":
    main()
