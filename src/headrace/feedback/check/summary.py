"""The sentences with which a `check` opens: which stages passed, and whether its KL divergence is good."""

from headrace.core.options import Options
from headrace.feedback.report import Report, Row

# docs/performance.md measures a mean KL of about 0.003 for llama.cpp's Q8_0 and for w8a8, and of 0.04 to 0.12 for the
# 4-bit formats of both.
GOOD_KL = 0.01
USUAL_4_BIT_KL = 0.12
MAX_TRAINED_PERPLEXITY = 200  # Even a model of 135M parameters is far below this on the standard texts.
MEASURING_STAGES = ("quality", "layers")  # These give figures, and can raise no alarm.


def summarize(report: Report, options: Options, is_gguf: bool) -> list[str]:
    if report.alarms:
        return []  # The first finding is then what matters, and a wrong model's KL is beside the point.
    lines = []
    passed = [str(row["stage"]) for row in report.tables.get("stages", ()) if row["stage"] not in MEASURING_STAGES]
    if passed:
        lines.append(f"Every comparison passed: {', '.join(passed)}.")
    if report.skipped:
        lines.append(f"Not run, for the reasons at the end: {', '.join(report.skipped)}.")
    if "quality" in report.tables:
        lines.append(describe_quality(report.tables["quality"][-1], options, is_gguf))
    return lines


def describe_quality(overall: Row, options: Options, is_gguf: bool) -> str:
    kl = float(overall["kl"] or 0)
    perplexity = float(overall["perplexity"] or 0)
    figures = (
        f"the mean KL divergence from float32 is {kl:.2g}, and the top token is the same "
        f"{overall['same_top_token_share']:.0%} of the time"
    )
    if perplexity > MAX_TRAINED_PERPLEXITY:
        return (
            f"Quality cannot be judged: {figures}, but a perplexity of {perplexity:,.0f} means that the model does not "
            "predict this text. That is normal for a toy or random weights, and otherwise a sign of a damaged model."
        )
    if kl <= GOOD_KL:
        text = f"Quality is good: {figures}. Up to {GOOD_KL} is good, and llama.cpp's Q8_0 gives about 0.003."
    elif kl <= USUAL_4_BIT_KL and options.quantization == "w4a8":
        text = f"Quality is as usual for 4 bits: {figures}. llama.cpp's Q4_K_M and Q4_0 give about 0.08 to 0.12."
    else:
        grade = "worse than usual" if kl <= USUAL_4_BIT_KL else "poor"
        text = f"Quality is {grade}: {figures}. Up to {GOOD_KL} is good, and 4-bit weights give up to {USUAL_4_BIT_KL}."
        text += _suggest_precision(options, is_gguf)
    if is_gguf:
        text += " This is only what Headrace adds to the GGUF file's own loss."
    return text


def _suggest_precision(options: Options, is_gguf: bool) -> str:
    if options.quantization == "w4a8":
        return " --quantization w8a8 is more accurate."
    if options.kv_cache_dtype in ("int8", "fp8", "mixed"):
        return " --kv-cache-dtype auto is more accurate."
    if options.quantization != "none":
        rounded = "activations" if is_gguf else "weights and activations"
        return f" --quantization none leaves the {rounded} unrounded, and takes more memory."
    return ""
