"""The format of a user's checkpoint, so that new weights can be written in the same format."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor

from unlearn_core.errors import format_names
from unlearn_core.models.checkpoints.entry_encoding import decode_entries, encode_entries, get_dtype_name
from unlearn_core.models.checkpoints.entry_selection import (
    EntrySelector,
    find_mismatched_class_names,
    resolve_class_names,
)
from unlearn_core.options import Options, StoredOptions

Weights = dict[str, Tensor]
_NonDefaultDtype = Literal["float16", "bfloat16", "float64"]
_MAX_NAMES_SHOWN = 20
_PROCESSOR_SETTING = re.compile(
    r"do_(center_crop|convert_rgb|flip_channel_order|normalize|pad|reduce_labels|rescale|resize)"
    r"|(crop_|pad_)?size|size_divisor|crop_pct|resample|image_(mean|std)|rescale_(factor|offset)|include_top"
    r"|(default_to|use)_square(_size)?|data_format|(image_processor|feature_extractor)_type|processor_class"
)


class HuggingFaceFiles(Options):
    """What a Hugging Face folder holds besides its network's configuration and weights."""

    labels: dict[str, str]
    """The label that it gave each class, where that differs from the class's name."""
    processor: dict[str, Any] | None
    """Its `preprocessor_config.json`, unless the model's preprocessing is another."""

    @field_validator("processor")
    @classmethod
    def _select_processor_settings(cls, processor: dict[str, Any] | None) -> dict[str, Any] | None:
        return processor and {key: processor[key] for key in filter(_PROCESSOR_SETTING.fullmatch, processor)}


class CheckpointFormat(StoredOptions):
    """All that a checkpoint has beyond a state dict in float32 with one prefix. It holds no weights.

    Validation filters `entries`, so a form that an earlier release stored loses what it must not pass on.
    """

    dumped_if_set = ("keep_entries", "dropped_entries")

    wrapper: list[str] = Field([])
    """The keys that lead to the state dict."""
    entries: dict[str, Any] = Field({"dict": []})
    """Its other entries, as `entry_encoding` encodes them."""
    keep_entries: list[str] = Field([])
    """Dotted paths of the entries that the user asked to keep. They are trusted, not examined."""
    dropped_entries: list[str] = Field([])
    """Dotted paths of the entries that were dropped or reset, with `*` for each unknown word."""
    keys: dict[str, list[str]] = Field({})
    """The file's keys for each of the network's, unless that is the prefix and the network's own."""
    types: dict[str, _NonDefaultDtype] = Field({})
    """The type of each weight that is not float32."""
    safetensors: bool = False
    hugging_face: HuggingFaceFiles | None = None

    @model_validator(mode="before")
    @classmethod
    def _select_entries(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "entries" not in fields:
            return fields
        try:
            selector = EntrySelector(fields.get("wrapper", []), fields.get("keep_entries", []))
            entries = encode_entries(selector.select_entries(decode_entries(fields["entries"])))
            dropped = list(dict.fromkeys([*fields.get("dropped_entries", []), *selector.dropped]))
        except (LookupError, TypeError, AttributeError, RuntimeError) as error:
            raise ValueError(f"entries cannot be decoded: {error!r:.100}") from error
        return {**fields, "entries": entries, "dropped_entries": dropped}

    def describe_dropped_entries(self, class_names: Sequence[str] | None = None) -> list[str]:
        """Returns the receipt's notes on dropped entries, and on names that differ from `class_names`."""
        notes = []
        if self.dropped_entries:
            notes.append(
                "These entries of your model's files were dropped or reset, since they may hold the data "
                "(* masks a word that may be an id): "
                f"{format_names(self.dropped_entries, _MAX_NAMES_SHOWN)}. If your loader needs one, import "
                "the model with --keep-entry NAME."
            )
        entries = decode_entries(self.entries)
        if class_names and (mismatched := list(find_mismatched_class_names(entries, class_names))):
            names = format_names(mismatched, _MAX_NAMES_SHOWN)
            notes.append(f"These entries were dropped, since they are not the model's class names: {names}.")
        return notes

    def round_weights(self, weights: Weights) -> Weights:
        """Returns float32 `weights` rounded to values that the checkpoint's dtypes hold exactly."""
        return {name: tensor.to(weights[name].dtype) for name, tensor in self.cast_weights(weights).items()}

    def cast_weights(self, weights: Weights) -> Weights:
        """Returns `weights` in the checkpoint's dtypes, except any that would overflow."""
        converted = {name: weights[name].to(getattr(torch, dtype)) for name, dtype in self.types.items()}
        return {**weights, **{name: tensor for name, tensor in converted.items() if tensor.isfinite().all()}}

    def build_content(self, prefix: str, weights: Weights, class_names: Sequence[str]) -> dict[Any, Any]:
        """Returns what the user's checkpoint would hold for a model with `weights` and `class_names`."""
        state = content = resolve_class_names(decode_entries(self.entries), class_names)
        for key in self.wrapper:
            state = state[key]
        for name, tensor in self.cast_weights(weights).items():
            first_key, *alias_keys = self.keys.get(name, [prefix + name])
            state.update({first_key: tensor, **{key: tensor.clone() for key in alias_keys}})
        return content


def get_non_default_dtypes(weights: Weights) -> dict[str, Any]:
    """Returns `CheckpointFormat.types` for `weights`."""
    dtypes = (torch.float16, torch.bfloat16, torch.float64)
    return {name: get_dtype_name(tensor.dtype) for name, tensor in weights.items() if tensor.dtype in dtypes}
