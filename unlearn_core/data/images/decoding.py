"""Decodes image files, and resizes and stacks them as square uint8 arrays."""

import io
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from PIL import Image

from unlearn_core.data.images.high_bit_depth import orient_image, read_high_bit_depth, read_unsupported_tiff
from unlearn_core.data.images.portable import resize_to_square
from unlearn_core.data.images.preprocessing import (
    LEVELS_HINT,
    MAX_OVERSHOOT_FRACTION,
    ExifMode,
    ImagePreprocessing,
    IntensityRange,
)
from unlearn_core.errors import InputError

_MAX_OUTLIER_FRACTION = 0.01
"""The fraction of an image's pixels that may lie outside an inferred intensity range."""
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_MAX_ASPECT_RATIO = 1000
"""Resizing the short side to 224 pixels takes 200 MB at this ratio, and the memory grows with it."""


def decode_image(
    content: bytes, name: str, levels: IntensityRange | None = None, exif: ExifMode = "apply"
) -> Image.Image:
    """Returns an RGB image, whatever the file's format, depth and extension.

    Args:
        content: The file's bytes.
        name: The file's name, for messages.
        levels: The values that are black and white, if it has more than 8 bits a channel.
        exif: Whether to rotate it by its EXIF orientation tag.
    """
    with _translate_decode_errors(name):
        image_or_values = _open_image(content, exif)
        if isinstance(image_or_values, Image.Image):
            return orient_image(image_or_values, exif).convert("RGB")
    return Image.fromarray(_scale_to_uint8(image_or_values, levels, name)).convert("RGB")


def decode_square(content: bytes, name: str, pixels: ImagePreprocessing) -> Image.Image:
    """Decodes the file `name` from `content`, and resizes and crops it as `pixels` specifies."""
    return resize_and_crop(decode_image(content, name, pixels.levels, pixels.exif), pixels)


def read_raw_values(content: bytes, name: str) -> np.ndarray | None:
    """Returns the values in `content` if it has more than 8 bits a channel, and otherwise None."""
    with _translate_decode_errors(name):
        image_or_values = _open_image(content)
    return image_or_values if isinstance(image_or_values, np.ndarray) else None


def decode_values(content: bytes, name: str) -> Image.Image | np.ndarray:
    """Returns `content` as an upright RGB image, or as its values if it has more than 8 bits a channel."""
    with _translate_decode_errors(name):
        decoded = _open_image(content)
        return orient_image(decoded, "apply").convert("RGB") if isinstance(decoded, Image.Image) else decoded


def preview_image(content: bytes, name: str) -> Image.Image:
    """Returns an image of the size of `content`, to check readability before `levels` are known."""
    decoded = decode_values(content, name)
    return decoded if isinstance(decoded, Image.Image) else Image.new("RGB", (decoded.shape[1], len(decoded)))


@contextmanager
def _translate_decode_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError) as error:
        reason = "its format is not recognised" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{name} is not a readable image: {reason}", code="unreadable_image") from error


def _open_image(content: bytes, exif: ExifMode = "apply") -> Image.Image | np.ndarray:
    """Returns an 8-bit `content` as an unloaded image, and a high-bit-depth one as its values."""
    try:
        image = Image.open(io.BytesIO(content))
    except Image.UnidentifiedImageError:
        if content[4:8] == b"ftyp" and content[8:12] in _HEIC_BRANDS:
            raise ValueError("its format is HEIC, which Pillow cannot read; convert it to JPEG") from None
        if (values := read_unsupported_tiff(content)) is None:
            raise
        _validate_size(values.shape[1], len(values))
        return values
    _validate_size(*image.size)
    values = read_high_bit_depth(image, content, exif)
    return image if values is None else values


def _validate_size(width: int, height: int) -> None:
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"its aspect ratio exceeds {_MAX_ASPECT_RATIO:,}:1 ({width:,} x {height:,} pixels)")


def _scale_to_uint8(values: np.ndarray, levels: IntensityRange | None, name: str) -> np.ndarray:
    """Maps `values` from the range `levels` to between 0 and 255. NaN becomes black."""
    if levels is None:
        if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
            raise InputError(
                f"{name} holds {values.dtype.name} values, unlike the images that the scale was taken from, "
                f"so it is not known which are black and white. {LEVELS_HINT}",
                code="mixed_levels",
            )
        return (values >> 8).astype(np.uint8)
    normalized = (values.astype(np.float64) - levels.black) / (levels.white - levels.black)
    if not levels.stated:
        is_outlier = np.isfinite(normalized) & (
            (normalized < -MAX_OVERSHOOT_FRACTION) | (normalized > 1 + MAX_OVERSHOOT_FRACTION)
        )
        if is_outlier.mean() > _MAX_OUTLIER_FRACTION:
            raise InputError(
                f"{name} holds values such as {values[is_outlier][0]:g}, but other images suggested "
                f"{levels}. " + LEVELS_HINT,
                code="mixed_levels",
            )
    return (np.nan_to_num(normalized.clip(0, 1)) * 255).round().astype(np.uint8)


def resize_and_crop(image: Image.Image, pixels: ImagePreprocessing) -> Image.Image:
    """Makes `image` square as timm does. A square no larger than `pixels.size` is unchanged."""
    return resize_to_square(
        image, pixels.size, pixels.crop, pixels.crop_mode, pixels.interpolation, pixels.border_colour
    )


def stack_images(images: Sequence[Image.Image | np.ndarray], pixels: ImagePreprocessing) -> np.ndarray:
    """Stacks square images into an array [n, side, side, 3].

    Small images that all have one size keep it, and are upscaled a batch at a time on the device.

    Args:
        images: Results of `resize_and_crop`.
        pixels: Gives the size to which images of mixed sizes are resized.
    """
    arrays, resample = list(map(np.asarray, images)), Image.Resampling[pixels.interpolation.upper()]
    if len({array.shape for array in arrays}) > 1:
        arrays = [
            array
            if array.shape[:2] == pixels.shape
            else np.asarray(Image.fromarray(array).resize(pixels.shape[::-1], resample))
            for array in arrays
        ]
    return np.stack(arrays)


def resize_image_array(images: np.ndarray, pixels: ImagePreprocessing) -> np.ndarray:
    """Returns `images` [n, side, side, 3], resized and cropped unless `pixels` keeps their size."""
    if pixels.keeps_size(*images.shape[1:3]):
        return images
    return stack_images([resize_and_crop(Image.fromarray(image), pixels) for image in images], pixels)
