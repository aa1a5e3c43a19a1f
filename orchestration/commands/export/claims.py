"""Determines which deletions an exported model's receipt and metadata may claim."""

from dataclasses import dataclass, replace

import numpy as np

from orchestration.commands.export.content_digests import (
    find_trained_entries,
    load_inherited_ledger,
    load_manifest,
    record_deletions,
)
from orchestration.commands.export.stored_run import StoredRun
from orchestration.results.schema.manifest import NamesRecord
from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.data.splits import Request
from unlearn_core.errors import format_names
from unlearn_core.methods.common.head_calibration import describe_balance_choice
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.metadata import (
    EXCLUSION_METHOD,
    WEIGHTS_FILE,
    DeletionRecord,
    DuplicateRecord,
    ModelMetadata,
)
from unlearn_core.model_directory.receipt import EntryStatus, EntryStatusCode, Receipt
from unlearn_core.model_directory.ridge_ledger import RidgeLedger
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.verdict import PASSING_VERDICTS, Verdict, VerdictFacts, decide_verdict


@dataclass(frozen=True)
class DeletionClaims:
    """The facts about one exported run that decide what may be claimed of it."""

    run: StoredRun
    names: NamesRecord
    """The sweep's record of ids. In release 0.1 it holds only `excluded`, `requests`, and owners."""
    metadata: ModelMetadata
    ledger: RidgeLedger | None
    has_data: bool
    """False for an export that reads no data, and so has no manifest."""

    def record_in_receipt(
        self, receipt: Receipt, all_rows: bool
    ) -> tuple[list[DeletionRecord], ContentLedger | None]:
        """Adds the claims to `receipt`, and returns them as the metadata's deletions and a content ledger.

        Args:
            receipt: Describes the run's method already.
            all_rows: Whether the model was fitted to the held-out rows too.
        """
        run = self.run
        deletions = [*self._collect_inherited_deletions(receipt), *self._collect_exclusion_deletions(receipt)]
        previous_deletions = DeletionList.union([deletion.deleted for deletion in deletions])
        if run.steps:
            deletions.append(self._build_request_deletion(receipt))
        content_ledger = self._build_content_ledger(receipt, all_rows)
        duplicate_ids: list[str | None] = [copy.id for deletion in deletions for copy in deletion.copies]
        if run.steps and run.is_exact and content_ledger and not (duplicate_ids or run.weight_facts.exposure):
            duplicate_ids = [None] * len(content_ledger.find_deleted_in_manifest())
        guarantee = decide_guarantee(RowFacts(duplicate_ids), self._get_weight_facts())
        receipt.record_guarantee(guarantee)
        if run.steps:
            deletions[-1] = deletions[-1].model_copy(update={"doubts": receipt.doubts})
        held_out = [entry for entry in receipt.ids if entry.status == "held_out"]
        trained_status: EntryStatusCode = "removed" if guarantee.is_exact else "partly_removed"
        receipt.replace_status("held_out", trained_status, find_trained_entries(self.names, held_out))
        if receipt.effect == "partly_removed":
            # A row that was held out may have a copy too, or have been seen by the checkpoint.
            receipt.mark_partly_removed({(entry.kind, entry.name) for entry in receipt.ids})
        if not self.names.get(
            "is_held_out_unseen", not (run.is_user_trained or self.metadata.may_have_seen_data)
        ):
            receipt.replace_status("held_out", "partly_removed")
        if run.steps and run.is_exact:
            self._record_limits(receipt, content_ledger, previous_deletions)
        worst_row = run.worst_step_row
        if run.steps and worst_row.get("verdict"):
            stored_verdict = Verdict._make([worst_row["verdict"], worst_row["verdict_reason"], "stored"])
            verdict = decide_verdict(None, VerdictFacts(guarantee, stored_verdict=stored_verdict))
            step_suffix = f", at step {worst_row['axes']['step']}" if "step" in worst_row["axes"] else ""
            receipt.source["verdict"] = f"{verdict.name} ({verdict.reason}){step_suffix}"
        if run.steps and run.steps[0].harmful and worst_row.get("verdict") in PASSING_VERDICTS:
            receipt.record_harm_limits()
        if self.metadata.row_numbers_of:
            receipt.record_row_numbers(self.metadata.row_numbers_of)
        return deletions, content_ledger

    def _get_weight_facts(self) -> WeightFacts:
        run = self.run
        if not run.steps:
            return WeightFacts()
        facts = self.metadata.add_trusted_entries(run.weight_facts)
        if run.is_exact and self.metadata.may_have_seen_data and not run.has_new_backbone:
            facts = replace(facts, exposure=facts.exposure or "checkpoint")
        if run.steps[0].harmful and run.worst_step_row.get("verdict") not in PASSING_VERDICTS:
            contradiction = "the effect of the harmful rows is not shown to be gone"
            facts = replace(facts, contradictions=[*facts.contradictions, contradiction])
        return facts

    def _build_content_ledger(self, receipt: Receipt, all_rows: bool) -> ContentLedger | None:
        """Returns the model's content ledger, and puts its manifest in the receipt."""
        run, names = self.run, self.names
        if "manifests" not in names:
            return None
        request = Request.union(run.steps) if run.steps else None
        previous_ledger = load_inherited_ledger(names)
        ledger = record_deletions(names, previous_ledger, request, receipt.removed)
        ledger = ledger.with_recorded_names(DeletionList(ids=receipt.duplicates))
        if run.is_user_trained and not (request and run.starts_clean and not run.weight_facts.exposure):
            return ledger
        if not self.has_data:
            return ledger.with_manifest(None)
        train, validation = run.splits
        manifests = [load_manifest(names, "train")[train.rows.index.cpu()]]
        if all_rows:
            manifests.append(load_manifest(names, "train")[validation.rows.index.cpu()])
            manifests += [load_manifest(names, "test")] if names["test_is_own"] else []
        ledger = ledger.with_manifest(np.concatenate(manifests))
        if request and run.is_exact:
            previous_ledger = previous_ledger if run.is_user_trained else ledger
            ledger = ledger.without_rows(train.get_removal_mask(request).nonzero()[:, 0].tolist())
        receipt.manifest = ledger.summarize_manifest(previous_ledger)
        return ledger

    def _record_limits(
        self, receipt: Receipt, ledger: ContentLedger | None, previous_deletions: DeletionList
    ) -> None:
        """Records in `receipt` the limits of the content comparison of the deleted rows."""
        if ledger is None:
            receipt.does_not_guarantee.append(
                "An earlier release ran this sweep, and matched rows by name only, or by their bytes. Run it "
                "again to compare their content."
            )
        else:
            receipt.record_duplicate_limits()
        run = self.run
        labels = run.splits[0].divide(Request.union(run.steps)).retain.y if self.has_data else None
        receipt.does_not_guarantee += describe_balance_choice(run.selected_run.row["params"], labels)
        if previous_deletions and self.run.starts_clean:
            receipt.record_earlier_deletions(
                (ledger or ContentLedger()).find_unrecorded_names(previous_deletions)
            )

    def _collect_inherited_deletions(self, receipt: Receipt) -> list[DeletionRecord]:
        """Returns the deletions of the model directory in `model.from`, whose rows the sweep excluded."""
        if "card" not in self.names:
            return []
        source_metadata = ModelMetadata.model_validate(self.names["card"])
        receipt.source["from"] = (
            f"the model folder whose weights have the SHA-256 {source_metadata.sha256[WEIGHTS_FILE]}"
        )
        if source_metadata.deletions and self.run.steps and not self.run.has_new_backbone:
            receipt.not_measured.append("Whether that folder's earlier deletions still hold.")
        return source_metadata.deletions

    def _collect_exclusion_deletions(self, receipt: Receipt) -> list[DeletionRecord]:
        """Returns the deletions for `data.exclude`, and records their limits in `receipt`."""
        exclusion = self.names.get("exclusion")
        if not (exclusion or "excluded" in self.names):
            return []
        if self.run.is_user_trained or self.metadata.may_have_seen_data:
            receipt.does_not_guarantee.append(
                "What data.exclude names was not deleted: the model's own weights may have been trained on "
                "it."
            )
            return self._propagate_deletion_list()
        if not exclusion:
            receipt.not_measured.append(
                "Whether the entries of data.exclude matched any rows. Run the sweep again."
            )
            return [
                DeletionRecord(
                    method=EXCLUSION_METHOD, exact=False, deleted=DeletionList(**self.names["excluded"])
                )
            ]
        if exclusion["unmatched"]:
            receipt.does_not_guarantee.append(
                f"Nothing is known of {exclusion['unmatched']:,} entries of data.exclude, which matched no "
                "rows."
            )
        matched = self._add_row_number_fingerprint(DeletionList(**exclusion["matched"]))
        carried = self._add_row_number_fingerprint(DeletionList(**exclusion["carried"]))
        deletions = [
            DeletionRecord(
                method=EXCLUSION_METHOD,
                exact=True,
                deleted=matched,
                matched=True,
                copies=self._resolve_duplicates(exclusion.get("copies", [])),
            ),
            DeletionRecord(method=EXCLUSION_METHOD, exact=False, deleted=carried),
        ]
        return [deletion for deletion in deletions if deletion.deleted]

    def _propagate_deletion_list(self) -> list[DeletionRecord]:
        """Returns all of an input `deleted.csv` as an uncertified deletion, for later sweeps to exclude."""
        exclusion = self.names.get("exclusion")
        if not exclusion or exclusion["carried"] == {}:  # data.exclude was some other list
            return []
        entries = DeletionList.union(
            [DeletionList(**exclusion["matched"]), DeletionList(**exclusion["carried"])]
        )
        return (
            [
                DeletionRecord(
                    method=EXCLUSION_METHOD, exact=False, deleted=self._add_row_number_fingerprint(entries)
                )
            ]
            if entries
            else []
        )

    def _build_request_deletion(self, receipt: Receipt) -> DeletionRecord:
        """Returns the deletion for the run's request, and lists the names in it in `receipt`."""
        run, table, step_count = self.run, self.run.selected_run.table, len(self.run.steps)
        if run.steps[0].kind == "classes":
            receipt.removed = DeletionList(
                classes=[table["classes"][label] for label in Request.union(run.steps).items]
            )
        else:
            step_deletions = [
                DeletionList(**step) for step in self.names["requests"][table["scenario"]][:step_count]
            ]
            receipt.removed = self._add_row_number_fingerprint(DeletionList.union(step_deletions))
            trained_rows = self.names.get("trained_rows", {}).get(table["scenario"], [])
            for step_deletion, rows_by_name in zip(step_deletions, trained_rows, strict=False):
                kind, status = "id" if step_deletion.ids else "group", receipt.effect or "suppressed"
                receipt.ids += [
                    EntryStatus(kind, name, status if row_count else "held_out", row_count)
                    for name, row_count in rows_by_name.items()
                ]
        duplicate_ids = self.names.get("duplicate_ids", {}).get(table["scenario"], {})
        receipt.duplicates = [
            name for ids in duplicate_ids.get(str(run.selected_run.request), [])[:step_count] for name in ids
        ]
        if receipt.duplicates:
            receipt.notes.append(
                f"{len(receipt.duplicates):,} duplicates of deleted rows were removed with them: "
                f"{format_names(receipt.duplicates, 100)}."
            )
        copies = self.names.get("copies", {}).get(table["scenario"])
        return DeletionRecord(
            method=run.selected_run.row["method"],
            exact=run.is_exact,
            new_backbone=run.has_new_backbone,
            harmful=run.steps[0].harmful,
            deleted=DeletionList.union(
                [receipt.removed, self._add_row_number_fingerprint(DeletionList(ids=receipt.duplicates))]
            ),
            copies=self._resolve_duplicates(copies[step_count - 1] if copies else []),
        )

    def _add_row_number_fingerprint(self, deleted: DeletionList) -> DeletionList:
        return deleted.with_fingerprint(self.metadata.row_numbers_of)

    def _resolve_duplicates(self, ids: list[str]) -> list[DuplicateRecord]:
        """Pairs each of `ids` with any ledger entry, so that a later request can detect its removal."""
        if self.ledger is None:
            return [DuplicateRecord(id=name) for name in ids]
        ledger = self.ledger
        return [
            DuplicateRecord(id=name, entry=entry.number)
            for name in ids
            for entry in ledger.select_present(ledger.find_by_name("id", name))
        ]
