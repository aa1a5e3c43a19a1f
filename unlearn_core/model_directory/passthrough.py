"""Finds and reports the parts of a user's checkpoint that are copied but do not affect predictions."""

from collections.abc import Iterable

from unlearn_core.errors import format_names
from unlearn_core.model_directory.metadata import CHECKPOINT_FILE, LOADER_FILE, ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.checkpoints.alterations import has_auxiliary_classifiers
from unlearn_core.models.checkpoints.entry_selection import list_entry_names
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.sources import get_user_module
from unlearn_core.models.unused_tensors import UnusedTensors, find_unused_tensors
from unlearn_core.models.wrapping import FeatureExtractor

_MAX_NAMES = 20


def find_unused_weights(metadata: ModelMetadata, model: Classifier) -> UnusedTensors:
    """Returns the tensors of a user's network that may have seen the data, and that affect no output."""
    network, backbone, backbone_spec = metadata.network, model.backbone, metadata.to_architecture().backbone
    if not (network and backbone_spec and isinstance(backbone, FeatureExtractor)) or (
        network.public and network.frozen
    ):
        return UnusedTensors()
    if not (get_user_module(network.name) or has_auxiliary_classifiers(backbone.module)):
        return UnusedTensors()
    return find_unused_tensors(backbone, backbone_spec.create_example_batch())


def record_in_receipt(receipt: Receipt, metadata: ModelMetadata, unused_tensors: UnusedTensors) -> None:
    """Records in `receipt` what is copied unexamined, what is cleared and what cannot be written.

    Args:
        receipt: The receipt of the new model directory.
        metadata: As it is written.
        unused_tensors: What `find_unused_weights` returned.
    """
    form, tense = metadata.form, "are" if metadata.deletions else "will at the first deletion be"
    if (
        form
        and metadata.prefix is not None
        and (kept_entries := list_entry_names(form.entries, form.wrapper))
    ):
        receipt.notes.append(
            f"{CHECKPOINT_FILE} and model.json keep these checkpoint entries: "
            f"{format_names(kept_entries, _MAX_NAMES)}."
        )
    if form:
        receipt.notes += [
            note for note in form.describe_dropped_entries(metadata.classes) if note not in receipt.notes
        ]
    for names, action in (
        (unused_tensors.copies, "made copies of those in use"),
        (unused_tensors.blank, "reset"),
    ):
        if names:
            receipt.notes.append(
                f"These parts affect no answer, and {tense} {action}: {_format_module_names(names)}."
            )
    if unused_tensors.doubtful:
        receipt.does_not_guarantee.append(
            f"{_format_module_names(unused_tensors.doubtful)} may be unused, and then may still hold the "
            "data. They were not reset, since the network's path depends on its input."
        )
    if form and metadata.layout == "parts":
        is_masked = not metadata.bias and not metadata.neck and metadata.head == "sfx-ce"
        reason = "a last layer with no bias cannot always say no" if is_masked else "it has another head now"
        receipt.notes.append(
            f"The model no longer fits your own network, since {reason}. So there is no {CHECKPOINT_FILE}, "
            f"nor any other file for your own loader: use {LOADER_FILE}."
        )


def _format_module_names(keys: Iterable[str]) -> str:
    return format_names(list(dict.fromkeys(key.rpartition(".")[0] or key for key in keys)), _MAX_NAMES)
