from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.methods.base import ModelIterator
from unlearn_core.methods.common.fast_training import FastTrainingMethod
from unlearn_core.methods.context import MethodContext
from unlearn_core.methods.potion import Potion
from unlearn_core.models.classifier import Classifier
from unlearn_core.training import distributed


class PotionRetrain(FastTrainingMethod):
    """Find a poison's unlisted rows with Potion, and train as `fresh` does without them.

    The original and the forget set decide which rows are left out, so the result is never `exact`.
    """

    reads = ("forget", "retain", "everything")
    starts_clean = True

    threshold: Annotated[float, Field(gt=0)] = 0.3
    """The fall in margin above which a row is left out, from 0 for a clean row to 1 for a listed one."""

    def run(self, task: MethodContext) -> ModelIterator:
        clean_rows = task.retain.select(~self.find_suspects(task))
        yield self.train_new_model(replace(task, data={"retain": clean_rows}))

    def find_suspects(self, task: MethodContext) -> Tensor:
        """Returns a mask of the rows of `task.retain` that have a listed label and depend on the poison."""
        is_suspect = torch.isin(task.retain.y, task.forget.y)
        if not is_suspect.any():
            return is_suspect
        dampened_model, candidates = Potion().build_dampened_model(task), task.retain.select(is_suspect)
        listed_drops, drops = (
            _compute_margins(task.model, rows) - _compute_margins(dampened_model, rows)
            for rows in (task.forget, candidates)
        )
        # Dampening lowers clean rows' margins too. At least a quarter of the candidates are assumed clean.
        clean_drop = drops.quantile(0.25)
        listed_excess = listed_drops.median() - clean_drop
        is_suspect[is_suspect.clone()] = (listed_excess > 0) & (
            drops - clean_drop > self.threshold * listed_excess
        )
        distributed.broadcast_tensors([is_suspect])
        return is_suspect


def _compute_margins(model: Classifier, rows: DatasetView) -> Tensor:
    """Returns each row's score for its label less its highest other score."""
    scores, labels = model.over(rows), rows.y[:, None]
    return scores.gather(1, labels)[:, 0] - scores.scatter(1, labels, -torch.inf).amax(1)
