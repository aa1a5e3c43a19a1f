"""Stores the content digests of a sweep's rows, and builds an exported model's `ContentLedger` from them."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from orchestration.planning.cells import TablePlan
from orchestration.results.schema.manifest import NamesRecord
from unlearn_core.data.content import DIGEST_DTYPE, decode_digests, encode_digests
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.splits import Request
from unlearn_core.model_directory.content_ledger import (
    CONTENT_COLUMN,
    MANIFEST_WIDTH,
    ContentLedger,
    build_manifest,
    select_content,
)
from unlearn_core.model_directory.receipt import EntryStatus


def describe_content(tables: list[TablePlan]) -> NamesRecord:
    """Returns the fields of a `NamesRecord` that describe the content of one variant's `tables`."""
    models, finder = tables[0].models, tables[0].scenario.duplicate_finder
    if not finder.is_enabled:  # `features` writes a manifest too, and has no results to export.
        return NamesRecord()
    dataset, catalog = models.dataset, models.dataset.catalog
    test_ids = catalog.get_test_ids()
    test = (
        replace(catalog.test, ids_are_row_numbers=True)
        if test_ids is None
        else replace(catalog.test, ids=test_ids)
    )
    names = NamesRecord(
        manifests={
            part: encode_digests(build_manifest(replace(listing, labels=labels[0]), digests, catalog.classes))
            for part, listing, labels, digests in zip(
                ("train", "test"), (catalog.train, test), dataset.labels, finder.digests, strict=True
            )
        },
        excluded_digests=encode_digests(
            np.concatenate([np.empty(0, DIGEST_DTYPE), *dataset.excluded_digests])
        ),
        is_held_out_unseen=finder.is_held_out_unseen,
        duplicate_ids={
            table.scenario.name: {
                str(index): steps for index, steps in table.scenario.duplicate_ids.items() if any(steps)
            }
            for table in tables
        },
    )
    directory, ledger = models.origin.directory, dataset.exclusion_ledger
    if directory and directory.content_ledger:
        names["content_ledger"] = b64encode(directory.content_ledger.to_bytes()).decode()
    elif ledger:
        names["content_ledger"] = b64encode(ledger.with_manifest(None).to_bytes()).decode()
    return names


def load_inherited_ledger(names: NamesRecord) -> ContentLedger:
    """Returns the ledger of `model.from` or of `data.exclude`, or else an empty one."""
    return (
        ContentLedger.from_bytes(b64decode(names["content_ledger"]))
        if "content_ledger" in names
        else ContentLedger()
    )


def load_manifest(names: NamesRecord, part: str) -> np.ndarray:
    """Returns the unsalted manifest of all rows of `part`, which is `train` or `test`."""
    return decode_digests(names["manifests"][part]).reshape(-1, MANIFEST_WIDTH)


def record_deletions(
    names: NamesRecord, ledger: ContentLedger, request: Request | None, removed: DeletionList
) -> ContentLedger:
    """Returns `ledger` with the content of the sweep's excluded rows and of one run's request as deleted.

    Args:
        names: The sweep's record, which has `manifests`.
        ledger: The result of `load_inherited_ledger`.
        request: All that the run forgot, or None for an original.
        removed: The names of that request.
    """
    train = load_manifest(names, "train")
    rows = [*request.duplicates, *(request.items if request.kind == "samples" else ())] if request else []
    excluded = DeletionList(**names["exclusion"]["matched"]) if "exclusion" in names else DeletionList()
    ledger = ledger.with_deletion(excluded, decode_digests(names["excluded_digests"]))
    if "exclusion" in names and names["exclusion"]["carried"] == {}:  # not an earlier model's deleted.csv
        ledger = ledger.with_recorded_names(excluded)
    digests = [select_content(manifest, removed) for manifest in (train, load_manifest(names, "test"))]
    ledger = ledger.with_deletion(removed, np.concatenate([*digests, train[rows, CONTENT_COLUMN]]))
    return ledger.with_recorded_names(removed)


def find_trained_entries(names: NamesRecord, entries: Iterable[EntryStatus]) -> set[tuple[str, str]]:
    """Returns those of `entries` whose test rows are in the manifest of `model.from`."""
    if "manifests" not in names:
        return set()
    ledger, test = load_inherited_ledger(names), load_manifest(names, "test")
    trained_rows = test[ledger.is_in_manifest(test[:, CONTENT_COLUMN])]
    return {
        (entry.kind, entry.name)
        for entry in entries
        if len(select_content(trained_rows, DeletionList.from_names(entry.kind, [entry.name])))
    }
