"""Aligns other models' inputs and outputs with the original's, or raises `InputError`."""

from collections.abc import Collection, Sequence

import torch

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.class_names import build_class_index
from unlearn_core.data.intensity_range import infer_intensity_range
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.errors import InputError, format_names
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.comparison import RenormalizedBackbone


def match_outputs(model_name: str, metadata: ModelMetadata, original: ModelMetadata) -> list[int | None]:
    """Returns the output index in `metadata` of each class of `original`, or None where it has none."""
    names, output_by_label = build_class_index(original.classes), dict[int, int]()
    for output, class_name in enumerate(metadata.classes):
        try:
            label = names.find_index(class_name, by_position=False)
        except InputError as error:
            raise InputError(
                f"{model_name} has the class {class_name!r}, and BEFORE has {format_names(original.classes)}",
                code="class_mismatch",
            ) from error
        if output_by_label.setdefault(label, output) != output:
            raise InputError(
                f"two classes of {model_name} both mean {original.classes[label]!r}", code="ambiguous_class"
            )
    return [output_by_label.get(label) for label in range(len(original.classes))]


def validate_retained_outputs(
    model_name: str, metadata: ModelMetadata, original: ModelMetadata, deleted_classes: Collection[int]
) -> None:
    """Raises `InputError` if `metadata` lacks a class of `original` that is not in `deleted_classes`."""
    order = match_outputs(model_name, metadata, original)
    if missing_classes := [
        original.classes[label]
        for label, output in enumerate(order)
        if output is None and label not in deleted_classes
    ]:
        raise InputError(
            f"{model_name} has no output for {format_names(missing_classes)}, which was not to be forgotten",
            code="missing_output",
        )


def validate_same_inputs(model_name: str, metadata: ModelMetadata, original: ModelMetadata) -> None:
    """Raises `InputError` if the inputs of `metadata` and `original` differ in more than mean and std."""
    pixels, original_pixels = metadata.pixels, original.pixels
    if pixels is None or original_pixels is None:
        if _describe_inputs(metadata) != _describe_inputs(original):
            raise InputError(
                f"{model_name} takes {_describe_inputs(metadata)}, and BEFORE takes "
                f"{_describe_inputs(original)}",
                code="input_mismatch",
            )
        return
    for option in (
        "channels",
        "size",
        "crop",
        "crop_mode",
        "interpolation",
        "levels",
        "channel_order",
        "exif",
    ):
        value, original_value = getattr(pixels, option), getattr(original_pixels, option)
        if value != original_value and not (option == "levels" and None in (value, original_value)):
            raise InputError(
                f"{model_name} prepares its images with {option} {value}, and BEFORE with {original_value}. "
                "The attacks must show both the same images, so only mean and std may differ",
                code="preprocessing_mismatch",
            )


def resolve_intensity_range(
    model_directories: Sequence[ModelDirectory], listing: SampleTable
) -> ModelMetadata:
    """Returns the first model's metadata, with an intensity range if imported and `listing` needs one."""
    metadata = model_directories[0].metadata
    if not (
        model_directories[0].imported
        and metadata.network
        and metadata.pixels
        and isinstance(listing.reader, EncodedImages)
    ):
        return metadata
    known_ranges = [
        directory.metadata.pixels.levels
        for directory in model_directories
        if directory.metadata.pixels and directory.metadata.pixels.levels
    ]
    if known_ranges:
        pixels = metadata.pixels.model_copy(update={"levels": known_ranges[0]})
    else:
        pixels = infer_intensity_range(metadata.pixels, listing.reader, listing.rows)
    return metadata.model_copy(update={"network": metadata.network.model_copy(update={"pixels": pixels})})


def renormalize_model(model: Classifier, metadata: ModelMetadata, original: ModelMetadata) -> Classifier:
    """Returns the model of `metadata`, adapted to take images as they are prepared for `original`."""
    assert metadata.pixels and original.pixels
    mean, std, input_mean, input_std = (
        torch.tensor(values)
        for pixels in (metadata.pixels, original.pixels)
        for values in (pixels.mean, pixels.std)
    )
    return model.with_backbone(
        RenormalizedBackbone(model.backbone, input_std / std, (input_mean - mean) / std)
    )


def _describe_inputs(metadata: ModelMetadata) -> str:
    return (
        "images"
        if metadata.pixels
        else f"vectors of {(metadata.network and metadata.network.inputs) or metadata.width} values"
    )
