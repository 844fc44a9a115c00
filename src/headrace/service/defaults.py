"""A model's own sampling defaults."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from headrace.core.errors import LoadError, RequestError
from headrace.core.files import read_json, validate_file_contents
from headrace.core.sampling import SamplingParams
from headrace.models.base import ModelConfig
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer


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
        defaults = validate_file_contents(GenerationDefaults, read_json(path, optional=True), path)
        try:
            SamplingParams(**defaults._sampling())
        except RequestError as error:
            raise LoadError(f"{path}: {error}") from error
        return defaults

    def eos_token_ids(self, config: ModelConfig, template: ChatTemplate, tokenizer: Tokenizer) -> set[int]:
        """Those that any of the model's files names. Some releases have the end of a turn in only one."""
        endings = (
            config.eos_token_id,
            self.eos_token_id,
            tokenizer.token_id(template.special_tokens.get("eos_token", "")),
        )
        listed = [token for ids in endings if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
        return {token for token in listed if 0 <= token < config.vocab_size}

    def fill(self, params: SamplingParams) -> SamplingParams:
        missing = {name: value for name, value in self._sampling().items() if getattr(params, name) is None}
        return params.with_checked(**missing)

    def _sampling(self) -> dict[str, Any]:
        return self.model_dump(exclude={"eos_token_id"}, exclude_none=True)
