import math
from typing import Literal, Self, get_args

import torch
from pydantic import model_validator
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.methods.base import ModelIterator, SearchSpaceContext, UnitFraction
from unlearn_core.methods.common.fast_training import FastTrainingMethod
from unlearn_core.methods.common.gradients import compute_mean_gradient, split_by_parameter
from unlearn_core.methods.context import DataSubsetName, MethodContext, TensorDict
from unlearn_core.models.classifier import Classifier
from unlearn_core.space import Choice, Domain
from unlearn_core.training.initialization import clone_reinitialized, get_initialization_kind

DamageKind = Literal["transpose", "gradient", "smallest", "noise", "last"]


class Scramble(FastTrainingMethod):
    """Damage the weights, and then repair them on the retain set with the fast recipe.

    `transpose` and `gradient` are CT and MSG in the Deep Unlearn benchmark (arXiv 2410.01276). The head is
    always drawn anew. A matrix has no spatial axes, so `transpose` shuffles its columns.
    """

    reads = ("forget", "retain")

    damage: DamageKind = "transpose"
    """`transpose` kernels; add `noise`; or redraw by `gradient`, the `smallest` or the `last` layers."""
    share: UnitFraction | None = 0.3
    """The share of each layer that is redrawn, of the layers for `last`, or of the variance for `noise`."""

    @model_validator(mode="after")
    def _validate_share(self) -> Self:
        if self.damage == "transpose":
            object.__setattr__(self, "share", None)
        elif self.share is None:
            raise ValueError(f"damage: {self.damage} needs a share")
        return self

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"damage": Choice(values=list(get_args(DamageKind))), "share": Choice(values=[0.3, 0.7, 0.95])}

    def get_required_data(self) -> tuple[DataSubsetName, ...]:
        return self.reads if self.damage == "gradient" else ("retain",)

    def run(self, task: MethodContext) -> ModelIterator:
        model, original = task.model, task.model.clone()
        self.damage_weights(task)
        yield self.train_on_retain_set(
            task, model, get_initialization_kind(model, is_pretrained=False), original
        )

    def damage_weights(self, task: MethodContext) -> None:
        """Applies `damage` to `task.model` in place."""
        model, generator = task.model, seeds.generator(task.seed, "damage")
        gradients = self._compute_gradients(task) if self.damage == "gradient" else {}
        random_model = clone_reinitialized(model, seeds.derive_seed(task.seed, "damage"))
        random_weights = dict(random_model.named_parameters())
        layers = _get_hidden_weights(model)
        with torch.no_grad():
            for index, (name, weight) in enumerate(layers.items()):
                depth = (index + 1) / len(layers)
                weight.copy_(
                    self._damage_weight(weight, random_weights[name], gradients.get(weight), depth, generator)
                )
                # Training increases the norm, and the recipe's learning rates assume the initial norm.
                weight.mul_(random_weights[name].norm() / weight.norm().clamp(min=1e-12))
            for parameter, random_parameter in zip(
                model.head.parameters(), random_model.head.parameters(), strict=True
            ):
                if parameter.requires_grad:
                    parameter.copy_(random_parameter)
            if model.projection is not None:
                torch.nn.init.eye_(model.projection)

    def _damage_weight(
        self,
        weight: Tensor,
        random_weight: Tensor,
        gradient: Tensor | None,
        depth: float,
        generator: torch.Generator,
    ) -> Tensor:
        fraction = self.share or 0.0
        random_weight = random_weight * weight.norm() / random_weight.norm().clamp(min=1e-12)
        match self.damage:
            case "transpose" if weight.ndim == 2:
                return weight[:, torch.randperm(weight.shape[1], generator=generator)]
            case "transpose" if weight.ndim > 3 and weight.shape[-1] == weight.shape[-2]:
                return weight.transpose(-1, -2).clone()
            case "transpose":
                return weight.flip(-1)
            case "noise":
                return math.sqrt(1 - fraction) * weight + math.sqrt(fraction) * random_weight
            case "last":
                return random_weight if depth > 1 - fraction else weight
        magnitudes = (weight if gradient is None else gradient).abs()
        ranks = magnitudes.flatten().argsort(stable=True).argsort().view(weight.shape)
        return torch.where(ranks < round(fraction * weight.numel()), random_weight, weight)

    def _compute_gradients(self, task: MethodContext) -> dict[Tensor, Tensor]:
        """Returns each parameter's gradient on an equally large retain sample minus the forget set's."""

        def compute_difference() -> TensorDict:
            retain = task.retain.sample(len(task.forget), seeds.generator(task.seed, "gradient rows"))
            return {
                "gradient": compute_mean_gradient(task.model, retain)
                - compute_mean_gradient(task.model, task.forget)
            }

        return dict(split_by_parameter(task.model, task.shared("gradient", compute_difference)["gradient"]))


def _get_hidden_weights(model: Classifier) -> dict[str, Tensor]:
    """Returns the trained kernels and matrices of the backbone and the neck, by name and in order."""
    return {
        name: weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.ndim > 1 and name.startswith(("backbone.", "neck."))
        if weight is not model.head.weight
    }
