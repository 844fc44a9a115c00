"""How Idefics3 is shown a picture: in square tiles, row by row, and then whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal

from PIL import Image
from pydantic import BaseModel, PositiveFloat

from headrace.core.multimodal import ImageInput
from headrace.core.sizes import round_up
from headrace.media.images import cut_up, open_image
from headrace.models.idefics3.config import Idefics3Config
from headrace.models.multimodal import Colours, Side, read_settings

AROUND = "<fake_token_around_image>"


class _Edge(BaseModel):
    longest_edge: Side


class _Settings(Colours):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    size: _Edge = _Edge(longest_edge=1456)
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_resize: Literal[True] = True
    do_image_splitting: bool = True


class TiledSight:
    markers: ClassVar = {"image": "<image>"}

    def __init__(self, c: Idefics3Config, folder: Path) -> None:
        self._config, self._settings, self._tile = c, read_settings(_Settings, folder, "image"), c.vision.image_size
        self.max_image_tokens = (self._tile // c.vision.patch_size // c.scale_factor) ** 2

    def expand_placeholder(self, kind: str, data: bytes) -> Iterator[str | ImageInput]:
        image, tile = open_image(data), self._tile
        image = self._scaled(image, self._settings.size.longest_edge, 2)
        if self._settings.do_image_splitting:
            image = self._scaled(image, round_up(max(image.size), tile), tile)
        if self._settings.do_image_splitting and max(image.size) > tile:
            for row, top in enumerate(range(0, image.height, tile), 1):
                for column, left in enumerate(range(0, image.width, tile), 1):
                    yield f"{AROUND}<row_{row}_col_{column}>"
                    yield self._cut_up(image.crop((left, top, left + tile, top + tile)))
                yield "\n"
            yield "\n"
        yield f"{AROUND}<global-img>"
        yield self._cut_up(image.resize((tile, tile), self._settings.resample))
        yield AROUND

    def _scaled(self, image: Image.Image, longest: int, unit: int) -> Image.Image:
        """Its other side keeps the proportion, and is then stretched to a multiple of `unit`."""
        shape = image.width / image.height
        other = max(1, round_up(int(longest / shape if shape >= 1 else longest * shape), unit))
        other = round_up(other, unit) if unit == self._tile else other  # a side that came to nothing fills one tile
        return image.resize((longest, other) if shape >= 1 else (other, longest), self._settings.resample)

    def _cut_up(self, tile: Image.Image) -> ImageInput:
        c, settings = self._config, self._settings
        return cut_up([tile], c.vision.patch_size, c.scale_factor, settings.image_mean, settings.image_std)
