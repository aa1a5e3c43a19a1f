"""A sweep's opened data: its labels, its validation rows and the format of its decoded images."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from unlearn_core.data.catalog import Catalog
from unlearn_core.data.class_names import ClassNameIndex, build_class_index
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.exclusion import Exclusion
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.data.poisoning import PoisonedDataset
from unlearn_core.data.sources import DataSource
from unlearn_core.data.splits import Split, select_holdout, select_validation_from_test
from unlearn_core.model_directory.content_ledger import ContentLedger


@dataclass(frozen=True, eq=False)
class SweepDataset:
    """The opened data of one variant of a sweep."""

    data: DataSource
    catalog: Catalog
    """The data's rows, without those that `data.exclude` names."""
    validation_share: float
    arrives_trained: bool
    """Whether the model has `train: none`, so that the validation rows must come from the test part."""
    exclusion: Exclusion | None
    carries_deletions: bool
    """Whether `data.exclude` is an earlier model's `deleted.csv`, which exports must propagate in full."""
    excluded_digests: list[np.ndarray]
    """The content digests of the rows excluded by `data.exclude` or by the deletions of `model.from`."""
    exclusion_ledger: ContentLedger | None
    """The ledger beside the `deleted.csv` that `data.exclude` names."""
    planted: PoisonedDataset | None = None
    unpoisoned: Catalog | None = None
    """`catalog` without the backdoor triggers, if it has any."""

    @property
    def clean_catalog(self) -> Catalog:
        """The rows whose content is compared."""
        return self.unpoisoned or self.catalog

    @property
    def source(self) -> str:
        """The data's name, path or URI."""
        return self.data.name

    @property
    def row_number_fingerprint(self) -> str | None:
        """The data's fingerprint, if its ids are row numbers."""
        return self.data.fingerprint() if self.catalog.train.ids_are_row_numbers else None

    @cached_property
    def row_names(self) -> SampleNameIndex:
        return SampleNameIndex.from_catalog(self.source, self.catalog)

    @cached_property
    def class_names(self) -> ClassNameIndex:
        return build_class_index(self.catalog.classes)

    @cached_property
    def labels(self) -> list[np.ndarray]:
        """The labels [3, n] of the training part and of the test part.

        Axis 0 holds the class, the sub-class and the validation flag.
        """
        train, test = self.catalog.train, self.catalog.test
        validation_masks = [np.zeros(len(train), bool), np.zeros(len(test), bool)]
        if self.arrives_trained:
            validation_masks[1] = select_validation_from_test(test.labels, self.validation_share)
        else:
            validation_masks[0] = select_holdout(train.labels, self.validation_share, train.groups)
        labels = [
            np.stack([self.catalog.get_targets(split_table), split_table.labels, mask])
            for split_table, mask in zip((train, test), validation_masks, strict=True)
        ]
        if self.planted:
            labels[0][0, self.planted.rows] = self.planted.targets
        return labels

    @cached_property
    def splits(self) -> tuple[Split, Split]:
        """The training and validation splits with labels only, which is enough for planning."""
        parts = []
        for index, labels in enumerate(self.labels):
            y, subclass, is_validation = torch.from_numpy(labels)
            full_split = Split(
                DatasetView.from_array(torch.empty(len(y), 0), y), subclass, is_training_split=index == 0
            )
            parts.append((full_split.select(is_validation == 0), full_split.select(is_validation == 1)))
        (train, train_holdout), (_, test_holdout) = parts
        return train, test_holdout if self.arrives_trained else train_holdout


_MIN_SHARED_DATASET_BYTES = 10**10
_SHARED_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def estimate_decoded_image_bytes(dataset: SweepDataset, pixels: ImagePreprocessing) -> int:
    """Returns the size of one decoded image. Only small images that are all alike keep their size."""
    side, reader = dataset.catalog.side or 0, (dataset.data.train or dataset.catalog.train).reader
    is_uniform = not isinstance(reader, EncodedImages) or set(reader.typical_sizes) == {(side, side)}
    return 3 * (side**2 if is_uniform and side and pixels.keeps_size(side, side) else math.prod(pixels.shape))


def get_decode_preprocessing(
    dataset: SweepDataset, pixels: ImagePreprocessing | None
) -> ImagePreprocessing | None:
    """Returns the variant of `pixels` that enters the keys of a model's decoded images.

    They do not depend on `mean` and `std`, so models that differ only in those can share them. A small
    `dataset` that is read file by file gains too little from that to justify invalidating its stored results.
    """
    if pixels is None or pixels.crop_mode == "border":  # which pads with the mean colour
        return pixels
    pixels = pixels.model_copy(update={"channel_order": "rgb"})  # channels are reordered after decoding
    row_count = len(dataset.catalog.train) + len(dataset.catalog.test)
    is_shared = (
        dataset.data.is_sequential
        or row_count * estimate_decoded_image_bytes(dataset, pixels) >= _MIN_SHARED_DATASET_BYTES
    )
    return pixels.model_copy(update=_SHARED_NORMALIZATION) if is_shared and len(pixels.mean) == 3 else pixels
