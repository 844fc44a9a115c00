"""A model's sampling defaults and EOS tokens, from its generation_config.json and `--override-generation-config`."""

import json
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
    """The fields of generation_config.json that Headrace uses."""

    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None  # A limit on every request's output. Only the operator sets it.

    @staticmethod
    def read(folder: Path, overrides: str | None = None) -> "GenerationDefaults":
        """`overrides` is a JSON object that `Options` has validated. Its fields replace those of the file."""
        path = folder / "generation_config.json"
        fields = read_json(path, optional=True)
        fields.pop("max_new_tokens", None)  # Models ship values such as 2,048, which would cut their own reasoning.
        fields |= json.loads(overrides or "{}")
        defaults = validate_file_contents(GenerationDefaults, fields, path)
        try:
            SamplingParams(**defaults.sampling_fields())
        except RequestError as error:
            raise LoadError(f"{path}: {error}") from error
        return defaults

    def eos_token_ids(self, config: ModelConfig, template: ChatTemplate, tokenizer: Tokenizer) -> set[int]:
        """Returns the EOS tokens from all of the model's files. Some releases name the end of a turn in only one."""
        tokenizer_eos = tokenizer.token_id(template.special_tokens.get("eos_token", ""))
        tokens: list[int] = []
        for listed in (config.eos_token_id, self.eos_token_id, tokenizer_eos):
            if isinstance(listed, list):
                tokens += listed
            elif listed is not None:
                tokens.append(listed)
        return {token for token in tokens if 0 <= token < config.vocab_size}

    def fill(self, params: SamplingParams) -> SamplingParams:
        """Returns `params` with these defaults in the fields that the request left as None."""
        missing = {name: value for name, value in self.sampling_fields().items() if getattr(params, name) is None}
        return params.with_checked(**missing)

    def sampling_fields(self) -> dict[str, Any]:
        return self.model_dump(exclude={"eos_token_id", "max_new_tokens"}, exclude_none=True)
