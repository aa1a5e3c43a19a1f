"""Applies an approximate method, which changes the model's predictions on some classes or samples."""

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.duplicates import find_copy_ids
from unlearn_core.data.splits import select_holdout
from unlearn_core.deletion import task_checks
from unlearn_core.deletion.checks import PredictionComparison
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.listed_rows import find_listed_rows
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.errors import InputError, format_names
from unlearn_core.methods.drop_output import DropOutput
from unlearn_core.methods.pulse import Pulse
from unlearn_core.methods.pulse_last_layer import LastLayerPulse
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.request import UnlearningRequest

_HELD_OUT_FRACTION, _MIN_SAMPLE_COUNT = 0.2, 10


class ApproximateDeletion:
    """Applies one request with an approximate method."""

    def __init__(self, context: DeletionContext) -> None:
        self._context, self._receipt, self._checks = context, context.receipt, context.checks
        self._metadata, self._original = context.model_directory.metadata, context.scope.select_part()
        self._samples = RequestSamples.from_train_part(context.data, self._metadata)

    def run(self) -> ModelDirectory | None:
        """Returns the new model, or None if the request has failed before there was one."""
        result = self._suppress_classes() if self._context.classes else self._suppress_samples()
        if result:
            self._record_limits()
        return result

    def _suppress_classes(self) -> ModelDirectory | None:
        context = self._context
        samples, labels = context.select_forget_classes(self._samples)
        # A duplicate on both sides of the split would bias the held-out accuracy.
        digests = samples.sample_table.reader.compute_row_digests(samples.sample_table.rows)
        unique_indices = np.array(sorted({digest: index for index, digest in enumerate(digests)}.values()))
        rows = context.prepare_inputs(samples.select(unique_indices).to_dataset(labels[unique_indices]))
        predicted_before = self._original.predict(rows)
        for label in context.classes:
            self._validate_initial_accuracy(label, predicted_before[rows.y == label])
        if context.classes[0] not in context.earlier_classes:
            context.validate_single_class(self._samples, predicted_before)
        is_held_out = torch.from_numpy(select_holdout(rows.y.numpy(), _HELD_OUT_FRACTION, purpose="grading"))
        if result := self._run_method(rows.select(~is_held_out), None):
            predictions = PredictionComparison(
                rows.y, predicted_before, context.scope.select_part(result.model).predict(rows)
            )
            for label in context.classes:
                self._checks.check_class_forgotten(label, predictions, is_held_out)
            if self._receipt.problems and "margin" in self._receipt.options:
                self._receipt.notes.append("A larger --margin goes further; measure its cost with --check.")
        return result

    def _validate_initial_accuracy(self, label: int, predicted: Tensor) -> None:
        data_name, earlier_classes = (
            f"the samples of {self._metadata.classes[label]!r}",
            self._context.earlier_classes,
        )
        if len(predicted) < _MIN_SAMPLE_COUNT:
            raise InputError(
                f"{data_name} number {len(predicted)}; grading needs at least {_MIN_SAMPLE_COUNT} different "
                "ones",
                code="too_few_rows",
            )
        labels = torch.full_like(predicted, label)
        if label not in earlier_classes:
            self._checks.validate_initial_accuracy(data_name, labels, predicted, is_single_class=True)
        elif set(self._context.classes) <= set(earlier_classes):  # no new class can validate the data
            self._checks.validate_initial_accuracy(
                f"{data_name}, which has already been deleted,", labels, predicted, False
            )

    def _suppress_samples(self) -> ModelDirectory | None:
        context = self._context
        self._samples.require_labels()
        outcomes, indices = find_listed_rows(context, self._samples, self._samples.row_names, "suppressed")
        if not context.record_outcomes(outcomes, self._samples.name, self._samples.row_names):
            return None
        if not indices:
            raise InputError(
                "all of these that the model holds have already been deleted from it", code="already_deleted"
            )
        is_listed = np.isin(np.arange(len(self._samples)), indices)
        rows = context.prepare_inputs(self._samples.select(np.array(indices)).to_dataset())
        predicted_before = self._original.predict(rows)
        self._checks.validate_initial_accuracy(
            "these samples", rows.y, predicted_before, is_single_class=False
        )
        target_accuracy = self._estimate_unseen_accuracy(rows.y)
        if result := self._run_method(rows, target_accuracy):
            self._checks.check_samples_forgotten(
                PredictionComparison(
                    rows.y, predicted_before, context.scope.select_part(result.model).predict(rows)
                ),
                target_accuracy,
            )
            self._receipt.not_measured.append("Whether the model was ever trained on these samples.")
            listing = self._samples.sample_table
            if duplicate_ids := find_copy_ids(listing.select(is_listed), listing.select(~is_listed)):
                self._receipt.notes.append(
                    f"--data holds identical copies under the ids {format_names(duplicate_ids, 100)}."
                )
        return result

    def _estimate_unseen_accuracy(self, labels: Tensor) -> float:
        """Returns the input model's accuracy on --check, weighted by the class frequencies in `labels`."""
        predictions = self._context.compare_on_unseen(self._context.model_directory)
        assert predictions
        if missing_classes := sorted(set(labels.tolist()) - set(predictions.labels.tolist())):
            raise InputError(
                f"--check holds no {self._metadata.classes[missing_classes[0]]!r}, so it cannot set the "
                "target",
                code="missing_class",
            )
        correct_counts = predictions.labels.bincount((predictions.before == predictions.labels).double())
        return float((correct_counts / predictions.labels.bincount())[labels].mean())

    def _run_method(self, rows: DatasetView, target_accuracy: float | None) -> ModelDirectory | None:
        """Runs the method on `rows`. `target_accuracy` is None for classes."""
        context, options, method = self._context, self._context.options, self._context.method
        if isinstance(method, Pulse):  # there is no tuning data, so use the tuning-free variant
            method = LastLayerPulse(
                level=target_accuracy, margin=options.margin, pulse_options=options.method_options
            )
        if isinstance(method, DropOutput) and "centre" not in options.method_options:
            method = DropOutput(centre=context.model_directory.is_single_label)
        # A class that has returned may be named again, so only the other earlier ones are unknown.
        absent_classes = set(context.earlier_classes) - set(context.classes)
        # A class that another method suppressed could return as others are dropped, so it is dropped too.
        classes = [*context.classes, *absent_classes] if isinstance(method, DropOutput) else context.classes
        request = UnlearningRequest(
            kind="classes" if context.classes else "samples",
            classes=classes,
            known_classes=[
                label for label in range(len(self._metadata.classes)) if label not in absent_classes
            ],
            data={"forget": rows},
            input_shape=rows.input_shape,
        )
        result = apply_method(method, self._original, request, options.seed or 0)
        self._receipt.options = result.options
        if not result.model.is_finite() or (result.model.predict(rows) < 0).any():
            self._receipt.problems.append("The method diverged.")
            return None
        model_directory = context.model_directory.replace_model(
            context.scope.to_full_model(result.model), None
        )
        self._check_sigmoid_outputs(rows, model_directory)
        return model_directory

    def _check_sigmoid_outputs(self, rows: DatasetView, result: ModelDirectory) -> None:
        """Checks each output of `result` on `rows`, unless the model is known to be single-label."""
        context = self._context
        if context.model_directory.is_single_label:
            return
        before, after = (
            model.over(rows) for model in (self._original, context.scope.select_part(result.model))
        )
        if not isinstance(context.method, DropOutput):
            task_checks.validate_single_label(before, rows.y)
            if context.unseen_rows:
                task_checks.validate_single_label(
                    self._original.over(context.unseen_rows), context.unseen_rows.y
                )
        elif not self._metadata.bias:
            for label in context.classes:
                task_checks.validate_output_negative(
                    self._receipt, self._metadata.classes[label], label, after[rows.y == label]
                )
        deleted_classes = [*context.classes, *context.earlier_classes]
        task_checks.record_changed_outputs(
            self._receipt, self._metadata.classes, before, after, deleted_classes
        )

    def _record_limits(self) -> None:
        context, receipt, deleted = self._context, self._receipt, self._metadata.deleted
        if deleted.ids or deleted.groups or deleted.subclasses:
            receipt.not_measured.append("Whether earlier deletions of samples or sub-classes still hold.")
        if context.model_directory.ledger:
            receipt.notes.append("The ridge head's sums were dropped, so no later deletion can be exact.")
        if context.classes:
            receipt.set_hidden_headline()
        if receipt.options.get("centre") is False and "centre" not in context.options.method_options:
            receipt.notes.append(
                "The other scores were not centred, since they may be read through sigmoids, so their sum "
                "may reveal the class. If the model picks one class for each input, add --set centre=true."
            )
        if context.method.control:
            receipt.does_not_guarantee.append("This method only hides the class. It unlearns nothing.")
        if self._metadata.network and not context.scope.includes_backbone:
            receipt.does_not_guarantee.append("The backbone is unchanged, and keeps all that it has learnt.")
