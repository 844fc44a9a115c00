"""Compares Headrace with llama.cpp on the same GGUF files, by their KL divergence from the file's weights in float32.

Both have the same weights, so this measures only what each adds by rounding activations and caches. The reference is
llama.cpp itself on a float32 copy of the file, which takes 4 bytes of disk for each weight while it runs.
"""

import argparse
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor

from benchmarks import peer
from benchmarks.models import SMOLLM2, model_folder
from benchmarks.perplexity import SCORED, as_dumped, llama_cpp_logprobs
from benchmarks.report import print_table
from headrace.core.options import Options
from headrace.feedback.check.checked_model import CheckedModel
from headrace.feedback.check.quality import hidden_states_of, logprobs_of
from headrace.feedback.target import Target
from headrace.weights.gguf.container import GgufFile

FORMATS = ("Q8_0", "Q4_K_M", "IQ4_XS", "IQ3_XXS", "IQ2_S")
FLOAT32 = Options(quantization="none", dtype="float32", kv_cache_dtype="float32")
SIXTEEN_BITS = (gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.BF16)
LLAMA_CPP_FLOAT32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def widen_16_bit_tensors(model: Path, out: Path) -> None:
    """Copies a GGUF file with its 16-bit tensors in float32. llama-quantize leaves some of GLM's as they are."""
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":  # The writer adds these itself.
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        if tensor.tensor_type in SIXTEEN_BITS:
            writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def reference_logprobs(model: Path, max_chunks: int) -> tuple[list[list[int]], Tensor]:
    with tempfile.TemporaryDirectory(dir=peer.PEER) as folder:  # The system's temporary folder may be in memory.
        source = model
        if any(tensor.type in SIXTEEN_BITS for tensor in GgufFile.open(model).tensors.values()):
            source = Path(folder, "widened.gguf")
            widen_16_bit_tensors(model, source)
        copy = Path(folder, "F32.gguf")
        peer.run(peer.binary("llama-quantize"), "--allow-requantize", source, copy, "F32")
        rounded = [name for name, tensor in GgufFile.open(copy).tensors.items() if tensor.type.name != "F32"]
        if rounded:
            raise SystemExit(f"llama-quantize did not convert {rounded[0]} of {model} to float32")
        return llama_cpp_logprobs(copy, max_chunks, LLAMA_CPP_FLOAT32)


def headrace_logprobs(model: Path, chunks: list[list[int]], options: Options) -> Tensor:
    checked = CheckedModel(Target(str(model), options), {})
    # llama-perplexity replaces each chunk's first token with BOS if the model has one, but dumps the tokens unchanged.
    bos = checked.tokenizer.encode("", add_special_tokens=True)
    hidden = hidden_states_of(checked, [bos + chunk[len(bos) :] for chunk in chunks], 1)
    return as_dumped(torch.cat([logprobs_of(checked, each[SCORED]) for each in hidden]))


def divergences(exact: Tensor, logprobs: Tensor) -> Tensor:
    """Returns the KL divergence at each position. Clipping adds probability, so each row is normalised again."""
    values = []
    for expected, actual in zip(exact, logprobs, strict=True):
        expected = expected.double().log_softmax(0)
        actual = actual.double().log_softmax(0)
        values.append(expected.exp() @ (expected - actual))
    return torch.stack(values)


def compare(model: Path, max_chunks: int, checks_reference: bool) -> list[object]:
    chunks, exact = reference_logprobs(model, max_chunks)
    _, llama_cpp = llama_cpp_logprobs(model, max_chunks)
    theirs = divergences(exact, llama_cpp)
    ours = divergences(exact, headrace_logprobs(model, chunks, Options()))
    differences = ours - theirs
    standard_error = differences.std() / len(differences) ** 0.5
    row: list[object] = [len(exact), f"{ours.mean():.2e}", f"{theirs.mean():.2e}"]
    row += [f"{differences.mean():+.1e} ± {standard_error:.1e}", f"{ours.median():.2e}", f"{theirs.median():.2e}"]
    if checks_reference:
        row.append(f"{divergences(exact, headrace_logprobs(model, chunks, FLOAT32)).mean():.2e}")
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[SMOLLM2], help="stand-ins, hub names or folders")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="llama.cpp's formats")
    parser.add_argument("--chunks", type=int, default=2, help="the chunks of 512 tokens, of which 255 are scored")
    parser.add_argument("--float32", action="store_true", help="also run Headrace in float32, to check the reference")
    arguments = parser.parse_args()

    header = ["Model", "Format", "Tokens", "Mean KL, Headrace", "llama.cpp", "Difference ± standard error"]
    header += ["Median KL, Headrace", "llama.cpp"]
    if arguments.float32:
        header.append("Mean KL, Headrace in float32")
    rows = (
        [model, format, *compare(peer.converted(model_folder(model), format), arguments.chunks, arguments.float32)]
        for model in arguments.models
        for format in arguments.formats
    )
    print_table(header, rows)


if __name__ == "__main__":
    main()
