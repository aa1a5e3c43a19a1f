"""Builds and measures the networks that turn inputs into features, whichever source they come from."""

import copy
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from unlearn_core.data.images.portable import to_shape
from unlearn_core.data.images.preprocessing import ImagePreprocessing, ImageSize
from unlearn_core.errors import InputError
from unlearn_core.models.sources import get_network_source, get_user_module


@dataclass(frozen=True)
class BackboneShape:
    """The properties of a backbone that planning needs."""

    width: int
    """The number of features that it gives."""
    flops: int
    """The operations of one input's forward pass."""
    outputs: int | None
    """The classes of the last layer that it came with, if that is one linear layer on the features."""


def build_network(name: str, size: ImageSize, config: str | None = None) -> nn.Module:
    """Builds a whole network with random weights.

    Args:
        name: Its full name.
        size: The size of its input images, or 0 if it takes vectors.
        config: Describes the network, for a source that needs that.
    """
    if config:
        return get_network_source(name).build(name, size, config=config)  # type: ignore[call-arg]
    if get_user_module(name) is None:
        try:
            return get_network_source(name).build(name, size)
        except (TypeError, AssertionError) as error:  # torchvision's ViTs take only some squares
            raise InputError(
                f"{name} cannot take images of {size} pixels: {error}", code="invalid_image_size"
            ) from error
    try:
        network = copy.deepcopy(
            get_network_source(name).build(name, size)
        )  # a factory may return a shared instance
    except Exception as error:  # whatever the user's own code raises is bad input
        raise InputError(
            f"calling {name}() raised {type(error).__name__}: {error}", code="user_code_failed"
        ) from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{name}() must return an nn.Module", code="not_a_module")
    return network


def build_backbone(
    name: str, size: ImageSize, pretrained: bool, download: bool = False
) -> tuple[nn.Module, nn.Module]:
    """Builds a backbone, and returns it with the last layer that was taken off it.

    Args:
        name: Its full name.
        size: The size of its input images.
        pretrained: Whether it must have the shape that the published weights need.
        download: Whether to fetch those weights too.
    """
    source = get_network_source(name)
    return source.split(source.build(name, size, download), size, pretrained)


def get_default_preprocessing(
    name: str, size: ImageSize | None, pretrained: bool, data_side: int
) -> ImagePreprocessing:
    """Returns the preprocessing of a backbone that has no checkpoint.

    Args:
        name: Its full name.
        size: The size of its input images, if the user chose one.
        pretrained: Whether it starts from the published weights, whose preprocessing it then needs.
        data_side: The short side of a typical image of the data.
    """
    source = get_network_source(name)
    if not pretrained:
        return ImagePreprocessing(size=size or max(4, min(data_side, source.largest_default_size)))
    pixels = source.get_published_preprocessing(name)
    if pixels is None:
        raise InputError(f"{name} has no pretrained weights; use weights: none", code="no_pretrained_weights")
    return pixels.model_copy(update={"size": size or pixels.size})


@cache
def measure_backbone(name: str, size: ImageSize, pretrained: bool) -> BackboneShape:
    """Measures the backbone that `build_backbone` returns for `name`, `size` and `pretrained`."""
    try:
        with torch.device(get_network_source(name).measured_on), torch.random.fork_rng(devices=[]):
            backbone, last_layer = build_backbone(name, size, pretrained)
            features, flops = _run_counting_flops(backbone, torch.zeros(1, 3, *to_shape(size)))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} cannot take images of {size} pixels: {error}", code="invalid_image_size"
        ) from error
    width = features.shape[1]
    if isinstance(last_layer, nn.Linear) and last_layer.in_features == width and last_layer.bias is not None:
        return BackboneShape(width, flops, last_layer.out_features)
    return BackboneShape(width, flops, None)


def count_flops(network: nn.Module, example: Tensor) -> int:
    """Counts the operations of one input's forward pass.

    Args:
        network: It is put into evaluation mode.
        example: A batch of several inputs that it can take.
    """
    try:
        _, flops = _run_counting_flops(network, example[:1])
    except (RuntimeError, ValueError, IndexError):  # `squeeze()` also drops a batch's axis of length one
        _, flops = _run_counting_flops(network, example)
        return flops // len(example)
    return flops


def _run_counting_flops(network: nn.Module, batch: Tensor) -> tuple[Tensor, int]:
    """Runs `batch`, and returns the output and the FLOPs of the convolutions and linear layers."""
    flops = 0

    def count_layer_flops(layer: nn.Conv2d | nn.Linear, _: object, output: Tensor) -> None:
        nonlocal flops
        flops += 2 * output.numel() * layer.weight.numel() // len(layer.weight)

    with ExitStack() as hooks, torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(count_layer_flops))
        output = network.eval()(batch)
    return output, flops
