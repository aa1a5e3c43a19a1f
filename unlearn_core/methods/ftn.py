from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
)
from unlearn_core.methods.common.noise import UsesNoise
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain


class NoiseFineTune(UsesNoise, GradientMethod):
    """Fine-tune on noise that carries the forgotten label, with no data at all (The Art of Forgetting)."""

    reads = ()

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-5

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-6, 1e-1)}

    def run(self, task: MethodContext) -> ModelIterator:
        noise = self.generate_noise(task, task.classes)
        yield from self.loop(task).iter_epochs(noise)
