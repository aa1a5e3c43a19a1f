"""Checks a user's checkpoint against the network that they name, for `import` and for sweeps alike."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.images.portable import to_shape
from unlearn_core.data.images.preprocessing import ImagePreprocessing, ImageSize, PreprocessingOverrides
from unlearn_core.errors import InputError
from unlearn_core.hardware import Precision
from unlearn_core.models.architecture import Backbone, UserNetwork
from unlearn_core.models.backbones import build_network, count_flops
from unlearn_core.models.checkpoints.alterations import describe_assumptions, has_cifar_stem
from unlearn_core.models.checkpoints.checkpoint_format import CheckpointFormat, Weights
from unlearn_core.models.checkpoints.factory_template import build_factory_template
from unlearn_core.models.checkpoints.loader import SelectedWeights, load_checkpoint
from unlearn_core.models.checkpoints.safe_reader import read_checkpoint_file
from unlearn_core.models.checkpoints.weight_sets import find_weight_sets
from unlearn_core.models.outputs import TaskType
from unlearn_core.models.sources import get_network_source, get_user_module, resolve_network_name
from unlearn_core.models.wrapping import FeatureExtractor, LastLayerInfo, find_optional_last_layer

_CIFAR_PREPROCESSING = ImagePreprocessing(size=32)


@dataclass(frozen=True)
class NetworkOptions:
    """The user's description of their network, and its precision."""

    image_size: ImageSize | None = None
    preprocess: PreprocessingOverrides = field(default_factory=PreprocessingOverrides)
    channels: int | None = None
    inputs: int | None = None
    """The length of a vector, for a network that takes vectors in place of images."""
    key: str | None = None
    """Which of a checkpoint's sets of weights to take."""
    task: TaskType | None = None
    precision: Precision = "float32"
    code: str | None = None
    """The digest of a factory's source."""
    keep_entries: tuple[str, ...] = ()
    """Dotted paths of checkpoint entries, or fields of a `config.json`, to pass on unexamined."""

    def apply_to(self, pixels: ImagePreprocessing) -> ImagePreprocessing:
        """Returns the default `pixels` with `image_size` and `preprocess` applied."""
        return self.preprocess.apply_to(pixels.model_copy(update={"size": self.image_size or pixels.size}))


@dataclass(frozen=True)
class UserCheckpoint:
    """Weights that are known to fit their network."""

    backbone: Backbone
    weights: Weights
    """The state dict of the whole network, under its own keys."""
    task: TaskType | None
    form: CheckpointFormat = field(default_factory=CheckpointFormat)
    notes: list[str] = field(default_factory=list)
    """Messages on how the input was interpreted, and what was dropped."""
    classes: list[str] | None = None
    """The names that it came with."""
    is_classifier: bool = True
    """Whether its last layer came with it. If not, that is zero."""
    location: str = ""
    """The location of the user's original, for messages."""


def open_user_checkpoint(path: Path, name: str, options: NetworkOptions | None = None) -> UserCheckpoint:
    """Loads a checkpoint into its network, and describes that network. A mismatch raises `InputError`.

    Args:
        path: The checkpoint's file.
        name: The network, as the user named it. A factory's module must be importable.
        options: The user's options for the network.
    """
    name, options = resolve_network_name(name), options or NetworkOptions()
    if not get_network_source(name).takes_checkpoints:
        raise InputError(
            f"{name} takes no checkpoint; name your own network as my_module:factory",
            code="takes_no_checkpoint",
        )
    pixels = None if options.inputs else get_network_source(name).get_checkpoint_preprocessing(name)
    with torch.random.fork_rng(devices=[]):
        network = build_network(name, (options.image_size or pixels.size) if pixels else 0)
    return load_into_network(path, network, name, pixels, options)


def describe_untrained_network(
    name: str, pixels: ImagePreprocessing | None, options: NetworkOptions
) -> Backbone:
    """Describes the network of the factory `name`, which has no checkpoint. `pixels` is None for vectors."""
    with torch.random.fork_rng(devices=[]):
        network = build_network(name, pixels.size if pixels else 0)
    if pixels:
        channels, last_layer = _detect_channel_count(network, pixels.size, [3, 1])
        pixels = options.apply_to(pixels.with_channels(channels))
    else:
        last_layer = find_optional_last_layer(network, torch.zeros(2, options.inputs or 0))
    described = describe_network(
        network, last_layer.name if last_layer else None, name, pixels, options, prefix=""
    )
    return described.backbone.model_copy(update={"pretrained": False})


