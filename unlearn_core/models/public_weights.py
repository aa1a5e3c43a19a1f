"""Opens the public weights from which a user's own network was fine-tuned."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.checksums import compute_file_digest
from unlearn_core.data.images.portable import to_shape
from unlearn_core.errors import InputError
from unlearn_core.models.architecture import Backbone
from unlearn_core.models.backbones import build_network
from unlearn_core.models.checkpoints.alterations import apply_alterations
from unlearn_core.models.checkpoints.loader import Weights, load_checkpoint
from unlearn_core.models.comparison import are_weights_equal
from unlearn_core.models.hugging_face.importer import open_hugging_face
from unlearn_core.models.hugging_face.repositories import is_published
from unlearn_core.models.lineage import are_related, is_trained_layer, shares_output_rows
from unlearn_core.models.sources import get_network_source, get_user_module
from unlearn_core.models.user_networks import NetworkOptions
from unlearn_core.models.wrapping import find_last_layer, resize_last_layer
from unlearn_core.torch_private import get_batch_norm_layers

_ADVICE = (
    "Give the publisher's unchanged checkpoint, with its own last layer, or `imagenet`, or hf:OWNER/NAME"
)


@dataclass(frozen=True)
class PublicWeights:
    backbone: Backbone
    """The user's network, with these weights named in place of its checkpoint."""
    weights: Weights
    """The state dict of the whole network, whose last layer is zero."""
    are_unchanged: bool
    """Whether the model still has them, because only its last layer was trained."""


def open_public_weights(
    backbone: Backbone, start: Path | str, model_weights: Weights, base_directory: Path
) -> PublicWeights:
    """Loads the initial weights of a user's network, and rejects those that are the model itself.

    Args:
        backbone: The user's network.
        start: A checkpoint of it with any number of outputs, `imagenet` for its library's weights, or
            `hf:NAME_OR_FOLDER`.
        model_weights: The trained model's state dict, under the keys of the user's network.
        base_directory: The directory from which the path of a Hugging Face model starts.
    """
    assert backbone.own
    last_layer_name = backbone.own.head
    if last_layer_name is None and start != "imagenet":
        raise InputError(
            f"{start} cannot be told from the model itself, since the network has no single last linear "
            "layer. Give imagenet for a timm network, or leave the starting weights out",
            code="needs_linear_head",
        )
    with seeds.seed_global_rng("public weights"):
        if isinstance(start, Path):
            loaded = _load_from_checkpoint(backbone, start)
        elif start == "imagenet":
            loaded = _load_from_library(backbone)
        else:
            loaded = _load_from_hugging_face(backbone, start, base_directory)
        network = apply_alterations(
            build_network(backbone.name, backbone.image_size, backbone.own.config), backbone.own.alterations
        )
        if last_layer_name is not None:
            for parameter in resize_last_layer(network, last_layer_name, backbone.own.outputs).parameters():
                parameter.detach().zero_()
    # Any earlier form of the model has its outputs, and would bring back all that it has ever deleted.
    has_same_outputs = loaded.outputs == backbone.own.outputs
    if has_same_outputs and not loaded.is_published:
        raise InputError(
            f"{start} has the model's {backbone.own.outputs} outputs, so it may be the model itself or an "
            f"earlier form of it. {_ADVICE}",
            code="start_has_same_outputs",
        )
    weights = dict(network.state_dict())
    backbone_keys = [name for name in weights if not name.startswith(f"{last_layer_name}.")]
    for name in backbone_keys:
        if name not in loaded.weights or loaded.weights[name].shape != weights[name].shape:
            raise InputError(
                f"{start} is of another network than the model: they differ in {name}",
                code="start_of_other_network",
            )
        weights[name] = loaded.weights[name]
    public_body, own_body = (
        {name: state[name] for name in backbone_keys} for state in (weights, model_weights)
    )
    if not loaded.is_published:
        _validate_last_layer(start, loaded, model_weights[f"{last_layer_name}.weight"], public_body, own_body)
    are_unchanged = are_weights_equal(public_body, own_body)
    if are_unchanged and has_same_outputs:
        raise InputError(
            "these are the model's own weights, so they have seen all that it has", code="start_is_model"
        )
    user_network = backbone.own.model_copy(update={"checkpoint": loaded.digest, "prefix": "", "key": None})
    return PublicWeights(backbone.model_copy(update={"own": user_network}), weights, are_unchanged)


