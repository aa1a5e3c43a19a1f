"""Applies a request that has retained data: a search tries methods until one passes its audit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.audits.groups import describe_groups
from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.deletion import task_checks
from unlearn_core.deletion.checks import PredictionComparison
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.listed_rows import find_listed_rows, resolve_erased_entries
from unlearn_core.deletion.regression_audit import RegressionAudit
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.deletion.retained_data import RetainedData, build_retained_data
from unlearn_core.errors import InputError
from unlearn_core.methods import METHODS
from unlearn_core.methods.common.head_calibration import describe_balance_choice
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import DeletionRecord
from unlearn_core.model_directory.receipt import EntryStatusCode, MethodAttempt
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.auditing import AuditResult
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS

_MAX_ACCURACY_ROWS, _MAX_PROBE_ROWS = 1000, 1000


@dataclass(frozen=True)
class SelectedModel:
    """The model that a search has selected. All models here include their backbone, on one device."""

    method: str
    options: dict[str, Any]
    audit: dict[str, Any]
    """As `unlearn audit --json` prints it."""
    model: Classifier
    before: Classifier
    controls: Sequence[Classifier]
    """Models that saw neither this request's rows nor those of earlier ones."""
    learns_features: bool
    has_new_backbone: bool
    weight_facts: WeightFacts
    compare_on_test: Callable[[Classifier], PredictionComparison]
    """Returns the predictions of `before` and of a model, on the unseen rows that the search did not use."""
    audit_again: Callable[[Classifier], AuditResult]
    """Attacks another form of the model, on the same rows and with the same controls."""

    @property
    def is_exact(self) -> bool:
        return self.audit["verdict"] == "exact"


@dataclass(frozen=True)
class DeletionSearchResult:
    attempts: list[MethodAttempt]
    selected: SelectedModel | None
    stop_reason: str | None = None
    """The reason why the search stopped early, if it did."""


DeletionSearch = Callable[[DeletionContext, RetainedData], DeletionSearchResult]
"""Tries methods on a request, and judges their models. `orchestration` implements it."""


def _compute_scores(model_directory: ModelDirectory, rows: DatasetView) -> Tensor:
    are_features = model_directory.metadata.pixels and not rows.pixels
    return (model_directory.model.without_backbone() if are_features else model_directory.model).over(rows)


