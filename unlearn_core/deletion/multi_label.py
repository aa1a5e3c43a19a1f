"""Deletes outputs of a model whose scores are each read through a sigmoid."""

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.deletion.checks import PredictionComparison
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.errors import InputError
from unlearn_core.methods.drop_output import DropOutput
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.models.outputs import find_most_changed_output
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.request import UnlearningRequest


class MultiLabelSuppression:
    """Applies one request to a multi-label model. An output is positive where its score is above zero."""

    def __init__(self, context: DeletionContext) -> None:
        self._context, self._receipt, self._metadata = (
            context,
            context.receipt,
            context.model_directory.metadata,
        )

    def run(self) -> ModelDirectory:
        context, receipt, before = self._context, self._receipt, self._context.scope.select_part()
        samples, labels = context.select_forget_classes(
            RequestSamples.from_train_part(context.data, self._metadata)
        )
        rows = context.prepare_inputs(samples.to_dataset(labels))
        scores = before.over(rows)
        for label in set(context.classes) - set(context.earlier_classes):
            self._validate_initial_recall(label, scores[rows.y == label, label] > 0)
        deleted_classes = sorted({*context.classes, *context.earlier_classes})
        request = UnlearningRequest(
            "classes", deleted_classes, range(len(self._metadata.classes)), {}, rows.input_shape
        )
        unlearned = apply_method(DropOutput(centre=False), before, request, 0)
        result, receipt.options = (
            context.model_directory.replace_model(context.scope.to_full_model(unlearned.model), None),
            unlearned.options,
        )
        after = context.scope.select_part(result.model)
        new_scores = after.over(rows)
        for label in context.classes:
            in_class = rows.y == label
            positives = (logits[in_class, label] > 0 for logits in (scores, new_scores))
            accuracy = PredictionComparison(torch.ones_like(in_class[in_class]), *positives).compute_accuracy(
                f"{self._metadata.classes[label]}, in --data"
            )
            receipt.measured.append(accuracy)
            if accuracy.after:
                receipt.problems.append(f"The output still says yes: {accuracy}.")
        self._check_other_outputs("--data", scores, new_scores, deleted_classes)
        if unseen := self._read_check_rows():
            self._check_other_outputs("--check", before.over(unseen), after.over(unseen), deleted_classes)
        receipt.headline = (
            "HIDDEN, NOT REMOVED: the model never says yes to these labels, but its features still hold them."
        )
        if self._metadata.network:
            receipt.does_not_guarantee.append("The backbone is unchanged, and keeps all that it has learnt.")
        return result

    def _validate_initial_recall(self, label: int, is_positive: Tensor) -> None:
        recall, min_recall = (
            float(is_positive.float().mean()),
            self._context.options.thresholds.min_recognised,
        )
        if recall < min_recall:
            raise InputError(
                f"the model does not recognise the samples of {self._metadata.classes[label]!r} to begin "
                f"with: that output says yes to {recall:.1%}. Check the class names, their order and the "
                f"preprocessing (--min-recognised is {min_recall:g})",
                code="unrecognised_data",
            )

    def _read_check_rows(self) -> DatasetView | None:
        """Returns the inputs of --check, which needs no labels."""
        samples = self._context.check_samples
        return (
            self._context.prepare_inputs(samples.to_dataset(np.zeros(len(samples), np.int64)))
            if samples
            else None
        )

    def _check_other_outputs(
        self, data_name: str, before: Tensor, after: Tensor, deleted_classes: list[int]
    ) -> None:
        output, changed_fraction = find_most_changed_output(before, after, deleted_classes)
        if changed_fraction:
            name = self._metadata.classes[output]
            self._receipt.problems.append(
                f"{changed_fraction:.1%} of the answers of {name!r} changed, in {data_name}."
            )
        else:
            self._receipt.notes.append(
                f"No answer of another output changed on the {len(before):,} rows of {data_name}."
            )
