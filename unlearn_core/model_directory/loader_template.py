"""Loads the model in this directory. It needs only torch, safetensors and the network's own library.

from load import classes, load, preprocess

model = load()
scores = model(preprocess(PIL.Image.open("cat.jpg"))[None])  # or model(vectors)
print(classes()[scores.argmax()])
"""

from __future__ import annotations

import json
import sys  # noqa: F401
from collections.abc import Callable, Sequence  # noqa: F401
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any  # noqa: F401

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from unlearn_core.data.images.portable import (
    read_16_bit_colour,
    read_high_bit_depth_grey,
    resize_to_square,
    to_shape,
)

with suppress(ImportError):  # only `preprocess` needs these
    import numpy as np
    from PIL import Image, ImageOps

MODEL_DIRECTORY = Path(__file__).parent


def _read_metadata(directory: str | Path) -> dict[str, Any]:
    return json.loads(Path(directory, "model.json").read_text(encoding="utf-8"))


def classes(folder: str | Path = MODEL_DIRECTORY) -> list[str]:
    """Returns the names of the classes, in the order of the model's scores."""
    return _read_metadata(folder)["classes"]


def load(folder: str | Path = MODEL_DIRECTORY) -> nn.Module:
    """Returns the model in evaluation mode. It maps a batch of inputs to a score for each class.

    A model that came with one logit gives only that, which is the second class's.
    """
    metadata = _read_metadata(folder)
    if metadata["layout"] == "whole" and metadata["network"] and "config" in metadata["network"]:
        return _HuggingFaceClassifier(folder).eval()
    weights = load_file(Path(folder, "model.safetensors"))
    if metadata["layout"] == "parts":
        model: nn.Module = _PartsClassifier(metadata, weights)
    elif metadata["network"]:
        model = _build_network(metadata["network"])
    else:
        model = nn.Linear(
            metadata["width"], 1 if metadata.get("one_logit") else len(metadata["classes"]), metadata["bias"]
        )
    model.load_state_dict(weights, strict=True)
    return model.eval()


def preprocess(image: Any, folder: str | Path = MODEL_DIRECTORY) -> Tensor:
    """Returns an image as the model's input, [channels, height, width].

    Give what `PIL.Image.open` returns, unconverted, since Pillow drops the low bytes of 16-bit colour. For a
    file that Pillow cannot open, such as a float colour TIFF, give its values as an array [H, W, 3].
    Give RGB even if the model takes BGR: the channels are reordered here.
    """
    import_module("PIL.Image")  # raises `ModuleNotFoundError` if Pillow is missing
    pixels = _read_metadata(folder)["network"]["pixels"]
    size, mode, levels = pixels["size"], pixels["interpolation"], pixels.get("levels")
    orient = (lambda image: image) if pixels.get("exif") == "ignore" else ImageOps.exif_transpose
    values = (
        image if isinstance(image, np.ndarray) else _read_pixel_values(image, orient, low_bytes=bool(levels))
    )
    image = Image.fromarray(_to_uint8(values, levels)).convert("RGB")
    colour = tuple(round(255 * mean) for mean in (pixels["mean"] * 3)[:3])
    colour = colour[::-1] if pixels.get("channel_order") == "bgr" else colour
    image = resize_to_square(image, size, pixels["crop"], pixels.get("crop_mode", "center"), mode, colour)
    x = torch.tensor(np.asarray(image)).permute(2, 0, 1).float()
    if pixels.get("channel_order") == "bgr":
        x = x.flip(0)
    if x.shape[1:] != to_shape(size):
        x = F.interpolate(x[None], size=size, mode=mode)[0].clamp(0, 255)
    mean, std = (torch.tensor(pixels[name]).view(-1, 1, 1) for name in ("mean", "std"))
    if len(mean) == 1:
        x = 0.299 * x[:1] + 0.587 * x[1:2] + 0.114 * x[2:]
    return (x / 255 - mean) / std


