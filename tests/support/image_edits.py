"""Image edits that near duplicate detection must match, and sample tables built from arrays."""

import io
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter

from unlearn_core.data.catalog import InMemoryArray, SampleTable

Edit = Callable[[Image.Image, Generator], Image.Image]
_BILINEAR = Image.Resampling.BILINEAR


def build_listing(values: np.ndarray, labels: np.ndarray | None = None) -> SampleTable:
    rows = np.arange(len(values))
    return SampleTable(InMemoryArray(values), rows, 0 * rows if labels is None else labels, rows.astype(str))


def encode_image(image: Image.Image, image_format: str, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=quality)
    return Image.open(buffer).convert("RGB")


def _draw_signed(rng: Generator, low: float, high: float) -> float:
    return float(rng.choice([-1, 1]) * rng.uniform(low, high))


def _resize(image: Image.Image, rng: Generator) -> Image.Image:
    width, height = (image.size * rng.uniform(0.5, 1.5, 2)).round().astype(int).tolist()
    return image.resize((width, height), _BILINEAR)


def _crop(image: Image.Image, rng: Generator, low: float, high: float) -> Image.Image:
    """Removes from `low` to `high` of the width and of the height, at a random offset."""
    removed = rng.uniform(low, high) * np.array(image.size)
    start = rng.uniform(size=2) * removed
    return image.resize(image.size, _BILINEAR, (*start, *(start + image.size - removed)))


def _shift(image: Image.Image, rng: Generator) -> Image.Image:
    x, y = rng.uniform(-0.2, 0.2, 2) * image.size
    return image.rotate(0, _BILINEAR, translate=(x, y))


def _change_color(image: Image.Image, rng: Generator) -> Image.Image:
    hsv = np.array(ImageEnhance.Color(image).enhance(rng.uniform(0.5, 1.5)).convert("HSV"))
    hsv[..., 0] += np.uint8(round(_draw_signed(rng, 5, 25)) % 256)
    return Image.frombytes("HSV", image.size, hsv.tobytes()).convert("RGB")


def _add_noise(image: Image.Image, rng: Generator, deviation: float) -> Image.Image:
    return Image.fromarray(rng.normal(np.asarray(image), deviation).clip(0, 255).astype(np.uint8))


def _add_salt_and_pepper(image: Image.Image, rng: Generator) -> Image.Image:
    values = np.array(image)
    is_replaced = rng.uniform(size=values.shape[:2]) < 0.02
    values[is_replaced] = 255 * rng.integers(2, size=(is_replaced.sum(), 1))
    return Image.fromarray(values)


def _cut_out(image: Image.Image, rng: Generator, count: int, fraction: float) -> Image.Image:
    image, size = image.copy(), np.array(image.size)
    for start in rng.uniform(0, 1 - fraction, (count, 2)):
        image.paste(0, tuple(np.r_[start * size, (start + fraction) * size].round().astype(int).tolist()))
    return image


def augment_image(image: Image.Image, rng: Generator) -> Image.Image:
    """Applies a typical Roboflow recipe: flip, crop, rotation, brightness and JPEG encoding."""
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.integers(2) else image
    image = _crop(image, rng, 0, 0.2).rotate(rng.uniform(-15, 15), _BILINEAR)
    return encode_image(ImageEnhance.Brightness(image).enhance(rng.uniform(0.75, 1.25)), "JPEG", 75)


EDITS: dict[str, Edit] = {
    "jpeg-75": lambda image, _: encode_image(image, "JPEG", 75),
    "jpeg-30": lambda image, _: encode_image(image, "JPEG", 30),
    "webp-50": lambda image, _: encode_image(image, "WEBP", 50),
    "resize": _resize,
    "flip-or-right-angle": lambda image, rng: image.transpose(Image.Transpose(rng.integers(7))),
    "rotate": lambda image, rng: image.rotate(_draw_signed(rng, 3, 15), _BILINEAR),
    "crop": lambda image, rng: _crop(image, rng, 0.05, 0.2),
    "shift": _shift,
    "brightness": lambda image, rng: ImageEnhance.Brightness(image).enhance(1 + _draw_signed(rng, 0.1, 0.4)),
    "contrast": lambda image, rng: ImageEnhance.Contrast(image).enhance(1 + _draw_signed(rng, 0.1, 0.5)),
    "color": _change_color,
    "grayscale": lambda image, _: image.convert("L").convert("RGB"),
    "blur": lambda image, rng: image.filter(ImageFilter.GaussianBlur(rng.uniform(0.01, 0.03) * image.width)),
    "noise": lambda image, rng: _add_noise(image, rng, rng.uniform(5, 15)),
    "salt-and-pepper": _add_salt_and_pepper,
    "small-cutouts": lambda image, rng: _cut_out(image, rng, 3, 0.1),
    "large-cutout": lambda image, rng: _cut_out(image, rng, 1, 0.3),
    "augmented": augment_image,
}
