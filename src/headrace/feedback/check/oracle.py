"""The `oracle` stage: compares the model in float32 with transformers, module by module.

This finds mistakes in the model's definition, which every back end would share.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.core.files import read_json
from headrace.core.plan import DEFAULT_STEP_TOKENS
from headrace.core.sizes import format_size
from headrace.core.state import Format
from headrace.core.system import available_memory
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.precision import FLOAT32_MODULE_TOLERANCE, ROUNDOFF, row_errors
from headrace.feedback.check.top_k import TOP_K_OPS, tie_margins
from headrace.feedback.report import Finding, Place, Report
from headrace.models.granitemoe import GraniteMoeConfig
from headrace.models.qwen4_exp.tensors import MIXER
from headrace.ops.batch import single_span_batch
from headrace.service.loading import Loader

# Two top-k scores this close count as a tie. A score is a sum of thousands of float32 products, and the two programs
# have rounded its inputs differently.
NEAR_TIE = 256 * ROUNDOFF[Format.FLOAT32]
NUM_LOGIT_ROWS = 8  # Logits are compared for this many of the last tokens.
TRANSFORMERS_BYTES_PER_PARAMETER = 6  # It holds each weight in float32, and a 16-bit copy too while it loads.
GGUF_BYTES_PER_PARAMETER = 8  # It is given the weights in float32, and copies those that it fuses.
# transformers builds a vision tower even for a GGUF model without an mmproj. This one takes no time or memory.
UNUSED_VISION_CONFIG = dict(depth=0, hidden_size=64, out_hidden_size=64, num_heads=1, projection_intermediate_size=64)
# The names of these modules end so. A gated residual's `hc_norm` is left out, because Headrace folds a factor into it.
COMPARED_MODULES = ("norm", "self_attn", "linear_attn", "mlp", "moe", "hyper_connection", MIXER, "ple_embedding")
MTP_INPUT = "the MTP layer's input"
GGUF_LIMITS = (
    "transformers was given the configuration and the weights as Headrace reads them from the GGUF file, so a "
    "mistake in reading either does not show."
)


@dataclass(frozen=True)
class _Divergence:
    """A module whose output differs from transformers' by more than the tolerance."""

    call_index: int  # The position of the module's last op call within the forward pass.
    module: str
    place: Place
    position: int  # The token with the largest error.
    error: float


def check_oracle(checked: CheckedModel, report: Report) -> str:
    float32_model = checked.float32_model
    expected = _run_transformers(float32_model)
    comparison = _ModuleComparison(float32_model, expected)
    hidden = comparison.run()
    head_call = OpCall("linear", {"x": hidden[-NUM_LOGIT_ROWS:], "matrix": float32_model.model.lm_head}, "head")
    comparison.compare(
        head_call,
        "lm_head",
        actual=head_call.run(float32_model.ops),
        expected=expected["lm_head"][-head_call.rows :],
        start=len(float32_model.tokens) - head_call.rows,
    )

    divergences = comparison.divergences
    if divergences:
        first = min(divergences, key=lambda divergence: divergence.call_index)
        num_places = len({divergence.call_index for divergence in divergences})
        limits = "Only norms and sublayers are compared, each from the right inputs, "
        limits += "so the fault lies in this op or in one since the last of those."
        if checked.is_gguf:
            limits += f" {GGUF_LIMITS}"
        report.findings.append(
            Finding(
                severity="alarm",
                kind="model",
                title=f"The model departs from transformers at {first.place.op}",
                place=first.place,
                evidence=f"In float32, what should equal {first.module} is off by {first.error:.1e} of its size at "
                f"position {first.position}, where {FLOAT32_MODULE_TOLERANCE:.1e} is allowed and no choice is near a "
                f"tie. It is the first of {num_places} such places.",
                limits=limits,
                next=checked.target.command("check", "--only", "oracle"),
            )
        )
    elif checked.is_gguf:
        report.findings.append(
            Finding(
                severity="note",
                kind="model",
                title="The model agrees with transformers on the file's dequantised weights",
                evidence=f"In float32, no module is off by more than {comparison.max_passing_error:.1e} of its size.",
                limits=f"{GGUF_LIMITS} It would show as a high perplexity, on a trained model.",
                next=checked.target.command("check", "--only", "quality"),
            )
        )
    num_modules = len(comparison.module_after_call) + 1  # The LM head is compared too.
    exceptions = " but for those that are wrong" if divergences else ""
    return (
        f"{num_modules} modules within {comparison.max_passing_error:.0e} of transformers{exceptions}, "
        f"{comparison.num_near_ties} near-ties flipped"
    )


