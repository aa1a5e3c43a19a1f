from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
)
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, log_range


class JustInTime(GradientMethod):
    """JiT: flatten the model around each forget sample (Foster et al., 2025).

    It minimises ‖f(x) − f(x + ξ)‖ / ‖ξ‖ over Gaussian draws ξ, with f(x + ξ) held constant. Gradients are
    zeroed at each step. On a frozen backbone the draws are in feature space.
    """

    reads = ("forget",)

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-3
    sigma: Annotated[float, Field(gt=0)] = 0.5
    """The draws' standard deviation, as a multiple of the inputs' own."""
    draws: PositiveInt = 25
    """The number of Gaussian draws around each sample."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-5, 1), "sigma": log_range(0.05, 5)}

    def run(self, task: MethodContext) -> ModelIterator:
        sample = task.forget.sample(1024, seeds.generator(task.seed, "spread"))
        deviation = self.sigma * next(sample.batches(len(sample))).x.std()

        def compute_loss(batch: Batch) -> Tensor:
            with torch.no_grad():
                noise_norms, perturbed_scores = [], []
                for _ in range(self.draws):
                    noise = torch.randn_like(batch.x).mul_(deviation)
                    noise_norms.append(noise.flatten(1).norm(dim=1))
                    perturbed_scores.append(task.model(batch.x + noise))
            score_distances = (task.model(batch.x) - torch.stack(perturbed_scores)).norm(dim=2)  # [draws, B]
            return (score_distances / torch.stack(noise_norms)).mean()

        yield from self.loop(task).iter_epochs(task.forget, compute_loss)
