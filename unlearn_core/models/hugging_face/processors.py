"""Converts an image processor to `ImagePreprocessing`, and back.

Each processor class interprets its settings differently. So a processor is measured from its outputs on a
few synthetic images, and the result is verified on one more.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from unlearn_core.data.images.decoding import resize_and_crop, stack_images
from unlearn_core.data.images.preprocessing import ImagePreprocessing, compute_crop_fraction
from unlearn_core.errors import InputError
from unlearn_core.models.hugging_face.repositories import PROCESSOR_FILE, PROCESSOR_FILES, ModelRepository
from unlearn_core.models.hugging_face.serialization import silence_transformers

_PROBE_HEIGHT, _PROBE_WIDTH = 800, 1200
_TOLERANCE = 0.02
"""The mean difference, as a fraction of white, up to which two preprocessings count as equal."""


def read_processor(
    repository: ModelRepository, config: Any
) -> tuple[ImagePreprocessing | None, dict[str, Any] | None]:
    """Returns a model's preprocessing and its `preprocessor_config.json`, each None if it has none."""
    from transformers import AutoImageProcessor

    directory = repository.directory
    if not (
        any((directory / name).is_file() for name in PROCESSOR_FILES) or hasattr(config, "pretrained_cfg")
    ):
        return None, None
    mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
    try:
        with silence_transformers():
            processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
            pixels = _measure_preprocessing(
                lambda image: processor(image.convert(mode), return_tensors="pt")["pixel_values"][0].float(),
                is_bicubic=_is_bicubic(processor),
            )
    except Exception as error:  # each class of processor has errors of its own
        raise InputError(
            f"cannot use the image processor of {repository.display_name}: {error!s:.200}. "
            "State the image size, mean and std yourself",
            code="unsupported_preprocessing",
        ) from error
    return pixels, json.loads((directory / PROCESSOR_FILE).read_bytes()) if (
        directory / PROCESSOR_FILE
    ).is_file() else None


def build_processor_config(pixels: ImagePreprocessing) -> dict[str, Any] | None:
    """Returns a `preprocessor_config.json` that does this preprocessing, if one can.

    A processor takes decoded images, so `pixels.exif` is for its caller to follow.
    """
    if pixels.crop_mode == "border" or pixels.channel_order == "bgr":
        return None
    if pixels.crop_mode == "center" and not isinstance(pixels.size, int):
        return None
    resized_shape = [int(side / pixels.crop) for side in pixels.shape]
    sides = ("height", "width") if pixels.crop_mode == "squash" else ("shortest_edge",)
    return {
        "image_processor_type": "BitImageProcessor",
        "size": dict(zip(sides, resized_shape, strict=False)),
        "crop_size": {"height": pixels.shape[0], "width": pixels.shape[1]},
        "resample": Image.Resampling[pixels.interpolation.upper()].value,
        "image_mean": list(pixels.mean),
        "image_std": list(pixels.std),
        "do_convert_rgb": pixels.channels == 3,
    }


def _is_bicubic(processor: Any) -> bool:
    timm_interpolation = getattr(processor, "data_config", {}).get("interpolation")
    return timm_interpolation == "bicubic" or getattr(processor, "resample", None) == Image.Resampling.BICUBIC


def _measure_preprocessing(process: Callable[[Image.Image], Tensor], is_bicubic: bool) -> ImagePreprocessing:
    vertical_ramp, horizontal_ramp = np.meshgrid(
        np.linspace(0, 255, _PROBE_HEIGHT), np.linspace(0, 255, _PROBE_WIDTH), indexing="ij"
    )
    black, white = (process(_to_rgb_image(np.full_like(vertical_ramp, level))).double() for level in (0, 255))
    if black.ndim != 3 or black.shape[1] != black.shape[2]:
        raise ValueError("it does not give square images of one size")
    size, low, span = black.shape[-1], black.mean((1, 2)), (white - black).mean((1, 2))

    def measure_crop_fraction(ramp: np.ndarray, cross_ramp: np.ndarray, axis: int) -> float:
        """The slope of `ramp` gives the uncropped fraction. `cross_ramp` averages out rounding."""
        profile = (
            ((process(_to_rgb_image(0.9 * ramp + 0.1 * cross_ramp))[0] - low[0]) / span[0]).mean(axis).numpy()
        )
        inner_indices = np.arange(size // 8 + 1, size - size // 8 - 1)
        return float(np.polyfit(inner_indices, profile[inner_indices], 1)[0] * size / 0.9)

    height_fraction, width_fraction = (
        measure_crop_fraction(vertical_ramp, horizontal_ramp, 1),
        measure_crop_fraction(horizontal_ramp, vertical_ramp, 0),
    )
    pixels = ImagePreprocessing(
        size=size,
        crop=compute_crop_fraction(size, max(round(size / height_fraction), size)),
        crop_mode="squash" if width_fraction > 0.9 * height_fraction else "center",
        interpolation="bicubic" if is_bicubic else "bilinear",
        mean=tuple(round(value, 5) + 0.0 for value in (-low / span).tolist()),
        std=tuple(float(f"{value:.5g}") for value in (1 / span).tolist()),
    )
    test_image = _to_rgb_image(np.stack([horizontal_ramp, vertical_ramp, 255 - horizontal_ramp], 2))
    stacked, expected = (
        torch.tensor(stack_images([resize_and_crop(test_image, pixels)], pixels)),
        process(test_image),
    )
    for order in ("rgb", "bgr")[: pixels.channels]:
        candidate = pixels.model_copy(update={"channel_order": order})
        if (
            (candidate.to_inputs(stacked)[0] - expected).abs().mean((1, 2)) / span
        ).max() <= _TOLERANCE + 0.5 / size:
            return candidate
    raise ValueError("it does more than resize, crop, reorder the channels and normalise")


def _to_rgb_image(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().astype(np.uint8)).convert("RGB")