class _ModuleComparison:
    """Runs the model, compares each module's output with transformers', and then overwrites it with transformers'.

    Every module therefore starts from the right inputs, and no difference spreads to later modules.
    """

    def __init__(self, checked: CheckedModel, expected: dict[str, Tensor]) -> None:
        """`expected` has transformers' output of each module for all of the text: [tokens, width]."""
        self._checked = checked
        self._expected = expected
        last_call_of_module = {
            module: index
            for index, listed in enumerate(checked.calls)
            for module in expected
            if listed.returns_value and f"{listed.call.layer}.".startswith(f"{module}.")
        }
        # Maps the index of an op call within the forward pass to the module whose output that call returns.
        self.module_after_call = {index: module for module, index in last_call_of_module.items()}
        self.divergences: list[_Divergence] = []
        self.max_passing_error = 0.0
        self.num_near_ties = 0
        self._call_index = 0
        self._chunk_start = 0
        # For each top-k op, a mask of the rows whose latest choice was a near-tie and could have gone either way.
        self._tied_rows: dict[str, Tensor] = {}
        # That mask, once the choice has been used. The next module's output is not compared in those rows.
        self._excused_rows: Tensor | None = None

    def run(self) -> Tensor:
        """Prefills the text in chunks, comparing as it goes. Returns the last chunk's hidden states."""
        checked = self._checked
        batch = single_span_batch(checked.layout, (0,), checked.ops.device, room=len(checked.tokens))
        with intercept(checked.ops, self._handle_call):
            for start in range(0, len(checked.tokens), DEFAULT_STEP_TOKENS):
                self._chunk_start = start
                self._call_index = 0
                tokens = tuple(checked.tokens[start : start + DEFAULT_STEP_TOKENS])
                span = replace(batch.spans[0], start=start, tokens=tokens)
                hidden = checked.model(batch.tables.fill([span], batch.pool))
        return hidden

    def compare(self, call: OpCall, module: str, actual: Tensor, expected: Tensor, start: int) -> None:
        """Compares one module's output for the tokens from position `start` on."""
        errors = row_errors(actual, expected)
        if self._excused_rows is not None:
            self.num_near_ties += int((errors[self._excused_rows] > FLOAT32_MODULE_TOLERANCE).sum())
            errors = errors.masked_fill(self._excused_rows, 0)
            self._excused_rows = None
        if errors.max() > FLOAT32_MODULE_TOLERANCE:
            row = int(errors.argmax())
            self.divergences.append(_Divergence(self._call_index, module, call.place, start + row, float(errors[row])))
        else:
            self.max_passing_error = max(self.max_passing_error, float(errors.max()))

    def _handle_call(self, call: OpCall, run: Callable[..., Any]) -> Any:
        start = self._chunk_start
        rows = slice(start, start + call.rows)
        if call.op in TOP_K_OPS:
            self._tied_rows[call.op] = tie_margins(call) <= NEAR_TIE
        if call.op == "experts":
            self._excused_rows = self._tied_rows["route"]
        elif call.arguments.get("selection"):
            self._excused_rows = self._tied_rows["select_pools"]
        if call.op == "previous_rows":
            # The MTP layer is not compared, but its input is.
            last_module = self.module_after_call[max(self.module_after_call)]
            self.compare(call, last_module, call.arguments["x"], self._expected[MTP_INPUT][rows], start)

        result = run(*call.arguments.values())
        module = self.module_after_call.get(self._call_index)
        if module:
            actual = result[0] if isinstance(result, tuple) else result
            expected = self._expected[module][rows]
            self.compare(call, module, actual, expected, start)
            actual.copy_(expected)
        self._call_index += 1
        return result


