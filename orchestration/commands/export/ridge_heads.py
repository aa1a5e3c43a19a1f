"""Builds the ledger and the feature rows that later exact deletions from an exported ridge head need."""

from orchestration.commands.export.stored_run import StoredRun
from orchestration.results.schema.manifest import NamesRecord, RowOwners
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request
from unlearn_core.errors import InputError
from unlearn_core.model_directory.ridge_ledger import RidgeLedger, RowIdentifiers
from unlearn_core.model_directory.stored_features import StoredFeatures


def get_held_out_rows(run: StoredRun, names: NamesRecord) -> list[DatasetView]:
    """Returns the validation rows of `run`, and the test rows too if the sweep itself held those out."""
    if run.steps or run.architecture.head != "ridge":
        raise InputError(
            "--all-rows is for `--method original` with a ridge head; then delete with `forget`",
            code="inapplicable_option",
        )
    if "test_is_own" not in names:
        raise OSError(
            "--all-rows needs more than this sweep has recorded; run it again, which trains nothing"
        )
    if names["test_is_own"] and names.get("exclusion", {}).get("test_copies"):
        raise InputError(
            "the test rows hold identical copies of rows that data.exclude names; exclude those too",
            code="excluded_rows_in_test",
        )
    return [run.splits[1].rows, *([run.test_split.rows] if names["test_is_own"] else [])]


def build_ridge_ledger(
    run: StoredRun, names: NamesRecord, added_rows: list[DatasetView]
) -> tuple[RidgeLedger, StoredFeatures]:
    """Returns the ledger and the features of a ridge head, without the rows that the run's request removed.

    Args:
        run: The run.
        names: The sweep's record of ids.
        added_rows: The result of `get_held_out_rows`, if the head is fitted to those too.
    """
    train, validation = run.splits
    train_owners, test_owners = _parse_row_owners(names["train"]), _parse_row_owners(names["test"])
    owners = [
        *([train_owners[row] for row in split.rows.index.tolist()] for split in (train, validation)),
        test_owners,
    ]
    fitted_rows = [train.rows, *added_rows]
    fitted_owners, held_out_owners = (
        [owner for part in parts for owner in part]
        for parts in (owners[: len(fitted_rows)], owners[len(fitted_rows) :])
    )
    removed_rows = (
        train.get_removal_mask(Request.union(run.steps)).nonzero()[:, 0].tolist() if run.steps else []
    )
    return RidgeLedger.from_datasets(fitted_rows, fitted_owners, held_out_owners).mark_removed(
        removed_rows
    ), StoredFeatures.from_datasets(fitted_rows).mark_erased(removed_rows)


def _parse_row_owners(stored_owners: RowOwners) -> list[RowIdentifiers]:
    return list(map(RowIdentifiers, stored_owners["ids"], stored_owners["groups"]))
