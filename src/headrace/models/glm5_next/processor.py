"""GLM's multimodal processor, which resizes images and video frames and lays them out in the prompt."""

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
from headrace.models.multimodal import ImageNormalization, read_processor_config


class GlmImageProcessorConfig(ImageNormalization):
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.26862954, 0.26130258, 0.27577711)
    min_image_tokens: PositiveInt = 16
    max_image_tokens: PositiveInt = 8000
    patch_expand_factor: Literal[1] = 1


class GlmVideoProcessorConfig(GlmImageProcessorConfig):
    max_image_tokens: PositiveInt = 240_000  # This limits all of a video's frames together.
    fps: Annotated[float, Field(gt=0, le=60)] = 2


class GlmProcessor:
    placeholders: ClassVar = {"image": "<|image|>", "video": "<|video|>"}
    pad_tokens: ClassVar = {"image": "<|image|>", "video": "<|image|>"}

    def __init__(self, config: GlmConfig, folder: Path) -> None:
        assert config.vision
        self._vision_config = config.vision
        self._image_config = read_processor_config(GlmImageProcessorConfig, folder, "image")
        self._video_config = read_processor_config(GlmVideoProcessorConfig, folder, "video")
        self.max_image_tokens = self._image_config.max_image_tokens

    def expand_placeholder(self, modality: str, data: bytes) -> Iterator[str | ImageInput]:
        if modality == "image":
            yield self._process_image(data)
        else:
            yield from self._process_video(data)

    def _process_image(self, data: bytes) -> ImageInput:
        token_side = self._vision_config.token_side
        image = resize_and_pad(open_image(data), token_side, self._image_config.min_image_tokens, self.max_image_tokens)
        return self._vision_config.patchify([image], self._image_config)

    def _process_video(self, data: bytes) -> Iterator[str | ImageInput]:
        """Yields each group of `temporal_patch_size` frames as one image, followed by its first frame's time."""
        token_side = self._vision_config.token_side
        group_size = self._vision_config.temporal_patch_size
        video = Video(data, self._video_config.fps)
        num_groups = ceil_div(len(video.timestamps), group_size)
        min_tokens = self._video_config.min_image_tokens / num_groups
        max_tokens = max(1, min(self.max_image_tokens, self._video_config.max_image_tokens // num_groups))
        for timestamps, frames in video.frame_groups(group_size):
            yield "<|begin_of_image|>"
            resized = [resize_and_pad(frame, token_side, min_tokens, max_tokens) for frame in frames]
            yield self._vision_config.patchify(resized, self._video_config)
            yield f"<|end_of_image|>{timestamps[0]:.1f} seconds"


def resize_and_pad(image: Image.Image, token_side: int, min_tokens: float, max_tokens: int) -> Image.Image:
    """Puts the image on a black canvas of `min_tokens` to `max_tokens` squares of `token_side` pixels.

    The image keeps its aspect ratio, and is resized only if it would otherwise fall outside that range.
    """

    def num_tokens(width: int, height: int) -> int:
        return ceil_div(width, token_side) * ceil_div(height, token_side)

    def width_at(height: int) -> int:
        return max(1, math.floor(image.width * height / image.height))

    width, height = image.size
    upscale = math.sqrt(min_tokens * token_side**2 / (image.width * image.height))
    if num_tokens(width, height) < min_tokens:
        width = math.ceil(image.width * upscale)
        height = math.ceil(image.height * upscale)
    if num_tokens(width, height) > max_tokens:
        # Find the greatest height that fits. If not even one row of pixels does, the canvas is a single token.
        heights = range(1, image.height + 1)
        height = bisect_right(heights, max_tokens, key=lambda candidate: num_tokens(width_at(candidate), candidate))
        if height:
            width = width_at(height)
        else:
            width = height = token_side

    canvas = Image.new("RGB", (round_up(width, token_side), round_up(height, token_side)))
    max_scale = math.inf if upscale > 1 else 1.0
    scale = min(canvas.width / image.width, canvas.height / image.height, max_scale)
    size = max(1, math.floor(image.width * scale)), max(1, math.floor(image.height * scale))
    canvas.paste(image.resize(size, Image.Resampling.BICUBIC))
    return canvas
