import math
from bisect import bisect_left
from functools import cache

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch
from unlearn_core.methods.base import Method, ModelIterator, PositiveInt, SearchSpaceContext, UnitFraction
from unlearn_core.methods.common.gradients import compute_gradient, compute_importance, split_by_parameter
from unlearn_core.methods.context import MethodContext
from unlearn_core.models.classifier import Classifier
from unlearn_core.space import Choice, Domain

_START_DIVISOR, _GROWTH_FACTOR = 25, 1.1
_MAX_SCORED_ROW_COUNT = 2000
_STEP_BOUNDS = tuple(2**exponent - 1 for exponent in range(11))
"""The search doubles its step index, and then bisects. The last of these selects nearly all weights."""


class Potion(Method):
    """Potion: dampen the weights that a poison uses, from some of its rows (Schoepf et al., 2024).

    As SSD, but importance is the absolute gradient of the scores' norm, and the method searches for the
    fewest weights that take the listed labels away from the forget set.
    """

    reads = ("forget", "everything")

    rho: UnitFraction = 0.2
    """ρ: accuracy on the forget set's listed labels must fall to this fraction of the original's."""
    batch_size: PositiveInt = 64
    """Samples in each of the batches whose absolute gradients are averaged."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"rho": Choice(values=[0.0, 0.05, 0.1, 0.2])}

    def run(self, task: MethodContext) -> ModelIterator:
        yield self.build_dampened_model(task)

    def build_dampened_model(self, task: MethodContext) -> Classifier:
        """Returns a dampened copy of `task.model`. If none reaches `rho`, it is the one that came nearest."""
        ratios = self._compute_importance_ratios(task)
        order = ratios.argsort(descending=True, stable=True)
        rows = task.forget.sample(_MAX_SCORED_ROW_COUNT, seeds.generator(task.seed, "potion"))

        def dampen_weights(step: int) -> Classifier:
            size = task.forget_share / _START_DIVISOR * _GROWTH_FACTOR**step
            selected = order[: math.ceil(len(order) * math.log1p(100 * size) / 100)]
            model, scales = task.model.clone(), torch.ones_like(ratios)
            scales[selected] = 1 / ratios[selected].clamp(min=1)
            for weight, segment in split_by_parameter(model, scales):
                weight.detach().mul_(segment)
            return model

        def count_listed_labels(model: Classifier) -> int:
            return int((model.predict(rows) == rows.y).sum())

        count_at_step = cache(lambda step: count_listed_labels(dampen_weights(step)))
        max_count, first_step = self.rho * count_listed_labels(task.model), 0
        for last_step in _STEP_BOUNDS:
            if count_at_step(last_step) <= max_count:
                steps = range(last_step)
                return dampen_weights(
                    bisect_left(steps, True, first_step, key=lambda step: count_at_step(step) <= max_count)
                )
            first_step = last_step + 1
        return dampen_weights(min(_STEP_BOUNDS, key=count_at_step))

    def _compute_importance_ratios(self, task: MethodContext) -> Tensor:
        """Returns each weight's importance to the forget set over that to all data, or 0 if it has none."""

        def compute_mean_norm(scores: Tensor) -> Tensor:
            return scores.masked_fill(task.model.masked, 0).norm(dim=1).mean()

        def measure_batch(batch: Batch) -> Tensor:
            return compute_gradient(task.model, batch, compute_mean_norm).abs()

        forget_importance = compute_importance(task, "forget", self.batch_size, measure_batch)
        total_importance = compute_importance(task, "everything", self.batch_size, measure_batch)
        return (forget_importance / total_importance).nan_to_num(nan=0, posinf=0)
