"""Opens a Hugging Face model as a user's network: a classifier, or a backbone with a zero last layer."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unlearn_core.data.class_names import load_imagenet_classes, normalise_accents
from unlearn_core.data.images.preprocessing import IMAGENET_PREPROCESSING, ImagePreprocessing, to_image_size
from unlearn_core.errors import InputError, build_unknown_name_error, format_names
from unlearn_core.models.backbones import build_network
from unlearn_core.models.checkpoints.checkpoint_format import (
    CheckpointFormat,
    HuggingFaceFiles,
    Weights,
    get_non_default_dtypes,
)
from unlearn_core.models.hugging_face.processors import read_processor
from unlearn_core.models.hugging_face.repositories import ModelRepository, find_repository
from unlearn_core.models.hugging_face.serialization import (
    PROBLEM_TYPES,
    filter_config,
    load_network,
    read_config,
    serialize_network_config,
)
from unlearn_core.models.sources.transformers_models import HF_PREFIX
from unlearn_core.models.user_networks import (
    NetworkOptions,
    UserCheckpoint,
    describe_network,
    load_into_network,
    resolve_task,
)
from unlearn_core.models.wrapping import find_last_layer

_MIN_IMAGENET_MATCH_COUNT = 950
"""Copies of ImageNet's English labels differ in a few spellings."""


def infer_class_names(labels: Sequence[str]) -> list[str] | None:
    """Returns a name for each output, or None if the labels are only the library's placeholders.

    ImageNet's labels become WordNet ids, which name its folders. Two of its classes share the label `crane`.
    """
    if len(labels) < 2 or all(re.fullmatch(r"LABEL_\d+", label) for label in labels):
        return None
    if len(labels) == 1000:
        from timm.data import ImageNetInfo

        imagenet_labels = ImageNetInfo().label_descriptions()
        if (
            sum(
                _get_first_synonym(label) == _get_first_synonym(imagenet_label)
                for label, imagenet_label in zip(labels, imagenet_labels, strict=True)
            )
            >= _MIN_IMAGENET_MATCH_COUNT
        ):
            return list(load_imagenet_classes().names)
    return [normalise_accents(label) for label in labels]


def _get_first_synonym(label: str) -> str:
    return label.partition(",")[0].replace("_", " ").casefold()


def open_hugging_face(
    name: str,
    base_directory: Path,
    options: NetworkOptions,
    checkpoint: Path | None = None,
    pretrained: bool = True,
) -> UserCheckpoint:
    """Loads a model, and describes its network, classes and preprocessing.

    Args:
        name: A directory or a hub id, after an optional `hf:`.
        base_directory: The directory from which a relative path starts.
        options: The user's options for the network.
        checkpoint: A file whose weights replace the model's.
        pretrained: Whether to load any trained weights.
        keep_entries: Fields of its `config.json` to pass on unexamined, if there is no `checkpoint`.
    """
    if options.inputs:
        raise InputError("a Hugging Face model takes images, so it has no width", code="inapplicable_option")
    if options.key and not checkpoint:
        raise InputError(
            "a Hugging Face model has one set of weights, so it needs no key", code="inapplicable_option"
        )
    repository = find_repository(name, base_directory, with_weights=pretrained and not checkpoint)
    settings = read_config(repository)
    config, dropped_fields = filter_config(serialize_network_config(settings), options.keep_entries)
    full_name = HF_PREFIX + (repository.pinned or settings.model_type)
    pixels, processor, notes = _resolve_preprocessing(repository, settings, options)
    labels = [str(settings.id2label.get(output, output)) for output in range(settings.num_labels)]
    if checkpoint or not pretrained:
        network = build_network(full_name, pixels.size, config)
        if checkpoint:
            loaded = load_into_network(checkpoint, network, full_name, pixels, options, config)
        else:
            last_layer_name = find_last_layer(network, torch.zeros(2, *pixels.input_shape)).name
            loaded = describe_network(network, last_layer_name, full_name, pixels, options, config=config)
            loaded = replace(loaded, backbone=loaded.backbone.model_copy(update={"pretrained": False}))
    else:
        loaded = _load_repository_weights(repository, settings, full_name, config, pixels, options)
    assert loaded.backbone.own
    checkpoint_format = loaded.form
    if not checkpoint:
        if missing := [entry for entry in options.keep_entries if entry not in settings.to_dict()]:
            raise build_unknown_name_error("config.json field", missing[0], settings.to_dict())
        checkpoint_format = checkpoint_format.model_copy(update={"keep_entries": list(options.keep_entries)})
    dropped_fields = [f"config.json: {field}" for field in dropped_fields]
    notes += CheckpointFormat(dropped_entries=dropped_fields).describe_dropped_entries()
    classes, task = None, loaded.task
    if loaded.is_classifier and loaded.backbone.own.outputs == len(labels):
        classes = infer_class_names(labels)
        if settings.problem_type == "regression" and len(labels) > 1:
            raise InputError(
                f"{repository.display_name} is a regression model, and no classifier", code="needs_classifier"
            )
        declared_task = next(
            (task for task, problem_type in PROBLEM_TYPES.items() if problem_type == settings.problem_type),
            None,
        )
        task = resolve_task(
            task, declared_task if len(labels) > 1 else None, f"the config.json of {repository.display_name}"
        )
    output_names = classes or [str(output) for output in range(max(len(labels), 2))][-len(labels) :]
    label_overrides = {
        output_name: label
        for output_name, label in zip(output_names, labels, strict=True)
        if output_name != label
    }
    files = HuggingFaceFiles(labels=label_overrides if loaded.is_classifier else {}, processor=processor)
    return replace(
        loaded,
        form=checkpoint_format.model_copy(update={"hugging_face": files}),
        notes=[*notes, *loaded.notes],
        classes=classes,
        task=task,
        location=loaded.location or f"the Hugging Face model {repository.display_name}",
    )


