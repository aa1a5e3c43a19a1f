from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    SearchSpaceContext,
    UnitFraction,
    UsesRetain,
)
from unlearn_core.methods.common.gradients import compute_saliency_mask, freeze_weights
from unlearn_core.methods.common.noise import UsesNoise
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, Range


class ZeroGlanceSalUn(UsesNoise, UsesRetain, GradientMethod):
    """Zero-glance SalUn: freeze the weights most salient on retain data, and train on it plus noise.

    Equations 9 to 11 of The Art of Forgetting, whose SalUn rows mean this method. The noise and the retain
    rows are shuffled together, so the two terms of equation 11 are weighted by their sizes.
    """

    reads = ("retain",)

    sparsity: UnitFraction = 0.5
    """The share of weights that stay frozen: those most salient on the retain set."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-2, 3), "sparsity": Range(min=0.1, max=0.9)}

    def run(self, task: MethodContext) -> ModelIterator:
        rows = ConcatDatasetView(self.generate_noise(task, task.classes), task.retain)
        trainer = self.loop(task)
        freeze_weights(trainer, compute_saliency_mask(task, task.retain, self.sparsity, retain=self.retain))
        yield from trainer.iter_epochs(rows)
