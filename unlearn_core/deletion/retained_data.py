"""Builds the rows that a request with `--retain` forgets, retains and treats as unseen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unlearn_core.data.catalog import SampleTable, concatenate_tables
from unlearn_core.data.content import NO_DIGEST, match_digests
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.data.partitioning import Partition, RowFilter, RowRole, partition_dataset
from unlearn_core.data.sources import DataSource
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.previous_deletions import build_deletion_filter, find_source_labels
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.deletion.requested_rows import RequestedRows
from unlearn_core.errors import InputError, format_names
from unlearn_core.model_directory.content_ledger import ContentLedger, build_manifest
from unlearn_core.training.user_function import RowNames, list_image_paths

_MIN_UNSEEN_ROWS = 20


@dataclass(frozen=True)
class RetainedData:
    """The rows of one request. Every listing's labels are the model's classes."""

    forget: SampleTable
    """It is empty if every listed row was erased before the request."""
    retain: SampleTable
    unseen: SampleTable
    earlier: SampleTable
    """The rows of --retain that earlier requests deleted, and that this one does not name again."""
    duplicates: DeletionList
    """The names of the rows that were left out because they duplicate deleted ones."""
    ledger: ContentLedger
    """The input model's ledger, with this request's deletion."""
    manifest: np.ndarray | None
    """`build_manifest` of `retain`, or None if --retain holds features of the model's images."""
    needs_retraining: bool
    """Whether some listed entries have no available rows, so that only retraining can remove them."""
    source: DataSource
    """The forget rows and then the retained ones as a training part, and the unseen ones as a test part."""

    source_parts: Sequence[SampleTable]
    """The rows of the training part of `source`, in order, under the names that the user's data gives."""
    all_rows: Sequence[SampleTable]
    """The training part of --retain, and the rows of --data that the request names."""

    @property
    def row_names(self) -> RowNames:
        return RowNames.from_tables(*self.source_parts)

    def list_paths(self) -> list[str]:
        """Returns the image file of each of `all_rows` that has one."""
        return [path for table in self.all_rows for path in list_image_paths(table)]

    @property
    def forget_ids(self) -> list[str]:
        """The ids in `source` of the rows before the retained ones."""
        assert self.source.train
        return self.source.train.ids[: -len(self.retain)].tolist()


