"""The model in float32 against transformers, module by module. This finds what every back end gets wrong alike."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from headrace.core.plan import MAX_NUM_BATCHED_TOKENS
from headrace.core.sizes import format_size
from headrace.core.state import Format
from headrace.core.system import available_memory
from headrace.feedback.calls import OpCall, intercept
from headrace.feedback.check.checked_model import CheckedModel, SkippedError
from headrace.feedback.check.choices import CHOOSING_OPS, margins
from headrace.feedback.check.precision import HALF_THE_DIGITS, ROUNDOFF, row_errors
from headrace.feedback.report import Finding, Place, Report
from headrace.ops.batch import single_span_batch

# Scores are sums of some thousand float32 products, taken from inputs that two programs rounded differently.
NEAR_TIE = 256 * ROUNDOFF[Format.FLOAT32]
LOGIT_ROWS = 8


@dataclass(frozen=True)
class _Divergence:
    index: int  # of the call in the pass
    module: str
    place: Place
    position: int
    error: float


def check_oracle(subject: CheckedModel, report: Report) -> str:
    twin = subject.twin
    theirs = _run_transformers(twin)
    comparison = _Comparison(twin, theirs)
    with intercept(twin.ops, comparison.around):
        hidden = comparison.run()
    head = OpCall("linear", {"x": hidden[-LOGIT_ROWS:], "matrix": twin.model.lm_head}, "head")
    comparison.compare(
        head, "lm_head", head.run(twin.ops), len(twin.tokens) - head.rows, theirs["lm_head"][-head.rows :]
    )

    if wrong := comparison.divergences:
        first = min(wrong, key=lambda divergence: divergence.index)
        report.findings.append(
            Finding(
                severity="alarm",
                kind="model",
                title=f"The model departs from transformers at {first.place.op}",
                place=first.place,
                evidence=f"In float32, what should equal {first.module} is off by {first.error:.1e} of its size at "
                f"position {first.position}, where {HALF_THE_DIGITS:.1e} is allowed and no choice is near a tie. "
                f"It is the first of {len({each.index for each in wrong})} such places.",
                limits="Only norms and sublayers are compared, each from the right inputs, "
                "so the fault lies in this op or in one since the last of those.",
                next=subject.target.command("check", "--only", "oracle"),
            )
        )
    return (
        f"{len(comparison.taps) + 1} modules within {comparison.worst:.0e} of transformers"
        f"{'' if not wrong else ' but for those that are wrong'}, {comparison.near_ties} near-ties flipped"
    )


class _Comparison:
    """Each module's output is compared and then replaced by the oracle's, so no difference spreads."""

    def __init__(self, twin: CheckedModel, theirs: dict[str, Tensor]) -> None:
        self._twin, self._theirs = twin, theirs
        last_call = {
            module: index
            for index, each in enumerate(twin.calls)
            for module in theirs
            if each.returns and f"{each.call.layer}.".startswith(f"{module}.")
        }
        self.taps = {index: module for module, index in last_call.items()}
        self.divergences: list[_Divergence] = []
        self.worst, self.near_ties = 0.0, 0
        self._index = self._start = 0
        self._ties: dict[str, Tensor] = {}  # the rows of the latest choice of each kind that could go either way
        self._swayed: Tensor | None = None  # those of a choice that was acted on since the last tap

    def run(self) -> Tensor:
        tokens = self._twin.tokens
        whole = single_span_batch(self._twin.layout, (0,), self._twin.ops.device, room=len(tokens))
        for self._start in range(0, len(tokens), MAX_NUM_BATCHED_TOKENS):
            own = tuple(tokens[self._start : self._start + MAX_NUM_BATCHED_TOKENS])
            self._index, span = 0, replace(whole.spans[0], start=self._start, tokens=own)
            hidden = self._twin.model(whole.tables.fill([span], whole.pool))
        return hidden

    def around(self, call: OpCall, run: Callable[..., Any]) -> Any:
        rows = slice(self._start, self._start + call.rows)
        if call.op in CHOOSING_OPS:
            self._ties[call.op] = margins(call) <= NEAR_TIE
        if call.op == "experts" or call.arguments.get("selection"):
            self._swayed = self._ties["route" if call.op == "experts" else "select_pools"]
        if call.op == "previous_rows":  # transformers has no draft layer, but its input is the trunk's last module
            trunk = self.taps[max(self.taps)]
            self.compare(call, trunk, call.arguments["x"], self._start, self._theirs[trunk][rows])
        result = run(*call.arguments.values())
        if module := self.taps.get(self._index):
            ours, wanted = result[0] if isinstance(result, tuple) else result, self._theirs[module][rows]
            self.compare(call, module, ours, self._start, wanted)
            ours.copy_(wanted)
        self._index += 1
        return result

    def compare(self, call: OpCall, module: str, ours: Tensor, start: int, wanted: Tensor) -> None:
        errors = row_errors(ours, wanted)
        if self._swayed is not None:
            self.near_ties += int((errors[self._swayed] > HALF_THE_DIGITS).sum())
            errors, self._swayed = errors.masked_fill(self._swayed, 0), None
        if errors.max() > HALF_THE_DIGITS:
            row = int(errors.argmax())
            self.divergences.append(_Divergence(self._index, module, call.place, start + row, float(errors[row])))
        else:
            self.worst = max(self.worst, float(errors.max()))


@torch.no_grad()
def _run_transformers(twin: CheckedModel) -> dict[str, Tensor]:
    """The output of each norm and sublayer, [tokens, width], and the last few logits."""
    architecture = twin.loader.architecture
    needed = 6 * sum(math.prod(spec.shape) for spec in architecture.schema.tensors.values())
    if needed > available_memory():
        raise SkippedError(f"transformers needs about {format_size(needed)} for this model in float32")
    import transformers  # it takes seconds, which a check of one op should not wait for

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outputs: dict[str, Tensor] = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        rows = output[0] if isinstance(output, tuple) else output
        outputs[name] = rows.reshape(len(twin.tokens), -1).clone()

    folder, has_tower = twin.loader.folder.path, getattr(architecture.config, "vision", None)
    kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    try:
        twin.loader.folder.shards()
        with warnings.catch_warnings(action="ignore"):
            model = kind.from_pretrained(folder, dtype=torch.float32)
            for name, module in model.named_modules():
                if name.endswith(("norm", "self_attn", "linear_attn", "mlp")) and ".indexer" not in name:
                    module.register_forward_hook(partial(keep, name))
            logits = model(torch.tensor([twin.tokens]), logits_to_keep=LOGIT_ROWS, use_cache=False).logits[0]
    except Exception as error:  # such as a checkpoint format that it reads only on a GPU
        raise SkippedError(f"transformers cannot run it: {str(error).partition(chr(10))[0]}") from error
    return outputs | {"lm_head": logits}
