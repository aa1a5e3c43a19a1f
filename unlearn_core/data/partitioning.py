"""Decides which rows a request forgets and which may be trained on, by name and then by content.

Sweeps, `forget` and `audit` all call `partition_dataset`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import numpy as np

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.content import (
    DIGEST_DTYPE,
    NO_DIGEST,
    ContentComparer,
    match_digests,
)
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex


class RowRole(IntEnum):
    """The role of a row in a request. Only `RETAIN` may be trained on."""

    RETAIN = 0
    FORGET = 1
    """The request names it."""
    DELETED = 2
    """An earlier request named it, or a row with its content."""
    IDENTICAL = 3
    """After decoding, it equals a row that the request names."""
    NEAR = 4
    """It is a near duplicate of a row that the request or an earlier one lists."""


@dataclass(frozen=True)
class RowFilter:
    """Selects rows by name, label, index or content. A row is selected if any of these matches."""

    names: DeletionList = field(default_factory=DeletionList)
    """Only its ids and groups are used."""
    labels: Collection[int] = ()
    """Values of the listings' `labels`."""
    train_indices: Sequence[int] = ()
    has_content: Callable[[np.ndarray], np.ndarray] | None = None
    """Returns a mask of the content digests that are selected."""

    def select_listed(self, names: SampleNameIndex) -> list[np.ndarray]:
        """Returns masks of the training and test rows that are selected by id, group or index."""
        by_id, by_group = names.get_masks("id", self.names.ids), names.get_masks("group", self.names.groups)
        train, test = by_id[0] | by_group[0], by_id[1] | by_group[1]
        train[list(self.train_indices)] = True
        return [train, test]

    def select(self, names: SampleNameIndex, partition: "Partition") -> list[np.ndarray]:
        """Returns masks of the training and test rows that match in any way. `partition` has the digests."""
        masks = self.select_listed(names)
        for mask, part in zip(masks, (partition.train, partition.test), strict=True):
            mask |= np.isin(part.sample_table.labels, list(self.labels))
            if self.has_content:
                mask |= self.has_content(part.digests)
        return masks


@dataclass(frozen=True, eq=False)
class PartitionedRows:
    """The training or the test part of a data set. Each array has an entry for each row of `sample_table`."""

    sample_table: SampleTable
    roles: np.ndarray
    digests: np.ndarray
    is_listed: np.ndarray
    """Whether a request names the row by its id or group, and not only by its label."""

    def has_role(self, *roles: RowRole) -> np.ndarray:
        """Returns a mask of the rows that have one of `roles`."""
        return np.isin(self.roles, roles)

    @property
    def is_duplicate(self) -> np.ndarray:
        return self.has_role(RowRole.IDENTICAL, RowRole.NEAR)


@dataclass(frozen=True, eq=False)
class Partition:
    """The role of each row of a data set."""

    train: PartitionedRows
    test: PartitionedRows
    deleted_digests: np.ndarray
    """The content digest of each row that must not be trained on, including the external ones."""
    duplicated_digests: np.ndarray
    """The content digests of the named rows that have a duplicate among the other training rows."""

    @property
    def is_unseen(self) -> np.ndarray:
        """A mask of the test rows that are neither listed, nor duplicates, nor equal to a training row."""
        test = self.test
        return ~(test.is_listed | test.is_duplicate | match_digests(test.digests, self.train.digests))


