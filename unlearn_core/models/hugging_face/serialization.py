"""Reads and writes a model's configuration and weights through `transformers`, and runs no remote code.

The keys of a file are not always those of the network in memory, and only that library converts them.
A field of `config.json` that the library does not read may hold ids or rows, so it is dropped.
"""

import inspect
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from unlearn_core.errors import InputError
from unlearn_core.models.checkpoints.checkpoint_format import Weights
from unlearn_core.models.checkpoints.entry_vocabulary import mask_key
from unlearn_core.models.hugging_face.repositories import CONFIG_FILE, ModelRepository

_TIMM_PREPROCESSING_FIELDS = {
    *("input_size", "test_input_size", "fixed_input_size", "interpolation"),
    *("crop_pct", "test_crop_pct", "crop_mode", "mean", "std"),
}


def select_config_fields(settings: dict[str, Any], keep_entries: Collection[str] = ()) -> dict[str, Any]:
    """Returns the `settings` that the model's classes declare or read, and those named in `keep_entries`."""
    import transformers

    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    classifier_class: Any = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[config_class]
    if isinstance(classifier_class, tuple):
        classifier_class = classifier_class[0]
    source = inspect.getsource(inspect.getmodule(classifier_class) or classifier_class)
    read_fields = set(re.findall(r'config(?:\.|, ")(\w+)', source))

    def select_fields(fields: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        selected = {}
        for key, value in fields.items():
            if key in keep_entries:
                selected[key] = value
            elif key == "pretrained_cfg" and isinstance(value, dict):
                selected[key] = {name: value[name] for name in value if name in _TIMM_PREPROCESSING_FIELDS}
            elif key == "architectures":
                selected[key] = value and [name for name in value if name in dir(transformers)]
            elif key in defaults or key in read_fields:
                is_sub_config = isinstance(value, dict) and "model_type" in (defaults.get(key) or {})
                selected[key] = select_fields(value, defaults[key]) if is_sub_config else value
        return selected

    return select_fields(settings, config_class().to_dict())


PROBLEM_TYPES = {"single-label": "single_label_classification", "multi-label": "multi_label_classification"}
_HEAD_FIELDS = {"id2label", "label2id", "num_labels", "problem_type", "label_names", "num_classes"}
_FILE_FIELDS = {"dtype", "torch_dtype", "transformers_weights", "name_or_path"}
_REMOTE_CODE_FIELDS = ("attn_implementation", "experts_implementation")
"""These can name a kernel on the hub, which would be fetched and run."""


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hides the library's progress bars and loading reports, whose content the caller checks itself."""
    from transformers.utils import logging

    level, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bar:
            logging.enable_progress_bar()


def read_config(repository: ModelRepository) -> Any:
    """Returns the configuration in `repository`, and rejects one that needs code outside `transformers`."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

    location = repository.display_name
    try:
        fields = dict(
            json.loads((repository.directory / CONFIG_FILE).read_bytes(), object_hook=_drop_private_keys)
        )
        if "auto_map" in fields:
            raise InputError(
                f"{location} needs code of its own, which is never run; use my_module:factory",
                code="remote_code",
            )
        if fields.get("quantization_config"):
            raise InputError(
                f"{location} is quantised; give the model that it was made from", code="quantised_model"
            )
        model_type = fields.get("model_type", "timm_wrapper" if "pretrained_cfg" in fields else "")
        if model_type not in CONFIG_MAPPING:
            raise InputError(
                f"{location} has the model_type {model_type!r}, which this release of transformers lacks",
                code="unknown_model_type",
            )
        if model_type == "timm_wrapper":
            fields = _convert_timm_config(fields)
        with silence_transformers():
            config = CONFIG_MAPPING[model_type].from_dict(fields)
    except InputError:
        raise
    except Exception as error:  # each model's configuration has errors of its own
        raise InputError(
            f"cannot read the {CONFIG_FILE} of {location}: {error!s:.200}", code="unreadable_file"
        ) from error
    if type(config) not in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise InputError(
            f"transformers has no image classifier of the type {config.model_type!r}",
            code="unknown_model_type",
        )
    return config


def _convert_timm_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the `fields` of a `config.json` that timm saved, in the form that `transformers` reads."""
    converted = dict(fields)
    if "num_classes" in (arguments := fields.get("model_args") or {}):  # transformers passes it too
        converted["model_args"] = {name: value for name, value in arguments.items() if name != "num_classes"}
    if isinstance(names := fields.get("label_names"), dict):
        converted["label_names"] = [names[str(output)] for output in range(len(names))]
    return converted


def serialize_network_config(config: Any) -> str:
    """Returns `config` as JSON, without `_HEAD_FIELDS` and `_FILE_FIELDS`."""
    settings = json.loads(config.to_json_string(use_diff=False), object_hook=_drop_private_keys)
    network_fields = {key: value for key, value in settings.items() if key not in _HEAD_FIELDS | _FILE_FIELDS}
    return json.dumps({**network_fields, "return_dict": True}, sort_keys=True)


def filter_config(config: str, keep_entries: Collection[str] = ()) -> tuple[str, list[str]]:
    """Returns the JSON `config` with only the fields that may be passed on, and the others' masked names."""
    settings = json.loads(config)
    with silence_transformers():
        selected = select_config_fields(settings, keep_entries)
    dropped = [mask_key(key) for key in settings if key not in selected]
    return json.dumps(selected, sort_keys=True), dropped


def load_network(directory: Path, config: str, output_count: int) -> tuple[nn.Module, dict[str, Any]]:
    """Returns the classifier in `directory` in float32, with the library's report of mismatched keys.

    Args:
        directory: Holds the weights.
        config: The result of `serialize_network_config`.
        output_count: The size of the last layer.
    """
    from transformers import AutoModelForImageClassification

    try:
        with silence_transformers(), torch.random.fork_rng(devices=[]):
            return AutoModelForImageClassification.from_pretrained(
                directory,
                config=_build_config(config, [str(index) for index in range(output_count)]),
                dtype=torch.float32,
                trust_remote_code=False,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except Exception as error:  # each format's reader has errors of its own
        raise InputError(
            f"cannot load the weights in {directory}: {error!s:.200}", code="unreadable_checkpoint"
        ) from error


def save_network(
    output_directory: Path, config: str, weights: Weights, labels: Sequence[str], task: str | None
) -> None:
    """Writes `config.json` and `model.safetensors`, as `from_pretrained` reads them.

    Args:
        output_directory: Receives the files.
        config: The result of `serialize_network_config`.
        weights: The network's state dict, in the dtypes to store.
        labels: One for each output.
        task: A key of `PROBLEM_TYPES`, if it is known.
    """
    from transformers import AutoModelForImageClassification

    settings = _build_config(config, labels)
    settings.problem_type = PROBLEM_TYPES.get(task or "")
    with silence_transformers(), torch.random.fork_rng(devices=[]):
        network = AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
        network.load_state_dict(weights, assign=True)
        network.save_pretrained(output_directory)


def _build_config(config: str, labels: Sequence[str]) -> Any:
    from transformers import AutoConfig

    settings = AutoConfig.for_model(**json.loads(config, object_hook=_drop_private_keys))
    settings.id2label = dict(enumerate(labels))
    settings.label2id = {label: output for output, label in enumerate(labels)}
    return settings


def _drop_private_keys(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not key.startswith(("_", *_REMOTE_CODE_FIELDS))}
