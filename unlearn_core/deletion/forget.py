"""`unlearn forget` applies one request to a model directory, and checks the result before writing it."""

from dataclasses import replace
from pathlib import Path

from unlearn_core.data.ids.deletion_lists import DeletionList
from unlearn_core.deletion.audited_deletion import AuditedDeletion, DeletionSearch
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.exact.ridge_deletion import ExactDeletion
from unlearn_core.deletion.multi_label import MultiLabelSuppression
from unlearn_core.deletion.options import ForgetOptions
from unlearn_core.deletion.request_data import report_all_unreadable_images
from unlearn_core.deletion.requested_rows import RequestedRows
from unlearn_core.deletion.suppression import ApproximateDeletion
from unlearn_core.model_directory.directory import ModelDirectory, validate_output_directory
from unlearn_core.model_directory.metadata import DeletionRecord, DuplicateRecord
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.pipeline.auditing import build_audit_result
from unlearn_core.pipeline.verdict import VerdictFacts, decide_verdict


def apply_deletion(
    model_path: Path, options: ForgetOptions, output_directory: Path, search: DeletionSearch | None = None
) -> Receipt:
    """Applies a deletion request, and writes the new model directory if the request passes its checks.

    Bad input raises `InputError`. A request that fails writes nothing, and its receipt has `problems`.

    Args:
        model_path: The input model directory, which is never changed.
        options: What to forget, and how.
        output_directory: Where to write the new model.
        search: Tunes and audits methods, for a request with retained data.
    """
    validate_output_directory(output_directory, model_path)
    model_directory = ModelDirectory.from_path(model_path)
    with report_all_unreadable_images(
        [options.data, options.retain, options.check], model_directory.metadata, options.columns
    ):
        context = DeletionContext(model_directory, options)
        if context.uses_search:
            assert search
            outcome = AuditedDeletion(context, search).run()
        else:
            outcome = _apply_one_method(context)
    receipt = context.receipt
    if outcome is None or receipt.problems:
        return receipt

    result, deletion = outcome
    metadata = result.metadata
    locations = [
        *metadata.copies,
        f"the model folder {model_path.resolve()}",
        *(f"the data itself, in {path.resolve()}" for path in (options.retain, options.data) if path),
    ]
    metadata = metadata.model_copy(
        update={"deletions": [*metadata.deletions, deletion], "copies": list(dict.fromkeys(locations))}
    )
    receipt.copies = metadata.copies[::-1]
    replace(result, metadata=metadata).write(output_directory, receipt)
    return receipt


def _apply_one_method(context: DeletionContext) -> tuple[ModelDirectory, DeletionRecord] | None:
    """Returns the new model with its deletion record, or None if the request failed before producing one."""
    receipt, remaining_copies, duplicates = context.receipt, list[DuplicateRecord](), DeletionList()
    is_multi_label = context.model_directory.metadata.task == "multi-label"
    if context.method.exact:
        deletion = ExactDeletion(context)
        result, remaining_copies, duplicates = deletion.run(), deletion.copies, deletion.duplicates
    elif is_multi_label:
        result = MultiLabelSuppression(context).run()
    else:
        result = ApproximateDeletion(context).run()
    if result is None:
        return None
    if not context.method.exact:
        result = replace(
            result, content_ledger=RequestedRows.from_context(context).record_deletion(has_all_rows=False)
        )
    if not is_multi_label:
        context.checks.check_unseen_data(
            context.compare_on_unseen(result), context.classes, context.earlier_classes
        )
    receipt.not_measured.append("Membership inference, and attempts to recover the deleted data.")
    if context.options.retain:
        receipt.audit = {**build_audit_result(decide_verdict(None, VerdictFacts(construction="refit")), None)}
        if receipt.effect == "partly_removed" and not receipt.exact:
            receipt.problems.append(f"{receipt.does_not_guarantee[0]} Or add --method fresh.")
    is_exact = context.method.exact
    return result, DeletionRecord(
        method=context.method_name,
        exact=is_exact,
        deleted=DeletionList.union([receipt.removed, duplicates]),
        copies=remaining_copies,
    )
