from collections.abc import Callable
from functools import cache, cached_property
from typing import ClassVar, Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
    UnitFraction,
)
from unlearn_core.methods.common.alpha_curve import AlphaCurve
from unlearn_core.methods.context import MethodContext, ModelCandidates
from unlearn_core.models.classifier import Classifier, entropy
from unlearn_core.models.heads import LinearHead
from unlearn_core.space import Choice, Domain, OptionValue, Range, log_range
from unlearn_core.training.trainer import OptimizerName


class Pulse(GradientMethod):
    """PULSE: make a copy of the projection confident on the forget set, then subtract it.

    From "PULSE: Projection-based Unlearning via Linear Speedy Entropy Maximization". Its Algorithm 1 gives
    P_forget no start and uses plain gradient descent, which barely moves at usual rates. Here P_forget
    starts at the current P and trains with Adam; `optimizer: sgd, momentum: 0` is the paper's rule.
    `alpha: auto` and `rescale` are not in the paper. A model with no projection gets the identity.
    """

    reads = ("forget",)
    read_off = ("epochs", "alpha", "level")
    changes_backbone = False

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-3
    optimizer: OptimizerName = "adam"
    batch_size: PositiveInt = 256
    alpha: UnitFraction | Literal["auto"] = "auto"
    """P becomes αP − (1 − α)P_forget. `auto` takes the largest α that brings forget accuracy to `level`."""
    level: UnitFraction | None = 0.001
    """The accuracy on the forget set at which `alpha: auto` aims."""
    rescale: bool = False
    """Divide P by 2α − 1, and a linear head's bias too: confidence returns, and no prediction changes."""

    _LEVELS: ClassVar[dict[str, Domain]] = {
        "classes": Choice(values=[0.0, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05]),
        "subclasses": Choice(values=[0.0, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2, 0.3]),
        "samples": Range(min=0.02, max=1.0, points=99),
    }

    @model_validator(mode="after")
    def _validate_level(self) -> Self:
        if self.alpha != "auto":
            object.__setattr__(self, "level", None)
        elif self.level is None:
            raise ValueError("alpha: auto needs a level")
        return self

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": log_range(1e-5, 1e-1), "level": cls._LEVELS[situation.kind]}

    def should_stop_on_collapse(self) -> bool:
        return False  # further training of P_forget allows a larger α, which restores accuracy

    def run(self, task: MethodContext) -> ModelIterator:
        model = task.model.eval()
        model.attach_projection()

        @cache
        def apply_neck(rows: DatasetView) -> DatasetView:
            return (
                rows
                if isinstance(model.neck, nn.Identity)
                else DatasetView.from_array(model.over(rows, model.neck), rows.y)
            )

        forget_model = model.clone().requires_grad_(False)
        forget_model.neck = nn.Identity()
        projection = forget_model.attach_projection().requires_grad_()
        trainer = self.loop(task, forget_model)
        while True:
            trainer.run(apply_neck(task.forget), lambda batch: entropy(forget_model(batch.x)).mean())
            forget_projection = projection.detach().clone()
            yield _BlendCandidates(
                task,
                forget_projection,
                cache(
                    lambda rows, forget_projection=forget_projection: AlphaCurve(
                        model, forget_projection, apply_neck(rows)
                    )
                ),
                self.rescale,
            )


class _BlendCandidates(ModelCandidates):
    """The models with projection αP − (1 − α)P_forget, for each requested α and level."""

    def __init__(
        self,
        task: MethodContext,
        forget_projection: Tensor,
        get_curve: Callable[[DatasetView], AlphaCurve],
        rescale: bool,
    ) -> None:
        self._task, self._forget_projection, self._get_curve, self._rescale = (
            task,
            forget_projection,
            get_curve,
            rescale,
        )
        self._fixed_alphas = [
            float(alpha or 0) for alpha in task.requested_values["alpha"] if alpha != "auto"
        ]
        self._levels = (
            [float(level or 0) for level in task.requested_values["level"]]
            if "auto" in task.requested_values["alpha"]
            else []
        )
        fixed_options: list[dict[str, OptionValue]] = [{"alpha": alpha} for alpha in self._fixed_alphas]
        self.options = fixed_options + [{"alpha": "auto", "level": level} for level in self._levels]

    @cached_property
    def _alphas(self) -> list[float]:
        return self._fixed_alphas + (
            self._get_curve(self._task.forget).find_max_alphas(self._levels) if self._levels else []
        )

    def compute_accuracies(self, rows: DatasetView) -> list[float]:
        correct_counts = self._get_curve(rows).count_correct(torch.tensor(self._alphas, dtype=torch.float64))
        return [count / len(rows) for count in correct_counts.tolist()]

    @torch.no_grad()
    def get_model(self, index: int) -> Classifier:
        alpha, model = self._alphas[index], self._task.model.clone()
        projection = model.attach_projection().mul_(alpha).sub_(self._forget_projection, alpha=1 - alpha)
        if self._rescale and alpha > 0.5:
            projection.div_(2 * alpha - 1)
            if isinstance(model.head, LinearHead) and model.head.bias is not None:
                model.head.bias.div_(2 * alpha - 1)
        return model

    def get_extra_metrics(self, index: int) -> dict[str, float]:
        return {"alpha": self._alphas[index]}

    def has_diverged(self) -> bool:
        return not self._forget_projection.isfinite().all()
