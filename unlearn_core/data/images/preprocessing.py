"""Converts uint8 images to a network's inputs, a batch at a time, on the device."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, field_validator
from torch import Tensor

from unlearn_core.data.images.portable import is_scaled_down, to_shape
from unlearn_core.errors import InputError
from unlearn_core.options import Options, StoredOptions

AugmentationKind = Literal["none", "crop", "flip-crop"]
CropMode = Literal["center", "squash", "border"]
ChannelOrder = Literal["rgb", "bgr"]
ExifMode = Literal["apply", "ignore"]
ImageSize = int | tuple[int, int]
"""The side of a square, or a height and a width that differ."""
ChannelValues = Annotated[tuple[float, ...], Field(strict=False)]  # JSON gives a list

_MIN_SIDE, _MAX_SIDE = 4, 2048
_RED_WEIGHT, _GREEN_WEIGHT, _BLUE_WEIGHT = 0.299, 0.587, 0.114
"""The weight of each colour in a grey level, as Pillow's mode `L` has them."""
MAX_OVERSHOOT_FRACTION = 0.1
"""The fraction of the range by which values may exceed black or white, as they do after resampling."""
LEVELS_HINT = (
    "State them with `levels: [BLACK, WHITE]` in a sweep's model.preprocess, or `unlearn import --levels`"
)


def to_image_size(size: Any) -> Any:
    """Converts a list `size` of height and width to an `ImageSize`, so that a square has one stored form."""
    if isinstance(size, list | tuple) and len(size) == 2:
        return size[0] if size[0] == size[1] else tuple(size)
    return size


def parse_image_size(value: Any) -> ImageSize | None:
    """Parses a user's image size: a side, `[HEIGHT, WIDTH]`, or either as text with a comma."""
    if value is None:
        return None
    sides = re.split("[,x]", value) if isinstance(value, str) else value if type(value) is list else [value]
    sides = [int(side) if isinstance(side, str) and side.strip().isdecimal() else side for side in sides]
    if len(sides) not in (1, 2) or not all(
        type(side) is int and _MIN_SIDE <= side <= _MAX_SIDE for side in sides
    ):
        raise InputError(
            f"the image size is a side, or HEIGHT,WIDTH, each from {_MIN_SIDE} to {_MAX_SIDE}; got {value!r}",
            code="invalid_image_size",
        )
    return to_image_size([sides[0], sides[-1]])


class IntensityRange(Options):
    """The values that are black and white in images with more than 8 bits a channel."""

    black: float
    white: float
    stated: bool = False
    """Whether the user gave them. If so, values beyond them are clipped; if not, such an image is refused."""

    def __str__(self) -> str:
        return f"{self.black:.10g} as black and {self.white:.10g} as white"