class _InitialWeights(NamedTuple):
    weights: Weights
    last_layer: Tensor | None
    """The weight [outputs, width] of the last layer that it came with, if it has one."""
    digest: str | None
    is_published: bool

    @property
    def outputs(self) -> int | None:
        return None if self.last_layer is None else len(self.last_layer)


def _validate_last_layer(
    start: Path | str, found: _InitialWeights, model_layer: Tensor, public_body: Weights, model_body: Weights
) -> None:
    """Requires a last layer that was trained for another task.

    Nothing else tells a public backbone from the model's own: fine-tuning may change it little or not at all.
    """
    if found.last_layer is not None and shares_output_rows(found.last_layer, model_layer):
        raise InputError(
            f"the last layer of {start} has the model's own rows, so it may be the model itself or another "
            f"version of it. {_ADVICE}",
            code="start_has_same_rows",
        )
    is_trained = found.last_layer is not None and is_trained_layer(found.last_layer, public_body)
    if not is_trained and are_related(public_body, model_body):
        raise InputError(
            f"{start} resembles the model and has no trained last layer to show another task, so it may be "
            f"the model itself or another version of it. {_ADVICE}",
            code="start_resembles_model",
        )


def _load_from_checkpoint(backbone: Backbone, path: Path) -> _InitialWeights:
    assert backbone.own
    network = build_network(backbone.name, backbone.image_size, backbone.own.config)
    is_library_network = not (get_user_module(backbone.name) or backbone.own.config)
    last_layer_name = (
        _find_library_last_layer(network, backbone) if backbone.own.alterations else backbone.own.head
    )
    for layer in get_batch_norm_layers(
        network
    ):  # a file may lack the counters, and a factory may have loaded some
        layer.reset_running_stats()
    match = load_checkpoint(network, last_layer_name, path, may_alter=is_library_network).fit
    apply_alterations(
        network,
        [alteration for alteration in backbone.own.alterations if alteration not in match.alterations],
    )
    return _InitialWeights(
        network.state_dict(),
        match.weights[f"{match.last}.weight"],
        compute_file_digest(path),
        is_published=False,
    )


def _load_from_library(backbone: Backbone) -> _InitialWeights:
    assert backbone.own
    source = get_network_source(backbone.name)
    if source.get_published_preprocessing(backbone.name) is None:
        raise InputError(
            "give the path of a checkpoint, or hf:NAME, since only timm's weights can be fetched as imagenet",
            code="no_pretrained_weights",
        )
    try:
        network = source.build(backbone.name, backbone.image_size, download=True)
    except Exception as error:  # each hub's client has errors of its own
        raise InputError(
            f"cannot get the published weights of {backbone.name}: {error}", code="download_failed"
        ) from error
    weights = apply_alterations(network, backbone.own.alterations).state_dict()
    return _InitialWeights(weights, weights.get(f"{backbone.own.head}.weight"), "imagenet", is_published=True)


def _load_from_hugging_face(backbone: Backbone, name: str, base_directory: Path) -> _InitialWeights:
    loaded = open_hugging_face(name, base_directory, NetworkOptions())
    assert loaded.backbone.own
    last_layer = loaded.weights[f"{loaded.backbone.own.head}.weight"] if loaded.is_classifier else None
    return _InitialWeights(
        loaded.weights, last_layer, loaded.backbone.own.checkpoint, is_published(loaded.backbone.name)
    )


def _find_library_last_layer(network: nn.Module, backbone: Backbone) -> str:
    return find_last_layer(network, torch.zeros(2, 3, *to_shape(backbone.image_size))).name
