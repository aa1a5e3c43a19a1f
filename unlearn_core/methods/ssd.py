import torch
from torch import Tensor

from unlearn_core.methods.base import Method, ModelIterator, NonNegativeFloat, PositiveInt, SearchSpaceContext
from unlearn_core.methods.common.gradients import compute_gradient, compute_importance, split_by_parameter
from unlearn_core.methods.context import DataSubsetName, MethodContext
from unlearn_core.space import Domain, log_range


class SelectiveDampening(Method):
    """SSD: dampen the weights that matter much more to the forget set than to all data (Foster et al., 2024).

    Importance is the mean over shuffled batches of the squared batch gradient, in evaluation mode. The
    default α suits one class of ten under `sfx-ce`; the useful values are few, and move with the head.
    """

    reads = ("forget", "everything")
    version = 2

    alpha: NonNegativeFloat = 25.0
    """A weight is dampened where its importance to the forget set is over α times that to all data."""
    dampening: NonNegativeFloat = 1.0
    """λ: such a weight is scaled by min(λ × importance to all data / importance to the forget set, 1)."""
    batch_size: PositiveInt = 64
    """Samples in each of the batches whose squared gradients are averaged."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        # The largest useful α is the ratio of importances of a weight that only the forget set moves. That is
        # 1 / forget_fraction if the forget set's gradients cancel, as those of random samples do. If they
        # agree, as a class's do, a shuffled batch of all the data dilutes them further.
        forget_fraction, batch_size = situation.forget_share, cls.model_fields["batch_size"].default
        dilution = (
            forget_fraction
            if situation.kind == "samples"
            else forget_fraction**2 + forget_fraction * (1 - forget_fraction) / batch_size
        )
        return {"alpha": log_range(1, max(2, round(1 / dilution))), "dampening": log_range(0.01, 10)}

    def run(self, task: MethodContext) -> ModelIterator:
        total_importance, forget_importance = (
            self._compute_importance(task, "everything"),
            self._compute_importance(task, "forget"),
        )
        selected = forget_importance > self.alpha * total_importance
        scale = torch.where(selected, (self.dampening * total_importance / forget_importance).clamp(max=1), 1)
        for weight, segment in split_by_parameter(task.model, scale):
            weight.detach().mul_(segment)
        yield task.model

    def _compute_importance(self, task: MethodContext, subset_name: DataSubsetName) -> Tensor:
        """Returns each weight's importance to `task.data[subset_name]`, as a flat vector."""
        return compute_importance(
            task, subset_name, self.batch_size, lambda batch: compute_gradient(task.model, batch).square()
        )
