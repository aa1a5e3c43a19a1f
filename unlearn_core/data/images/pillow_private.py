"""Every use of a private interface of Pillow: the `tile` list that configures its decoders.

The text of each function is copied into `load.py`; see `portable`.
"""

from typing import IO, Any

from PIL import Image


def get_pixel_layout(image: Image.Image) -> str | None:
    """Returns Pillow's raw mode for the pixels of a PNG or TIFF file, such as `RGB;16B`.

    Args:
        image: The result of `Image.open`. One that is already loaded, or has another format, returns None.
    """
    tiles = getattr(image, "tile", None)
    if image.format not in ("PNG", "TIFF") or not tiles:
        return None
    arguments = tiles[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def open_with_layout(file: str | IO[bytes], layout: str) -> Image.Image:
    """Opens a PNG or TIFF file with its raw mode overridden.

    Args:
        file: Its path or binary stream.
        layout: A raw mode as from `get_pixel_layout`, with as many bytes per pixel as the file's.
    """
    image: Any = Image.open(file)
    image.tile = [
        tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
        for tile in image.tile
    ]
    return image
