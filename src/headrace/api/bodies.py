"""The fields that the dialects share."""

from typing import Annotated, Any

from pydantic import Field

from headrace.core.fields import RequestModel
from headrace.core.sampling import SamplingParams

MAX_SALT_LENGTH = 1024


class GenerationBody(RequestModel):
    """Any request for a reply."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    thinking_token_budget: int | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] = ""

    def params(self, **own: Any) -> SamplingParams:
        """From the fields of the same names, and then these."""
        shared = (SamplingParams.__dataclass_fields__.keys() & type(self).model_fields.keys()) - own.keys()
        return SamplingParams(**{name: getattr(self, name) for name in shared}, **own)
