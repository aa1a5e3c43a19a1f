from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
)
from unlearn_core.methods.common.noise import UsesNoise, error_maximising, error_minimising
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain


class ErrorMinMaxNoise(UsesNoise, GradientMethod):
    """EMMN: train on error-maximising noise for forgotten classes and error-minimising noise for the rest.

    From Chundawat et al. (2023). The PULSE paper reports 11% retain accuracy, so expect a collapse.
    """

    reads = ()

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-3
    noise_copies: PositiveInt = 1

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-5, 1)}

    def run(self, task: MethodContext) -> ModelIterator:
        forget_noise = self.generate_noise(task, task.classes, error_maximising)
        retain_noise = self.generate_noise(task, task.kept_classes, error_minimising)
        rows = ConcatDatasetView(forget_noise, retain_noise)
        yield from self.loop(task).iter_epochs(rows)
