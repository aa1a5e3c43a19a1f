"""Reads the stored values of images with more than 8 bits a channel, which Pillow would truncate."""

import io
import struct
from functools import partial

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL import TiffImagePlugin as tiff
from PIL.TiffImagePlugin import BITSPERSAMPLE, PLANAR_CONFIGURATION

from unlearn_core.data.images.portable import read_16_bit_colour, read_high_bit_depth_grey
from unlearn_core.data.images.preprocessing import ExifMode


def orient_image(image: Image.Image, exif: ExifMode) -> Image.Image:
    """Returns `image`, rotated in place by its EXIF orientation tag unless `exif` is "ignore"."""
    if exif == "apply":
        ImageOps.exif_transpose(image, in_place=True)
    return image


def read_high_bit_depth(image: Image.Image, content: bytes, exif: ExifMode = "apply") -> np.ndarray | None:
    """Returns the values, [H, W] or [H, W, 3]. An 8-bit image returns None, and stays unloaded.

    Args:
        image: The result of `Image.open`, not yet loaded.
        content: The bytes of its file.
        exif: Whether to rotate the values by the EXIF orientation tag.
    """
    tags, orient = getattr(image, "tag_v2", {}), partial(orient_image, exif=exif)
    if (values := read_high_bit_depth_grey(image, orient)) is not None:
        return values
    if tags.get(PLANAR_CONFIGURATION) == 2 and 16 in tags.get(BITSPERSAMPLE, ()):
        raise ValueError("its 16-bit channels are stored as separate planes; save it with them interleaved")
    return read_16_bit_colour(image, io.BytesIO(content), orient)


_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_DTYPE_KINDS = {1: "u", 2: "i", 3: "f"}
_GREY, _RGB = 1, 2
_LONG, _ENTRY_BYTES, _UNUSED_TAG = 4, 12, 65000
# Unsupported features, by a tag whose value is 1 if the file does not use them.
_UNSUPPORTED_FEATURES = {
    tiff.PLANAR_CONFIGURATION: "separate colour planes",
    tiff.PREDICTOR: "a compression predictor",
    ExifTags.Base.Orientation: "a rotation",
}


def read_unsupported_tiff(content: bytes) -> np.ndarray | None:
    """Returns the values, [H, W] or [H, W, 3], of a TIFF that Pillow has no mode for, or else None.

    That covers float, signed or 32-bit colour, and 16- or 64-bit floats. Pillow can still decompress them:
    the header of `content` is rewritten to describe an 8-bit grey image with one column for each byte of a
    row, and those bytes are then reinterpreted with the file's dtype.
    """
    byte_order = _BYTE_ORDERS.get(content[:4])
    if byte_order is None or len(content) < 8:
        return None
    tags = tiff.ImageFileDirectory_v2(content[:8])
    directory_offset, file = tags.next, io.BytesIO(content)
    file.seek(directory_offset)
    tags.load(file)
    bits, channels = set(tags.get(tiff.BITSPERSAMPLE, ())), tags.get(tiff.SAMPLESPERPIXEL, 1)
    dtype_kind = _DTYPE_KINDS.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0])
    if bits not in ({16}, {32}, {64}) or dtype_kind is None or tiff.IMAGEWIDTH not in tags:
        return None
    photometric = tags.get(tiff.PHOTOMETRIC_INTERPRETATION)
    if (photometric, channels) not in ((_GREY, 1), (_GREY, 3), (_RGB, 3), (_RGB, 4)):
        raise ValueError(f"its {channels} channels are neither grey nor RGB")
    for tag, feature in _UNSUPPORTED_FEATURES.items():
        if tags.get(tag, 1) != 1:
            raise ValueError(
                f"a TIFF with numbers of this type cannot be read with {feature}; save it without"
            )

    dtype = np.dtype(f"{byte_order}{dtype_kind}{bits.pop() // 8}")
    tag_values = {tiff.BITSPERSAMPLE: 8, tiff.SAMPLESPERPIXEL: 1, tiff.SAMPLEFORMAT: 1}
    tag_values[tiff.PHOTOMETRIC_INTERPRETATION] = _GREY
    for tag in {tiff.IMAGEWIDTH, tiff.TILEWIDTH} & set(tags):
        tag_values[tag] = tags[tag] * channels * dtype.itemsize
    rows = np.asarray(Image.open(io.BytesIO(_patch_tags(content, byte_order, directory_offset, tag_values))))
    values = rows.view(dtype).reshape(len(rows), -1, channels)
    return values[..., 0] if channels == 1 else values[..., :3]


def _patch_tags(content: bytes, byte_order: str, directory_offset: int, tag_values: dict[int, int]) -> bytes:
    """Returns `content` with `tag_values` set at `directory_offset`, and with no extra samples."""
    patched = bytearray(content)
    (entry_count,) = struct.unpack_from(f"{byte_order}H", content, directory_offset)
    for entry_offset in range(
        directory_offset + 2, directory_offset + 2 + entry_count * _ENTRY_BYTES, _ENTRY_BYTES
    ):
        (tag,) = struct.unpack_from(f"{byte_order}H", content, entry_offset)
        if tag in tag_values:
            struct.pack_into(f"{byte_order}HHII", patched, entry_offset, tag, _LONG, 1, tag_values[tag])
        elif tag == tiff.EXTRASAMPLES:
            struct.pack_into(f"{byte_order}H", patched, entry_offset, _UNUSED_TAG)
    return bytes(patched)
