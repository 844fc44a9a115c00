"""A request's sampling parameters, and their validation."""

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
MAX_LISTED_TOKENS = 300_000  # The limit on logit_bias and on stop_token_ids. It is more than any vocabulary has.

_INTEGER_FIELDS = ("max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs", "thinking_token_budget")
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


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How a request's tokens are sampled, and when its output ends.

    Passing None gives a field its default. For the temperature, the filters and the repetition penalty, that is the
    model's own value from generation_config.json, if it has one.

    The bias and the penalties are applied to the logits, which are then divided by the temperature. Then min-p, top-k
    and top-p filter them in that order, and each keeps all the tokens that are tied at its threshold. The reported
    log-probabilities are the model's own, from before all of that.
    """

    max_tokens: int | None = None  # None and -1 allow the rest of the context.
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy decoding.
    top_k: int | None = None  # 0 and -1 switch it off.
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # Applies to the tokens of the prompt and of the output.
    presence_penalty: float = 0.0  # Applies only to the tokens of the output.
    frequency_penalty: float = 0.0  # Applies only to the tokens of the output.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None  # None and -1 ask for a random seed.
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # How many top tokens to list at each position. None returns no log-probabilities.
    prompt_logprobs: int | None = None  # As `logprobs`, for the positions of the prompt.
    cache_salt: str = ""  # Only requests with the same salt share entries of the prefix cache.
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: int | None = None  # In a chat, the reasoning is ended after this many tokens.

    def __post_init__(self) -> None:
        self._normalize_scalars()
        self._check_ranges()
        self._copy_token_lists()
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens", "min_tokens")
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("logit_bias values must be between -100 and 100", "logit_bias")
        if not isinstance(self.structured_outputs, StructuredOutputs | None):
            raise RequestError("structured_outputs must be a StructuredOutputs", "structured_outputs")
        self._normalize_stop_strings()

    def for_choice(self, index: int) -> Self:
        """Returns the parameters of one of a request's `n` choices. With a seed, each choice gets its own."""
        if self.seed is None:
            return self
        # Only the seed's low 64 bits count. Wrapping it keeps a negative seed from reaching -1, which is random.
        return self.with_checked(seed=(self.seed + index) % 2**64)

    def with_checked(self, **values: Any) -> Self:
        """Returns a copy with values that are known to be valid. It shares the large fields, and validates nothing."""
        changed = copy.copy(self)
        vars(changed).update(values)
        return changed

    @property
    def stop_strings(self) -> list[str]:
        """`stop` as a list, without empty strings."""
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops if stop]

    def _set(self, name: str, value: Any) -> None:
        """Assigns a field during construction, although the dataclass is frozen."""
        object.__setattr__(self, name, value)

    def _normalize_scalars(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is None:
                self._set(spec.name, {} if spec.default is MISSING else spec.default)
            elif spec.name in _INTEGER_FIELDS:
                self._set(spec.name, _as_integer(value, spec.name))
        # llama.cpp's clients send -1 for a random seed, and for no limit on the output or the reasoning.
        for name in ("seed", "max_tokens", "thinking_token_budget"):
            if getattr(self, name) == -1:
                self._set(name, None)

    def _check_ranges(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise RequestError(f"{name} must be {bounds}, not {value}", name)

    def _copy_token_lists(self) -> None:
        """Copies `logit_bias` and `stop_token_ids`, so that the caller cannot change them while the request runs."""
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(self, name)) > MAX_LISTED_TOKENS:
                raise RequestError(f"{name} takes at most {MAX_LISTED_TOKENS:,} tokens", name)
        logit_bias = {_as_integer(token, "logit_bias"): float(bias) for token, bias in self.logit_bias.items()}
        self._set("logit_bias", logit_bias)
        stop_token_ids = tuple(_as_integer(token, "stop_token_ids") for token in self.stop_token_ids)
        self._set("stop_token_ids", stop_token_ids)

    def _normalize_stop_strings(self) -> None:
        stops = self.stop_strings
        if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            limit = f"at most {MAX_STOP_STRINGS} strings of at most {MAX_STOP_LENGTH} characters"
            raise RequestError(f"stop takes {limit}", "stop")
        if isinstance(self.stop, str):
            self._set("stop", replace_surrogates(self.stop))
        else:
            self._set("stop", tuple(replace_surrogates(stop) for stop in stops))


def _as_integer(value: Any, name: str) -> int:
    """Converts a Python, NumPy or torch integer to an int. Anything else is a RequestError about the field `name`."""
    try:
        return operator.index(value)
    except TypeError as error:
        raise RequestError(f"{name} takes whole numbers, not {value!r}", name) from error
