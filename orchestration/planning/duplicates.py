"""Finds the duplicates of a sweep's requests, and checks that its held-out rows are unseen."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np

from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.models.planner import ModelJobPlanner
from unlearn_core.data.content import compute_name_digests, match_digests
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.partitioning import RowFilter, RowRole, partition_dataset
from unlearn_core.data.splits import Request
from unlearn_core.errors import InputError
from unlearn_core.models.hugging_face.repositories import is_published


class DuplicateFinder:
    """Compares the content of one variant's rows.

    Args:
        models: The variant's models and data.
        resolver: Caches the rows' digests.
    """

    def __init__(self, models: ModelJobPlanner, resolver: DatasetResolver) -> None:
        self._models, self._catalog = models, models.dataset.clean_catalog
        backbone, directory = models.architecture.backbone, models.origin.directory
        self._ledger = directory.content_ledger if directory else None
        self._comparer = resolver.create_comparer(backbone.pixels if backbone else None)
        # `features` applies no request, `forget` has partitioned its rows, and a dry run hashes no new shard.
        self.is_enabled = resolver.applies_requests and not (
            resolver.prepared or models.dataset.source in resolver.scan_cache.unhashed_sources
        )

    @cached_property
    def digests(self) -> list[np.ndarray]:
        """The content digests of the training part and of the test part."""
        return [self._comparer.compute_digests(part) for part in (self._catalog.train, self._catalog.test)]

    def add_duplicates(
        self, request: Request, previous_steps: Sequence[Request], listed_names: DeletionList | None
    ) -> tuple[Request, list[str], set[tuple[str, str]]]:
        """Returns `request` with its duplicates, their ids, and the listed names that have a duplicate.

        Duplicates of private samples are forgotten with them. Those of classes and of harmful rows may have
        other labels, so they are only excluded from the retain set.

        Args:
            request: One step.
            previous_steps: The steps before it, whose rows are already removed.
            listed_names: The ids or groups of a user's list. Only these are searched for near duplicates.
        """
        if not self.is_enabled:
            return request, [], set()
        catalog, train_digests = self._catalog, self.digests[0]
        if listed_names is None:
            # Only repeated rows matter, which keeps a request for each of 1,000 classes cheap.
            indices, names = self._repeated_rows
            row_filter = RowFilter(
                labels=self._find_labels(request),
                train_indices=np.flatnonzero(np.isin(indices, request.items)).tolist()
                if request.kind == "samples"
                else (),
            )
        else:
            indices, names = (
                np.arange(len(train_digests)),
                SampleNameIndex.from_catalog(self._models.dataset.source, catalog),
            )
            row_filter = RowFilter(listed_names)
        if (ledger := self._ledger) and ledger.manifest is not None:
            # The original's manifest also identifies its rows that have been renamed or relabelled since.
            classes = [catalog.classes[label] for label in request.items] if request.kind == "classes" else []
            requested = ledger.with_deletion(listed_names or DeletionList(classes=classes))
            row_filter = replace(row_filter, has_content=requested.select_deleted_since(ledger).is_deleted)
        searched_parts: Literal["both", "train"] = "both" if self._models.dataset.arrives_trained else "train"
        partition = partition_dataset(
            names,
            row_filter,
            RowFilter(),
            self._comparer,
            search_near=searched_parts if listed_names else "none",
        )
        removed_rows = {
            row
            for step in previous_steps
            for row in (*step.duplicates, *(step.items if step.kind == "samples" else ()))
        }
        rows = [row for row in indices[partition.train.is_duplicate].tolist() if row not in removed_rows]
        if request.kind == "samples" and not request.harmful:
            request = replace(request, items=tuple(sorted({*request.items, *rows})))
        else:
            request = replace(request, duplicates=tuple(rows))
        if request.kind == "samples" and self._models.dataset.arrives_trained:
            # Validation rows then come from the test part, and a retrained head is calibrated on them.
            forgotten_digests = np.concatenate(
                [partition.deleted_digests, train_digests[list(request.items)]]
            )
            test_rows = np.flatnonzero(match_digests(self.digests[1], forgotten_digests))
            request = replace(request, test_rows=tuple(test_rows.tolist()))
        masks = [
            part.has_role(RowRole.FORGET) & match_digests(part.digests, partition.duplicated_digests)
            for part in (partition.train, partition.test)
        ]
        return request, catalog.train.ids[rows].tolist(), names.select_names(masks)

    @cached_property
    def is_held_out_unseen(self) -> bool:
        """Whether the original is known, or stated by the data's split, not to have seen held-out rows."""
        dataset, directory = self._models.dataset, self._models.origin.directory
        if not dataset.arrives_trained:
            return not self._models.origin.may_have_seen_data
        if dataset.data.test is not None:
            return True
        ledger = self._ledger
        if not (directory and ledger and ledger.manifest is not None and self.is_enabled):
            return False
        return not (directory.metadata.may_have_seen_data or ledger.is_in_manifest(self.digests[1]).any())

    def validate_test_part(self) -> None:
        """Raises `InputError` if the sweep would hold out rows that a user's trained model may have seen."""
        models, model_config = self._models, self._models.sweep.model
        is_public = model_config.weights == "imagenet" or is_published(model_config.backbone or "")
        if self.is_enabled and models.dataset.arrives_trained and not (is_public or self.is_held_out_unseen):
            raise InputError(
                f"{models.dataset.source} has no test part, and the model arrives trained, perhaps on all of "
                "its rows. Mark those that it never saw, with the folders train/ and test/ or a split column",
                code="no_test_part",
            )

    @cached_property
    def _repeated_rows(self) -> tuple[np.ndarray, SampleNameIndex]:
        """The indices of the training rows that recur or were relabelled, and the names of such rows."""
        unique_digests, counts = np.unique(np.concatenate(self.digests), return_counts=True)
        in_train, in_test = (match_digests(digests, unique_digests[counts > 1]) for digests in self.digests)
        if self._ledger:
            class_digests = compute_name_digests("class", self._catalog.classes)
            in_train |= self._ledger.is_relabelled(
                self.digests[0], class_digests[self._catalog.get_targets(self._catalog.train)]
            )
        repeated_catalog = replace(
            self._catalog, train=self._catalog.train.select(in_train), test=self._catalog.test.select(in_test)
        )
        return np.flatnonzero(in_train), SampleNameIndex.from_catalog(
            self._models.dataset.source, repeated_catalog
        )

    def _find_labels(self, request: Request) -> list[int]:
        """Returns the data's labels that a request for classes or sub-classes covers."""
        catalog = self._catalog
        if request.kind == "classes" and catalog.outputs:
            return np.flatnonzero(np.isin(catalog.output_of_label, request.items)).tolist()
        return [] if request.kind == "samples" else list(request.items)
