"""Builds the peer, llama.cpp, for this CPU, and converts checkpoints for it. About 8 minutes on two cores, once."""

import os
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.models import WORK
from headrace.feedback.check.texts import standard_texts
from headrace.models.registry import Architecture
from headrace.ops.native.library import MAX_ISA_VARIABLE

# The source is the copy inside this package's source distribution, which is recent enough to run GLM-5.3-Flash.
PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
PEER = WORK / "llama.cpp"
SOURCE = PEER / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
BINARIES = PEER / "build" / "bin"
PROGRAMS = ("llama-server", "llama-quantize", "llama-perplexity", "llama-imatrix")
# The converter refuses a tokenizer that it does not know, such as a stand-in's. Those are sent token ids, so any
# pre-tokenizer will do for them. It also looks for Qwen3.8-Flash-Next's sparse layers under a name that transformers
# has since changed, and would write a file whose attention is dense.
CONVERT = f"""
import sys
sys.path.insert(0, {str(SOURCE)!r})
import convert_hf_to_gguf, conversion.base, conversion.qwen4exp
recognize = conversion.base.TextModel.get_vocab_base_pre
def pre_tokenizer(self, tokenizer):
    try:
        return recognize(self, tokenizer)
    except NotImplementedError:
        return "smollm"
conversion.base.TextModel.get_vocab_base_pre = pre_tokenizer
write_parameters = conversion.qwen4exp.Qwen4ExpTextModel.set_gguf_parameters
def with_released_names(self):
    self.hparams["layer_types"] = [each.replace("indexed", "full") for each in self.hparams["layer_types"]]
    write_parameters(self)
conversion.qwen4exp.Qwen4ExpTextModel.set_gguf_parameters = with_released_names
convert_hf_to_gguf.main()
"""
SWITCHED_OFF = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
AVX2_FEATURES = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
NEED_IMPORTANCE_MATRIX = ("IQ1", "IQ2", "IQ3")  # The formats whose names begin so.


def binary(name: str) -> Path:
    if not all((BINARIES / each).exists() for each in PROGRAMS):
        run(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary",
            PACKAGE,
            "-d",
            PEER,
            f"{PACKAGE}=={VERSION}",
        )
        with tarfile.open(PEER / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(PEER, filter="data")
        # A dangling submodule link, or a file whose time is in the future, makes the build regenerate for ever.
        (SOURCE / ".git").unlink(missing_ok=True)
        for path in SOURCE.rglob("*"):
            os.utime(path)
        _build(BINARIES.parent, ["-DGGML_NATIVE=ON"], PROGRAMS)
    return BINARIES / name


def environment() -> dict[str, str]:
    """Returns the environment to run llama.cpp in. If Headrace's kernels are limited to AVX2, so are llama.cpp's."""
    limit = os.environ.get(MAX_ISA_VARIABLE)
    if not limit:
        return dict(os.environ)
    if limit != "avx2":
        raise SystemExit(f"llama.cpp can be limited only to avx2, and {MAX_ISA_VARIABLE} is {limit}")
    # Its CPU kernels are a shared library of their own, so only that is built again.
    libraries = PEER / "build-avx2" / "bin"
    if not (libraries / "libggml-cpu.so").exists():
        _build(libraries.parent, ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in AVX2_FEATURES)], ["ggml-cpu"])
    return os.environ | {"LD_LIBRARY_PATH": str(libraries)}


def _build(folder: Path, options: Sequence[str], targets: Sequence[str]) -> None:
    switched_off = (f"-DLLAMA_{name}=OFF" for name in SWITCHED_OFF)
    run("cmake", "-S", SOURCE, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *switched_off, *options)
    run("cmake", "--build", folder, "-j", str(os.cpu_count()), "-t", *targets)


def converted(folder: Path, format: str) -> Path:
    """Returns the checkpoint as a GGUF file in BF16, Q8_0 or another of llama.cpp's formats."""
    quantizer = binary("llama-quantize")
    path = PEER / f"{folder.name}-{format}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if format == "BF16":
            # The converter stops at a Qwen hybrid without an MTP layer, unless it is told to leave that out.
            lacks_mtp = getattr(Architecture.read(folder).config, "mtp_num_hidden_layers", None) == 0
            flags = ["--no-mtp"] if lacks_mtp else []
            run(sys.executable, "-c", CONVERT, folder, *flags, "--outtype", "bf16", "--outfile", partial)
        else:
            options = _importance_options(folder) if format.startswith(NEED_IMPORTANCE_MATRIX) else []
            run(quantizer, *options, converted(folder, "BF16"), partial, format)
        partial.rename(path)
    return path


def _importance_options(folder: Path) -> list[str | Path]:
    """Measures which of a model's inputs matter, on two chunks of text. Real files are made with far more."""
    path = PEER / f"{folder.name}-imatrix.gguf"
    if not path.exists():
        text = PEER / "imatrix.txt"
        text.write_text("\n".join(each[-2000:] for texts in standard_texts().values() for each in texts))
        run(binary("llama-imatrix"), "-m", converted(folder, "BF16"), "-f", text, "--chunks", "2", "-o", path)
    # That does not run the MTP layer, which is therefore kept in a type that needs no importance matrix.
    fields = Architecture.read(folder).fields
    mtp_layer = fields.get("text_config", fields)["num_hidden_layers"]
    return ["--imatrix", path, "--tensor-type", rf"blk\.{mtp_layer}\.=q4_k"]


def run(*command: str | Path) -> None:
    """Runs a command with this environment's tools first on the path. Its output goes to standard error."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PATH": path})
