"""Excludes rows from a data set before any training, and records which rows were excluded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from unlearn_core.data.catalog import Catalog
from unlearn_core.data.class_names import find_class_indices
from unlearn_core.data.content import ContentComparer
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.partitioning import RowFilter, RowRole, partition_dataset


@dataclass(frozen=True)
class Exclusion:
    """The result of applying exclusion lists to a data set."""

    remaining: Catalog
    rows: int
    """How many rows were left out."""
    matched: DeletionList
    unmatched: DeletionList
    """The entries that the data does not hold. Nothing can be certified of these."""
    duplicate_ids: list[str]
    """The ids of the training rows that were left out for their content alone."""
    digests: np.ndarray
    """The content digests of all that was left out."""


def exclude_rows(
    catalog: Catalog,
    source: str,
    lists: Sequence[SampleList],
    classes: DeletionList,
    superclasses: Mapping[str, Sequence[str | int]] | None,
    comparer: ContentComparer,
    has_content: Callable[[np.ndarray], np.ndarray] | None = None,
    requested_classes: Sequence[str] = (),
) -> Exclusion:
    """Takes the listed rows and their duplicates out of both parts of a data set.

    An entry that the data lacks is no error, since deleting it at the source is the goal. One that looks
    like a changed form of a name that the data does hold is refused.

    Args:
        catalog: The whole data set.
        source: Its name, for messages.
        lists: The samples and groups to leave out.
        classes: Holds the classes and sub-classes to leave out.
        superclasses: The sweep's super-classes, if the classes are those.
        comparer: Compares the rows' content.
        has_content: Returns a mask of the content digests that are to be left out too.
        requested_classes: The sweep's request. Their rows stay for it, unless `lists` name them.
    """
    names, matched, unmatched = SampleNameIndex.from_catalog(source, catalog), [], []
    for sample_list in lists:
        match = names.match_list(sample_list)
        names.validate_no_near_misses(match)
        matched.append(DeletionList.from_names(sample_list.kind, match.matched))
        unmatched.append(DeletionList.from_names(sample_list.kind, match.missing))
    grouped_catalog = catalog.with_superclasses(superclasses) if superclasses else catalog
    class_of_label = grouped_catalog.output_of_label or range(len(grouped_catalog.labels))

    def find_labels(class_names: Sequence[str]) -> list[int]:
        indices = set(find_class_indices(class_names, grouped_catalog.classes).values())
        return [label for label, index in enumerate(class_of_label) if index in indices]

    for kind, known_names in (("class", grouped_catalog.classes), ("subclass", grouped_catalog.labels)):
        indices = find_class_indices(classes.get_names(kind), known_names)
        matched.append(DeletionList.from_names(kind, indices))
        unmatched.append(
            DeletionList.from_names(kind, (name for name in classes.get_names(kind) if name not in indices))
        )
    labels = [
        *find_labels(classes.classes),
        *find_class_indices(classes.subclasses, grouped_catalog.labels).values(),
    ]
    deleted = RowFilter(DeletionList.union(matched), labels, has_content=has_content)
    requested = RowFilter(labels=set(find_labels(requested_classes)) - set(labels))
    partition = partition_dataset(names, requested, deleted, comparer, search_near="both")
    parts = partition.train, partition.test
    train, test = (
        part.sample_table.select(part.has_role(RowRole.RETAIN, RowRole.FORGET) & ~part.is_listed)
        for part in parts
    )
    is_named = partition.train.is_listed | np.isin(catalog.train.labels, labels)
    return Exclusion(
        remaining=replace(catalog, train=train, test=test),
        rows=len(catalog.train) + len(catalog.test) - len(train) - len(test),
        matched=deleted.names,
        unmatched=DeletionList.union(unmatched),
        duplicate_ids=catalog.train.ids[
            ~(is_named | partition.train.has_role(RowRole.RETAIN, RowRole.FORGET))
        ].tolist(),
        digests=np.concatenate(
            [part.digests[part.is_listed | part.has_role(RowRole.DELETED, RowRole.NEAR)] for part in parts]
        ),
    )