def build_retained_data(context: DeletionContext, requested: SampleTable) -> RetainedData:
    """Leaves out of --retain all that this request or an earlier one names, and every duplicate of that.

    Args:
        context: The request, whose receipt already names what it removes.
        requested: Its training rows in --data, with the model's labels.
    """
    metadata, source = context.model_directory.metadata, context.retained_source
    if source.train is None:
        raise InputError(
            f"--retain needs training data, and {source.name} has only a test part", code="no_training_part"
        )
    listing = replace(source.train, labels=RequestSamples(source, source.train, metadata).require_labels())
    requested_rows = RequestedRows.from_context(context)
    ledger = requested_rows.record_deletion(has_all_rows=True)
    partition = _partition_retained_data(requested_rows, source, ledger)
    train = partition.train
    is_retained = train.has_role(RowRole.RETAIN)
    retain = listing.select(is_retained)
    _validate_retained_classes(context, retain, source.name)
    excluded_counts = {
        "that this request names": train.has_role(RowRole.FORGET).sum(),
        "of earlier requests": train.has_role(RowRole.DELETED).sum(),
        "other copies": train.is_duplicate.sum(),
    }
    excluded = ", ".join(f"{count:,} {kind}" for kind, count in excluded_counts.items() if count)
    context.receipt.notes.append(
        f"{len(retain):,} rows of --retain were kept. Left out: {excluded or 'none'}."
    )
    ledger, duplicates = requested_rows.record_duplicates(ledger, partition)
    trained_names = context.retained_names.select_names(
        [train.has_role(RowRole.FORGET), np.zeros(len(partition.test.sample_table), bool)]
    )
    context.receipt.replace_status("held_out", "removed", trained_names)

    # A class or a user may have more rows here than in --data.
    is_forgotten = train.has_role(RowRole.FORGET)
    if not (context.classes or context.options.harmful):
        is_forgotten |= train.is_duplicate
    if source is context.data:
        is_forgotten &= ~np.isin(listing.rows, requested.rows)
    else:
        is_forgotten &= ~match_digests(train.digests, requested_rows.digests[0])
    forget_parts = [requested, listing.select(is_forgotten)]
    forget, unseen = (
        concatenate_tables(forget_parts, "row "),
        _select_unseen_rows(requested_rows, source, partition, ledger),
    )
    preload = context.row_cache.preload
    joined_train = concatenate_tables([*map(preload, forget_parts), preload(retain)], "row ")
    if requested.groups is not None:  # an audit tests each group alone
        groups = [part.ids if part.groups is None else part.groups for part in (*forget_parts, retain)]
        joined_train = replace(joined_train, groups=np.concatenate(groups))
    joined_source = replace(
        source,
        labels=metadata.classes,
        train=joined_train,
        test=concatenate_tables([preload(unseen)], "unseen row "),
        marks_parts=True,
        unknown_test_label="",
        one_id_space=True,
        superclasses=None,
        warnings=(),
    )
    manifest = build_manifest(retain, train.digests[is_retained], metadata.classes)
    return RetainedData(
        forget,
        retain,
        unseen,
        listing.select(train.has_role(RowRole.DELETED)),
        duplicates,
        ledger,
        manifest if context.is_model_input(source) else None,
        _has_entries_without_rows(context),
        joined_source,
        [*forget_parts, retain],
        [listing, *requested_rows.sample_tables],
    )


def _has_entries_without_rows(context: DeletionContext) -> bool:
    """Whether an entry that is to be removed has no row in the training part of --data."""
    names = context.data_names
    train, test = names.listings
    present_names = names.select_names([np.ones(len(train), bool), np.zeros(len(test), bool)])
    return any(
        outcome.status in ("removed", "absent") and (outcome.kind, outcome.name) not in present_names
        for outcome in context.receipt.ids
    )


def _partition_retained_data(
    requested_rows: RequestedRows, source: DataSource, ledger: ContentLedger
) -> Partition:
    """Partitions --retain. `ledger` holds the content that this request and the earlier ones name."""
    context, names = requested_rows.context, requested_rows.context.retained_names
    metadata = context.model_directory.metadata
    _validate_unknown_entries(context, names)
    deleted_filter = build_deletion_filter(
        "the model", context.model_directory, source, context.earlier_classes
    )
    if context.find_name_only_deletions():
        for sample_list in metadata.deleted.to_sample_lists("the model's deletions"):
            names.validate_no_near_misses(names.match_list(sample_list))
    forget_filter = RowFilter(
        _select_shared_names(requested_rows, source, names),
        find_source_labels(source, metadata, context.classes),
        has_content=ledger.select_deleted_since(context.content_ledger).is_deleted,
    )
    external = [] if source is context.data or context.classes else requested_rows.sample_tables
    return partition_dataset(names, forget_filter, deleted_filter, context.row_cache, external)


def _validate_unknown_entries(context: DeletionContext, names: SampleNameIndex) -> None:
    for outcome in context.receipt.ids:
        known_names = names.get_names("id" if outcome.kind == "id" else "group")
        if outcome.status in ("unknown", "absent") and outcome.name in known_names:
            raise InputError(
                f"the {outcome.kind} {outcome.name!r} is in --retain, so it is not unknown; add its rows to "
                "--data",
                code="listed_rows_retained",
            )


