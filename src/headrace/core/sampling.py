"""How a request wants its tokens chosen."""

import copy
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self

from headrace.core.errors import RequestError
from headrace.core.structured_outputs import StructuredOutputs
from headrace.core.text import replace_surrogates

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 300_000  # In logit_bias, and in stop_token_ids. It is more than any vocabulary has.


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None is a field's default: for the sampling filters, the model's own from generation_config.json, if any.

    Logits are edited (bias and penalties) and divided by the temperature; then min-p, top-k and top-p cut in that
    order, each keeping all the tokens tied at its edge. Log-probabilities are the model's, from before all that.
    """

    max_tokens: int | None = None  # None and -1 are all the room that is left
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 and -1 are off
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # on tokens of the prompt and the reply
    presence_penalty: float = 0.0  # this and the next: on tokens of the reply
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None and -1 are random
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to list beside each token; None is no log-probabilities
    prompt_logprobs: int | None = None
    cache_salt: str = ""  # only requests with the same one share cached state
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: int | None = None  # after this many tokens, a chat's thought is closed

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if value is None:
                object.__setattr__(self, each.name, {} if each.default is MISSING else each.default)
            elif each.name in _WHOLE_NUMBERS:
                object.__setattr__(self, each.name, whole_number(value, each.name))
        # llama.cpp's clients send -1 for a random seed, and for no limit on the reply or the thought.
        for name in ("seed", "max_tokens", "thinking_token_budget"):
            if getattr(self, name) == -1:
                object.__setattr__(self, name, None)
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RequestError(f"{name} must be {bounds}, not {value}", name)
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(self, name)) > MAX_LISTED_TOKENS:
                raise RequestError(f"{name} takes at most {MAX_LISTED_TOKENS:,} tokens", name)
        # Copies, so that the caller cannot change them under a running request.
        bias = {whole_number(token, "logit_bias"): float(bias) for token, bias in self.logit_bias.items()}
        object.__setattr__(self, "logit_bias", bias)
        object.__setattr__(
            self, "stop_token_ids", tuple(whole_number(t, "stop_token_ids") for t in self.stop_token_ids)
        )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens", "min_tokens")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be between -100 and 100", "logit_bias")
        if not isinstance(self.structured_outputs, StructuredOutputs | None):
            raise RequestError("structured_outputs must be a StructuredOutputs", "structured_outputs")
        stops = [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            limit = f"at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
            raise RequestError(f"stop takes {limit}", "stop")
        stops = [replace_surrogates(stop) for stop in stops]
        object.__setattr__(self, "stop", "".join(stops) if isinstance(self.stop, str) else tuple(stops))

    def for_choice(self, index: int) -> Self:
        """The parameters of one of a request's `n` choices. With a seed, each has its own stream of random numbers."""
        if self.seed is None:
            return self
        # Only the seed's low 64 bits count. Wrapping it keeps a negative seed from reaching -1, which is random.
        return self.with_checked(seed=(self.seed + index) % 2**64)

    def with_checked(self, **values: Any) -> Self:
        """A copy with values that are known to be valid. It shares the large fields, and does not check them again."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


def whole_number(value: Any, name: str) -> int:
    """Takes NumPy's and torch's integers too."""
    try:
        return operator.index(value)
    except TypeError as error:
        raise RequestError(f"{name} takes whole numbers, not {value!r}", name) from error


_WHOLE_NUMBERS = ("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs", "thinking_token_budget")
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (0, math.inf),
    "min_tokens": (0, math.inf),
    "thinking_token_budget": (0, math.inf),
    "temperature": (0, 100),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