def _read_pixel_values(image: Any, orient: Callable[[Any], Any], low_bytes: bool) -> Any:
    """Returns the values of `orient(image)`. 16-bit colour keeps its full depth only with `low_bytes`."""
    if (values := read_high_bit_depth_grey(image, orient)) is not None:
        return values
    if low_bytes and image.format in ("PNG", "TIFF") and (image.fp or Path(image.filename).is_file()):
        with Image.open(file := image.fp or image.filename) as unloaded_image:
            if (values := read_16_bit_colour(unloaded_image, file, orient)) is not None:
                return values
    return np.asarray(orient(image).convert("RGB"))


def _to_uint8(values: Any, levels: dict[str, Any] | None) -> Any:
    """Scales `values` of over 8 bits by `levels`, as the training images were. NaN becomes black."""
    if values.dtype == np.uint8:
        return values
    if levels:
        fractions = (values.astype(np.float64) - levels["black"]) / (levels["white"] - levels["black"])
        return (np.nan_to_num(fractions.clip(0, 1)) * 255).round().astype(np.uint8)
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise ValueError("this model does not know which of these values are black and white; give 8 bits")
    return (values >> 8).astype(np.uint8)


def _build_network(network: dict[str, Any]) -> nn.Module:
    """Builds a user's whole network, or any other without its last layer."""
    source: Any = _NetworkBuilder
    size, last_layer = network["pixels"]["size"] if network["pixels"] else 0, network["last"]
    model = source.build(
        network["name"], size, **({"config": network["config"]} if "config" in network else {})
    )
    if "alterations" in network:
        globals()["alter_as_stored"](model, network["alterations"])  # appended to this file
    if not last_layer:
        backbone, _ = source.split(model, size, network["pretrained"])
        return backbone
    if last_layer["name"] is None:  # no single linear layer gives its scores
        return model
    old_layer = model.get_submodule(last_layer["name"])
    model.set_submodule(
        last_layer["name"],
        nn.Linear(old_layer.in_features, last_layer["outputs"], old_layer.bias is not None),
    )
    return model


class _HuggingFaceClassifier(nn.Module):
    """A Hugging Face classifier that gives only its logits."""

    def __init__(self, directory: str | Path) -> None:
        super().__init__()
        self.model = import_module("transformers").AutoModelForImageClassification.from_pretrained(
            directory, dtype=torch.float32
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


class _LayerInputExtractor(nn.Module):
    """Runs `module`, and returns the input of its submodule named `layer`."""

    def __init__(self, module: nn.Module, layer: str) -> None:
        super().__init__()
        self.module, self.layer = module, layer

    def forward(self, x: Tensor) -> Tensor:
        captured: list[Tensor] = []
        layer = self.module.get_submodule(self.layer)
        with layer.register_forward_pre_hook(lambda _, inputs: captured.append(inputs[0])):
            self.module(x)
        return captured[-1]


class _PartsClassifier(nn.Module):
    """A classifier that is stored as its parts: backbone → neck → projection → head."""

    masked: Tensor

    def __init__(self, metadata: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().__init__()
        network, neck, class_count = metadata["network"], metadata["neck"], len(metadata["classes"])
        self.backbone = _build_network(network) if network else nn.Identity()
        if network and network["last"]:
            self.backbone = _LayerInputExtractor(self.backbone, network["last"]["name"])
        self.neck = nn.Sequential(nn.Linear(metadata["width"], neck), nn.ReLU()) if neck else nn.Identity()
        self.projection = nn.Parameter(weights["projection"].clone()) if "projection" in weights else None
        self.head = nn.Linear(neck or metadata["width"], class_count, "head.bias" in weights)
        self.cosine = metadata["head"].startswith(("cos", "orc"))
        self.register_buffer("masked", torch.zeros(class_count, dtype=torch.bool))

    def forward(self, x: Tensor) -> Tensor:
        x = self.neck(self.backbone(x))
        x = x if self.projection is None else F.linear(x, self.projection)
        scores = (
            F.linear(F.normalize(x), F.normalize(self.head.weight)).abs() if self.cosine else self.head(x)
        )
        return scores.masked_fill(self.masked, -1e4)


class _NetworkBuilder:
    """Builds this model's network, if it has one, with a copy of the code that first built it."""
