from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
    UsesRetain,
)
from unlearn_core.methods.common.noise import UsesNoise
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, Range


class Unsir(UsesNoise, UsesRetain, GradientMethod):
    """UNSIR: impair on noise and retain data at a high rate, then repair without noise (Tarun et al., 2023).

    `epochs` counts both phases, and `lr` is the repair's rate. All the noise is used, and each class's
    noise carries its own label.
    """

    reads = ("retain",)

    impair_epochs: PositiveInt = 1
    """The number of epochs of impairment, which come first."""
    impair_lr: NonNegativeFloat = 0.08
    """The learning rate of the impairment."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {
            "impair_epochs": Range(min=1, max=max(1, min(3, situation.budget - 1))),
            "impair_lr": situation.rates(1e-2, 1),
            "lr": situation.rates(1e-3, 1e-1),
        }

    def get_min_epochs(self) -> int:
        return self.impair_epochs + 1

    def damaging_epochs(self) -> int:
        return self.impair_epochs

    def run(self, task: MethodContext) -> ModelIterator:
        rows = ConcatDatasetView(self.generate_noise(task, task.classes), task.retain)
        trainer = self.loop(task)
        trainer.set_learning_rate(self.impair_lr)
        for _ in range(self.impair_epochs):
            trainer.run(rows)
            yield task.model
        trainer.optimizer.state.clear()  # the impairment's momentum must not leak into the repair
        trainer.set_learning_rate(self.lr)
        yield from trainer.iter_epochs(task.retain)
