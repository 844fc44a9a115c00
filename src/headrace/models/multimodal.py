"""What a family that takes pictures provides: a tower, and the layout of a picture or a video in a prompt."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self, TypeVar

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from headrace.core.files import read_json, validate_file_contents
from headrace.core.multimodal import ImageInput
from headrace.media.images import cut_up

MAX_TOWER_LAYERS = 1024


class VisionTower(Protocol):
    @property
    def scratch_bytes_per_token(self) -> int:
        """The scratch that encoding takes."""

    @property
    def patches_per_token(self) -> int: ...

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        """Yields after each short piece of work, and returns the embeddings: [tokens, hidden].

        For a model with axial positions, each row goes on with its PLACE_COLUMNS.
        """


class MultimodalProcessor(Protocol):
    @property
    def markers(self) -> Mapping[str, str]:
        """What the template writes for an `image` and, if the model takes one, a `video`.

        The first is also the token whose embedding a picture's replace.
        """

    @property
    def max_image_tokens(self) -> int:
        """Of one `ImageInput`."""

    def expand_placeholder(self, kind: str, data: bytes) -> Iterator[str | ImageInput]:
        """What takes the marker's place. It is made as it is asked for, so one that is too long can be left early."""


class Colours(BaseModel):
    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class AxialRope(BaseModel):
    rope_type: Literal["axial"] = "axial"
    rope_theta: PositiveFloat = 10000.0


class GridConfig(BaseModel):
    """Of a tower that takes a grid of patches of any size, and turns its heads by their rows and columns."""

    depth: Annotated[int, Field(gt=0, le=MAX_TOWER_LAYERS)]
    hidden_size: PositiveInt
    num_heads: PositiveInt
    intermediate_size: PositiveInt
    out_hidden_size: PositiveInt
    in_channels: Literal[3] = 3
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    rope_parameters: AxialRope = AxialRope()

    def cut_up(self, frames: Sequence[Image.Image], colours: Colours) -> ImageInput:
        return cut_up(frames, self.patch_size, self.spatial_merge_size, colours.image_mean, colours.image_std)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the tower's heads must be a multiple of 4 wide")
        return self


Settings = TypeVar("Settings", bound=BaseModel)
Side = Annotated[int, Field(gt=0, le=4096)]


def read_settings(kind: type[Settings], folder: Path, processor: str) -> Settings:
    """transformers 5 keeps every processor's in one file, and earlier versions each in its own."""
    path = folder / "processor_config.json"
    if (fields := read_json(path, optional=True).get(f"{processor}_processor")) is None:
        path = folder / f"{'video_' * (processor == 'video')}preprocessor_config.json"
        fields = read_json(path, optional=True)
    return validate_file_contents(kind, fields, path)
