from functools import partial
from itertools import count

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    SearchSpaceContext,
    UnitFraction,
    UsesRetain,
)
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Choice, Domain
from unlearn_core.training.trainer import BatchNormMode


class NegGradPlus(UsesRetain, GradientMethod):
    """NegGrad+: descend on the retain set and ascend on the forget set at once (Kurmanji et al., 2023).

    An epoch is one pass over the retain rows, each paired with a forget row. Batch norm is frozen by
    default, because half of all that it would see is forget data.
    """

    reads = ("forget", "retain")

    bn: BatchNormMode | None = "frozen"
    lr: NonNegativeFloat = 1e-3
    beta: UnitFraction = 0.99
    """The loss is β × loss(retain) − (1 − β) × loss(forget)."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        betas = Choice(values=[0.8, 0.9, 0.95, 0.98, 0.99, 0.997, 0.999, 0.9999])
        return {"lr": situation.rates(1e-4, 1e-1), "beta": betas}

    def run(self, task: MethodContext) -> ModelIterator:
        def compute_loss(forget_indices: Tensor, batch: Batch) -> Tensor:
            x, y, _ = task.forget.get_batch(forget_indices[batch.positions])
            return self.beta * task.model.loss(batch.x, batch.y) - (1 - self.beta) * task.model.loss(x, y)

        trainer = self.loop(task)
        for epoch in count():
            generator = seeds.generator(task.seed, "partners", epoch)
            forget_indices = torch.randperm(len(task.forget), generator=generator)
            forget_indices = forget_indices[torch.arange(len(task.retain)) % len(forget_indices)].to(
                task.device
            )
            trainer.run(task.retain, partial(compute_loss, forget_indices))
            yield task.model
