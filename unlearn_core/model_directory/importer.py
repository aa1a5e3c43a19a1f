"""`unlearn import`: creates a model directory from a user's checkpoint or a Hugging Face model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.class_names import ClassNameIndex, load_imagenet_classes, read_class_names
from unlearn_core.data.images.preprocessing import PreprocessingOverrides
from unlearn_core.errors import InputError
from unlearn_core.model_directory import layout
from unlearn_core.model_directory.directory import ModelDirectory, validate_output_directory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.checkpoints.checkpoint_format import Weights
from unlearn_core.models.checkpoints.loader import read_linear_layer
from unlearn_core.models.hugging_face.importer import open_hugging_face
from unlearn_core.models.hugging_face.repositories import is_possible_hub_id
from unlearn_core.models.sources import (
    describe_checkpoint_sources,
    get_network_source,
    get_user_module,
    resolve_network_name,
)
from unlearn_core.models.sources.transformers_models import HF_PREFIX
from unlearn_core.models.user_networks import NetworkOptions, UserCheckpoint, open_user_checkpoint

LINEAR_BACKBONE = "linear"
"""The --backbone value for a checkpoint that is one linear layer."""


@dataclass(frozen=True)
class ImportOptions:
    """The options of `unlearn import`: what the checkpoint file does not record."""

    backbone: str | None = None
    """The name of its network, or `linear`. A Hugging Face model needs none."""
    classes: str | None = None
    """A file, `imagenet`, or comma-separated names. The default is the model's labels, or indices."""
    network: NetworkOptions = field(default_factory=NetworkOptions)
    trained_epochs: int | None = None
    """How long it was trained, which sizes an audit's controls."""


class _ImportedCheckpoint(NamedTuple):
    metadata: ModelMetadata
    weights: Weights
    notes: list[str]


def import_checkpoint(checkpoint: Path, options: ImportOptions, output_directory: Path) -> Receipt:
    """Validates `checkpoint` against its network, and writes a model directory to `output_directory`.

    `checkpoint` is a file, or a Hugging Face directory or hub id. It is not changed.
    """
    validate_output_directory(output_directory)
    network_options, is_linear = options.network, options.backbone == LINEAR_BACKBONE
    if (network_options.inputs or is_linear) and (
        network_options.image_size
        or network_options.channels
        or network_options.preprocess != PreprocessingOverrides()
    ):
        raise InputError(
            "a model that takes vectors has no image size, channels or preprocessing", code="needs_images"
        )
    metadata, weights, notes = (
        _open_linear_checkpoint(checkpoint, options)
        if is_linear
        else _open_network_checkpoint(checkpoint, options)
    )
    if metadata.one_logit and metadata.task == "multi-label":
        raise InputError(
            "one output is a choice between two classes, so leave out --task", code="inapplicable_option"
        )
    metadata = metadata.model_copy(update={"trained_epochs": options.trained_epochs})
    model = layout.restore_model(metadata, weights)
    if not model.is_finite():
        raise InputError(f"{checkpoint} holds weights that are not finite", code="not_finite")
    receipt = Receipt("import", model_before=metadata.source_sha256, copies=metadata.copies, notes=notes)
    receipt.source = {
        "network": metadata.network.name if metadata.network else LINEAR_BACKBONE,
        "classes": f"{len(metadata.classes)}, from {metadata.classes[0]} to {metadata.classes[-1]}",
        "task": metadata.task,
        "preprocessing": metadata.pixels and metadata.pixels.model_dump(mode="json"),
    }
    if metadata.one_logit:
        receipt.notes.append(f"The one output is read as the logit of {metadata.classes[1]!r}.")
    receipt.not_measured.append("Accuracy. `unlearn forget` checks that the model recognises its data.")
    ModelDirectory(metadata, model).write(output_directory, receipt)
    return receipt


def _open_linear_checkpoint(checkpoint: Path, options: ImportOptions) -> _ImportedCheckpoint:
    network_options = options.network
    layer = read_linear_layer(checkpoint, network_options.key, network_options.keep_entries)
    weights = layer.weights
    output_count, width = weights["weight"].shape
    classes = _resolve_class_names(options.classes, layer.get_class_names(max(output_count, 2)), output_count)
    if network_options.inputs not in (None, width):
        raise InputError(
            f"--width is {network_options.inputs}, and the layer takes {width} values", code="width_mismatch"
        )
    architecture = Architecture(backbone=None, width=width, classes=len(classes), bias="bias" in weights)
    source_fields = {
        "prefix": layer.prefix,
        "form": layer.form,
        "one_logit": output_count == 1,
        "task": network_options.task,
        "source_sha256": compute_file_digest(checkpoint),
        "copies": [f"the checkpoint {checkpoint.resolve()}"],
    }
    return _ImportedCheckpoint(
        ModelMetadata.from_architecture(architecture, classes).model_copy(update=source_fields),
        weights,
        layer.notes,
    )


