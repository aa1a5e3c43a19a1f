"""Writes a model's weights in the format of the user's checkpoint, and reads them back."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save

from unlearn_core.errors import InputError
from unlearn_core.model_directory.metadata import (
    CHECKPOINT_FILE,
    SAFETENSORS_CHECKPOINT_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
)
from unlearn_core.models.checkpoints.checkpoint_format import CheckpointFormat, Weights
from unlearn_core.models.hugging_face.processors import build_processor_config
from unlearn_core.models.hugging_face.repositories import PROCESSOR_FILE
from unlearn_core.models.hugging_face.serialization import filter_config, load_network, save_network
from unlearn_core.models.sources.transformers_models import require_transformers


def drop_unread_config_fields(metadata: ModelMetadata) -> ModelMetadata:
    """Returns `metadata` without the Hugging Face configuration fields that `transformers` ignores."""
    if not (metadata.network and metadata.network.config):
        return metadata
    config, dropped = filter_config(
        metadata.network.config, metadata.form.keep_entries if metadata.form else ()
    )
    update: dict[str, object] = {"network": metadata.network.model_copy(update={"config": config})}
    if metadata.form:
        dropped = [*metadata.form.dropped_entries, *(f"config.json: {field}" for field in dropped)]
        update["form"] = metadata.form.model_copy(update={"dropped_entries": dropped})
    return metadata.model_copy(update=update)


def write_weights(directory: Path, metadata: ModelMetadata, weights: Weights) -> None:
    """Writes `model.safetensors` to `directory`, and any files that the user's own loader reads.

    `metadata` and the float32 `weights` are the result of `flatten_model`.
    """
    checkpoint_format = metadata.form or CheckpointFormat()
    if _get_hugging_face_config(metadata):
        _write_hugging_face_files(directory, drop_unread_config_fields(metadata), checkpoint_format, weights)
    else:
        (directory / WEIGHTS_FILE).write_bytes(save(weights))
    if metadata.prefix is None:
        return
    content = checkpoint_format.build_content(metadata.prefix, weights, metadata.classes)
    with (directory / CHECKPOINT_FILE).open("wb") as file:
        torch.save(content, file)
    if checkpoint_format.safetensors:
        (directory / SAFETENSORS_CHECKPOINT_FILE).write_bytes(save(content))


def read_weights(directory: Path, metadata: ModelMetadata) -> Weights:
    """Returns the weights that `write_weights` wrote to `directory`."""
    if metadata.network and metadata.network.config:
        require_transformers()
    if not (config := _get_hugging_face_config(metadata)):
        return load_file(directory / WEIGHTS_FILE)
    network, report = load_network(directory, config, metadata.output_count)
    if report["missing_keys"] or report["mismatched_keys"]:
        raise InputError(
            f"the weights in {directory} do not fit their network in this release of transformers",
            code="weight_mismatch",
        )
    return network.state_dict()


def _get_hugging_face_config(metadata: ModelMetadata) -> str | None:
    """Returns the network's configuration, if the whole model is one that `transformers` can load."""
    return metadata.network.config if metadata.network and metadata.layout == "whole" else None


def _write_hugging_face_files(
    directory: Path, metadata: ModelMetadata, checkpoint_format: CheckpointFormat, weights: Weights
) -> None:
    assert metadata.network and metadata.network.config and metadata.pixels
    files = checkpoint_format.hugging_face
    labels = [
        files.labels.get(name, name) if files else name for name in metadata.classes[-metadata.output_count :]
    ]
    save_network(
        directory,
        metadata.network.config,
        checkpoint_format.cast_weights(weights),
        labels,
        None if metadata.one_logit else metadata.task,
    )
    if processor := (files and files.processor) or build_processor_config(metadata.pixels):
        (directory / PROCESSOR_FILE).write_text(json.dumps(processor, indent=1) + "\n", encoding="utf-8")
