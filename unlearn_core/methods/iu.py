from collections.abc import Iterable

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.methods.base import (
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
    UsesRetain,
)
from unlearn_core.methods.common.gradients import compute_gradient, compute_mean_gradient, split_by_parameter
from unlearn_core.methods.context import MethodContext, SingleCandidate, TensorDict
from unlearn_core.space import Domain, log_range


def apply_inverse_fisher(vector: Tensor, gradients: Iterable[Tensor], sample_count: int) -> Tensor:
    """Returns the inverse empirical Fisher times `vector`, by WoodFisher as in Jia et al. (2023).

    It keeps one direction in place of a matrix, so its memory is that of two gradients.

    Args:
        vector: One value for each trainable weight.
        gradients: The gradients of single samples.
        sample_count: The number of those gradients.
    """
    gradient_iterator = iter(gradients)
    direction = next(gradient_iterator)
    for sample_gradient in gradient_iterator:
        inner_product = direction @ sample_gradient
        vector = vector - (vector @ sample_gradient) / (sample_count + inner_product) * direction
        direction = direction * (sample_count / (sample_count + inner_product))
    return vector


class InfluenceUnlearning(UsesRetain):
    """Influence unlearning: one step along the inverse-Hessian product of the forget set's gradient.

    After Izzo et al. (2021), with WoodFisher as in Jia et al. (2023). The direction does not depend on α,
    so every α is read off one run. The default range is wider than the 0.1 to 20 of The Art of Forgetting,
    which is too short a step for small forget sets and for squared-error heads.
    """

    reads = ("forget", "retain")
    read_off = ("alpha",)

    alpha: NonNegativeFloat = 1.0
    """The length of the step."""
    fisher_samples: PositiveInt = 1000
    """The number of retain samples in the WoodFisher estimate."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"alpha": log_range(0.01, 100_000, points=57)}

    def should_stop_on_collapse(self) -> bool:
        return True  # the steps are yielded in ascending order of alpha

    def run(self, task: MethodContext) -> ModelIterator:
        def compute_direction() -> TensorDict:
            forget, retain = task.forget, task.retain
            difference = compute_mean_gradient(task.model, forget) - compute_mean_gradient(task.model, retain)
            order = torch.randperm(len(retain), generator=seeds.generator(task.seed, "fisher"))
            sample = retain.select(order[: self.fisher_samples])
            gradients = (compute_gradient(task.model, batch) for batch in sample.batches(1))
            return {"k": apply_inverse_fisher(difference * task.forget_share, gradients, len(sample))}

        step = task.shared("influence", compute_direction, retain=self.retain, samples=self.fisher_samples)[
            "k"
        ]
        for alpha in sorted(float(alpha or 0) for alpha in task.requested_values["alpha"]):
            model = task.model.clone()
            for weight, segment in split_by_parameter(model, step):
                weight.detach().add_(segment, alpha=alpha)
            yield SingleCandidate(model, alpha=alpha)
