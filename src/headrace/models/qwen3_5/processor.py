"""How Qwen3.5 is shown pictures and video."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from headrace.core.errors import RequestError
from headrace.core.multimodal import ImageInput
from headrace.media.images import open_image
from headrace.media.video import Video
from headrace.models.multimodal import Colours, read_settings
from headrace.models.qwen3_5.config import QwenConfig

START, END = "<|vision_start|>", "<|vision_end|>"
MAX_ASPECT = 200


class _Pixels(BaseModel):
    """Despite their names, these are areas."""

    shortest_edge: PositiveInt
    longest_edge: PositiveInt


class _ImageSettings(Colours):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    size: _Pixels = _Pixels(shortest_edge=1 << 16, longest_edge=1 << 24)


class _VideoSettings(_ImageSettings):
    size: _Pixels = _Pixels(shortest_edge=1 << 12, longest_edge=3 << 23)  # of all its frames
    fps: Annotated[float, Field(gt=0, le=60)] = 2


class QwenSight:
    markers: ClassVar = {"image": "<|image_pad|>", "video": f"{START}<|video_pad|>{END}"}

    def __init__(self, c: QwenConfig, folder: Path) -> None:
        assert c.vision
        self._vision, self._side = c.vision, c.vision.patch_size * c.vision.spatial_merge_size
        self._images = read_settings(_ImageSettings, folder, "image")
        self._videos = read_settings(_VideoSettings, folder, "video")
        self.max_image_tokens = max(1, self._images.size.longest_edge // self._side**2)

    def expand_placeholder(self, kind: str, data: bytes) -> Iterator[str | ImageInput]:
        if kind == "image":
            area = self._images.size
            image = fit(open_image(data), self._side, area.shortest_edge, area.longest_edge)
            yield self._vision.cut_up([image], self._images)
            return
        settings, together = self._videos, self._vision.temporal_patch_size
        video = Video(data, settings.fps)
        count = math.ceil(len(video.times) / together) * together
        least = settings.size.shortest_edge / count
        most = min(settings.size.longest_edge / count, self._images.size.longest_edge)
        for times, frames in video.groups(together):
            yield f"<{(times[0] + times[-1]) / 2:.1f} seconds>{START}"
            yield self._vision.cut_up([fit(frame, self._side, least, most) for frame in frames], settings)
            yield END


def fit(image: Image.Image, side: int, least: float, most: float) -> Image.Image:
    """Stretched to whole tokens of `side` x `side` pixels, and to between `least` and `most` pixels."""
    if max(image.size) > MAX_ASPECT * min(image.size):
        raise RequestError(f"one of its sides is more than {MAX_ASPECT} times the other")
    area, tokens = image.width * image.height, [round(length / side) for length in image.size]
    if math.prod(tokens) * side**2 > most:
        tokens = [max(1, math.floor(length / math.sqrt(area / most) / side)) for length in image.size]
    elif math.prod(tokens) * side**2 < least:
        tokens = [math.ceil(length * math.sqrt(least / area) / side) for length in image.size]
    return image.resize((tokens[0] * side, tokens[1] * side), Image.Resampling.BICUBIC)
