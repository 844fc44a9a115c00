"""Pictures as people have them, to what they would see; and from that to a tower's patches."""

import contextlib
import hashlib
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.core.errors import RequestError
from headrace.core.multimodal import ImageInput

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # As in JPEG. Pillow's memory and time also grow with the number of rows and columns.
BAND_PIXELS = 1 << 21  # Colours are converted in bands of this size, so that no step copies the whole image.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def open_image(data: bytes) -> Image.Image:
    """Upright and in RGB, on white where it is transparent. Of an animation, the first frame."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            check_size(*image.size)
            ImageOps.exif_transpose(image, in_place=True)
            return _as_rgb(image)
    except RequestError:
        raise
    except Image.DecompressionBombError as error:
        raise RequestError(f"it has more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise RequestError(f"it is not a picture in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise RequestError(f"it is damaged: {error}") from error


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(f"it has {width:,} x {height:,} pixels, and the most is {MAX_PIXELS:,}")
    if max(width, height) > MAX_SIDE:
        raise RequestError(f"it has {width:,} x {height:,} pixels, and the most on a side is {MAX_SIDE:,}")


def _as_rgb(image: Image.Image) -> Image.Image:
    converted = Image.new("RGB", image.size, None)
    rows = max(1, BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        converted.paste(_band_as_rgb(band), (0, top))
    return converted


def _band_as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def cut_up(
    frames: Sequence[Image.Image], patch: int, merge: int, mean: tuple[float, ...], deviation: tuple[float, ...]
) -> ImageInput:
    """Each `merge` x `merge` patches become one token. The frames' sides are whole numbers of tokens."""
    pixels, side = np.stack([np.asarray(frame) for frame in frames]), patch * merge
    count, height, width, colours = pixels.shape
    grid = pixels.reshape(count, height // side, merge, patch, width // side, merge, patch, colours)
    patches = np.ascontiguousarray(grid.transpose(1, 4, 2, 5, 7, 0, 3, 6))
    digest = hashlib.blake2b(repr((patches.shape, mean, deviation)).encode(), digest_size=32)
    digest.update(patches.data)
    return ImageInput(digest.digest(), patches.reshape(*patches.shape[:-2], -1), mean, deviation)
