"""Attacks a new model again on the rows of earlier deletions, where --retain still holds them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch

from unlearn_core import seeds
from unlearn_core.audits.base import Observation
from unlearn_core.audits.findings import Attack, Finding
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.catalog import SampleTable, concatenate_tables
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.partitioning import RowFilter
from unlearn_core.data.splits import Request
from unlearn_core.deletion.retained_data import RetainedData
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.models.classifier import Classifier

_MAX_RETAINED_ROWS, _MAX_UNSEEN_ROWS, _MAX_DELETED_ROWS = 3000, 2000, 1000
_MIN_ROW_COUNT, _MIN_CLASS_SAMPLE_SIZE = 10, 100


class RegressionResult(TypedDict):
    """The strongest attack on one earlier deletion."""

    deleted: str
    harmful: bool
    attack: str
    model: float
    before: float
    """Its score on this request's input model."""
    control: float
    found: bool
    found_before: bool


@dataclass(frozen=True)
class RegressionAudit:
    """The models in which earlier deletions are attacked. All include their backbone, on one device."""

    model: Classifier
    before: Classifier
    controls: Sequence[Classifier]
    learns_features: bool
    is_own_control: bool = False
    """Whether `model` is among `controls`. A harm is then judged without them, or it would excuse itself."""

    def run(self, metadata: ModelMetadata, data: RetainedData) -> Iterator[RegressionResult]:
        """Yields a result for each deleted class, for all private samples and for all harmful ones.

        An earlier deletion has no positive control, since its original is unavailable. So any attack counts
        that scores significantly higher than on the negative controls.
        """
        earlier_rows, deleted_names = data.earlier, set(metadata.deleted.classes)
        counts = np.bincount(earlier_rows.labels, minlength=len(metadata.classes))
        classes = [label for label, name in enumerate(metadata.classes) if name in deleted_names]
        if attacked_classes := [label for label in classes if counts[label] >= _MIN_ROW_COUNT]:
            rows_per_class = max(_MIN_CLASS_SAMPLE_SIZE, _MAX_DELETED_ROWS // len(attacked_classes))
            rows = [
                _sample_rows(earlier_rows.select(earlier_rows.labels == label), rows_per_class)
                for label in attacked_classes
            ]
            observations = self._run_quick_attacks(
                Request("classes", tuple(attacked_classes)), rows, data, metadata.pixels
            )
            for index, label in enumerate(attacked_classes):
                class_observations = [
                    {**observation, "targets": [observation["targets"][index]]}
                    for observation in observations
                ]
                yield from _summarize_attacks(
                    f"the class {metadata.classes[label]}", class_observations, is_harmful=False
                )

        names = SampleNameIndex("--retain", earlier_rows, None, None)
        for is_harmful, description in ((False, "the samples"), (True, "the harmful rows")):
            deletion_list = DeletionList.union(
                [deletion.deleted for deletion in metadata.deletions if deletion.harmful == is_harmful]
            )
            mask = RowFilter(deletion_list).select_listed(names)[0] & ~np.isin(earlier_rows.labels, classes)
            if len(samples := _sample_rows(earlier_rows.select(mask), _MAX_DELETED_ROWS)) >= _MIN_ROW_COUNT:
                request = Request("samples", tuple(range(len(samples))), is_harmful)
                yield from _summarize_attacks(
                    description,
                    self._run_quick_attacks(request, [samples], data, metadata.pixels),
                    is_harmful,
                )

    def _run_quick_attacks(
        self,
        request: Request,
        deleted: list[SampleTable],
        data: RetainedData,
        pixels: ImagePreprocessing | None,
    ) -> list[Observation]:
        """Runs the quick attacks on `model`, on `before`, and then on each of `controls`."""
        device = self.model.masked.device
        train = _load_rows(
            concatenate_tables([*deleted, _sample_rows(data.retain, _MAX_RETAINED_ROWS)], ""), pixels, device
        )
        unseen_listing = data.unseen.select(np.isin(data.unseen.labels, data.retain.labels))
        unseen = _load_rows(_sample_rows(unseen_listing, _MAX_UNSEEN_ROWS), pixels, device)
        audit_inputs = build_audit_inputs(request, train, unseen, self.before, self.learns_features)
        controls = () if request.harmful and self.is_own_control else self.controls
        return [
            Recovery().run_quick_attacks(model, audit_inputs)
            for model in (self.model, self.before, *controls)
        ]


def _summarize_attacks(
    description: str, observations: list[Observation], is_harmful: bool
) -> Iterator[RegressionResult]:
    """Yields the scores of the strongest attack in `observations`, unless no attack had data."""
    current, before, *controls = observations
    finding_after, finding_before = (
        Recovery().find(observation, before, controls, ()) for observation in (current, before)
    )

    def is_found(finding: Finding) -> bool:
        return (
            finding.outcome == "found"
            if is_harmful
            else any(attack.exceeds_floor for attack in finding.attacks)
        )

    if best := max(
        finding_after.attacks,
        key=lambda attack: (attack.exceeds_floor, _compute_advantage(attack)),
        default=None,
    ):
        yield RegressionResult(
            deleted=description,
            harmful=is_harmful,
            attack=best.name,
            model=best.model.value,
            before=best.original.value,
            control=best.floor.value,
            found=is_found(finding_after),
            found_before=is_found(finding_before),
        )


def _compute_advantage(attack: Attack) -> float:
    return attack.model.value - attack.floor.value


def _sample_rows(listing: SampleTable, count: int) -> SampleTable:
    return listing.sample(count, seeds.generator("rechecking"))


def _load_rows(listing: SampleTable, pixels: ImagePreprocessing | None, device: torch.device) -> DatasetView:
    inputs = listing.reader.load_inputs(listing.rows, pixels)
    values = inputs.index_select(0, torch.arange(len(listing)))  # they are read many times
    return DatasetView.from_array(values.to(device), torch.from_numpy(listing.labels).to(device), pixels)
