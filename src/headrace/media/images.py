"""Decodes image files to upright RGB, and cuts images into the patches that a vision tower takes."""

import contextlib
import hashlib
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from headrace.core.errors import RequestError
from headrace.core.multimodal import ImageInput

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # This is JPEG's limit. Pillow's memory and time also grow with the number of rows and columns.
BAND_PIXELS = 1 << 21  # Colours are converted in bands of this size, so that no step copies the whole image.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def open_image(data: bytes) -> Image.Image:
    """Decodes a file to an upright RGB image, on white where it is transparent. It takes an animation's first frame."""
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
        raise RequestError(f"it is not an image in {', '.join(FORMATS[:-1])} or {FORMATS[-1]}") from error
    except Exception as error:  # Each of Pillow's decoders raises its own kinds of error.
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
    if image.mode.startswith("I"):  # This is 16-bit grey, which Pillow would clip at 255 instead of scaling.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def patchify(
    frames: Sequence[Image.Image], *, patch_size: int, merge_size: int, mean: tuple[float, ...], std: tuple[float, ...]
) -> ImageInput:
    """Cuts a still image, or a group of video frames, into square patches of `patch_size` pixels.

    Each square of `merge_size` x `merge_size` patches will become one token, and the frames' sides must be whole
    numbers of those. The pixels stay bytes: the vision tower normalises them with `mean` and `std`.
    """
    pixels = np.stack([np.asarray(frame) for frame in frames])
    num_frames, height, width, num_colors = pixels.shape
    token_rows = height // (merge_size * patch_size)
    token_columns = width // (merge_size * patch_size)
    grid = pixels.reshape(
        num_frames, token_rows, merge_size, patch_size, token_columns, merge_size, patch_size, num_colors
    )
    # [token rows, token columns, patch rows, patch columns, colours, frames, pixel rows, pixel columns]
    patches = np.ascontiguousarray(grid.transpose(1, 4, 2, 5, 7, 0, 3, 6))
    # The hash identifies the image in the encoder cache and in the prefix cache, on disk too.
    digest = hashlib.blake2b(repr((patches.shape, mean, std)).encode(), digest_size=32)
    digest.update(patches.data)
    return ImageInput(digest.digest(), patches.reshape(*patches.shape[:-2], -1), mean, std)