def _resolve_preprocessing(
    repository: ModelRepository, settings: Any, options: NetworkOptions
) -> tuple[ImagePreprocessing, dict[str, Any] | None, list[str]]:
    """Returns the preprocessing, the processor's settings if they give just that, and any notes."""
    channels, notes = getattr(settings, "num_channels", 3), []
    if channels not in (1, 3) or options.channels not in (None, channels):
        raise InputError(
            f"{repository.display_name} takes images of {channels} channels", code="channel_mismatch"
        )
    try:
        published, processor = read_processor(repository, settings)
    except InputError:
        if not (options.image_size and options.preprocess.mean and options.preprocess.std):
            raise
        published, processor = None, None
    if published is None:
        size = getattr(settings, "image_size", None)
        default_pixels = IMAGENET_PREPROCESSING.model_copy(
            update={"size": to_image_size(size)} if size else {}
        )
        notes.append(
            f"{repository.display_name} has no usable image processor, so ImageNet's is the default."
        )
    pixels = options.apply_to((published or default_pixels).with_channels(channels))
    is_unchanged = pixels.model_copy(update={"levels": None, "exif": "apply"}) == published
    return pixels, processor if is_unchanged else None, notes


def _load_repository_weights(
    repository: ModelRepository,
    settings: Any,
    name: str,
    config: str,
    pixels: ImagePreprocessing,
    options: NetworkOptions,
) -> UserCheckpoint:
    network, report = load_network(repository.directory, config, settings.num_labels)
    last_layer_name = find_last_layer(network, torch.zeros(2, *pixels.input_shape)).name
    head_keys = {f"{last_layer_name}.{key}" for key in network.get_submodule(last_layer_name).state_dict()}
    missing_keys, unexpected_keys = set(report["missing_keys"]), sorted(report["unexpected_keys"])
    is_classifier = not missing_keys & head_keys
    differences = [
        *(
            f"{key} is {list(file_shape)}, not {list(network_shape)}"
            for key, file_shape, network_shape in sorted(report["mismatched_keys"])[:3]
        ),
        *(
            [f"it lacks {format_names(sorted(missing_keys - head_keys), 3)}"]
            if missing_keys - head_keys
            else []
        ),
        *(
            [f"it has the extra {format_names(unexpected_keys, 3)}"]
            if unexpected_keys and is_classifier
            else []
        ),
    ]
    if differences:
        raise InputError(
            f"{repository.display_name} does not fit its config.json: {'; '.join(differences)}",
            code="weight_mismatch",
        )
    if not is_classifier:
        for parameter in network.get_submodule(last_layer_name).parameters():
            parameter.detach().zero_()
    loaded = describe_network(
        network, last_layer_name, name, pixels, options, config=config, checkpoint=repository.compute_digest()
    )
    return replace(
        loaded,
        form=CheckpointFormat(types=_get_stored_dtypes(loaded.weights, settings.dtype)),
        is_classifier=is_classifier,
        notes=[f"A classifier has no use for {format_names(unexpected_keys)}, which were left out."]
        if unexpected_keys
        else [],
    )


def _get_stored_dtypes(weights: Weights, dtype: Any) -> dict[str, Any]:
    """Returns the half-precision `dtype` for each of `weights`, if all are exactly representable in it."""
    if dtype not in (torch.float16, torch.bfloat16):
        return {}
    half_weights = {name: tensor.to(dtype) for name, tensor in weights.items() if tensor.is_floating_point()}
    return (
        get_non_default_dtypes(half_weights)
        if all(tensor.float().equal(weights[name]) for name, tensor in half_weights.items())
        else {}
    )
