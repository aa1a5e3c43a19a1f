"""Looks up a request's lists in a ridge ledger, and checks that they name the same rows as in the data."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

from unlearn_core.data.ids.matching import build_ambiguity_error, is_mostly_known
from unlearn_core.data.ids.sample_lists import ROW_COLUMN, SampleList
from unlearn_core.deletion.request_data import RequestSamples
from unlearn_core.errors import InputError
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.receipt import EntryStatus, EntryStatusCode
from unlearn_core.model_directory.ridge_ledger import RidgeLedger


class LedgerMatcher:
    """Finds the rows of a ridge head that a request's lists name.

    Args:
        ledger: The rows that the head was fitted to.
        metadata: Holds the model's earlier deletions.
        samples: The request's data.
        get_content_hashes: Returns the ledger's hash of each of `samples`.
    """

    def __init__(
        self,
        ledger: RidgeLedger,
        metadata: ModelMetadata,
        samples: RequestSamples,
        get_content_hashes: Callable[[], list[int]],
    ) -> None:
        self._ledger, self._metadata, self._samples, self._get_content_hashes = (
            ledger,
            metadata,
            samples,
            get_content_hashes,
        )

    def match_lists(self, sample_lists: Sequence[SampleList]) -> list[EntryStatus]:
        """Returns the status of each entry of `sample_lists`. An ambiguous list raises `InputError`."""
        outcome_by_name: dict[tuple[str, str], EntryStatus] = {}
        for sample_list in sample_lists:
            list_outcomes = self._look_up_entries(sample_list)
            if sample_list.kind == "id":
                self._validate_id_column(sample_list)
                self._validate_id_rows(sample_list, [outcome.name for outcome in list_outcomes])
            else:
                self._validate_group_members(sample_list)
                self._validate_group_rows(sample_list)
            outcome_by_name.update({(outcome.kind, outcome.name): outcome for outcome in list_outcomes})
        return list(outcome_by_name.values())

    def validate_no_near_misses(self, outcomes: Sequence[EntryStatus]) -> None:
        """Raises `InputError` for an unknown entry that the ledger has in another case or zero padding."""
        for kind, name in (
            (outcome.kind, outcome.name) for outcome in outcomes if outcome.status == "unknown"
        ):
            spellings = {name.lower(), name.upper(), name.capitalize()}
            if name.isdecimal():
                spellings.update(name.lstrip("0").zfill(width) for width in range(1, 21))
            if near_miss := next(
                (spelling for spelling in sorted(spellings) if self._ledger.find_by_name(kind, spelling)),
                None,
            ):
                raise InputError(
                    f"unknown {kind} {name!r}, but the model has {near_miss!r}. Write it as the model does, "
                    "or take it off the list if it is another one",
                    code="near_miss",
                )

    def _look_up_entries(self, sample_list: SampleList) -> list[EntryStatus]:
        ledger, kind = self._ledger, sample_list.kind
        previous_statuses = self._metadata.get_previous_statuses(kind)  # excluded rows are not in the ledger
        outcomes = []
        for name in sample_list.resolve_entries(
            lambda spelling: spelling in previous_statuses or bool(ledger.find_by_name(kind, spelling))
        ):
            entries = ledger.find_by_name(kind, name)
            status: EntryStatusCode = previous_statuses.get(name, "unknown")
            if present := ledger.select_present(entries):
                status = "removed"
            elif entries:
                status = "already_removed" if any(entry.number >= 0 for entry in entries) else "held_out"
            outcomes.append(EntryStatus(kind, name, status, len(present)))
        return outcomes

    def _validate_id_column(self, sample_list: SampleList) -> None:
        """Raises `InputError` if the `id` column of `sample_list` contradicts a group or id column."""
        find_by_name = self._ledger.find_by_name
        get_members = cache(lambda group: set(find_by_name("group", group)))
        for column, pairs in sample_list.alternative_columns.items():
            if column == sample_list.group_column:
                is_group_column = any(get_members(value) for _, value in pairs)
            elif column in map(str.casefold, self._samples.sample_table.other_columns):
                continue  # the two columns are checked against the data instead
            else:
                is_group_column = is_mostly_known(pairs, lambda value: bool(get_members(value)))
            if is_group_column:
                for entry, group in pairs:
                    id_entries = find_by_name(
                        "id",
                        sample_list.resolve_entry(entry, lambda spelling: bool(find_by_name("id", spelling))),
                    )
                    if not get_members(group).issuperset(id_entries):
                        raise build_ambiguity_error(
                            sample_list, column, f"the id {entry!r} is not in the group {group!r}"
                        )
            elif any(entry != value for entry, value in pairs) and is_mostly_known(
                pairs, lambda value: bool(find_by_name("id", value))
            ):
                raise build_ambiguity_error(sample_list, column, "both hold ids that the model knows")

    def _validate_group_members(self, sample_list: SampleList) -> None:
        """Raises `InputError` if a list of groups also names some, but not all, of their samples."""
        find_by_name = self._ledger.find_by_name
        get_members = cache(lambda group: set(find_by_name("group", group)))
        for column, pairs in sample_list.alternative_columns.items():
            listed_members = [(group, entry) for group, value in pairs for entry in find_by_name("id", value)]
            listed_members = [
                (group, entry) for group, entry in listed_members if entry in get_members(group)
            ]
            all_members = {
                entry for group in {group for group, _ in listed_members} for entry in get_members(group)
            }
            if 2 * len(listed_members) > len(pairs) and self._ledger.select_present(
                all_members - {entry for _, entry in listed_members}
            ):
                raise build_ambiguity_error(
                    sample_list, column, "those groups hold more samples than it names"
                )

    def _validate_group_rows(self, sample_list: SampleList) -> None:
        """Raises `InputError` if a group has other rows in the request's data than in the training data."""
        samples = self._samples
        if samples.sample_table.groups is None:
            return
        contents, contents_by_group = self._get_content_hashes(), defaultdict[str, set[int]](set)
        for group, content in zip(samples.sample_table.groups.tolist(), contents, strict=True):
            if group in sample_list.lines:
                contents_by_group[group].add(content)
        data_contents = set(contents)
        for group, group_contents in contents_by_group.items():
            trained_contents = {
                entry.content
                for entry in self._ledger.select_present(self._ledger.find_by_name("group", group))
            }
            if (trained_contents & data_contents) - group_contents:
                raise InputError(
                    f"the group {group!r} does not have the same rows in {samples.name} as in the model's "
                    "training data, whose groups may have come from another column. Give the groups as "
                    "they were then, or list the ids",
                    code="changed_group",
                )

    def _validate_id_rows(self, sample_list: SampleList, names: Sequence[str]) -> None:
        """Raises `InputError` if one of `names` is another row in the request's data than in training."""
        samples, metadata, may_be_row_numbers = self._samples, self._metadata, self._ids_may_be_row_numbers
        if sample_list.column == ROW_COLUMN and not may_be_row_numbers:
            raise InputError(
                f"{sample_list.source} lists row numbers, but the model's training data had ids; list those",
                code="row_numbers_for_ids",
            )
        if samples.sample_table.ids_are_row_numbers and not may_be_row_numbers:
            return  # an extract without ids, whose rows are found by their content alone
        if samples.sample_table.ids_are_row_numbers and metadata.row_numbers_of not in (
            None,
            samples.source.fingerprint(),
        ):
            raise InputError(
                f"the model's training data had no ids, so {sample_list.source} holds row numbers of that "
                f"file, and {samples.name} is not that file or has changed since. Give the file as it was, "
                "or an extract whose id column holds the row numbers",
                code="stale_row_numbers",
            )
        if sample_list.column != ROW_COLUMN or samples.sample_table.ids_are_row_numbers:
            samples.row_names.validate_unambiguous(sample_list)
        content_by_id = dict(zip(samples.sample_table.ids.tolist(), self._get_content_hashes(), strict=True))
        for name in names:
            trained_contents = [
                entry.content for entry in self._ledger.find_by_name("id", name) if entry.number >= 0
            ]
            is_present = bool(self._ledger.select_present(self._ledger.find_by_name("id", name)))
            has_conflict = (
                trained_contents and name in content_by_id and content_by_id[name] not in trained_contents
            )
            if has_conflict or (may_be_row_numbers and is_present and name not in content_by_id):
                detail = "were row numbers, or " if may_be_row_numbers else ""
                raise InputError(
                    f"the id {name!r} is not the same row in {samples.name} as in the model's training "
                    f"data: the ids there {detail}were other ones, or its features or label have changed. If "
                    "the sweep did not read the right column as ids, name it in data.columns, run the "
                    "sweep and export again",
                    code="changed_id",
                )

    @property
    def _ids_may_be_row_numbers(self) -> bool:
        """The first release did not record this, so for its models any ids that start at 0 may be."""
        metadata = self._metadata
        if metadata.own_ids or metadata.row_numbers_of:
            return not metadata.own_ids
        return bool(self._ledger.find_by_name("id", "0")) or "0" in metadata.deleted.ids
