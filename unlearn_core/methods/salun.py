from itertools import count

from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    SearchSpaceContext,
    UnitFraction,
    UsesRetain,
)
from unlearn_core.methods.common.gradients import compute_saliency_mask, freeze_weights
from unlearn_core.methods.common.losses import randomize_forget_labels
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, Range


class SalUn(UsesRetain, GradientMethod):
    """SalUn: `random-labels`, changing only the weights that are most salient on the forget set.

    From Fan et al. (2023). Batch-norm statistics are not weights, and follow `bn`.
    """

    reads = ("forget", "retain")

    sparsity: UnitFraction = 0.5
    """The share of weights that stay frozen: those least salient on the forget set."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-4, 1e-1), "sparsity": Range(min=0.1, max=0.9)}

    def run(self, task: MethodContext) -> ModelIterator:
        trainer = self.loop(task)
        freeze_weights(trainer, ~compute_saliency_mask(task, task.forget, 1 - self.sparsity))
        for epoch in count():
            trainer.run(ConcatDatasetView(randomize_forget_labels(task, epoch), task.retain))
            yield task.model