@torch.no_grad()
def _run_transformers(checked: CheckedModel) -> dict[str, Tensor]:
    """Returns transformers' output of each norm and sublayer, [tokens, width], and as "lm_head" the last few logits."""
    architecture = checked.loader.architecture
    num_parameters = sum(math.prod(spec.shape) for spec in architecture.schema.tensors.values())
    needed_bytes = num_parameters * (GGUF_BYTES_PER_PARAMETER if checked.is_gguf else TRANSFORMERS_BYTES_PER_PARAMETER)
    if needed_bytes > available_memory():
        raise SkippedError(f"transformers needs about {format_size(needed_bytes)} for this model in float32")
    import transformers  # The import takes seconds, which a check of a single op should not wait for.

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outputs: dict[str, Tensor] = {}

    def save_output(name: str, module: Any, inputs: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        outputs[name] = hidden.reshape(len(checked.tokens), -1).clone()
        # The MTP layer reads the last module's output, or the streams that go into the final mixer.
        outputs[MTP_INPUT] = inputs[0][0] if name.endswith(MIXER) else outputs[name]

    try:
        with warnings.catch_warnings(action="ignore"):
            model = _load_gguf(checked.loader) if checked.is_gguf else _load_checkpoint(checked.loader)
            for name, module in model.named_modules():
                if name.endswith(COMPARED_MODULES) and not name.endswith("hc_norm") and ".indexer" not in name:
                    module.register_forward_hook(partial(save_output, name))
            output = model(torch.tensor([checked.tokens]), logits_to_keep=NUM_LOGIT_ROWS, use_cache=False)
    except Exception as error:  # For example, it reads some checkpoint formats only on a GPU.
        first_line = str(error).partition("\n")[0]
        raise SkippedError(f"transformers cannot run it: {first_line}") from error
    if isinstance(architecture.config, GraniteMoeConfig):
        outputs["model.norm"] /= architecture.config.logits_scaling  # Headrace folds this into the final norm.
    return outputs | {"lm_head": output.logits[0]}


def _load_checkpoint(loader: Loader) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_vision_tower = getattr(loader.architecture.config, "vision", None)
    auto_class = AutoModelForImageTextToText if has_vision_tower else AutoModelForCausalLM
    loader.folder.shards()  # This downloads the checkpoint if only its packed copy has been used so far.
    return auto_class.from_pretrained(loader.folder.path, dtype=torch.float32)


def _load_gguf(loader: Loader) -> Any:
    """Gives transformers the dequantised tensors under their original names. Its own reader lacks most families."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

    fields = read_json(loader.folder.path / "config.json")
    text_fields = fields.get("text_config", fields)
    # For the fields that Headrace does not need, transformers would assume the values of one released model.
    text_fields.setdefault("num_key_value_heads", text_fields["num_attention_heads"])
    text_fields["pad_token_id"] = None
    model_classes = MODEL_FOR_CAUSAL_LM_MAPPING
    if "text_config" in fields or "vision_config" in fields:
        model_classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        fields.setdefault("vision_config", UNUSED_VISION_CONFIG)
    config = AutoConfig.for_model(**fields)
    tensors = {
        name: loader.checkpoint.read(name, range(spec.shape[0])).reshape(spec.shape)
        for name, spec in loader.architecture.schema.tensors.items()
        if name in loader.checkpoint
    }
    tensors = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    return model_classes[type(config)].from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)
