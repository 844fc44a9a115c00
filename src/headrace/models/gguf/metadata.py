"""Reads a GGUF file's metadata, and refuses values that are missing, of the wrong type or absurd."""

import math
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from headrace.core.errors import LoadError
from headrace.weights.gguf.container import GgufFile
from headrace.weights.gguf.tensor import GgufTensor

Json = dict[str, Any]

MAX_SIZE = 1 << 24  # No model has a width or a count anywhere near this.
MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Metadata:
    """The keys that begin with `prefix`, such as `llama.`. A key is required unless its reader is given a default."""

    file: GgufFile
    prefix: str

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.file.metadata

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1, maximum: int = MAX_SIZE) -> int:
        """A list with the same value for every layer counts as that value."""
        value = self._uniform(key, default)
        if type(value) is not int or not minimum <= value <= maximum:
            self._refuse_value(key, f"a whole number from {minimum:,} to {maximum:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A list with the same value for every layer counts as that value."""
        return self._decimal(key, self._uniform(key, default))

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self._refuse_value(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            self._refuse_value(key, "a string")
        return value

    def integers(self, key: str, count: int, default: int | None = None) -> list[int]:
        """Returns the first `count` entries of a list of integers or flags. One value stands for every entry."""
        return [self._whole(key, value) for value in self._entries(key, count, default)]

    def numbers(self, key: str, count: int) -> list[float]:
        return [self._decimal(key, value) for value in self._entries(key, count, None)]

    def require(self, key: str, allowed: Collection[object], feature: str) -> None:
        """Refuses the file if it has the key with another value. `feature` says what such a value would mean."""
        if key in self and self._get(key, None) not in list(allowed):
            self.refuse(f"{self._describe(key)}, and Headrace does not run {feature}")

    def tensor(self, name: str) -> GgufTensor:
        if name not in self.file.tensors:
            self.refuse(f"it has no tensor {name}")
        return self.file.tensors[name]

    def refuse(self, cause: str) -> NoReturn:
        raise LoadError(f"cannot run {self.file.paths[0]}: {cause}")

    def _get(self, key: str, default: object) -> Any:
        value = self.file.metadata.get(self.prefix + key, default)
        if value is None:
            self.refuse(f"its metadata has no {self.prefix}{key}")
        return value

    def _uniform(self, key: str, default: object) -> Any:
        value = self._get(key, default)
        if not isinstance(value, list) or not value:
            return value
        if value.count(value[0]) != len(value):
            self._refuse_value(key, "the same for every layer")
        return value[0]

    def _entries(self, key: str, count: int, default: object) -> list[Any]:
        value = self._get(key, default)
        if not isinstance(value, list):
            return [value] * count
        if len(value) < count:
            self._refuse_value(key, f"a list of {count} entries")
        return value[:count]

    def _whole(self, key: str, value: object) -> int:
        if not isinstance(value, int) or value >= 1 << 63:
            self._refuse_value(key, "a list of whole numbers below 2^63")
        return int(value)

    def _decimal(self, key: str, value: object) -> float:
        """Returns the shortest decimal that rounds to this float32, so that 1e-05 reads as it was written."""
        if not isinstance(value, int | float) or math.isnan(value) or abs(value) > MAX_FLOAT32:
            self._refuse_value(key, "a finite number")
        return float(str(np.float32(value)))

    def _describe(self, key: str) -> str:
        return f"{self.prefix}{key} is {reprlib.repr(self.file.metadata.get(self.prefix + key))}"

    def _refuse_value(self, key: str, requirement: str) -> NoReturn:
        self.refuse(f"{self._describe(key)}, but must be {requirement}")
