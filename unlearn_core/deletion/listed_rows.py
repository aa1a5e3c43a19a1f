"""Finds the rows that a request's lists name in its data, for a model that has no ledger."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.ids.matching import SampleNameIndex
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.errors import InputError
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.receipt import EntryStatus, EntryStatusCode


def find_listed_rows(
    context: DeletionContext,
    samples: RequestSamples,
    names: SampleNameIndex,
    applied_status: EntryStatusCode,
    repeatable_statuses: Collection[EntryStatusCode] = (),
) -> tuple[list[EntryStatus], list[int]]:
    """Returns the status of each listed entry, and the indices of their rows in `samples`.

    Args:
        context: The request.
        samples: The training rows of its data.
        names: Their names, and those of any test rows.
        applied_status: The status of an entry whose rows the method receives.
        repeatable_statuses: The statuses from earlier requests with which an entry is processed again.
    """
    metadata, outcomes, indices = (
        context.model_directory.metadata,
        dict[tuple[str, str], EntryStatus](),
        dict[int, None](),
    )
    for sample_list in context.read_sample_lists(samples):
        column = samples.sample_table.ids if sample_list.kind == "id" else samples.sample_table.groups
        if column is None or (sample_list.kind == "id" and not samples.has_model_ids):
            raise InputError(
                f"{sample_list.source} lists {sample_list.kind}s, but {samples.name} has none",
                code="missing_column",
            )
        if sample_list.kind == "id":
            _validate_id_column(samples)
        match, previous_statuses = (
            names.match_list(sample_list),
            metadata.get_previous_statuses(sample_list.kind),
        )
        indices_by_name = defaultdict[str, list[int]](list)
        for index, name in enumerate(column.tolist()):
            indices_by_name[name].append(index)
        missing = [
            sample_list.resolve_entry(entry, previous_statuses.__contains__) for entry in match.missing
        ]
        for name in (*match.matched, *missing):
            is_pending = previous_statuses.get(name, "not_found") in ("not_found", *repeatable_statuses)
            name_indices = indices_by_name[name] if is_pending else []
            status = (
                applied_status
                if name_indices
                else previous_statuses.get(
                    name, "held_out" if name in names.get_names(sample_list.kind) else "unknown"
                )
            )
            outcomes[sample_list.kind, name] = EntryStatus(sample_list.kind, name, status, len(name_indices))
            indices.update(dict.fromkeys(name_indices))
    return list(outcomes.values()), list(indices)


def resolve_erased_entries(context: DeletionContext, outcomes: list[EntryStatus]) -> list[EntryStatus]:
    """Gives a status to the entries that have no rows in the data, for a request that trains anew.

    Such an entry is `removed` if the model's manifest has its rows, and else `absent`. With --skip-unknown it
    stays `unknown`, unless no other entry has rows.
    """
    is_skipping = context.options.skip_unknown and any(outcome.rows for outcome in outcomes)
    ledger = context.content_ledger if context.is_model_input(context.data) else ContentLedger()
    resolved = list(outcomes)
    for kind in ("id", "group"):
        indices = [
            index
            for index, outcome in enumerate(outcomes)
            if outcome.kind == kind and outcome.status in ("unknown", "already_suppressed", "held_out")
        ]
        names = [outcomes[index].name for index in indices]
        row_counts = ledger.count_trained_rows(kind, names)
        unrecorded = set(ledger.find_unrecorded_names(DeletionList.from_names(kind, names)))
        for index, row_count in zip(indices, row_counts, strict=True):
            outcome = outcomes[index]
            if outcome.status == "held_out" and not row_count:
                continue
            if row_count or outcome.name not in unrecorded:
                resolved[index] = replace(outcome, status="removed", rows=row_count)
            elif not (is_skipping and outcome.status == "unknown"):
                resolved[index] = replace(outcome, status="absent")
    return resolved


def _validate_id_column(samples: RequestSamples) -> None:
    """Raises `InputError` if the model's ids are row numbers of `samples`, and its id column differs."""
    listing, fingerprint = samples.sample_table, samples.metadata.row_numbers_of
    is_training_file = fingerprint is not None and fingerprint == samples.source.fingerprint()
    if is_training_file and (listing.ids != listing.rows.astype(str)).any():
        raise InputError(
            f"the model's ids are the row numbers of {samples.name}, and not its id column. List "
            "those, or name the column in data.columns, run the sweep and export again",
            code="ambiguous_list",
        )
