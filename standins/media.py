"""Makes image and video files for tests and benchmarks."""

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
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_file(color: str, size: tuple[int, int] = (100, 80)) -> bytes:
    """Returns a PNG file that is filled with one of the colours that the toy knows."""
    return encode_image(Image.new("RGB", size, COLORS[color]), "PNG")


def video_file(frames: Sequence[Image.Image], rate: int, format: str = "mp4", codec: str = "libx264") -> bytes:
    file = io.BytesIO()
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate, width=frames[0].width, height=frames[0].height)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))  # This flushes the encoder.
    return file.getvalue()
