"""Decodes a video with PyAV, and samples a few frames from each second."""

import contextlib
import io
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from typing import Any

from PIL import Image

from headrace.core.errors import RequestError
from headrace.media.images import MAX_PIXELS, check_size

MAX_SECONDS = 600
MAX_FRAMES = 40_000  # This limits the frames in the file, since all must be decoded to reach those that are sampled.
DEFAULT_FRAME_RATE = 24  # This is assumed for a file that has neither timestamps nor a frame rate.
# Playlists and similar formats name other files and URLs, which FFmpeg would read, so only containers are allowed.
_FFMPEG_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "none"}


class Video:
    """A video file that is sampled at `fps` frames a second. `timestamps` has each sampled frame's time in seconds.

    The constructor decodes no frame, so a video that is too long or too large is refused before that work is done.
    """

    def __init__(self, data: bytes, fps: float) -> None:
        self._data = data
        with self._open_stream() as stream:
            self.size: tuple[int, int] = stream.codec_context.width, stream.codec_context.height
            check_size(*self.size)
            times = self._frame_times(stream)
        if times[-1] > MAX_SECONDS:
            raise RequestError(f"it lasts {times[-1]:,.0f} seconds, and the most is {MAX_SECONDS}")
        # Sample the first frame at or after each multiple of 1 / fps, allowing for rounding in the frames' times.
        self._sampled_indices: set[int] = set()
        for sample in range(int(times[-1] * fps) + 1):
            index = bisect_left(times, sample / fps - 1e-6)
            self._sampled_indices.add(min(index, len(times) - 1))
        self.timestamps = [times[index] for index in sorted(self._sampled_indices)]

    def frames(self) -> Iterator[Image.Image]:
        """Yields the frame for each of `timestamps`, turned upright."""
        width, height = self.size
        num_needed = max(self._sampled_indices) + 1
        num_decoded = 0
        with self._open_stream() as stream:
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            for frame in islice(stream.container.decode(stream), num_needed):
                if num_decoded in self._sampled_indices:
                    yield frame.to_image(width=width, height=height).rotate(frame.rotation, expand=True)
                num_decoded += 1
        if num_decoded < num_needed:
            raise RequestError(f"it is damaged: only {num_decoded} frames can be decoded")

    def frame_groups(self, group_size: int) -> Iterator[tuple[list[float], list[Image.Image]]]:
        """Yields timestamps and frames, `group_size` at a time. The last frame is repeated to fill the last group."""
        frames = self.frames()
        for first in range(0, len(self.timestamps), group_size):
            group = list(islice(frames, group_size))
            padding = [group[-1]] * (group_size - len(group))
            yield self.timestamps[first : first + group_size], group + padding

    def _frame_times(self, stream: Any) -> list[float]:
        """Returns the time of every frame in the file, in seconds from the first, by reading only the packets."""
        packets = (packet for packet in stream.container.demux(stream) if packet.size and not packet.is_discard)
        pts_values = [packet.pts for packet in islice(packets, MAX_FRAMES + 1)]
        if len(pts_values) > MAX_FRAMES:
            raise RequestError(f"it has more than {MAX_FRAMES:,} frames")
        if not pts_values or not all(self.size):
            raise RequestError("it has no frames")
        if None in pts_values:
            frame_rate = stream.guessed_rate or DEFAULT_FRAME_RATE
            return [float(index / frame_rate) for index in range(len(pts_values))]
        first_pts = min(pts_values)
        return [float((pts - first_pts) * stream.time_base) for pts in sorted(pts_values)]

    @contextlib.contextmanager
    def _open_stream(self) -> Iterator[Any]:
        try:
            import av
        except ImportError as error:
            raise RequestError("this server needs the extra `video`: pip install 'headrace[video]'") from error
        try:
            with av.open(io.BytesIO(self._data), "r", options=_FFMPEG_OPTIONS, metadata_errors="ignore") as container:
                if not container.streams.video or container.streams.video[0].codec_context is None:
                    raise RequestError("it has no video stream that can be decoded")
                yield container.streams.video[0]
        except (av.FFmpegError, OSError, EOFError) as error:
            raise RequestError("it is not a whole video in MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF") from error
