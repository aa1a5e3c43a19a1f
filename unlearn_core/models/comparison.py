"""Converts models from different sources to one form, and compares their weights."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import LinearHead, RidgeHead
from unlearn_core.models.wrapping import FeatureExtractor


def get_backbone_weights(model: Classifier) -> Weights:
    """Returns the backbone state of `model`, without the last layer that a user's network contains."""
    backbone = model.backbone
    if not isinstance(backbone, FeatureExtractor):
        return dict(backbone.state_dict())
    if backbone.head is None:
        return dict(backbone.module.state_dict())
    last_layer_prefix = f"{backbone.head}." if backbone.head else ""
    return {
        name: tensor
        for name, tensor in backbone.module.state_dict().items()
        if not name.startswith(last_layer_prefix)
    }


def load_backbone_weights(model: Classifier, weights: Weights) -> Classifier:
    """Loads `weights` from `get_backbone_weights` into `model`, and returns `model`."""
    module = model.backbone.module if isinstance(model.backbone, FeatureExtractor) else model.backbone
    module.load_state_dict({**module.state_dict(), **weights})
    return model


def are_weights_equal(first: Weights, second: Weights) -> bool:
    """Returns whether `first` and `second` have the same keys and exactly the same values."""
    return first.keys() == second.keys() and all(
        first[name].cpu().equal(second[name].cpu()) for name in first
    )


@torch.no_grad()
def reorder_outputs(model: Classifier, outputs: Sequence[int | None]) -> Classifier:
    """Returns a copy of `model` with its outputs reordered, in which the attacks can train every layer.

    Args:
        model: It is not modified. A ridge head becomes a plain linear one.
        outputs: For each output of the result, its index in `model`. None gives a masked output.
    """
    reordered = model.clone()
    is_absent = torch.tensor([output is None for output in outputs], device=model.masked.device)

    def reorder_rows(values: Tensor) -> Tensor:
        selected = values[[output or 0 for output in outputs]]
        selected[is_absent] = 0
        return selected

    # A wrapped module shares its head's weights with a layer of its backbone, and this unties them.
    head = copy.deepcopy(reordered.head)
    if isinstance(head, RidgeHead):
        linear = nn.Linear(1, 1)
        linear.weight, linear.bias = nn.Parameter(head.weight), head.bias
        head = LinearHead("msl-mse", linear)
    for name, values in head.state_dict(keep_vars=True).items():
        setattr(
            head,
            name,
            nn.Parameter(reorder_rows(values)) if isinstance(values, nn.Parameter) else reorder_rows(values),
        )
    reordered.head, reordered.masked = head, reorder_rows(reordered.masked) | is_absent
    for parameter in reordered.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    if isinstance(reordered.backbone, FeatureExtractor) and reordered.backbone.head is not None:
        # Its unused last layer must not make two networks look different.
        last_layer = reordered.backbone.last_layer
        for name, values in list(last_layer.named_parameters()):
            setattr(last_layer, name, nn.Parameter(values.new_zeros(len(outputs), *values.shape[1:]), False))
    return reordered


class RenormalizedBackbone(nn.Module):
    """A backbone that takes images which were normalised for another one.

    Args:
        backbone: It is given `scale * images + shift`.
        scale: [3] the factor of each channel.
        shift: [3] what is then added to each channel.
    """

    stored_name = "unlearn_core.models.comparing.Renormalised"

    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: nn.Module, scale: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("scale", scale.view(-1, 1, 1))
        self.register_buffer("shift", shift.view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone(x * self.scale + self.shift)
