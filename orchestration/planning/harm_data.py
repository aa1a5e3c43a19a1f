"""Opens the data that shows the effect of harmful rows."""

from dataclasses import replace

import numpy as np

from orchestration.config.document import KeyPath
from orchestration.planning.data.locations import locate_read_errors
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.stages.data import HarmData
from unlearn_core import seeds
from unlearn_core.data.catalog import SampleTable, hash_array
from unlearn_core.data.sources.base import NO_LABEL
from unlearn_core.errors import InputError

_MAX_ROW_COUNT = 2000


def open_harm_data(
    models: ModelJobPlanner, resolver: DatasetResolver, keys: KeyPath, harmful_labels: list[int]
) -> HarmData:
    """Opens a request's `check` data: its test split if it has one, or else all of it.

    Args:
        models: The table's models.
        resolver: Opens and hashes the data.
        keys: The location of its path in the sweep file.
        harmful_labels: The labels of the harmful rows.
    """
    dataset = models.dataset
    with locate_read_errors(models.variant.root, keys):
        source = resolver.open_auxiliary_source(models.variant, keys, dataset.catalog.classes)
        listing = source.train if source.test is None else source.test
        assert listing is not None
        if source.width != dataset.catalog.width:
            raise InputError(
                f"{source.name} does not hold inputs of the same kind and width as the data",
                code="input_mismatch",
            )
        if NO_LABEL not in listing.labels:
            class_indices = {
                label: dataset.class_names.find_index(source.labels[label], by_position=bool(source.width))
                for label in np.unique(listing.labels).tolist()
            }
            labels = np.array([class_indices[label] for label in listing.labels.tolist()])
        elif len(harmful_labels) == 1 and (listing.labels == NO_LABEL).all():
            labels = np.full(len(listing), harmful_labels[0])
        else:
            raise InputError(
                f"{source.name} needs its true labels, unless all harmful rows have one label",
                code="missing_labels",
            )
    return sample_harm_data(models, resolver, listing, labels)


def sample_harm_data(
    models: ModelJobPlanner, resolver: DatasetResolver, listing: SampleTable, labels: np.ndarray
) -> HarmData:
    """Returns at most `_MAX_ROW_COUNT` rows of `listing`, with `labels` as classes, for an audit to read."""
    listing = replace(listing, labels=labels).sample(_MAX_ROW_COUNT, seeds.generator("check"))
    backbone, weights = models.architecture.backbone, models.frozen_backbone_key
    return HarmData(
        tuple(resolver.get_shard_digests(listing)),
        hash_array(listing.labels),
        backbone.pixels if backbone else None,
        (models.initial_architecture, weights) if weights else None,
        tuple(listing.shards),
        tuple(listing.labels.tolist()),
    )
