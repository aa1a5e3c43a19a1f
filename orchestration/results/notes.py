"""Collects the notes and diagnoses that qualify a sweep's results."""

from collections.abc import Iterator

from orchestration.results.formatting import list_diagnosis_notes
from orchestration.results.table_summary import get_diagnosis_fields, get_table_keys
from orchestration.search.state import TableState
from orchestration.search.workflows import SweepState
from unlearn_core.audits.base import AuditConditions
from unlearn_core.pipeline.construction import starts_clean


def collect_notes(sweep: SweepState) -> list[str]:
    """Returns the plan's warnings and the notes of every table of `sweep`, without duplicates."""
    messages = [*sweep.plan.warnings, *(note for table in sweep.tables for note in _iter_table_notes(table))]
    return list(dict.fromkeys(messages))


def join_diagnoses(sweep: SweepState) -> str | None:
    """Returns the distinct diagnoses of the tables of `sweep` as one string, or None if there are none."""
    unique_diagnoses = dict.fromkeys(table.diagnosis for table in sweep.tables if table.diagnosis)
    return "; and ".join(unique_diagnoses) or None


def _iter_table_notes(table: TableState) -> Iterator[str]:
    plan, models = table.plan, table.plan.models
    if models.dataset.arrives_trained:
        validation_source = "test data, and is left out of the test scores"
    else:
        validation_source = "training data, held out before any training"
    yield f"Validation data is {100 * models.dataset.validation_share:g}% of the {validation_source}."
    if plan.search and plan.search.objective == "retrain_gap":
        yield (
            "Oracle tuning: settings were chosen against retrained models, "
            "which a real request would not have."
        )
    if plan.tunes_for_removal:
        yield "Settings were tuned for removal on a third of the forget set, and audited on the rest."
    if models.dataset.arrives_trained and not models.trained_epochs:
        yield (
            f"Costs take a retraining to be {models.retraining_epochs} epochs. "
            "Set model.trained_epochs to the length of the original's training."
        )
    method_classes = [(cell.method, cell.space.kind) for cell in plan.cells if cell.space]
    forget_free_methods = [
        name
        for name, method_class in method_classes
        if "forget" not in method_class.reads and not starts_clean(method_class)
    ]
    if plan.search and forget_free_methods:
        names = ", ".join(dict.fromkeys(forget_free_methods))
        yield f"Tuning measured the forget set, even for methods that never read it: {names}."
    if models.on_features:
        yield (
            "On cached features, methods change only the neck, projection and head, "
            "and noise is in feature space. "
            "A request's time includes the backbone's pass over the forget set; "
            "its pass over other data is set-up."
        )
    setting = AuditConditions(models.on_features, models.dataset.arrives_trained, bool(plan.retrain_seeds))
    for audit in (*models.sweep.audits.on_models.values(), *models.sweep.audits.on_shadows.values()):
        yield from audit.get_notes(setting)
    if no_controls_reason := table.jobs.control_plan.skip_reason:
        yield f"No negative controls are trained, because {no_controls_reason}."
    yield from list_diagnosis_notes(get_table_keys(table), get_diagnosis_fields(table))
    yield from plan.scenario.notes
