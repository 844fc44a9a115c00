"""The request fields that all of the APIs share."""

from typing import Annotated, Any

from pydantic import Field

from headrace.core.fields import RequestModel
from headrace.core.sampling import SamplingParams

MAX_SALT_LENGTH = 1024


class GenerationBody(RequestModel):
    """The base of every request body that asks the model to generate."""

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

    def build_sampling_params(self, **overrides: Any) -> SamplingParams:
        """Builds SamplingParams from `overrides`, and from each other field of this body that has the same name."""
        shared_names = SamplingParams.__dataclass_fields__.keys() & type(self).model_fields.keys()
        values = {name: getattr(self, name) for name in shared_names}
        return SamplingParams(**values | overrides)