class AuditedDeletion:
    """Applies one request with --retain."""

    def __init__(self, context: DeletionContext, search: DeletionSearch) -> None:
        self._context, self._receipt, self._search = context, context.receipt, search
        self._samples = RequestSamples.from_train_part(context.data, context.model_directory.metadata)
        self._can_retrain = context.options.method in (None, "fresh") and not context.options.harmful

    def run(self) -> tuple[ModelDirectory, DeletionRecord] | None:
        """Returns the new model with its deletion record, or None if no method has passed."""
        context, receipt = self._context, self._receipt
        requested = self._find_class_rows() if context.classes else self._find_listed_rows()
        if requested is None:
            return None
        data = build_retained_data(context, requested)
        if not (len(data.forget) or data.needs_retraining):
            raise InputError(
                "all of those listed are held-out rows, or were already removed from the model",
                code="empty_forget_set",
            )
        if not (len(data.forget) or self._can_retrain):
            raise InputError(
                "the data has no training rows of those listed, so only --method fresh can remove them",
                code="needs_retraining",
            )
        probe_rows = None if context.model_directory.is_single_label else self._sample_probe_rows(data)
        if probe_rows:
            old_scores = _compute_scores(context.model_directory, probe_rows)
            task_checks.validate_single_label(old_scores, probe_rows.y)
        search_result = self._search(context, data)
        receipt.tried = search_result.attempts
        if (selected := search_result.selected) is None:
            receipt.problems.append(self._describe_failure(search_result))
            return None
        if search_result.stop_reason:
            receipt.notes.append(search_result.stop_reason)
        result = context.model_directory.replace_model(selected.model.clone().cpu(), None)
        selected = self._audit_written_model(selected, result)
        if probe_rows:
            deleted_classes = [*context.classes, *context.earlier_classes]
            new_scores = _compute_scores(result, probe_rows)
            task_checks.record_changed_outputs(
                receipt, result.metadata.classes, old_scores, new_scores, deleted_classes
            )
        content_ledger = self._record_manifest(selected, data)
        self._record_result(selected, data, content_ledger)
        if not receipt.exact:
            receipt.not_measured.append("Attacks other than the audit's, which may be stronger.")
        self._check_test_accuracy(selected, data)
        self._check_previous_deletions(selected, data)
        absent_entries = (entry for entry in receipt.ids if entry.status == "absent")
        absent_lists = [DeletionList.from_names(entry.kind, [entry.name]) for entry in absent_entries]
        deletion = DeletionRecord(
            method=selected.method,
            exact=selected.is_exact,
            deleted=DeletionList.union([receipt.removed, data.duplicates]),
            absent=DeletionList.union(absent_lists),
            doubts=list(receipt.doubts),
            new_backbone=selected.has_new_backbone,
            harmful=context.options.harmful,
        )
        return replace(result, content_ledger=content_ledger), deletion

    def _sample_probe_rows(self, data: RetainedData) -> DatasetView:
        """Returns a sample of `data.retain`, as inputs of the input model."""
        rows = RequestSamples(data.source, data.retain, self._context.model_directory.metadata).to_dataset(
            data.retain.labels
        )
        return rows.sample(_MAX_PROBE_ROWS, seeds.generator("task"))

    def _describe_failure(self, search_result: DeletionSearchResult) -> str:
        """Returns why the most accurate retraining failed, or else the best attempt, and what to try next."""
        options, attempts = self._context.options, search_result.attempts
        retraining_name = options.train.reference if options.train else "fresh"
        retrainings = [attempt for attempt in attempts if attempt.method == retraining_name]
        sentences = ["Nothing removed the data."]
        if best := max(retrainings or attempts, key=lambda attempt: attempt.accuracy or 0, default=None):
            sentences.append(f"The verdict on {best.method} is `{best.verdict}`: {best.reason.rstrip('.')}.")
        if search_result.stop_reason:
            sentences.append(search_result.stop_reason)
        elif best and best.verdict == "damages other classes":
            sentences.append(self._describe_next_step())
        elif best and best.verdict in ("did not forget", "partly forgot") and options.harmful:
            sentences.append("Rows that are not listed may have the same effect, so list more of them.")
        elif options.method not in (None, "fresh"):
            sentences.append("Leave out --method, to retrain the model.")
        return " ".join(sentences)

    def _describe_next_step(self) -> str:
        """Returns what may give a more accurate model."""
        options, network = self._context.options, self._context.model_directory.metadata.network
        steps = ["give all the training data in --retain"]
        if network and network.last and not options.began_from:
            steps.append("name any public weights that it was tuned from in --began-from")
        if not options.train:
            steps.append("train it with your own recipe by --train MODULE:FUNCTION")
        return f"For a better model, {', or '.join(steps)}."

    def _audit_written_model(self, selected: SelectedModel, result: ModelDirectory) -> SelectedModel:
        """Returns `selected` with the model of `result`, and with the audit of that model.

        Writing erases the head's rows for deleted classes, and rounding can undo a change.
        """
        model, metadata = result.model.clone().to(selected.before.masked.device), result.metadata
        selected = replace(selected, model=model.with_backbone(model.backbone, selected.model.autocast))
        is_rounded = metadata.form and metadata.form.types and metadata.layout == "whole"
        if not (selected.is_exact or is_rounded or self._context.classes):
            return selected
        audit = selected.audit_again(selected.model)
        if audit["verdict"] not in PASSING_VERDICTS:
            self._receipt.problems.append(
                f"As it would be written, the model fails its audit: {audit['verdict_reason']}. "
                f"Try --method fresh{', or import the model in float32' if is_rounded else ''}."
            )
        elif is_rounded:
            self._receipt.notes.append(
                "It was audited again after rounding to the precision of your checkpoint."
            )
        return replace(selected, audit={**audit})

    def _find_class_rows(self) -> SampleTable:
        context = self._context
        samples, labels = context.select_forget_classes(self._samples)
        for label in (label for label in context.classes if label not in context.earlier_classes):
            class_samples = samples.select(np.flatnonzero(labels == label)[:_MAX_ACCURACY_ROWS])
            self._validate_initial_accuracy(
                f"the samples of {samples.metadata.classes[label]!r}", class_samples, label
            )
        return replace(samples.sample_table, labels=labels)

    def _validate_initial_accuracy(self, data_name: str, samples: RequestSamples, label: int) -> None:
        context = self._context
        rows = samples.to_dataset(np.full(len(samples), label))
        predicted = context.model_directory.model.predict(rows)
        context.checks.validate_initial_accuracy(data_name, rows.y, predicted, is_single_class=True)
        context.validate_single_class(self._samples, predicted)

    def _find_listed_rows(self) -> SampleTable | None:
        context, samples = self._context, self._samples
        labels, names = samples.require_labels(), context.data_names
        repeatable_statuses: tuple[EntryStatusCode, ...] = ("already_suppressed", "partly_removed", "absent")
        outcomes, indices = find_listed_rows(context, samples, names, "removed", repeatable_statuses)
        if self._can_retrain:
            outcomes = resolve_erased_entries(context, outcomes)
        if not context.record_outcomes(outcomes, samples.name, names):
            return None
        return replace(samples.sample_table, labels=labels).select(np.array(indices, np.int64))

    def _record_manifest(self, selected: SelectedModel, data: RetainedData) -> ContentLedger:
        """Puts the rows that the method trained on in the receipt, and returns the result's ledger."""
        if data.manifest is None:
            return data.ledger.with_manifest(None) if selected.is_exact else data.ledger
        if not (selected.is_exact or {"retain", "everything"} & set(METHODS[selected.method].reads)):
            return data.ledger
        trained_ledger = data.ledger.with_manifest(data.manifest)
        self._receipt.manifest = trained_ledger.summarize_manifest(self._context.content_ledger)
        return trained_ledger if selected.is_exact else data.ledger.with_added_rows(data.manifest)

    def _record_result(
        self, selected: SelectedModel, data: RetainedData, content_ledger: ContentLedger
    ) -> None:
        context, receipt = self._context, self._receipt
        network = context.model_directory.metadata.network
        if not len(data.forget):
            receipt.not_measured.append("Attacks on the listed rows, of which the data has none.")
        if groups := selected.audit.get("groups"):
            user_ids = dict(zip(data.forget_ids, data.row_names.ids.tolist(), strict=False))
            for outcome in ("found", "no_power") if groups["unit"] == "row" else ():
                groups[outcome] = [user_ids[name] for name in groups[outcome]]
            receipt.notes += describe_groups(groups)
        receipt.options, receipt.audit = selected.options, selected.audit
        has_public_weights = context.options.began_from or (
            network and network.pretrained and not network.last
        )
        receipt.record_method(
            selected.method,
            selected.is_exact,
            network is not None,
            bool(context.classes),
            is_from_scratch=selected.has_new_backbone and not has_public_weights,
        )
        if selected.is_exact:
            row_facts = RowFacts(
                [None] * len(content_ledger.find_deleted_in_manifest()), receipt.get_unmatched_names()
            )
            weight_facts = context.model_directory.metadata.add_trusted_entries(selected.weight_facts)
            receipt.record_guarantee(decide_guarantee(row_facts, weight_facts))
        else:
            receipt.replace_status("removed", "suppressed")
        if absent_count := len(receipt.get_unmatched_names()):
            receipt.headline = (
                f"RETRAINED on data that has no row of those listed. {absent_count:,} of the "
                f"{len(receipt.ids):,} were not in the data, so they were matched by name only."
            )
        receipt.record_duplicate_limits()
        receipt.does_not_guarantee += describe_balance_choice(
            selected.options, torch.from_numpy(data.retain.labels)
        )
        if context.options.harmful:
            receipt.record_harm_limits()
            if not context.options.harm:
                receipt.not_measured.append("The effect on other inputs. Give some that show it in --harm.")

    def _check_test_accuracy(self, selected: SelectedModel, data: RetainedData) -> None:
        """Measures `selected` on rows that the search did not use, and fails it if it misses a threshold."""
        context = self._context
        predictions = selected.compare_on_test(selected.model)
        context.checks.check_unseen_data(
            predictions, context.classes, context.earlier_classes, "the unseen data"
        )
        if context.model_directory.metadata.pixels and not context.options.harmful:
            deleted = [*context.classes, *context.earlier_classes]
            context.checks.check_accuracy_gain(
                predictions, deleted, context.model_directory.model, self._sample_probe_rows(data)
            )

    def _check_previous_deletions(self, selected: SelectedModel, data: RetainedData) -> None:
        receipt, metadata = self._receipt, self._context.model_directory.metadata
        if not metadata.deletions:
            return
        regression_audit = RegressionAudit(
            selected.model, selected.before, selected.controls, selected.learns_features, selected.is_exact
        )
        results = list(regression_audit.run(metadata, data)) if selected.controls else []
        selected.audit["earlier"] = results
        for result in results:
            details = (
                f"{result['deleted']}, deleted earlier: the {result['attack']} attack scores "
                f"{result['model']:.0%}, and {result['control']:.0%} on models that never saw it"
            )
            if receipt.exact and not result["harmful"]:  # the model is its own control
                receipt.notes.append(
                    f"Left out again: {result['deleted']}. The {result['attack']} attack scores "
                    f"{result['model']:.0%} on this model, and {result['before']:.0%} on the previous one."
                )
            elif not result["found"]:
                receipt.notes.append(f"Still gone: {details}.")
            elif result["found_before"]:
                receipt.does_not_guarantee.append(f"STILL IN THE MODEL, as before this request: {details}.")
            else:
                receipt.problems.append(
                    f"An earlier deletion has come undone: {details}. Try another --method."
                )
        receipt.record_earlier_deletions(self._context.find_name_only_deletions())
        if not (results or receipt.exact):
            receipt.not_measured.append("Attacks on earlier deletions, of which --retain holds too few rows.")
