"""Pillow's private interfaces still do what the product relies on."""

import io
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import orchestration
import unlearn_core
from tests.support.deep_images import encode_png, encode_tiff
from unlearn_core.data.images.pillow_private import get_pixel_layout, open_with_layout

VALUES = np.arange(12, dtype=np.uint16).reshape(2, 2, 3) * 5003


@pytest.mark.parametrize(
    ("content", "layout", "opposite"),
    [(encode_png(VALUES), "RGB;16B", "RGB;16L"), (encode_tiff(VALUES, "<"), "RGB;16L", "RGB;16B")],
    ids=["PNG", "TIFF"],
)
def test_opposite_byte_order_gives_low_bytes(content, layout, opposite):
    assert get_pixel_layout(Image.open(io.BytesIO(content))) == layout
    np.testing.assert_array_equal(open_with_layout(io.BytesIO(content), layout), VALUES >> 8)
    np.testing.assert_array_equal(open_with_layout(io.BytesIO(content), opposite), VALUES & 255)


def test_another_format_has_no_layout():
    Image.new("RGB", (2, 2)).save(file := io.BytesIO(), "JPEG")
    assert get_pixel_layout(Image.open(file)) is None


def test_tile_attribute_is_used_in_one_module():
    directories = [Path(*package.__path__) for package in (unlearn_core, orchestration)]
    files = [path for directory in directories for path in directory.rglob("*.py")]
    file_names = {path.name for path in files if re.search(r"\.tile\b", path.read_text("utf-8"))}
    assert file_names == {"pillow_private.py"}
