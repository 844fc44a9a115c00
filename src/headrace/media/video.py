"""A video's frames, a few each second, through PyAV."""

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
MAX_FRAMES = 40_000  # in the file; all must be decoded to reach those that are shown
# Playlists and the like name other files and URLs, which FFmpeg would go and read.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "none"}


class Video:
    """Opening one reads only its index, so what it will cost is known before any frame is decoded."""

    def __init__(self, data: bytes, frames_a_second: float) -> None:
        self._data = data
        with self._stream() as stream:
            self.size: tuple[int, int] = stream.codec_context.width, stream.codec_context.height
            check_size(*self.size)
            packets = (p for p in stream.container.demux(stream) if p.size and not p.is_discard)
            stamps = [packet.pts for packet in islice(packets, MAX_FRAMES + 1)]
            if len(stamps) > MAX_FRAMES:
                raise RequestError(f"it has more than {MAX_FRAMES:,} frames")
            if not stamps or not all(self.size):
                raise RequestError("it has no frames")
            if None in stamps:
                times = [float(index / (stream.guessed_rate or 24)) for index in range(len(stamps))]
            else:
                first = min(stamps)
                times = [float((stamp - first) * stream.time_base) for stamp in sorted(stamps)]
        if times[-1] > MAX_SECONDS:
            raise RequestError(f"it lasts {times[-1]:,.0f} seconds, and the most is {MAX_SECONDS}")
        ticks = (tick / frames_a_second for tick in range(int(times[-1] * frames_a_second) + 1))
        self._chosen = {min(bisect_left(times, tick - 1e-6), len(times) - 1) for tick in ticks}
        self.times = [times[index] for index in sorted(self._chosen)]  # of the first frame at or after each tick

    def frames(self) -> Iterator[Image.Image]:
        """One for each of `times`, upright."""
        with self._stream() as stream:
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
            index, last = -1, max(self._chosen)
            for index, frame in enumerate(islice(stream.container.decode(stream), last + 1)):
                if index in self._chosen:
                    yield frame.to_image(width=self.size[0], height=self.size[1]).rotate(frame.rotation, expand=True)
            if index < last:
                raise RequestError(f"it is damaged: only {index + 1} frames can be decoded")

    def groups(self, size: int) -> Iterator[tuple[list[float], list[Image.Image]]]:
        """Times and frames, `size` at a time. The last frame fills up the last group."""
        frames = self.frames()
        for first in range(0, len(self.times), size):
            group = list(islice(frames, size))
            yield self.times[first : first + size], group + group[-1:] * (size - len(group))

    @contextlib.contextmanager
    def _stream(self) -> Iterator[Any]:
        try:
            import av
        except ImportError as error:
            raise RequestError("this server needs the extra `video`: pip install 'headrace[video]'") from error
        try:
            with av.open(io.BytesIO(self._data), "r", options=_OPTIONS, metadata_errors="ignore") as container:
                if not container.streams.video or container.streams.video[0].codec_context is None:
                    raise RequestError("it has no video stream that can be decoded")
                yield container.streams.video[0]
        except (av.FFmpegError, OSError, EOFError) as error:
            raise RequestError("it is not a whole video in MP4, MOV, WebM, MKV, AVI, MPEG-TS or GIF") from error
