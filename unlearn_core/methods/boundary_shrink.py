from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.data.dataset_view import Batch
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
    UnitFraction,
)
from unlearn_core.methods.context import MethodContext, TensorDict
from unlearn_core.space import Domain, log_range


class BoundaryShrink(GradientMethod):
    """Boundary Shrink: train each forget sample towards the class just across its decision boundary.

    From Chen et al. (2023). The label is the original's prediction after one signed-gradient step. On a
    frozen backbone the step is taken in feature space, and ε is a share of the forget features' range.
    A sample that the step does not carry across a boundary keeps its true label, so ε is searched.
    The step climbs the scores' cross-entropy with every head: a squared error also rises away from the
    boundary, where the true score overshoots its target.
    """

    reads = ("forget",)
    version = 3

    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-4
    epsilon: UnitFraction = 0.1
    """The length of the step, as a share of the input's range."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-6, 3e-1), "epsilon": log_range(0.01, 1)}

    def run(self, task: MethodContext) -> ModelIterator:
        tensors = task.shared("labels", partial(self._compute_adversarial_labels, task), epsilon=self.epsilon)
        rows = task.forget.relabel(tensors["labels"])
        yield from self.loop(task).iter_epochs(rows)

    def _compute_adversarial_labels(self, task: MethodContext) -> TensorDict:
        model, (low, high) = task.model, task.forget.compute_bounds()

        def predict_perturbed(chunk: Batch) -> Tensor:
            (input_gradient,) = torch.autograd.grad(F.cross_entropy(model(chunk.x), chunk.y), chunk.x)
            with torch.no_grad():
                perturbed = (chunk.x + self.epsilon * (high - low) * input_gradient.sign()).clamp(low, high)
                return model(perturbed).argmax(1)

        batches = (batch._replace(x=batch.x.requires_grad_()) for batch in task.forget.batches(256))
        return {"labels": torch.cat(list(model.in_pieces(batches, predict_perturbed, gradients=True)))}
