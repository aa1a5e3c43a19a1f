from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
)
from unlearn_core.methods.common.losses import build_l1_loss
from unlearn_core.methods.common.noise import UsesNoise
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, log_range


class SparseNoiseFineTune(UsesNoise, GradientMethod):
    """Fine-tune on noise that carries the forgotten label, under an L1 penalty (The Art of Forgetting)."""

    reads = ()

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-5
    gamma: NonNegativeFloat = 1e-4
    """The strength of the L1 penalty on all trainable weights."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-6, 1e-1), "gamma": log_range(1e-6, 1e-2)}

    def run(self, task: MethodContext) -> ModelIterator:
        noise = self.generate_noise(task, task.classes)
        yield from self.loop(task).iter_epochs(noise, build_l1_loss(task.model, self.gamma))
