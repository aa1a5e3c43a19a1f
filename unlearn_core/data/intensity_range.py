"""Infers the black and white values of a data set of float, 16-bit or 32-bit images.

A file does not record them: 16 bits often hold 10 or 12, and floats may range to 1 or to 255. One range
serves the whole data set, because scaling each image separately would erase differences in brightness.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unlearn_core.data.images.decoding import read_raw_values
from unlearn_core.data.images.preprocessing import (
    LEVELS_HINT,
    MAX_OVERSHOOT_FRACTION,
    ImagePreprocessing,
    IntensityRange,
)
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.errors import InputError

_PROBE_COUNT, _SAMPLE_COUNT = 64, 512
"""The number of images opened: `_PROBE_COUNT` if all of those are 8-bit, and otherwise `_SAMPLE_COUNT`."""
_UINT16_RANGE = IntensityRange(black=0, white=65535)


@dataclass(frozen=True)
class _ImageStatistics:
    """The range of the finite values of one image."""

    name: str
    low: float
    high: float
    bright: float
    """The 99th percentile, which is robust to a few outlier pixels."""
    is_float: bool
    is_whole: bool


def infer_intensity_range(
    pixels: ImagePreprocessing, images: EncodedImages, rows: np.ndarray | None = None
) -> ImagePreprocessing:
    """Returns `pixels` with the `levels` that `images` need.

    It is unchanged if it has `levels` already, or if the images have 8 bits or use all of 16.

    Args:
        pixels: A model's preprocessing.
        images: Training images, of which at most `_SAMPLE_COUNT` are sampled.
        rows: The indices in `images` that may be read. By default, all.

    Raises:
        InputError: If the values fit no standard range.
    """
    if pixels.levels or not images.may_be_deep:
        return pixels
    indices = np.arange(len(images)) if rows is None else rows
    image_statistics = _collect_statistics(images, _sample_evenly(indices.tolist(), _SAMPLE_COUNT))
    if not image_statistics:
        return pixels
    levels = _select_range(image_statistics, images.root)
    if levels == _UINT16_RANGE and not image_statistics[0].is_float:
        return pixels
    return pixels.model_copy(update={"levels": levels})


def _sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Returns at most `count` evenly spaced `items`, to cover a list that is sorted by class."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def _collect_statistics(images: EncodedImages, rows: Sequence[int]) -> list[_ImageStatistics]:
    """Returns statistics of the high-bit-depth images at `rows`. Unreadable ones are reported later."""

    def measure_file(content: bytes, location: str) -> _ImageStatistics | None:
        values = read_raw_values(content, location)
        return (
            None if values is None else _compute_statistics(location.removeprefix(f"{images.root}/"), values)
        )

    def measure_rows(sampled_rows: Sequence[int]) -> list[_ImageStatistics]:
        results = images.select_rows(np.array(sampled_rows, np.int64)).map_files(measure_file)
        return [result.value for result in results if isinstance(result.value, _ImageStatistics)]

    return measure_rows(rows) if measure_rows(_sample_evenly(rows, _PROBE_COUNT)) else []


def _compute_statistics(name: str, values: np.ndarray) -> _ImageStatistics:
    is_float = values.dtype.kind == "f"
    finite = values[np.isfinite(values)] if is_float else values
    if not finite.size:
        finite = np.zeros(1)
    percentile_99 = float(np.percentile(finite, 99, method="lower"))
    is_integral = not is_float or bool((finite == finite.round()).all())
    return _ImageStatistics(
        name, float(finite.min()), float(finite.max()), percentile_99, is_float, is_integral
    )


def _select_range(image_statistics: list[_ImageStatistics], root: str) -> IntensityRange:
    low, high = min(entry.low for entry in image_statistics), max(entry.high for entry in image_statistics)
    brightest = max(image_statistics, key=lambda entry: entry.high)

    def build_error(reason: str) -> InputError:
        return InputError(
            f"cannot tell which values are black and white in the images of {root}: "
            f"they run from {low:g} to {high:g}, {reason}. {LEVELS_HINT}",
            code="unknown_levels",
        )

    if mismatched := next(
        (entry for entry in image_statistics if entry.is_float != brightest.is_float), None
    ):
        raise build_error(f"and of {brightest.name} and {mismatched.name} one holds floats and one integers")
    levels = _find_float_range(low, high) if brightest.is_float else None
    if levels is None and all(entry.is_whole for entry in image_statistics):
        levels = _find_integer_range(low, high)
    if levels is None:
        raise build_error("which is no usual scale")
    if levels.white > 1:
        for image in image_statistics:
            if not image.is_whole and 1 / 2 < image.high <= 1 + MAX_OVERSHOOT_FRACTION:
                raise build_error(f"but {image.name} seems to be on a scale from 0 to 1")
    median_brightness = statistics.median(entry.bright for entry in image_statistics)
    if median_brightness - levels.black <= (levels.white - levels.black) / 16:
        raise build_error(f"but most would be nearly black on the scale that {brightest.name} needs")
    return levels


def _find_float_range(low: float, high: float) -> IntensityRange | None:
    """Returns the standard range of which `low` to `high` fills at least an eighth, with overshoot."""
    for white in (1, 255):
        if (
            low >= -MAX_OVERSHOOT_FRACTION * white
            and white / 8 <= high <= (1 + MAX_OVERSHOOT_FRACTION) * white
        ):
            return IntensityRange(black=0, white=white)
    if -1 - MAX_OVERSHOOT_FRACTION <= low <= -1 / 2 and 1 / 2 <= high <= 1 + MAX_OVERSHOOT_FRACTION:
        return IntensityRange(black=-1, white=1)
    return None


def _find_integer_range(low: float, high: float) -> IntensityRange | None:
    """Returns the range of the fewest bits, from 8 to 32, that holds `low` to `high`."""
    if low < 0:
        # Negative values are often measurements, such as a CT scan's, with no black or white of their own.
        fills_16_bits = -(2**15) <= low < -(2**14) and 2**14 <= high < 2**15
        return IntensityRange(black=-(2**15), white=2**15 - 1) if fills_16_bits else None
    bits = max(8, int(high).bit_length())
    if bits % 2 and high < 0.9 * 2**bits:  # odd depths are rare, so this is more likely a dim data set
        bits += 1
    return IntensityRange(black=0, white=2**bits - 1) if bits <= 32 else None
