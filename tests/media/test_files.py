"""Tests decoding the kinds of image and video file that users send."""

import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from headrace import RequestError
from headrace.media.images import open_image
from headrace.media.video import Video
from standins.media import encode_image, video_file

UPRIGHT = Image.new("RGB", (64, 32), "red")
UPRIGHT.paste("blue", (32, 0, 64, 16))


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("RGB", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("P", "GIF"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("CMYK", "TIFF"),
    ],
)
def test_every_kind_of_file_gives_the_same_colors(mode, format):
    assert distance(open_image(encode_image(UPRIGHT.convert(mode), format)), UPRIGHT) < 6


@pytest.mark.parametrize(("orientation", "turn"), [(3, 180), (6, 90), (8, -90)])
def test_a_photograph_is_turned_upright(orientation, turn):
    exif = Image.Exif()
    exif[274] = orientation
    assert distance(open_image(encode_image(UPRIGHT.rotate(turn, expand=True), "JPEG", exif=exif)), UPRIGHT) < 6


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    clear = Image.new(mode, (8, 8))
    options = {"transparency": 0} if mode == "P" else {}
    assert open_image(encode_image(clear, "PNG", **options)).getpixel((0, 0)) == (255, 255, 255)


def test_greys_of_8_and_16_bits_and_an_animation():
    grey = ImageOps.grayscale(UPRIGHT)
    for image in (grey, Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)):
        assert distance(open_image(encode_image(image, "PNG")), grey.convert("RGB")) == 0
    animation = encode_image(UPRIGHT, "GIF", save_all=True, append_images=[ImageOps.invert(UPRIGHT)])
    assert distance(open_image(animation), UPRIGHT) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode_image(Image.effect_noise((64, 64), 50), "PNG")[:2000], "damaged"),
        (encode_image(Image.new("1", (10_000, 9000)), "PNG"), "the most is 80,000,000"),
        (encode_image(Image.new("1", (20_000, 9000)), "PNG"), "more than 80,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_images(data, cause):
    with pytest.raises(RequestError, match=cause):
        open_image(data)


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("mpegts", "libx264")]
)
def test_two_frames_a_second(format, codec):
    video = Video(video_file([Image.new("RGB", (64, 48), (10 * n,) * 3) for n in range(23)], 10, format, codec), 2)
    assert video.timestamps == pytest.approx([0, 0.5, 1, 1.5, 2])
    assert [np.mean(frame) for frame in video.frames()] == pytest.approx([0, 50, 100, 150, 200], abs=4)


def test_a_phones_video_is_turned_upright():
    data = bytearray(video_file([UPRIGHT.rotate(90, expand=True)] * 2, 2))
    matrix = data.index(b"tkhd") + 44  # A phone that is held upright writes a quarter turn clockwise here.
    data[matrix : matrix + 20] = np.array([0, 1 << 16, 0, -1 << 16, 0], ">i4").tobytes()
    assert distance(next(Video(bytes(data), 2).frames()), UPRIGHT) < 10


def test_refused_videos(tmp_path, monkeypatch):
    (tmp_path / "private.ts").write_bytes(video_file([UPRIGHT] * 3, 1, "mpegts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nfile://{tmp_path}/private.ts\n#EXT-X-ENDLIST\n"
    monkeypatch.chdir(tmp_path)
    for data in (
        b"",
        playlist.encode(),
        b"ffconcat version 1.0\nfile private.ts\n",
        video_file([UPRIGHT] * 9, 1)[:-400],
    ):
        with pytest.raises(RequestError, match=r"not a whole video|no video stream|no frames"):
            list(Video(data, 2).frames())
    with pytest.raises(RequestError, match="lasts 601 seconds"):
        Video(video_file([UPRIGHT] * 602, 1), 2)
    monkeypatch.setattr("headrace.media.video.MAX_FRAMES", 5)
    with pytest.raises(RequestError, match="more than 5 frames"):
        Video(video_file([UPRIGHT] * 6, 1), 2)


def test_without_pyav_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(RequestError, match=r"pip install 'headrace\[video\]'"):
        Video(b"", 2)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_converting_in_bands_changes_no_pixel(monkeypatch, mode):
    noise = np.random.default_rng(0).integers(0, 256, (50, 30, 4), np.uint8)
    image = Image.fromarray(noise.view(np.uint16)[..., 0].copy()) if mode == "I;16" else Image.fromarray(noise)
    data = encode_image(image.convert(mode), "PNG")
    whole = open_image(data)
    monkeypatch.setattr("headrace.media.images.BAND_PIXELS", 200)
    assert open_image(data).tobytes() == whole.tobytes()


def test_an_image_of_one_very_long_row_is_refused():
    with pytest.raises(RequestError, match="the most on a side"):
        open_image(encode_image(Image.new("L", (70_000, 1)), "PNG"))