class ImagePreprocessing(StoredOptions):
    """A backbone's preprocessing. The defaults are CIFAR-10's statistics, for training from scratch."""

    dumped_if_set = ("levels", "crop_mode", "channel_order", "exif")

    size: Annotated[ImageSize, BeforeValidator(to_image_size)]
    crop: float = 1.0
    """The fraction of an image's short side that the centre crop keeps."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    mean: ChannelValues = (0.4914, 0.4824, 0.4467)
    """In `channel_order`, as `std` is. It has one value if the network takes grey images."""
    std: ChannelValues = (0.2471, 0.2435, 0.2616)
    levels: IntensityRange | None = None
    """Black and white in high-bit-depth images. If unset, an image must be 8-bit, or use all 16 bits."""
    crop_mode: CropMode = "center"
    """How an image gets the aspect ratio of `size`: by cropping, by resizing, or by padding."""
    channel_order: ChannelOrder = "rgb"
    """The order of the network's input channels. Decoded images are always RGB."""
    exif: ExifMode = "apply"
    """Whether decoding rotates an image by its EXIF orientation tag."""

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of the network's input."""
        return to_shape(self.size)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The shape of one image as the network gets it."""
        return self.channels, *self.shape

    @property
    def border_colour(self) -> tuple[int, int, int]:
        """The RGB colour with which `crop_mode="border"` pads, which the network receives as zeros."""
        first_channel, green, last_channel = (round(255 * mean) for mean in self.with_channels(3).mean)
        return (
            (last_channel, green, first_channel)
            if self.channel_order == "bgr"
            else (first_channel, green, last_channel)
        )

    def keeps_size(self, height: int, width: int) -> bool:
        """Whether decoding leaves an image of this `height` and `width` for the device to upscale."""
        return is_scaled_down(height, width, self.shape)

    def to_options(self) -> dict[str, Any]:
        """Returns the values of the `unlearn import` options that give this preprocessing."""
        return {
            "image_size": self.size if isinstance(self.size, int) else list(self.size),
            "crop_mode": self.crop_mode,
            "crop": self.crop,
            "interpolation": self.interpolation,
            "exif": self.exif,
            **({"channels": 1} if self.channels == 1 else {"channel_order": self.channel_order}),
            "mean": list(self.mean),
            "std": list(self.std),
            **({"levels": [self.levels.black, self.levels.white]} if self.levels else {}),
        }

    def describe(self) -> str:
        """Returns this preprocessing as one line of `unlearn import` options."""
        return format_flags(self.to_options())

    def with_channels(self, channels: int) -> "ImagePreprocessing":
        """Returns this preprocessing for 1 or 3 `channels`. Grey uses the colours' mean statistics."""
        if channels == self.channels:
            return self
        statistics = {"mean": self.mean, "std": self.std}
        return self.model_copy(
            update={
                name: (round(sum(values) / len(values), 6),) * channels for name, values in statistics.items()
            }
        )

    def upscale_images(self, images: Tensor) -> Tensor:
        """Converts uint8 `images` [B, H, W, 3] to channels-last floats [B, 3, *shape], 0 to 255."""
        x = images.permute(0, 3, 1, 2).float()
        if x.shape[2:] == self.shape:
            return x
        return F.interpolate(x, size=self.shape, mode=self.interpolation).clamp_(0, 255)

    def resize_to_side(self, images: Tensor, side: int) -> Tensor:
        """Upscales uint8 `images` [B, H, W, 3] to the height `side`, so that they stack with larger ones."""
        if images.shape[1] == side:
            return images
        upscaled = self.model_copy(
            update={"size": (side, side * self.shape[1] // self.shape[0])}
        ).upscale_images(images)
        return upscaled.round().byte().permute(0, 2, 3, 1).contiguous()

    def to_inputs(self, images: Tensor) -> Tensor:
        """Converts uint8 `images` [B, H, W, 3] to normalised inputs [B, *input_shape]."""
        if self.channel_order == "bgr":
            images = images.flip(3)
        (offset, scale), x = _get_offset_and_scale(self, images.device), self.upscale_images(images)
        if self.channels == 1:
            x = _RED_WEIGHT * x[:, :1] + _GREEN_WEIGHT * x[:, 1:2] + _BLUE_WEIGHT * x[:, 2:]
        return torch.addcmul(offset, x, scale)

    def compute_bounds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns black and white as network inputs on `device`, each [channels, 1, 1]."""
        mean, std = torch.tensor([self.mean, self.std]).to(device).view(2, -1, 1, 1)
        return -mean / std, (1 - mean) / std


IMAGENET_PREPROCESSING = ImagePreprocessing(
    size=224, crop=0.875, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
)
"""The usual preprocessing of ImageNet."""


def format_flags(options: Mapping[str, Any]) -> str:
    """Formats `options` as command-line flags, such as `--crop 1 --mean 0.4,0.5,0.6`, without rounding."""

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(format_value, value if len(set(value)) > 1 else value[:1]))
        return str(value).removesuffix(".0")

    return " ".join(f"--{name.replace('_', '-')} {format_value(value)}" for name, value in options.items())


def compute_crop_fraction(size: int, resized: int) -> float:
    """Returns the `crop` with which an image is resized to `resized` and then cropped to `size`."""
    fraction = size / resized
    return fraction if int(size / fraction) == resized else math.nextafter(fraction, 0)


@cache
def _get_offset_and_scale(pixels: ImagePreprocessing, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns black and the step of one grey level, cached since a copy for each batch stalls a GPU."""
    low, high = pixels.compute_bounds(device)
    return low, (high - low) / 255


class PreprocessingOverrides(Options):
    """A user's changes to a backbone's preprocessing."""

    mean: list[float] | None = None
    std: list[Annotated[float, Field(gt=0)]] | None = None
    crop: float | None = Field(None, gt=0, le=1)
    crop_mode: CropMode | None = None
    interpolation: Literal["bilinear", "bicubic"] | None = None
    levels: list[float] | None = None
    """The values that are black and white in float, 16-bit and 32-bit images."""
    channel_order: ChannelOrder | None = None
    exif: ExifMode | None = None

    @field_validator("mean", "std")
    @classmethod
    def _validate_channel_count(cls, values: list[float] | None) -> list[float] | None:
        if values is not None and len(values) not in (1, 3):
            raise ValueError(
                f"give one value for all channels, or one for each of the three channels; got {values}"
            )
        return values

    @field_validator("levels")
    @classmethod
    def _validate_levels(cls, levels: list[float] | None) -> list[float] | None:
        if levels is not None and (len(levels) != 2 or levels[0] >= levels[1]):
            raise ValueError(f"give two levels, the value of black and the higher one of white; got {levels}")
        return levels

    def apply_to(self, pixels: ImagePreprocessing) -> ImagePreprocessing:
        """Returns `pixels` with each field that is set here overridden."""
        overrides = self.model_dump(exclude_none=True).items()
        changes: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in overrides
        }
        for name in changes.keys() & {"mean", "std"}:
            if len(set(changes[name])) == 1:
                changes[name] = changes[name][:1] * pixels.channels
            elif pixels.channels == 1:
                raise InputError(
                    f"the network takes one channel, so its {name} is one value", code="channel_mismatch"
                )
        if self.channel_order == "bgr" and pixels.channels == 1:
            raise InputError(
                "channel order bgr needs 3 input channels, and the network has 1", code="channel_mismatch"
            )
        if self.levels:
            changes["levels"] = IntensityRange(black=self.levels[0], white=self.levels[1], stated=True)
        return pixels.model_copy(update=changes)


def draw_augmentation_params(
    count: int, augment: AugmentationKind, generator: torch.Generator
) -> Tensor | None:
    """Draws augmentation parameters [count, 3], or returns None if `augment` is "none".

    Each value is from 0 to 1: the vertical shift, the horizontal shift, and a flip if above 0.5.

    Args:
        count: The number of images.
        augment: The kind of augmentation.
        generator: The source of randomness.
    """
    if augment == "none":
        return None
    params = torch.rand(count, 3, generator=generator)
    if augment == "crop":
        params[:, 2] = 0
    return params


def apply_augmentation(images: Tensor, augmentation_params: Tensor) -> Tensor:
    """Pads images by reflection by an eighth of their side, crops them and flips some, in one gather.

    Args:
        images: [B, H, W, 3].
        augmentation_params: [B, 3] from `draw_augmentation_params`.
    """
    count, height, width = images.shape[:3]

    def shift_coordinates(length: int, params: Tensor) -> Tensor:
        pad = length // 8
        shifts = (params * (2 * pad + 1)).long() - pad
        coordinates = (torch.arange(length, device=images.device) + shifts[:, :, None]).abs()
        return length - 1 - (length - 1 - coordinates).abs()

    if height == width:  # one call serves both axes, which halves the kernel launches
        rows, columns = shift_coordinates(height, augmentation_params[:, :2]).unbind(1)
    else:
        rows = shift_coordinates(height, augmentation_params[:, :1])[:, 0]
        columns = shift_coordinates(width, augmentation_params[:, 1:2])[:, 0]
    columns = torch.where(augmentation_params[:, 2:] > 0.5, columns.flip(1), columns)
    image_offsets = torch.arange(count, device=images.device)[:, None, None] * (height * width)
    pixel_indices = image_offsets + rows[:, :, None] * width + columns[:, None, :]
    return images.reshape(-1, 3).index_select(0, pixel_indices.flatten()).view(images.shape)
