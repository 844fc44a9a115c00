"""A model's own sampling defaults."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from headrace.core.errors import LoadError, RequestError, describe
from headrace.core.files import read_json
from headrace.core.sampling import SamplingParams


class GenerationDefaults(BaseModel):
    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    @staticmethod
    def read(folder: Path) -> "GenerationDefaults":
        path = folder / "generation_config.json"
        try:
            defaults = GenerationDefaults.model_validate(read_json(path, optional=True))
            defaults.fill(SamplingParams())
        except ValidationError as error:
            raise LoadError(f"{path}: {describe(error)}") from error
        except RequestError as error:
            raise LoadError(f"{path}: {error}") from error
        return defaults

    def fill(self, params: SamplingParams) -> SamplingParams:
        values = self.model_dump(exclude={"eos_token_id"}, exclude_none=True)
        return replace(params, **{name: value for name, value in values.items() if getattr(params, name) is None})
