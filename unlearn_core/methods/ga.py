from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
)
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain


class GradientAscent(GradientMethod):
    """Gradient ascent: climb the loss on the forget set (Thudi et al., 2022).

    With `bn: train`, as in the reference codes, much of the effect is drift of the running statistics.
    """

    reads = ("forget",)

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-4

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-6 if situation.on_features else 1e-7, 1e-1)}

    def run(self, task: MethodContext) -> ModelIterator:
        yield from self.loop(task).iter_epochs(task.forget, lambda batch: -task.model.loss(batch.x, batch.y))