def _select_shared_names(
    requested_rows: RequestedRows, source: DataSource, names: SampleNameIndex
) -> DeletionList:
    """Returns the request's ids and groups, as far as they have a meaning in --retain."""
    context, requested = requested_rows.context, requested_rows.sample_tables[0]
    removed, (train, _) = context.receipt.removed, names.listings
    if source is context.data or context.classes:
        return removed
    # Row numbers mean nothing in another file.
    shares_ids = not (train.ids_are_row_numbers or requested.ids_are_row_numbers)
    ids = list(dict.fromkeys([*removed.ids, *requested.ids.tolist()])) if shares_ids else []
    if removed.groups and train.groups is None:
        context.receipt.does_not_guarantee.append(
            f"{source.name} has no groups, so any of the groups' rows that --data lacks were trained on."
        )
    shared = DeletionList(ids=ids, groups=[] if train.groups is None else removed.groups)
    for sample_list in shared.to_sample_lists("--ids"):
        names.validate_no_near_misses(names.match_list(sample_list))
    return shared


def _validate_retained_classes(context: DeletionContext, retain: SampleTable, source_name: str) -> None:
    covered_classes = {*retain.labels.tolist(), *context.classes, *context.earlier_classes}
    classes = context.model_directory.metadata.classes
    if missing_classes := [
        class_name for label, class_name in enumerate(classes) if label not in covered_classes
    ]:
        raise InputError(
            f"--retain must hold every class that stays, and {source_name} would lack "
            f"{format_names(missing_classes)}. Add some, or delete that class too",
            code="missing_class",
        )


def _select_unseen_rows(
    requested_rows: RequestedRows, source: DataSource, partition: Partition, ledger: ContentLedger
) -> SampleTable:
    """Returns --check or else the test part of --retain, less deleted rows and copies of training rows."""
    context, samples = requested_rows.context, requested_rows.context.check_samples
    if samples is not None:
        digests = context.row_cache.compute_digests(samples.sample_table)
        seen_digests = np.concatenate([partition.train.digests, requested_rows.digests[0]])
        samples = samples.select(~match_digests(digests, seen_digests))
    elif source.test is None:
        raise InputError(
            f"the result must be measured on data that the model never saw, and {source.name} has no "
            "test part. Give it one (the folders train/ and test/, or a split column), or add --check",
            code="no_test_part",
        )
    else:
        is_requested = match_digests(partition.test.digests, requested_rows.digests[0])
        samples = RequestSamples(source, source.test, context.model_directory.metadata).select(
            partition.is_unseen & ~is_requested
        )
    listing = replace(samples.sample_table, labels=samples.require_labels())
    is_retained = ~np.isin(listing.labels, [*context.classes, *context.earlier_classes])
    # The result is calibrated on the rows of the classes that stay, so none may be a deleted one.
    is_allowed = ~(is_retained & _find_deleted_rows(requested_rows, listing, ledger))
    listing, is_retained = listing.select(is_allowed), is_retained[is_allowed]
    if is_retained.sum() < _MIN_UNSEEN_ROWS:
        raise InputError(
            f"{samples.name} has {is_retained.sum()} unseen rows of the classes that stay, "
            f"and {_MIN_UNSEEN_ROWS} are needed",
            code="too_few_rows",
        )
    return listing


def _find_deleted_rows(
    requested_rows: RequestedRows, table: SampleTable, ledger: ContentLedger
) -> np.ndarray:
    """Returns a mask of the rows of `table` that have a deleted name or content, or resemble a listed row."""
    context = requested_rows.context
    names = DeletionList.union([context.model_directory.metadata.deleted, context.receipt.removed])
    is_deleted = ledger.is_deleted(context.row_cache.compute_digests(table))
    ids = None if table.ids_are_row_numbers else table.ids
    for column, deleted_names in ((ids, set(names.ids)), (table.groups, set(names.groups))):
        if column is not None:
            is_deleted |= np.array([name in deleted_names for name in column.tolist()], bool)
    if not context.classes:
        for listed, digests in zip(requested_rows.sample_tables, requested_rows.digests, strict=True):
            if len(table) and (is_readable := digests != NO_DIGEST).any():
                pairs = context.row_cache.find_near_pairs(listed.select(is_readable), table)
                is_deleted[[index for _, index in pairs]] = True
    return is_deleted
