"""Encodes PNG and TIFF files at bit depths that Pillow cannot write."""

import struct
import zlib

import numpy as np


def encode_png(values):
    """Encodes `values` as a 16-bit PNG with 1 to 4 channels, with the Up filter on each row."""
    height, width, channels = np.atleast_3d(values).shape
    rows = values.astype(">u2").reshape(height, -1).view(np.uint8)
    filtered = np.diff(rows, axis=0, prepend=np.zeros_like(rows[:1]))
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\2" + row.tobytes() for row in filtered)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )


def encode_tiff(values, order="<", deflate=False, more_tags=None):
    """Encodes `values` as a single-strip TIFF in the array's dtype."""
    height, width, channels = np.atleast_3d(values).shape
    data = values.astype(values.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels >= 3 else 1],
        273: [8],
        277: [channels],
        278: [height],
        279: [len(data)],
        339: [{"u": 1, "i": 2, "f": 3}[values.dtype.kind]] * channels,
        **({338: [2]} if channels == 4 else {}),
        **(more_tags or {}),
    }
    body, entries = data + b"\0" * (len(data) % 2), b""
    for tag, tag_values in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(tag_values)}H", *tag_values)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(tag_values), packed)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + b"\0" * 4
