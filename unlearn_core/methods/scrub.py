from itertools import count
from typing import Annotated

from pydantic import Field
from torch import Tensor

from unlearn_core.data.dataset_view import Batch
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
    UsesRetain,
)
from unlearn_core.methods.common.losses import compute_distillation_loss
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, Range, log_range
from unlearn_core.training.trainer import BatchNormMode, OptimizerName


class Scrub(UsesRetain, GradientMethod):
    """SCRUB: leave the original on the forget set, and return to it on retain data (Kurmanji et al., 2023).

    The KL has no gradient while the student equals the teacher, so the very first step ascends the task
    loss instead. Batch norm is frozen by default, because whole passes see only forget data. The teacher
    answers once, on unaugmented inputs.
    """

    reads = ("forget", "retain")

    bn: BatchNormMode | None = "frozen"
    lr: NonNegativeFloat = 1e-4
    optimizer: OptimizerName = "adam"
    forget_epochs: PositiveInt = 2
    """The number of epochs that begin with a pass over the forget set, before the pass over retain data."""
    temperature: Annotated[float, Field(gt=0)] = 4.0
    """The temperature of the softmax over the student's and the teacher's scores."""
    distillation: NonNegativeFloat = 0.1
    """The weight of the KL on retain data, beside the task loss."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": log_range(3e-6, 1e-2), "forget_epochs": Range(min=1, max=min(10, situation.budget))}

    def damaging_epochs(self) -> int:
        return self.forget_epochs

    def run(self, task: MethodContext) -> ModelIterator:
        model, step_counter = task.model, count()
        teacher_scores = task.shared(
            "teacher",
            lambda: {"forget": model.over(task.forget), "retain": model.over(task.retain)},
            retain=self.retain,
        )

        def compute_forget_loss(batch: Batch) -> Tensor:
            if task.checkpointer.passes == 1 and next(step_counter) == 0:
                return -model.loss(batch.x, batch.y)
            return -compute_distillation_loss(
                model(batch.x), teacher_scores["forget"][batch.positions], self.temperature
            )

        def compute_retain_loss(batch: Batch) -> Tensor:
            scores = model(batch.x)
            divergence = compute_distillation_loss(
                scores, teacher_scores["retain"][batch.positions], self.temperature
            )
            return model.head.loss(scores, batch.y) + self.distillation * divergence

        trainer = self.loop(task)
        for epoch in count():
            if epoch < self.forget_epochs:
                trainer.run(task.forget, compute_forget_loss)
            trainer.run(task.retain, compute_retain_loss)
            yield model
