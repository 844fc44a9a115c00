"""Qwen3.5's multimodal processor, which resizes images and video frames and lays them out in the prompt."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, ClassVar

from PIL import Image
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from headrace.core.errors import RequestError
from headrace.core.multimodal import ImageInput
from headrace.core.sizes import round_up
from headrace.media.images import open_image
from headrace.media.video import Video
from headrace.models.multimodal import ImageNormalization, read_processor_config
from headrace.models.qwen3_5.config import QwenConfig

VISION_START = "<|vision_start|>"
VISION_END = "<|vision_end|>"
MAX_ASPECT_RATIO = 200


class PixelLimits(BaseModel):
    """Despite the fields' names, they hold the least and the greatest area of an image, in pixels."""

    shortest_edge: PositiveInt
    longest_edge: PositiveInt


class QwenImageProcessorConfig(ImageNormalization):
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    size: PixelLimits = PixelLimits(shortest_edge=1 << 16, longest_edge=1 << 24)


class QwenVideoProcessorConfig(QwenImageProcessorConfig):
    size: PixelLimits = PixelLimits(shortest_edge=1 << 12, longest_edge=3 << 23)  # These limit all frames together.
    fps: Annotated[float, Field(gt=0, le=60)] = 2


class QwenProcessor:
    placeholders: ClassVar = {"image": "<|image_pad|>", "video": f"{VISION_START}<|video_pad|>{VISION_END}"}
    pad_tokens: ClassVar = {"image": "<|image_pad|>", "video": "<|video_pad|>"}

    def __init__(self, config: QwenConfig, folder: Path) -> None:
        assert config.vision
        self._vision_config = config.vision
        self._image_config = read_processor_config(QwenImageProcessorConfig, folder, "image")
        self._video_config = read_processor_config(QwenVideoProcessorConfig, folder, "video")
        self.max_image_tokens = max(1, self._image_config.size.longest_edge // config.vision.token_side**2)

    def expand_placeholder(self, modality: str, data: bytes) -> Iterator[str | ImageInput]:
        if modality == "image":
            yield self._process_image(data)
        else:
            yield from self._process_video(data)

    def _process_image(self, data: bytes) -> ImageInput:
        limits = self._image_config.size
        token_side = self._vision_config.token_side
        image = smart_resize(open_image(data), token_side, limits.shortest_edge, limits.longest_edge)
        return self._vision_config.patchify([image], self._image_config)

    def _process_video(self, data: bytes) -> Iterator[str | ImageInput]:
        """Yields each group of `temporal_patch_size` frames as one image, after the time of the group's middle."""
        token_side = self._vision_config.token_side
        group_size = self._vision_config.temporal_patch_size
        video = Video(data, self._video_config.fps)
        num_frames = round_up(len(video.timestamps), group_size)
        min_pixels = self._video_config.size.shortest_edge / num_frames
        max_pixels = min(self._video_config.size.longest_edge / num_frames, self._image_config.size.longest_edge)
        for timestamps, frames in video.frame_groups(group_size):
            yield f"<{(timestamps[0] + timestamps[-1]) / 2:.1f} seconds>{VISION_START}"
            resized = [smart_resize(frame, token_side, min_pixels, max_pixels) for frame in frames]
            yield self._vision_config.patchify(resized, self._video_config)
            yield VISION_END


def smart_resize(image: Image.Image, token_side: int, min_pixels: float, max_pixels: float) -> Image.Image:
    """Stretches the image to whole squares of `token_side` pixels, with an area from `min_pixels` to `max_pixels`."""
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise RequestError(f"one of its sides is more than {MAX_ASPECT_RATIO} times the other")
    area = image.width * image.height
    grid = [round(length / token_side) for length in image.size]  # The number of tokens across, and down.
    rounded_area = math.prod(grid) * token_side**2
    if rounded_area > max_pixels:
        downscale = math.sqrt(area / max_pixels)
        grid = [max(1, math.floor(length / downscale / token_side)) for length in image.size]
    elif rounded_area < min_pixels:
        upscale = math.sqrt(min_pixels / area)
        grid = [math.ceil(length * upscale / token_side) for length in image.size]
    return image.resize((grid[0] * token_side, grid[1] * token_side), Image.Resampling.BICUBIC)
