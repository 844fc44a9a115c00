"""How GLM is shown pictures and video."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from PIL import Image
from pydantic import Field, PositiveFloat, PositiveInt

from headrace.core.multimodal import ImageInput
from headrace.core.sizes import ceil_div, round_up
from headrace.media.images import open_image
from headrace.media.video import Video
from headrace.models.glm5_next.config import GlmConfig
from headrace.models.multimodal import Colours, read_settings


class _ImageSettings(Colours):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)
    min_image_tokens: PositiveInt = 16
    max_image_tokens: PositiveInt = 8000
    patch_expand_factor: Literal[1] = 1


class _VideoSettings(_ImageSettings):
    max_image_tokens: PositiveInt = 240_000  # for all of its frames
    fps: Annotated[float, Field(gt=0, le=60)] = 2


class GlmSight:
    markers: ClassVar = {"image": "<|image|>", "video": "<|video|>"}

    def __init__(self, c: GlmConfig, folder: Path) -> None:
        assert c.vision
        self._vision, self._side = c.vision, c.vision.patch_size * c.vision.spatial_merge_size
        self._images = read_settings(_ImageSettings, folder, "image")
        self._videos = read_settings(_VideoSettings, folder, "video")
        self.max_image_tokens = self._images.max_image_tokens

    def expand_placeholder(self, kind: str, data: bytes) -> Iterator[str | ImageInput]:
        if kind == "image":
            image = fit(open_image(data), self._side, self._images.min_image_tokens, self.max_image_tokens)
            yield self._vision.cut_up([image], self._images)
            return
        settings, together = self._videos, self._vision.temporal_patch_size
        video = Video(data, settings.fps)
        count = ceil_div(len(video.times), together)
        least, most = (
            settings.min_image_tokens / count,
            max(1, min(self.max_image_tokens, settings.max_image_tokens // count)),
        )
        for times, frames in video.groups(together):
            yield "<|begin_of_image|>"
            yield self._vision.cut_up([fit(frame, self._side, least, most) for frame in frames], settings)
            yield f"<|end_of_image|>{times[0]:.1f} seconds"


def fit(image: Image.Image, side: int, least: float, most: int) -> Image.Image:
    """On a black canvas of `least` to `most` tokens of `side` x `side` pixels. It is resized only where it must be."""
    width, height = image.size

    def tokens(across: int, down: int) -> int:
        return ceil_div(across, side) * ceil_div(down, side)

    def width_at(own_height: int) -> int:
        return max(1, math.floor(width * own_height / height))

    across, down, growth = width, height, math.sqrt(least * side**2 / (width * height))
    if tokens(across, down) < least:
        across, down = math.ceil(width * growth), math.ceil(height * growth)
    if tokens(across, down) > most:
        down = bisect_right(range(1, height + 1), most, key=lambda own: tokens(width_at(own), own))
        across, down = (width_at(down), down) if down else (side, side)
    canvas = Image.new("RGB", (round_up(across, side), round_up(down, side)))
    scale = min(canvas.width / width, canvas.height / height, math.inf if growth > 1 else 1.0)
    size = max(1, math.floor(width * scale)), max(1, math.floor(height * scale))
    canvas.paste(image.resize(size, Image.Resampling.BICUBIC))
    return canvas
