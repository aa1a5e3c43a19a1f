"""Measures a run's model again, and writes it as a model directory."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from orchestration.commands.export.claims import DeletionClaims
from orchestration.commands.export.ridge_heads import build_ridge_ledger, get_held_out_rows
from orchestration.commands.export.selection import STALE_STORE_MESSAGE, SelectedRun
from orchestration.commands.export.stored_run import StoredRun
from orchestration.results.reader import read_details, read_manifest, read_results
from orchestration.results.schema.manifest import NamesRecord
from orchestration.results.table_id import TableId
from orchestration.stages.user_code import UserCode
from orchestration.stages.workspace import Workspace
from orchestration.store.records import DamagedRecordError
from orchestration.store.sweeps import SweepDirectory
from orchestration.tracking.destinations import describe_model_copies
from unlearn_core.data.splits import Request
from unlearn_core.deletion.checks import AcceptanceThresholds, PredictionComparison, RequestChecks
from unlearn_core.deletion.task_checks import validate_output_negative
from unlearn_core.errors import InputError
from unlearn_core.hardware import select_device
from unlearn_core.model_directory.directory import ModelDirectory, validate_output_directory
from unlearn_core.model_directory.metadata import FEATURES_DIRECTORY, ModelMetadata
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import RidgeHead
from unlearn_core.training import ridge

# Other hardware rounds differently, and training amplifies that.
_ACCURACY_TOLERANCE = 0.02
_SUBSET_DESCRIPTIONS = {
    "test": "test data",
    "test_retain": "test data that stays",
    "test_forget": "test data of what was to be forgotten",
    "forget": "the training data that was to be forgotten",
}


def export_run(
    sweep: SweepDirectory,
    selection: SelectedRun,
    output_directory: Path,
    weights_only: bool = False,
    thresholds: AcceptanceThresholds | None = None,
    all_rows: bool = False,
    add_files: Callable[[Path, ModelMetadata], None] | None = None,
) -> Receipt:
    """Writes one run's model as a model directory, and changes nothing in the store.

    Nothing is written for a run that collapsed, damages the other classes or cannot be reproduced.

    Args:
        sweep: The sweep's directory in the store.
        selection: The run.
        output_directory: The model directory to write.
        weights_only: Reads no data, so it neither measures the model again nor builds a ledger.
        thresholds: The maximum accuracy loss of an approximate method.
        all_rows: Also fits a ridge head to the rows that the sweep held out.
        add_files: Writes further files into the directory, which its checksums then cover.
    """
    thresholds = thresholds or AcceptanceThresholds()
    validate_output_directory(output_directory)
    code = {
        digest: UserCode.from_stored(modules)
        for digest, modules in read_manifest(sweep)["export"]["code"].items()
    }
    workspace = Workspace(sweep.store, torch.device("cpu") if weights_only else select_device())
    details = read_details(sweep)[TableId.from_keys(selection.row)]
    run = StoredRun(selection, workspace, code, read_results(sweep)["rows"], details)
    if thresholds.model_fields_set and run.is_exact and not run.starts_clean:
        raise InputError(
            f"--max-drop is for approximate methods, not {selection.row['method']}",
            code="inapplicable_option",
        )
    with ExitStack() as stack:
        stack.enter_context(sweep.store.fence.guard_local_files())
        user_network = run.architecture.backbone.own if run.architecture.backbone else None
        if user_network and user_network.code:
            stack.enter_context(code[user_network.code].install_import_hook())
        try:
            return _write_model_directory(
                run, sweep.name, output_directory, weights_only, thresholds, all_rows, add_files
            )
        except DamagedRecordError as error:
            raise OSError(f"{STALE_STORE_MESSAGE} ({error} is missing or damaged)") from error


def _write_model_directory(
    run: StoredRun,
    sweep_name: str,
    output_directory: Path,
    weights_only: bool,
    thresholds: AcceptanceThresholds,
    all_rows: bool,
    add_files: Callable[[Path, ModelMetadata], None] | None,
) -> Receipt:
    table, store = run.selected_run.table, run.workspace.store
    names = cast(NamesRecord, store.require(table["names"]) if table["names"] else {})
    receipt = _create_receipt(run, sweep_name)
    if run.is_collapsed:
        receipt.problems.append("This run collapsed: it lost over half of the original's retain accuracy.")
        return receipt
    receipt.copies = [
        f"the store {store.location}, which holds the training data and the original model",
        *describe_model_copies(store, sweep_name),
        *table.get("sources", ()),
    ]
    metadata, model = _build_metadata(run, names), run.load_model()
    needs_ledger = metadata.head == "ridge" and run.is_exact and not weights_only
    if metadata.head == "ridge" and run.is_exact and run.cell and not run.starts_clean:
        # Its sums were rounded at the original's magnitude, and a stored run may not have been checked.
        assert isinstance(model.head, RidgeHead) and isinstance(run.original.head, RidgeHead)
        model.head.peak.copy_(run.original.head.gram.diagonal())
        ridge.validate_precision(model)
    added_rows = get_held_out_rows(run, names) if all_rows else []
    ledger, feature_rows = build_ridge_ledger(run, names, added_rows) if needs_ledger else (None, None)
    deletions, content_ledger = DeletionClaims(
        run, names, metadata, ledger, not weights_only
    ).record_in_receipt(receipt, all_rows)
    metadata = metadata.model_copy(update={"deletions": deletions, "copies": receipt.copies})
    directory = ModelDirectory(
        metadata, model, ledger, kept=feature_rows, content_ledger=content_ledger
    ).to_stored_form()
    if weights_only:
        receipt.not_measured.append("This copy was not measured again. `unlearn export` does that.")
    else:
        _verify_accuracies(
            run,
            directory.model.to(run.workspace.device),
            RequestChecks(metadata.classes, thresholds, receipt),
        )
        if not (metadata.bias or ModelDirectory(metadata, run.original).is_single_label or metadata.task):
            _validate_masked_outputs(run, directory.model, metadata, receipt)
    if added_rows:
        directory = replace(directory, model=directory.model.clone())
        for rows in added_rows:
            ridge.add_rows(directory.model.without_backbone(), rows)
        receipt.notes.append(
            f"After it was measured, the head was fitted to the {sum(map(len, added_rows)):,} held-out rows "
            "too."
        )
    if feature_rows:
        receipt.notes.append(
            f"{FEATURES_DIRECTORY}/ holds the features of the training rows, so do not ship it with the "
            "model."
        )
    if not receipt.problems:
        replace(directory, model=directory.model.cpu()).write(output_directory, receipt, add_files)
    return receipt


def _validate_masked_outputs(
    run: StoredRun, model: Classifier, metadata: ModelMetadata, receipt: Receipt
) -> None:
    """Checks the masked outputs of a last layer with no bias, in case each is read through a sigmoid."""
    request = Request.union(run.steps) if run.steps else None
    if (
        request
        and request.kind == "classes"
        and run.selected_run.row["method"] in ("drop-output", "mask-logits")
    ):
        rows = run.splits[0].divide(request).forget
        scores = (model if run.original_ref.architecture.backbone else model.without_backbone()).over(rows)
        for label in request.items:
            validate_output_negative(receipt, metadata.classes[label], label, scores[rows.y == label])


def _build_metadata(run: StoredRun, names: NamesRecord) -> ModelMetadata:
    table, backbone = run.selected_run.table, run.architecture.backbone
    metadata = ModelMetadata.from_architecture(run.architecture, table["classes"])
    metadata = ModelMetadata.model_validate({**metadata.model_dump(mode="json"), **names.get("origin", {})})
    return metadata.model_copy(
        update={
            "network": metadata.network
            and metadata.network.model_copy(
                update={
                    "public": run.has_public_weights,
                    "frozen": table.get("on_features", False),
                }
            ),
            "columns": table["columns"],
            "own_ids": "row_numbers_of" in names and names["row_numbers_of"] is None,
            "row_numbers_of": names.get("row_numbers_of"),
            "source_sha256": backbone.own.checkpoint if backbone and backbone.own else run.original_sha256,
        }
    )


def _create_receipt(run: StoredRun, sweep_name: str) -> Receipt:
    """Returns a receipt with the provenance of `run`, and no claims yet."""
    selection, row, receipt = run.selected_run, run.selected_run.row, Receipt("export")
    receipt.source = {
        "sweep": sweep_name,
        "model": row["model"],
        "axes": row["axes"],
        "method": row["method"],
        "budget": row["budget"],
        "seed": selection.seed,
    }
    if not run.steps:
        return receipt
    request_names = selection.table["request_names"]
    receipt.source.update(scenario=row["scenario"], request=request_names[selection.request], verdict=None)
    receipt.record_method(row["method"], run.is_exact, bool(run.architecture.backbone))
    receipt.options, receipt.model_before = row["params"], run.original_sha256
    if len(request_names) > 1:
        receipt.notes.append(f"This is one of {len(request_names)} requests; --request chooses another.")
    if run.cell and run.cell["control"]:
        receipt.does_not_guarantee.append("This method only hides the class. It unlearns nothing.")
    receipt.not_measured.append("Attacks and audits are in the sweep's report, and were not run again.")
    return receipt


def _verify_accuracies(run: StoredRun, model: Classifier, checks: RequestChecks) -> None:
    """Measures `model` on the sweep's own features or images, and compares with the sweep's accuracies."""
    receipt = checks.receipt
    model = model.with_backbone(model.backbone, run.original.autocast)
    if not run.original_ref.architecture.backbone:  # the sweep measured it on cached features
        model = model.without_backbone()
    subsets = {"test": run.test_split.rows}
    if run.steps:
        test, train = (split.divide(Request.union(run.steps)) for split in (run.test_split, run.splits[0]))
        subsets = {"test_retain": test.retain, "test_forget": test.forget, "forget": train.forget}
    for subset, rows in subsets.items():
        if not len(rows):
            continue
        accuracy = PredictionComparison.from_models(rows, run.original, model).compute_accuracy(
            _SUBSET_DESCRIPTIONS[subset]
        )
        receipt.measured.append(accuracy if run.steps else replace(accuracy, before=None))
        if (
            subset == "forget"
            and run.steps[0].kind == "classes"
            and accuracy.after > AcceptanceThresholds().target
        ):
            receipt.notes.append(
                f"NOT FULLY FORGOTTEN: the model still gets {accuracy.after:.2%} of it right."
            )
        reported_accuracy = run.reported_metrics[f"{subset}_acc"] if run.reported_metrics else accuracy.after
        if abs(accuracy.after - reported_accuracy) > _ACCURACY_TOLERANCE + 1 / len(rows):
            receipt.problems.append(
                f"The sweep reported {reported_accuracy:.2%}, which this machine does not repeat: "
                f"{accuracy}. If an earlier release ran the sweep, run it again."
            )
        elif abs(accuracy.after - reported_accuracy) > 1e-9:
            receipt.notes.append(
                f"On {accuracy.data} the sweep reported {reported_accuracy:.2%}; the rounding differs here."
            )
    if run.starts_clean or not run.is_exact:  # on validation data, because test data decides nothing
        retain_rows = run.splits[1].divide(Request.union(run.steps)).retain
        checks.check_accuracy_drop(
            PredictionComparison.from_models(retain_rows, run.original, model), "validation data"
        )
