"""The state that all kinds of deletion share: the model, the opened data and the receipt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.class_names import build_class_index
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.decoded_rows import DecodedRowCache
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import ListMatch, SampleNameIndex
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.intensity_range import infer_intensity_range
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.data.sources import DataSource
from unlearn_core.deletion.checks import PredictionComparison, RequestChecks
from unlearn_core.deletion.options import (
    ForgetOptions,
    get_default_method,
    parse_class_indices,
    validate_method,
    validate_multi_label_request,
    validate_no_unused_options,
)
from unlearn_core.deletion.request_data import (
    RequestSamples,
    build_name_index,
    open_source_for_model,
    resolve_columns,
    validate_preprocessing,
)
from unlearn_core.errors import InputError
from unlearn_core.methods import create_method
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import WEIGHTS_FILE
from unlearn_core.model_directory.receipt import UNCERTIFIED_STATUSES, EntryStatus, Receipt
from unlearn_core.pipeline.apply import TrainableScope

_SECOND_CLASS_RATIO = 0.5
"""Unlabelled data counts as mixed if another class has this ratio of predictions to the class to forget."""


class DeletionContext:
    """Opens the data for `options`, and rejects a request that cannot work on `model_directory`."""

    def __init__(self, model_directory: ModelDirectory, options: ForgetOptions) -> None:
        self.model_directory, self.options, metadata = model_directory, options, model_directory.metadata
        self.content_ledger = model_directory.content_ledger or ContentLedger()
        self.classes = parse_class_indices(options.classes, build_class_index(metadata.classes))
        # The model may still recognise a class that was only inherited from an exclusion list.
        completed = [deletion for deletion in metadata.deletions if deletion.is_certified or deletion.exact]
        deleted_names = {name for deletion in completed for name in deletion.deleted.classes}
        self.earlier_classes = [label for label, name in enumerate(metadata.classes) if name in deleted_names]
        if len({*self.classes, *self.earlier_classes}) == len(metadata.classes):
            raise InputError(
                "this would forget every class: --classes and previous deletions cover all "
                f"{len(metadata.classes)}",
                code="empty_retain_set",
            )
        self.method_name = options.method or get_default_method(options, model_directory)
        self.method = create_method(self.method_name, options.method_options)
        self.uses_search = options.retain is not None and not self.method.exact
        """Whether methods are tuned and audited, in which case `method` is only a placeholder."""
        if metadata.task == "multi-label":
            validate_multi_label_request(options, self.method)
        validate_method(options, self.method_name, self.method, model_directory.ledger is not None)
        validate_no_unused_options(options, self.method_name, self.method)
        self.scope = TrainableScope.from_method(self.method, model_directory.model)
        self._columns = resolve_columns(metadata, options.columns)
        self.data = self._open_source(options.data)
        self.receipt = Receipt(
            "forget", model_before=metadata.sha256[WEIGHTS_FILE], notes=list(self.data.warnings)
        )
        if not self.uses_search:
            self.receipt.record_method(
                self.method_name, self.method.exact, metadata.network is not None, bool(self.classes)
            )
        self.checks = RequestChecks(
            metadata.classes, options.thresholds, self.receipt, model_directory.earlier_qualities
        )
        self._infer_intensity_range()
        self.check_samples = self._open_check_samples()
        for samples in filter(
            None,
            (RequestSamples.from_train_part(self.data, self.model_directory.metadata), self.check_samples),
        ):
            validate_preprocessing(self.model_directory, samples, self.earlier_classes)

    @cached_property
    def retained_source(self) -> DataSource:
        """The source of --retain, which is `data` itself if both options have the same path."""
        assert self.options.retain
        if self.options.retain.resolve() == self.options.data.resolve():
            return self.data
        source = self._open_source(self.options.retain)
        if source.width != self.data.width:
            raise InputError(
                "--data and --retain must both hold images, or both vectors", code="input_mismatch"
            )
        self.receipt.notes += [warning for warning in source.warnings if warning not in self.receipt.notes]
        if self.uses_search:
            samples = RequestSamples.from_train_part(source, self.model_directory.metadata)
            validate_preprocessing(self.model_directory, samples, self.earlier_classes)
        return source

    def is_model_input(self, source: DataSource) -> bool:
        """Whether `source` holds the model's own inputs, and not features that its backbone computed."""
        return bool(self.model_directory.metadata.pixels) == (source.width is None)

    @cached_property
    def row_cache(self) -> DecodedRowCache:
        """Compares the content of all the request's rows, and decodes each only once."""
        pixels = None if self.data.width else self.model_directory.metadata.pixels
        lists_samples = bool(self.model_directory.metadata.deletions) or not self.classes
        return DecodedRowCache(pixels, self.uses_search, keeps_thumbnails=self.uses_search and lists_samples)

    @cached_property
    def data_names(self) -> SampleNameIndex:
        return build_name_index(self.data)

    @cached_property
    def retained_names(self) -> SampleNameIndex:
        return (
            self.data_names if self.retained_source is self.data else build_name_index(self.retained_source)
        )

    @property
    def trained_epochs(self) -> int | None:
        """The length of the input model's own training, if it is known."""
        return self.options.trained_epochs or self.model_directory.metadata.trained_epochs

    def find_name_only_deletions(self) -> list[str]:
        """Returns the names of earlier deletions whose rows cannot be recognised in the data by content."""
        ledger = self.content_ledger if self.is_model_input(self.data) else ContentLedger()
        return ledger.find_unrecorded_names(self.model_directory.metadata.deleted)

    def validate_single_class(self, samples: RequestSamples, predicted: Tensor) -> None:
        """Raises `InputError` if `samples` are unlabelled and `predicted` shows more than one class."""
        if samples.labels is not None or self.options.unlabelled:
            return
        (label,), model_classes = self.classes, self.model_directory.metadata.classes
        counts = predicted[predicted >= 0].bincount(minlength=len(model_classes))
        target_count, counts[label] = int(counts[label]), 0
        if int(counts.max()) >= _SECOND_CLASS_RATIO * target_count:
            raise InputError(
                f"{samples.name} has no labels, and seems to hold more than {model_classes[label]!r}: the "
                f"model takes {int(counts.max()):,} of its {len(predicted):,} samples for "
                f"{model_classes[counts.argmax()]!r}, which would be damaged too. Label the data, or add "
                "--unlabelled if it is all of one class. Import a multi-label model with --task multi-label",
                code="mixed_unlabelled_data",
            )

    def prepare_inputs(self, rows: DatasetView) -> DatasetView:
        """Returns `rows` as inputs of the part of the model that the method changes."""
        if (
            self.model_directory.metadata.pixels and not rows.pixels
        ):  # they are the backbone's features already
            if self.scope.includes_backbone:
                raise InputError(
                    f"{self.method_name} changes the backbone, so it needs images, not features",
                    code="needs_images",
                )
            return rows
        return self.scope.prepare_inputs(rows)

    def compare_on_unseen(self, result: ModelDirectory) -> PredictionComparison | None:
        """Returns the predictions of the input model and of `result` on --check, or None without it."""
        if self.unseen_rows is None:
            return None
        return PredictionComparison.from_models(
            self.unseen_rows, self.scope.select_part(), self.scope.select_part(result.model)
        )

    def select_forget_classes(self, samples: RequestSamples) -> tuple[RequestSamples, np.ndarray]:
        """Returns the `samples` of the classes to forget and their labels, and sets `receipt.removed`."""
        selected, labels = samples.select_classes(self.classes, self.options.unlabelled)
        self.receipt.removed = DeletionList(
            classes=[self.model_directory.metadata.classes[label] for label in self.classes]
        )
        is_retained_data = self.options.retain and self.retained_source is self.data
        if (unused_count := len(samples) - len(selected)) and not is_retained_data:
            self.receipt.notes.append(f"{unused_count:,} samples of other classes in --data were not used.")
        return selected, labels

    def read_sample_lists(self, samples: RequestSamples) -> list[SampleList]:
        """Returns the lists of --ids, or without that option a list of every id in `samples`."""
        if self.options.ids:
            return SampleList.read_all(self.options.ids, self._columns)
        if samples.sample_table.ids_are_row_numbers:
            raise InputError(
                f"{samples.name} has no ids; name what is to go with --ids or --classes",
                code="missing_request",
            )
        if not self.method.exact and self.data.train is not None and self.data.test is not None:
            raise InputError(
                f"{samples.name} is a whole data set; name what is to go with --ids or --classes",
                code="missing_request",
            )
        return [SampleList(samples.name, "id", dict.fromkeys(samples.sample_table.ids.tolist(), 0))]

    def record_outcomes(
        self, outcomes: Sequence[EntryStatus], source_name: str, names: SampleNameIndex
    ) -> bool:
        """Records `outcomes` in the receipt, and returns whether the request may continue.

        Args:
            outcomes: The status of each listed entry.
            source_name: The name in messages of the data or ledger that they were looked up in.
            names: The names in the request's data, which are searched for near misses.
        """
        receipt, fingerprint = self.receipt, self.model_directory.metadata.row_numbers_of
        receipt.ids = list(outcomes)
        certified = [outcome for outcome in outcomes if outcome.status not in UNCERTIFIED_STATUSES]
        parts = [
            DeletionList.from_names(kind, (outcome.name for outcome in certified if outcome.kind == kind))
            for kind in ("id", "group")
        ]
        receipt.removed = DeletionList.union(parts).with_fingerprint(fingerprint)
        if fingerprint and receipt.removed.ids:
            receipt.record_row_numbers(fingerprint)
        if not_found_count := sum(outcome.status == "not_found" for outcome in outcomes):
            receipt.does_not_guarantee.append(
                f"Nothing is known of the {not_found_count:,} entries that are not_found: a sweep was told "
                "to exclude them, and is not known to have found them in its data."
            )
        unmatched = [outcome for outcome in outcomes if outcome.status in ("unknown", "absent")]
        unknown = [outcome for outcome in unmatched if outcome.status == "unknown"]
        if unknown:
            example = f"the {unknown[0].kind} {unknown[0].name!r}"
            details = f"{len(unknown):,} of those listed are not in {source_name}, such as {example}."
            if not self.options.skip_unknown:
                receipt.problems.append(f"{details} If they were never in the data, add --skip-unknown.")
                return False
            receipt.does_not_guarantee.append(f"{details} They were skipped, and nothing is claimed of them.")
        for kind in ("id", "group"):
            missing_names = [
                outcome.name
                for outcome in unmatched
                if outcome.kind == kind and outcome.name not in names.get_names(kind)
            ]
            matched_names = [
                outcome.name for outcome in certified if outcome.kind == kind and outcome.status != "absent"
            ]
            names.validate_no_near_misses(
                ListMatch(
                    SampleList("--ids", kind, dict.fromkeys(missing_names, 0)), matched_names, missing_names
                )
            )
        return True

    def _open_source(self, path: Path) -> DataSource:
        metadata = self.model_directory.metadata
        tags = self.classes if metadata.task == "multi-label" else ()
        return open_source_for_model(path, metadata, self._columns, self.options.skip_unreadable, tags)

    def _infer_intensity_range(self) -> None:
        """Infers an imported model's intensity range for images of over 8 bits, from its first request."""
        metadata = self.model_directory.metadata
        listing = RequestSamples.from_train_part(self.data, metadata).sample_table
        if not (
            self.model_directory.imported
            and metadata.network
            and metadata.pixels
            and isinstance(listing.reader, EncodedImages)
        ):
            return
        pixels = infer_intensity_range(metadata.pixels, listing.reader, listing.rows)
        if pixels != metadata.pixels:
            self.receipt.notes.append(
                f"The images have more than 8 bits, and were read with {pixels.levels}."
            )
            network = metadata.network.model_copy(update={"pixels": pixels})
            self.model_directory = replace(
                self.model_directory, metadata=metadata.model_copy(update={"network": network})
            )

    def _open_check_samples(self) -> RequestSamples | None:
        if self.options.check is None:
            return None
        metadata = self.model_directory.metadata
        source = self._open_source(self.options.check)
        self.receipt.notes += [warning for warning in source.warnings if warning not in self.receipt.notes]
        samples = RequestSamples.from_test_part(source, metadata)
        if metadata.task != "multi-label":
            samples.require_labels()
        return samples

    @cached_property
    def unseen_rows(self) -> DatasetView | None:
        """The rows of --check, without any that are in --data or that the model is known to be trained on."""
        if self.check_samples is None:
            return None
        samples = self.check_samples.drop_duplicates_of(
            RequestSamples.from_train_part(self.data, self.model_directory.metadata)
        )
        rows = samples.to_dataset() if len(samples) else None
        if rows and (ledger := self.model_directory.ledger):
            contents = ledger.hash_contents(self.model_directory.to_training_features(rows))
            trained_contents = set(filter(ledger.find_entries, set(contents)))
            rows = rows.select(torch.tensor([content not in trained_contents for content in contents]))
        if not rows:
            raise InputError(
                f"every row of {samples.name} is in --data or was trained on, so none is unseen. "
                "Give --check other data, or mark the test rows in a split column",
                code="no_unseen_rows",
            )
        if seen_count := len(self.check_samples) - len(rows):
            self.receipt.notes.append(
                f"{seen_count:,} rows of --check are in --data or were trained on, and were left out."
            )
        return self.prepare_inputs(rows)
