"""What a family that takes pictures provides: a tower, and the layout of a picture or a video in a prompt."""

from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Protocol, TypeVar

from pydantic import BaseModel, Field, PositiveFloat, ValidationError
from torch import Tensor

from headrace.core.errors import LoadError, describe
from headrace.core.files import read_json
from headrace.core.pictures import Picture


class Tower(Protocol):
    @property
    def bytes_a_token(self) -> int:
        """The scratch that encoding takes."""

    @property
    def patches_a_token(self) -> int: ...

    def __call__(self, picture: Picture) -> Generator[None, None, Tensor]:
        """Yields after each short piece of work, and returns the embeddings: [tokens, hidden]."""


class Sight(Protocol):
    @property
    def markers(self) -> Mapping[str, str]:
        """What the template writes for an `image` and, if the model takes one, a `video`.

        The first is also the token whose embedding a picture's replace.
        """

    @property
    def most_tokens(self) -> int:
        """Of one `Picture`."""

    def lay_out(self, kind: str, data: bytes) -> Iterator[str | Picture]:
        """What takes the marker's place. It is made as it is asked for, so one that is too long can be left early."""


class Colours(BaseModel):
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


Settings = TypeVar("Settings", bound=BaseModel)
Side = Annotated[int, Field(gt=0, le=4096)]


def read_settings(kind: type[Settings], folder: Path, processor: str) -> Settings:
    """transformers 5 keeps every processor's in one file, and earlier versions each in its own."""
    path = folder / "processor_config.json"
    if (fields := read_json(path, optional=True).get(f"{processor}_processor")) is None:
        path = folder / f"{'video_' * (processor == 'video')}preprocessor_config.json"
        fields = read_json(path, optional=True)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise LoadError(f"{path}: {describe(error)}") from error
