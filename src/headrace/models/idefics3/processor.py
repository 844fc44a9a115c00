"""Idefics3's multimodal processor. It cuts an image into square tiles, and follows them with the whole image shrunk."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat

from headrace.core.multimodal import ImageInput
from headrace.core.sizes import round_up
from headrace.media.images import open_image, patchify
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.multimodal import ImageNormalization, read_processor_config

FAKE_IMAGE_TOKEN = "<fake_token_around_image>"


class EdgeLimit(BaseModel):
    longest_edge: Annotated[int, Field(gt=0, le=4096)]


class Idefics3ImageProcessorConfig(ImageNormalization):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    size: EdgeLimit = EdgeLimit(longest_edge=1456)
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_resize: Literal[True] = True
    do_image_splitting: bool = True


class Idefics3Processor:
    placeholders: ClassVar = {"image": "<image>"}
    pad_tokens: ClassVar = placeholders

    def __init__(self, config: Idefics3Config, folder: Path) -> None:
        self._config = config
        self._image_config = read_processor_config(Idefics3ImageProcessorConfig, folder, "image")
        self._tile_size = config.vision.image_size
        self.max_image_tokens = config.tokens_per_side**2

    def expand_placeholder(self, modality: str, data: bytes) -> Iterator[str | ImageInput]:
        tile_size = self._tile_size
        image = self._resize(open_image(data), self._image_config.size.longest_edge, multiple_of=2)
        if self._image_config.do_image_splitting:
            image = self._resize(image, round_up(max(image.size), tile_size), multiple_of=tile_size)
            if max(image.size) > tile_size:
                yield from self._split_into_tiles(image)
        yield f"{FAKE_IMAGE_TOKEN}<global-img>"
        yield self._patchify(image.resize((tile_size, tile_size), self._image_config.resample))
        yield FAKE_IMAGE_TOKEN

    def _split_into_tiles(self, image: Image.Image) -> Iterator[str | ImageInput]:
        tile_size = self._tile_size
        for row, top in enumerate(range(0, image.height, tile_size), 1):
            for column, left in enumerate(range(0, image.width, tile_size), 1):
                yield f"{FAKE_IMAGE_TOKEN}<row_{row}_col_{column}>"
                yield self._patchify(image.crop((left, top, left + tile_size, top + tile_size)))
            yield "\n"
        yield "\n"

    def _resize(self, image: Image.Image, long_side: int, multiple_of: int) -> Image.Image:
        """Scales the image to this long side, and then stretches its short side up to a multiple of `multiple_of`."""
        aspect_ratio = image.width / image.height
        is_landscape = aspect_ratio >= 1
        short_side = int(long_side / aspect_ratio if is_landscape else long_side * aspect_ratio)
        short_side = round_up(short_side, multiple_of)
        if short_side == 0:
            # A very thin image keeps one pixel, or one whole tile if it is about to be cut into tiles.
            short_side = self._tile_size if multiple_of == self._tile_size else 1
        size = (long_side, short_side) if is_landscape else (short_side, long_side)
        return image.resize(size, self._image_config.resample)

    def _patchify(self, tile: Image.Image) -> ImageInput:
        return patchify(
            [tile],
            patch_size=self._config.vision.patch_size,
            merge_size=self._config.scale_factor,
            mean=self._image_config.image_mean,
            std=self._image_config.image_std,
        )
