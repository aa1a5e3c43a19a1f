from itertools import count

from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.methods.base import GradientMethod, ModelIterator, SearchSpaceContext, UsesRetain
from unlearn_core.methods.common.losses import randomize_forget_labels
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain


class RandomLabels(UsesRetain, GradientMethod):
    """Train on wrong labels for the forget set and true labels for retain data: `salun` with no mask."""

    reads = ("forget", "retain")

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-4, 3e-1)}

    def run(self, task: MethodContext) -> ModelIterator:
        trainer = self.loop(task)
        for epoch in count():
            trainer.run(ConcatDatasetView(randomize_forget_labels(task, epoch), task.retain))
            yield task.model
