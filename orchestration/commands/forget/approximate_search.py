"""Tunes and audits approximate methods on one request, as a sweep in this process."""

from collections.abc import Callable
from contextlib import suppress

from rich.console import Console

from orchestration.commands.run.progress import ProgressDisplay
from orchestration.execution.in_process import InProcessExecutor
from orchestration.execution.worker import WorkerConfig
from orchestration.planning.plan import Plan
from orchestration.results.ranking import RankedTable
from orchestration.results.rows import build_rows
from orchestration.results.schema.results import ResultRow
from orchestration.search.state import CellState, TableState
from orchestration.search.verdicts import compute_verdict, get_weight_facts
from orchestration.search.workflows import replay_sweep
from orchestration.stages.model_sources import RetentionPolicy, UnlearningModelSource
from orchestration.stages.references import ModelRef
from orchestration.stages.workspace import Workspace
from unlearn_core.audits.groups import ForgetGroups
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.deletion.audited_deletion import SelectedModel
from unlearn_core.deletion.checks import PredictionComparison
from unlearn_core.errors import InputError
from unlearn_core.model_directory.receipt import MethodAttempt
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.auditing import Auditor, AuditResult, build_audit_result
from unlearn_core.pipeline.construction import starts_clean


class _SearchTimeoutError(Exception):
    """The time limit of `--minutes` has expired."""


def run_approximate_search(
    plan: Plan, workspace: Workspace, console: Console, should_stop: Callable[[bool], bool]
) -> tuple[list[MethodAttempt], SelectedModel | None, bool]:
    """Returns the attempts, the recommended model if that has passed, and whether the search finished.

    Args:
        plan: The request's sweep.
        workspace: Has its store.
        console: Shows the progress, and each attempt as it finishes.
        should_stop: Is called repeatedly, with whether an attempt has finished.
    """
    sweep = replay_sweep(plan, workspace.store)
    (table,), progress, printed_count = sweep.tables, ProgressDisplay(sweep, console), 0

    def report_progress(gpus_in_use: float, waiting: str | None, working: bool) -> bool:
        nonlocal printed_count
        progress.update(waiting)
        attempts = _list_attempts(table)
        for attempt in attempts[printed_count:]:
            console.out(str(attempt), highlight=False)
        printed_count = len(attempts)
        if should_stop(bool(attempts)):
            raise _SearchTimeoutError  # interrupts the current job
        return True

    worker_config = WorkerConfig(workspace.store.location, model_code=plan.model_code)
    with progress, suppress(_SearchTimeoutError):
        InProcessExecutor().execute(sweep.scheduler, worker_config, plan.machine, report_progress)
    if problem := table.original_check.problem:
        raise InputError(f"{problem}. Check the model and the data", code="unusable_original")
    if table.cells[0].status == "failed":
        raise OSError(f"the model could not be audited: {table.cells[0].reason}")
    ranked_table, selected_model = RankedTable(table), None
    if ranked_table.best and ranked_table.passing:
        selected_model = _load_selected_model(ranked_table.best, workspace)
    return _list_attempts(table), selected_model, sweep.scheduler.finished


def _list_attempts(table: TableState) -> list[MethodAttempt]:
    """Lists the methods tried in `table`, in order. A setting that several budgets share appears once."""
    attempts, retraining_epochs = dict[tuple[str, str], MethodAttempt](), table.plan.models.retraining_epochs
    applicable_methods = {cell.method for cell in table.plan.cells if cell.space}
    for state in sorted(table.cells[1:], key=lambda state: state.cell.epochs):
        if state.status == "pending" or (
            state.status == "not_applicable" and state.cell.method in applicable_methods
        ):
            continue
        (row,) = build_rows(state)
        cost = _get_metric_mean(row, "cost")
        attempt = MethodAttempt(
            row["method"],
            row.get("verdict") or row["status"].replace("_", " "),
            row.get("verdict_reason") or row.get("reason", ""),
            residual=_get_metric_mean(row, "residual"),
            accuracy=_get_metric_mean(row, "val_retain_acc"),
            epochs=None if cost is None else cost * retraining_epochs,
        )
        attempts.setdefault((row["method"], repr(row["params"])), attempt)
    return list(attempts.values())


def _get_metric_mean(row: ResultRow, metric: str) -> float | None:
    return row["metrics"][metric]["mean"] if metric in row["metrics"] else None


def _load_selected_model(state: CellState, workspace: Workspace) -> SelectedModel:
    """Loads the model of the passing cell `state`, with the original and the controls for comparison."""
    table, space, (run,) = state.table, state.cell.space, state.runs
    verdict, finding = compute_verdict(state, step=0, collapsed=False)
    assert space and state.setting and verdict
    models, (request,) = table.plan.models, table.plan.scenario.requests[0]
    model_ref, test_key = models.plan_original(run.seed, top_only=not space.kind.changes_backbone)
    original_model = workspace.load_model(models.architecture, model_ref.weights)

    def attach_backbone(model: Classifier) -> Classifier:
        if model.has_backbone:
            return model
        return model.with_backbone(original_model.backbone, original_model.autocast)

    def load_model(control_ref: ModelRef) -> Classifier:
        return attach_backbone(workspace.load_model(control_ref.architecture, control_ref.weights))

    def compare_predictions(other_model: Classifier) -> PredictionComparison:
        reference_model = original_model
        if model_ref.architecture.backbone is None:
            reference_model, other_model = reference_model.without_backbone(), other_model.without_backbone()
        return PredictionComparison.from_models(
            workspace.get_test_split(test_key, model_ref.data).rows, reference_model, other_model
        ).to_cpu()

    controls = [load_model(control) for control in table.jobs.plan_control_models(request)]

    def rerun_audit(model: Classifier) -> AuditResult:
        original_ref, harm = models.plan_original(run.seed, top_only=False)[0], table.plan.scenario.harm
        splits = workspace.get_splits(original_ref.data)
        harm_rows = workspace.get_or_build(harm) if harm else None
        original, model, *control_models = (
            network if original_ref.architecture.backbone else network.without_backbone()
            for network in (original_model, model, *controls)
        )
        audit_inputs = build_audit_inputs(
            request, *splits, original, models.learns_features, harm_rows, exclude_tuning_rows=True
        )
        rows = request.items if request.kind == "samples" else ()
        groups = ForgetGroups.from_table(models.dataset.catalog.train, rows) if rows else None
        outcome = Auditor(audit_inputs, brief_controls=control_models, groups=groups).audit_model(model)
        return outcome.with_facts(has_passed_before=True).to_dict()

    worker_count = table.jobs.get_worker_count(state.cell)
    source = UnlearningModelSource(
        model_ref, (request,), run.seed, state.setting, worker_count, RetentionPolicy()
    )
    if (model := source.load_stored_model(workspace, 0)) is None:
        raise OSError("the request's own store has lost the model; check the free space on its disk")
    return SelectedModel(
        state.cell.method,
        state.params,
        {**build_audit_result(verdict, finding)},
        attach_backbone(model),
        original_model,
        controls,
        models.learns_features,
        has_new_backbone=starts_clean(space.kind) and not models.on_features,
        weight_facts=get_weight_facts(state, 0),
        compare_on_test=compare_predictions,
        audit_again=rerun_audit,
    )
