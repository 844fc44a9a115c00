"""Made-up pictures and videos, as files."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import av
from PIL import Image

from standins.dialogues import COLORS


def data_url(data: bytes) -> str:
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def encode_image(image: Image.Image, format: str, **options: Any) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def image_file(colour: str, size: tuple[int, int] = (100, 80)) -> bytes:
    """Of one of the colours that the toy knows."""
    return encode_image(Image.new("RGB", size, COLORS[colour]), "PNG")


def video_file(frames: Sequence[Image.Image], rate: int, format: str = "mp4", codec: str = "libx264") -> bytes:
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate, width=frames[0].width, height=frames[0].height)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            container.mux(stream.encode(frame))
    return file.getvalue()
