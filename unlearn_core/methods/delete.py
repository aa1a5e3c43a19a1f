import torch

from unlearn_core.methods.base import GradientMethod, ModelIterator, NonNegativeFloat, SearchSpaceContext
from unlearn_core.methods.common.losses import compute_distillation_loss
from unlearn_core.methods.context import MethodContext, TensorDict
from unlearn_core.models.classifier import MASKED_SCORE
from unlearn_core.space import Domain


class Delete(GradientMethod):
    """DELETE: on the forget set, copy the original's softmax without the true class (Zhou et al., 2025).

    Every class of the request is left out of the target, so that one does not pass its rows to another.
    """

    reads = ("forget",)

    lr: NonNegativeFloat = 1e-3

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-5, 1e-1)}

    def run(self, task: MethodContext) -> ModelIterator:
        model, rows = task.model, task.forget

        def compute_teacher_scores() -> TensorDict:
            scores = model.over(rows).scatter(1, rows.y[:, None], MASKED_SCORE)
            scores[:, torch.tensor(task.classes, dtype=torch.long)] = MASKED_SCORE
            return {"scores": scores}

        targets = rows.relabel(task.shared("teacher", compute_teacher_scores)["scores"])
        yield from self.loop(task).iter_epochs(
            targets, lambda batch: compute_distillation_loss(model(batch.x), batch.y)
        )