def load_into_network(
    path: Path,
    network: nn.Module,
    name: str,
    pixels: ImagePreprocessing | None,
    options: NetworkOptions,
    config: str | None = None,
) -> UserCheckpoint:
    """Loads a checkpoint into a network that has been built.

    Args:
        path: The checkpoint's file.
        network: It is changed in place.
        name: Its full name.
        pixels: Its default preprocessing, or None if it takes vectors.
        options: The user's options for the network.
        config: What it was built from, if its source needs that.
    """
    is_library_network = not (get_user_module(name) or config)
    if pixels is None:
        last_layer = find_optional_last_layer(network, torch.zeros(2, options.inputs or 0))
    else:
        size = options.image_size or pixels.size
        channel_candidates = [options.channels] if options.channels else [3, 1]
        channels, last_layer = _detect_channel_count(
            network, size, channel_candidates if get_user_module(name) else [pixels.channels]
        )
    last_layer_name, task = last_layer or (None, None)
    with torch.random.fork_rng(devices=[]):
        try:
            selected = load_checkpoint(
                network, last_layer_name, path, options.key, is_library_network, options.keep_entries
            )
        except InputError as error:
            if error.code == "weight_mismatch" and is_library_network and last_layer_name:
                for weight_set in find_weight_sets(read_checkpoint_file(path), network.state_dict(), {}):
                    if template := build_factory_template(name, last_layer_name, weight_set.weights):
                        raise InputError(f"{error}. {template}", code="needs_factory") from error
            raise
    alterations, notes = selected.fit.alterations, list(selected.notes)
    if pixels:
        channels = 1 if any(alteration.kind == "one channel" for alteration in alterations) else channels
        if options.channels not in (None, channels):
            raise InputError(
                f"{path} is for images of {channels} channels, not {options.channels}",
                code="channel_mismatch",
            )
        pixels = (_CIFAR_PREPROCESSING if has_cifar_stem(alterations) else pixels).with_channels(channels)
        if stored_statistics := _find_stored_statistics(selected, channels):
            pixels = stored_statistics.apply_to(pixels)
            notes.append("The mean and std that the checkpoint holds are the default preprocessing.")
        pixels = options.apply_to(pixels)
        if is_library_network and hasattr(network, "transform_input") and not options.preprocess.mean:
            notes.append(
                "The network is built with transform_input=False. Torchvision sets it when it loads "
                "pretrained weights: if yours began so, give a mean and a std of 0.5, to the same effect."
            )
    loaded = describe_network(
        network,
        selected.fit.last,
        name,
        pixels,
        options,
        prefix=selected.prefix,
        checkpoint=compute_file_digest(path),
        key=selected.key,
        alterations=tuple(alterations),
        config=config,
    )
    assert loaded.backbone.own
    output_count = loaded.backbone.own.outputs
    return replace(
        loaded,
        task=resolve_task(options.task, task if output_count > 1 else None, "the network's last activation"),
        form=selected.form,
        classes=selected.get_class_names(max(output_count, 2)),
        notes=[*notes, *describe_assumptions(alterations)],
        location=f"the checkpoint {path.resolve()}",
    )


def describe_network(
    network: nn.Module,
    last_layer_name: str | None,
    name: str,
    pixels: ImagePreprocessing | None,
    options: NetworkOptions,
    **origin: Any,
) -> UserCheckpoint:
    """Describes a network that has its weights.

    Args:
        network: The whole classifier.
        last_layer_name: The name of its last linear layer, if one gives its scores.
        name: Its full name.
        pixels: Its preprocessing, or None if it takes vectors.
        options: The user's options for the network.
        origin: The fields of `UserNetwork` that say where it came from.
    """
    backbone = Backbone(
        name=name, pretrained=True, pixels=pixels, inputs=options.inputs, precision=options.precision
    )
    extractor, origin = (
        FeatureExtractor(network, last_layer_name),
        {"prefix": None, "checkpoint": None, **origin},
    )
    if last_layer_name is None:
        with torch.no_grad():
            output_count = extractor.eval()(backbone.create_example_batch()).shape[1]
        width, has_bias = output_count, False
    else:
        (output_count, width), has_bias = (
            extractor.last_layer.weight.shape,
            extractor.last_layer.bias is not None,
        )
    user_network = UserNetwork(
        head=last_layer_name,
        outputs=output_count,
        width=width,
        bias=has_bias,
        flops=count_flops(extractor, backbone.create_example_batch()),
        code=options.code,
        **origin,
    )
    return UserCheckpoint(
        backbone.model_copy(update={"own": user_network}), network.state_dict(), options.task
    )


def resolve_task(requested: TaskType | None, detected: Any, origin: str) -> TaskType | None:
    """Returns the `requested` task or the one `detected` from `origin`, and rejects a contradiction."""
    if requested and detected and requested != detected:
        raise InputError(
            f"the task is given as {requested}, but {origin} says {detected}", code="task_mismatch"
        )
    return requested or detected


def _detect_channel_count(
    network: nn.Module, size: ImageSize, candidates: list[Any]
) -> tuple[int, LastLayerInfo | None]:
    """Returns the first channel count in `candidates` that `network` accepts, with its last layer."""
    errors = {}
    for channels in candidates:
        try:
            return channels, find_optional_last_layer(network, torch.zeros(2, channels, *to_shape(size)))
        except InputError as error:
            errors[channels] = error
    first_conv_channels = next(
        (layer.in_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), 0
    )
    raise errors.get(first_conv_channels, errors[candidates[0]])


def _find_stored_statistics(selected: SelectedWeights, channels: int) -> PreprocessingOverrides | None:
    """Returns the mean and deviation of a normalising layer that the checkpoint has and the network lacks."""
    weight_set = selected.fit.weight_set
    unused = {
        key: tensor for key, tensor in weight_set.state.items() if key not in selected.fit.file_keys.values()
    }
    for key, mean in unused.items():
        std = unused.get(key.removesuffix("mean") + "std")
        is_pair = key.endswith("mean") and std is not None and mean.numel() == std.numel() == channels
        if (
            is_pair
            and std is not None
            and (0 <= mean.min() <= mean.max() <= 1)
            and (0 < std.min() <= std.max() <= 1)
        ):
            return PreprocessingOverrides(
                mean=mean.flatten().double().tolist(), std=std.flatten().double().tolist()
            )
    return None