def partition_dataset(
    names: SampleNameIndex,
    forget: RowFilter,
    deleted: RowFilter,
    comparer: ContentComparer,
    external: Sequence[SampleTable] = (),
    search_near: Literal["none", "train", "both"] = "train",
) -> Partition:
    """Assigns a role to each training and test row.

    Args:
        names: The data set's rows.
        forget: Selects what the request names.
        deleted: Selects what earlier requests named.
        comparer: Compares the rows' content.
        external: Rows of the request that lie in another source.
        search_near: The parts to search for near duplicates of listed and external rows.
            Rows that are selected by label are never searched for: labels may differ by a rotation or a hue.
    """
    parts = _assign_named_roles(names, forget, deleted, comparer)
    external_digests = [comparer.compute_deleted_digests(listing) for listing in external]

    def collect_digests(*roles: RowRole) -> list[np.ndarray]:
        return [part.digests[part.has_role(*roles)] for part in parts]

    named_digests = np.concatenate([*external_digests, *collect_digests(RowRole.FORGET)])
    for role, row_filter, digests in (
        (RowRole.IDENTICAL, forget, named_digests),
        (RowRole.DELETED, deleted, np.concatenate(collect_digests(RowRole.DELETED))),
    ):
        for part in parts:
            matches = match_digests(part.digests, digests)
            if row_filter.has_content:
                matches |= row_filter.has_content(part.digests)
            part.roles[matches & part.has_role(RowRole.RETAIN)] = role

    train, test = parts
    duplicated = [train.digests[train.has_role(RowRole.IDENTICAL)]]
    if search_near != "none":
        queries = list(zip(external, external_digests, strict=True))
        for part in parts:
            is_named_by_label = np.isin(part.sample_table.labels, [*forget.labels, *deleted.labels])
            is_query = part.is_listed | (part.has_role(RowRole.DELETED) & ~is_named_by_label)
            if not forget.labels:  # a listed row that only its content identifies
                is_query |= part.has_role(RowRole.IDENTICAL) & ~match_digests(part.digests, named_digests)
            queries.append((part.sample_table.select(is_query), part.digests[is_query]))
        duplicated += _mark_near_duplicates(train, queries, comparer)
        if search_near == "both":
            _mark_near_duplicates(test, queries, comparer)
    removed = collect_digests(RowRole.FORGET, RowRole.DELETED, RowRole.IDENTICAL, RowRole.NEAR)
    return Partition(
        train, test, np.unique(np.concatenate([*external_digests, *removed])), np.concatenate(duplicated)
    )


def _assign_named_roles(
    names: SampleNameIndex, forget: RowFilter, deleted: RowFilter, comparer: ContentComparer
) -> list[PartitionedRows]:
    """Returns the training and the test part, with the roles that names and labels give."""
    parts = []
    for listing, is_requested, was_requested in zip(
        names.listings, forget.select_listed(names), deleted.select_listed(names), strict=True
    ):
        roles = np.full(len(listing), RowRole.RETAIN, np.uint8)
        roles[was_requested | np.isin(listing.labels, list(deleted.labels))] = RowRole.DELETED
        roles[is_requested | np.isin(listing.labels, list(forget.labels))] = RowRole.FORGET
        is_named, digests = roles != RowRole.RETAIN, np.empty(len(listing), DIGEST_DTYPE)
        digests[~is_named] = comparer.compute_digests(listing.select(~is_named))
        digests[is_named] = comparer.compute_deleted_digests(listing.select(is_named))
        parts.append(PartitionedRows(listing, roles, digests, is_requested | was_requested))
    return parts


def _mark_near_duplicates(
    part: PartitionedRows, queries: Sequence[tuple[SampleTable, np.ndarray]], comparer: ContentComparer
) -> list[np.ndarray]:
    """Gives `RowRole.NEAR` to the retained rows that match `queries`, and returns those queries' digests."""
    candidates, duplicated = np.flatnonzero(part.has_role(RowRole.RETAIN) & (part.digests != NO_DIGEST)), []
    corpus = part.sample_table.select(candidates)
    for listing, digests in queries:
        is_readable = digests != NO_DIGEST
        if not (is_readable.any() and len(corpus)):
            continue
        if pairs := comparer.find_near_pairs(listing.select(is_readable), corpus):
            query_indices, corpus_indices = np.array(pairs).T
            part.roles[candidates[corpus_indices]] = RowRole.NEAR
            duplicated.append(digests[is_readable][query_indices])
    return duplicated
