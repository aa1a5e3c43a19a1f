"""The image operations that this package shares with the `load.py` of each model directory.

The text of each function here and in `pillow_private` is copied into `load.py`. So it may use only those
functions and the names that `model_directory/loader_template.py` imports.
"""

import sys
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from unlearn_core.data.images.pillow_private import get_pixel_layout, open_with_layout


def read_high_bit_depth_grey(
    image: Image.Image, orient: Callable[[Image.Image], Image.Image]
) -> np.ndarray | None:
    """Returns the values [H, W] of `orient(image)`, or None unless it has an integer or float mode."""
    if not image.mode.startswith(("I", "F")):
        return None
    tags, bits_per_sample_tag, sample_format_tag = getattr(image, "tag_v2", {}), 258, 339
    is_unsigned = tags.get(bits_per_sample_tag) == (32,) and tags.get(sample_format_tag, (1,)) == (1,)
    values = np.asarray(orient(image))
    return values.view(np.uint32) if is_unsigned else values  # Pillow's 32-bit integers are all signed


def read_16_bit_colour(
    image: Image.Image, file: str | IO[bytes], orient: Callable[[Image.Image], Image.Image]
) -> np.ndarray | None:
    """Returns the values of a 16-bit `image` with colour or alpha, or None for any other.

    Pillow keeps the high bytes, so `file` is read again in the opposite byte order for the low ones.

    Args:
        image: The result of `Image.open(file)`, not yet loaded.
        file: Its path or binary stream.
        orient: Rotates each decoded image.
    """

    def decode_with_layout(layout: str) -> np.ndarray:
        return np.asarray(orient(open_with_layout(file, layout))).astype(np.uint16)

    layout = get_pixel_layout(image) or ""
    if layout == "LA;16B":
        grey = decode_with_layout("RGBA")  # the two bytes of the grey level, then those of the alpha
        return grey[..., 0] << 8 | grey[..., 1]
    bands, _, byte_order = layout.partition(";16")
    if not byte_order or bands not in ("RGB", "RGBA", "RGBX"):
        return None
    is_little_endian = byte_order == "L" or (byte_order == "N" and sys.byteorder == "little")
    low_bytes = decode_with_layout(f"{bands};16{'B' if is_little_endian else 'L'}")
    return (decode_with_layout(layout) << 8 | low_bytes)[..., :3]


def to_shape(size: int | Sequence[int]) -> tuple[int, int]:
    """Returns the height and width that `size` states, as one side or as both."""
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def is_scaled_down(height: int, width: int, shape: tuple[int, int]) -> bool:
    """Whether `height` and `width` have the aspect ratio of `shape`, and do not exceed it."""
    return height * shape[1] == width * shape[0] and height <= shape[0]


def resize_to_square(
    image: Image.Image,
    size: int | Sequence[int],
    crop: float,
    crop_mode: str,
    interpolation: str,
    border_colour: tuple[int, ...],
) -> Image.Image:
    """Resizes and crops `image` as timm does, given the `pixels` fields of `model.json` with these names.

    An image that `is_scaled_down` is unchanged. `border_colour` pads if `crop_mode` is "border".
    """
    (width, height), (input_height, input_width) = image.size, to_shape(size)
    if is_scaled_down(height, width, (input_height, input_width)):
        return image
    resized_height, resized_width = int(input_height / crop), int(input_width / crop)
    resample = Image.Resampling[interpolation.upper()]
    if crop_mode == "squash":
        image = image.resize((resized_width, resized_height), resample)
    elif crop_mode == "border":
        ratio = max(width / resized_width, height / resized_height)
        image = image.resize((max(round(width / ratio), 1), max(round(height / ratio), 1)), resample)
        pad_width, pad_height = max(input_width - image.width, 0), max(input_height - image.height, 0)
        borders = (pad_width // 2, pad_height // 2, (pad_width + 1) // 2, (pad_height + 1) // 2)
        image = ImageOps.expand(image, borders, border_colour)
    elif width * resized_height >= height * resized_width:
        image = image.resize((width * resized_height // height, resized_height), resample)
    else:
        image = image.resize((resized_width, height * resized_width // width), resample)
    left, top = round((image.width - input_width) / 2), round((image.height - input_height) / 2)
    return image.crop((left, top, left + input_width, top + input_height))
