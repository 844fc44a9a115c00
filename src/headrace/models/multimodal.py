"""What a multimodal family implements: a vision tower, and a processor that prepares images and video for it."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, Protocol, Self, TypeVar

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from headrace.core.files import read_json, validate_file_contents
from headrace.core.multimodal import ImageInput
from headrace.media.images import patchify

MAX_VISION_LAYERS = 1024


class VisionTower(Protocol):
    """The vision encoder and its projector, which turn an image into embeddings for the language model."""

    @property
    def scratch_bytes_per_token(self) -> int:
        """The memory that encoding an image takes, for each of the image's tokens."""

    @property
    def patches_per_token(self) -> int: ...

    def __call__(self, image: ImageInput) -> Generator[None, None, Tensor]:
        """Yields after each short piece of work, and finally returns the embeddings, [tokens, hidden].

        For a model with M-RoPE, each row has MROPE_COLUMNS more values, which give the token's position in the image.
        """


class MultimodalProcessor(Protocol):
    """Resizes images and video frames as the model expects, and lays them out in the prompt."""

    @property
    def placeholders(self) -> Mapping[str, str]:
        """The text that the chat template writes for an `image` and, if the model takes video, for a `video`."""

    @property
    def pad_tokens(self) -> Mapping[str, str]:
        """For each of those, the token whose embedding is replaced by the vision tower's output."""

    @property
    def max_image_tokens(self) -> int:
        """The most tokens that one `ImageInput` can have."""

    def expand_placeholder(self, modality: str, data: bytes) -> Iterator[str | ImageInput]:
        """Decodes an image or video file, and yields the text and images that replace its placeholder.

        It decodes lazily, so the caller can stop early when a video turns out to be too long for the context.
        """


class ImageNormalization(BaseModel):
    """The mean and standard deviation of each colour, on a scale from 0 to 1."""

    image_mean: tuple[float, float, float]
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class VisionRopeParameters(BaseModel):
    rope_type: Literal["axial"] = "axial"
    rope_theta: PositiveFloat = 10000.0


class DynamicResolutionVisionConfig(BaseModel):
    """The `vision_config` of a tower that takes images of any size, with RoPE over the patches' rows and columns."""

    depth: Annotated[int, Field(gt=0, le=MAX_VISION_LAYERS)]
    hidden_size: PositiveInt
    num_heads: PositiveInt
    intermediate_size: PositiveInt
    out_hidden_size: PositiveInt
    in_channels: Literal[3] = 3
    patch_size: PositiveInt
    temporal_patch_size: PositiveInt = 2
    spatial_merge_size: PositiveInt = 2
    rope_parameters: VisionRopeParameters = VisionRopeParameters()

    @property
    def token_side(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.spatial_merge_size

    def patchify(self, frames: Sequence[Image.Image], normalization: ImageNormalization) -> ImageInput:
        return patchify(
            frames,
            patch_size=self.patch_size,
            merge_size=self.spatial_merge_size,
            mean=normalization.image_mean,
            std=normalization.image_std,
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("the vision tower's heads must be a multiple of 4 wide")
        return self


ProcessorConfig = TypeVar("ProcessorConfig", bound=BaseModel)


def read_processor_config(
    config_class: type[ProcessorConfig], folder: Path, modality: Literal["image", "video"]
) -> ProcessorConfig:
    """Reads the settings of the image processor or the video processor.

    transformers 5 keeps both in processor_config.json, and earlier versions keep each in a file of its own.
    """
    path = folder / "processor_config.json"
    fields = read_json(path, optional=True).get(f"{modality}_processor")
    if fields is None:
        path = folder / ("video_preprocessor_config.json" if modality == "video" else "preprocessor_config.json")
        fields = read_json(path, optional=True)
    return validate_file_contents(config_class, fields, path)