def _open_network_checkpoint(checkpoint: Path, options: ImportOptions) -> _ImportedCheckpoint:
    user_checkpoint = _read_user_checkpoint(checkpoint, options)
    if not user_checkpoint.is_classifier:
        raise InputError(
            f"{checkpoint} is a backbone with no classifier. A sweep can train one on it, with "
            f"`backbone: {HF_PREFIX}{str(checkpoint).removeprefix(HF_PREFIX)}`",
            code="needs_classifier",
        )
    files, pixels = user_checkpoint.form.hugging_face, user_checkpoint.backbone.pixels
    if files and not files.processor and pixels and pixels.channel_order == "bgr":
        raise InputError(
            f"no preprocessor_config.json can be written for {pixels.describe()}, so from_pretrained would "
            "not reproduce it. Import the weights with --backbone my_module:factory instead",
            code="unsupported_preprocessing",
        )
    assert user_checkpoint.backbone.own
    classes = _resolve_class_names(
        options.classes, user_checkpoint.classes, user_checkpoint.backbone.own.outputs
    )
    source_fields = {
        "form": user_checkpoint.form,
        "task": user_checkpoint.task,
        "copies": [user_checkpoint.location],
    }
    metadata = ModelMetadata.from_architecture(
        user_checkpoint.backbone.to_published_architecture(), classes
    ).model_copy(update=source_fields)
    return _ImportedCheckpoint(metadata, user_checkpoint.weights, user_checkpoint.notes)


def _read_user_checkpoint(checkpoint: Path, options: ImportOptions) -> UserCheckpoint:
    if options.backbone is None:
        location = str(checkpoint)
        if checkpoint.is_file():
            raise InputError(
                f"name the network of {checkpoint} with --backbone: {LINEAR_BACKBONE}, "
                f"{describe_checkpoint_sources()}. For a Hugging Face model, give its folder",
                code="missing_backbone",
            )
        if not (
            checkpoint.is_dir() or location.startswith(HF_PREFIX) or is_possible_hub_id(location, Path())
        ):
            raise InputError(f"{checkpoint} does not exist", code="missing_path")
        return open_hugging_face(location, Path(), options.network)
    if checkpoint.is_dir():
        raise InputError(
            f"{checkpoint} is a folder. A Hugging Face model needs no --backbone", code="inapplicable_option"
        )
    backbone_name = resolve_network_name(options.backbone)
    if get_network_source(backbone_name).needs_config:
        return open_hugging_face(backbone_name, Path(), options.network, checkpoint)
    if options.network.inputs and not get_user_module(backbone_name):
        raise InputError(
            f"{backbone_name} takes images; --width is for a my_module:factory that takes vectors",
            code="inapplicable_option",
        )
    return open_user_checkpoint(checkpoint, backbone_name, options.network)


def _resolve_class_names(
    classes_option: str | None, checkpoint_names: list[str] | None, output_count: int
) -> list[str]:
    """Returns the names in `classes_option`, or else `checkpoint_names`. One output means two classes."""
    class_count = max(output_count, 2)
    if checkpoint_names and not classes_option and len(set(checkpoint_names)) < len(checkpoint_names):
        raise InputError(
            "several of the model's outputs have one label; name them apart with --classes",
            code="ambiguous_class",
        )
    names = (
        _parse_classes_option(classes_option)
        if classes_option
        else checkpoint_names or [str(index) for index in range(class_count)]
    )
    if len(names) != class_count:
        description = (
            "one output, which stands for two classes" if output_count == 1 else f"{output_count} outputs"
        )
        raise InputError(
            f"the model has {description}, and --classes has {len(names)} names", code="class_mismatch"
        )
    return list(ClassNameIndex("class", names).names)


def _parse_classes_option(classes_option: str) -> list[str]:
    if classes_option == "imagenet":
        return list(load_imagenet_classes().names)
    try:
        return read_class_names(Path(classes_option))
    except OSError as error:
        names = [name.strip() for name in classes_option.split(",")]
        if len(names) > 1 and all(names):
            return names
        raise InputError(f"cannot read {classes_option}: {error.strerror}", code="unreadable_file") from error
