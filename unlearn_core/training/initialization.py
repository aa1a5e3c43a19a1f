"""Builds models whose weights are independent of the training data."""

import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.backbones import build_network
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.provenance import ProvenanceTrace, find_tensors
from unlearn_core.models.source_constants import SourceConstants
from unlearn_core.models.sources import get_user_module
from unlearn_core.models.wrapping import FeatureExtractor

InitializationKind = Literal["scratch", "pretrained", "frozen"]
"""The initial state: random weights, pretrained weights, or the features of a frozen backbone."""
EXTERNAL_TENSOR = "a tensor outside the module, which its forward reads"


class UntrainedModel(NamedTuple):
    model: Classifier
    start: InitializationKind


def get_initialization_kind(model: Classifier, is_pretrained: bool) -> InitializationKind:
    """Returns "frozen" if `model` has no backbone, and otherwise "pretrained" or "scratch"."""
    if not model.has_backbone:
        return "frozen"
    return "pretrained" if is_pretrained else "scratch"


def build_untrained_model(
    architecture: Architecture, seed: int, pretrained_weights: Weights | None
) -> UntrainedModel:
    """Builds `architecture` with weights drawn from `seed`, and loads any pretrained backbone weights."""
    if not pretrained_weights and (source := _parse_factory_source(architecture)):
        with ProvenanceTrace(source) as trace:
            model = _build_redrawn(architecture, seed, trace.is_data_free)
    elif not pretrained_weights and architecture.backbone and architecture.backbone.own:
        model = _build_redrawn(architecture, seed, lambda _: True)
    else:
        model = architecture.build(seed)
        if pretrained_weights:
            model.backbone.load_state_dict(pretrained_weights)
    return UntrainedModel(model, get_initialization_kind(model, bool(pretrained_weights)))


def build_initial_model(
    architecture: Architecture, seed: int, pretrained_weights: Weights | None
) -> Classifier:
    """Builds a model for an ordinary training, with the initialisation that its own source code gives it.

    A factory's weights are drawn again if any comes from a file.
    """
    if not pretrained_weights and (source := _parse_factory_source(architecture)):
        with ProvenanceTrace(source) as trace:
            model = architecture.build(seed)
            if all(map(trace.is_data_free, model.state_dict().values())):
                return model
        return build_untrained_model(architecture, seed, None).model
    model = architecture.build(seed)
    if pretrained_weights:
        model.backbone.load_state_dict(pretrained_weights)
    return model


def find_unaccounted_tensors(architecture: Architecture, has_public_weights: bool) -> list[str]:
    """Names the tensors of `untrained`'s model that are neither drawn anew, nor constants, nor public.

    Only a user's factory can build such tensors, by reading a checkpoint or a data file.

    Args:
        architecture: Describes the model. Its factory's module must be importable.
        has_public_weights: Whether public weights replace the network's whole state dict.
    """
    if not (architecture.backbone and (source := _parse_factory_source(architecture))):
        return []
    with torch.no_grad(), seeds.seed_global_rng("provenance"), ProvenanceTrace(source) as trace:
        if has_public_weights:
            backbone = architecture.build(seed=0).backbone
            for tensor in backbone.state_dict().values():
                tensor.copy_(torch.rand(tensor.shape) if tensor.is_floating_point() else tensor.new_zeros(()))
        else:
            backbone = _build_redrawn(architecture, 0, trace.is_data_free).backbone
        assert isinstance(backbone, FeatureExtractor)
        features = backbone.eval()(torch.randn_like(architecture.backbone.create_example_batch()))
        names = [name for name, _, value in find_tensors(backbone.module) if not trace.is_data_free(value)]
    if not names and source.may_read_files and not trace.is_data_free(features):
        return [EXTERNAL_TENSOR]
    return list(dict.fromkeys(names))


@torch.no_grad()
def clone_reinitialized(
    model: Classifier, seed: int, is_data_free: Callable[[Tensor], bool] = lambda _: False
) -> Classifier:
    """Returns a copy of `model` with every weight and batch-norm statistic reinitialised from `seed`."""
    model_copy = model.clone().cpu()
    model_copy.projection = None
    model_copy.masked.fill_(False)
    with seeds.seed_global_rng(seed, "redrawn"):
        # Layers draw their own. This is for what remains, such as a class token or a layer's scale.
        for name, parameter in model_copy.named_parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=0.02)
            elif is_data_free(parameter):
                parameter.fill_(parameter.mean())
            else:  # even its mean was learnt from the data
                parameter.fill_(0 if name.endswith(("bias", "beta")) else 1)
        for module in model_copy.modules():
            if reset_parameters := getattr(module, "reset_parameters", None):
                reset_parameters()
    for submodule in (model_copy.backbone, model_copy.neck, model_copy.head):
        submodule.requires_grad_(True)
    return model_copy.to(model.masked.device)


def _build_redrawn(
    architecture: Architecture, seed: int, is_data_free: Callable[[Tensor], bool]
) -> Classifier:
    model = clone_reinitialized(architecture.build(seed), seed, is_data_free)
    if architecture.projection:
        model.attach_projection()
    return model


def _parse_factory_source(architecture: Architecture) -> SourceConstants | None:
    """Returns the constants in the source of the backbone's factory, or None if it has no factory."""
    backbone = architecture.backbone
    if not (backbone and (module_name := get_user_module(backbone.name))):
        return None
    if module_name not in sys.modules:  # a trace must not depend on what has been imported before it
        with seeds.seed_global_rng("factory imports"):
            build_network(backbone.name, backbone.image_size)
    return SourceConstants.from_modules([module_name])
