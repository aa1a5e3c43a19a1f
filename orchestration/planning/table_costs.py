"""Estimates the cost of each kind of job in one table."""

from dataclasses import replace
from functools import cache, cached_property

from orchestration.planning.cells import Cell, CellRun, TablePlan
from orchestration.planning.resources.costs import Workload, WorkSize
from orchestration.stages.jobs import JobCost
from unlearn_core.models.architecture import Architecture

_MAX_ATTACKED_ROW_COUNT = 5000
_ROW_SECONDS, _AUDITED_BACKBONE_ROW_SECONDS = 6e-6, 6e-5
"""The host's time to analyse one inferred row. An audit of a backbone also fits detectors to its layers."""
_NOISE_ROW_COUNT = 1280
"""The assumed training row count of a method that reads no data."""


def _estimate_inspection(row_count: int, step_count: int, row_seconds: float = _ROW_SECONDS) -> WorkSize:
    """Returns the work of inferring and analysing `row_count` rows on each of `step_count` models."""
    return WorkSize(
        inferred_rows=row_count * step_count, seconds=step_count * (0.05 + row_count * row_seconds)
    )


class TableCostEstimator:
    def __init__(self, table: TablePlan) -> None:
        self._table, self._models = table, table.models
        self._get_method_cost = cache(self._estimate_method)

    def estimate_trial(self, cell: Cell) -> JobCost:
        return self._get_method_cost(cell, False, False)

    def estimate_final_run(self, cell: Cell, run: CellRun) -> JobCost:
        """Includes any audits of `run`, which are in the same job."""
        return self._get_method_cost(cell, True, run.is_attacked)

    def estimate_baseline(self, architecture: Architecture, is_audited: bool = True) -> JobCost:
        """Returns the cost of measuring a trained model, and with `is_audited` of auditing it too."""
        audits = self._audit_workloads if is_audited else []
        timing_group = f"baseline {is_audited}"
        return self._models.estimate_cost(
            "models",
            timing_group,
            architecture,
            self._measurement_work,
            self._models.inference_resources,
            *audits,
        )

    def estimate_audit(self, name: str, step_count: int) -> JobCost:
        """Returns the cost of running one audit alone, on `step_count` trained models."""
        architecture, work = self._estimate_audit_workload(name, step_count)
        return self._models.estimate_cost(
            "audits", f"audit {name}", architecture, work, self._models.inference_resources
        )

    def estimate_confusion_matrix(self, architecture: Architecture) -> JobCost:
        work = WorkSize(inferred_rows=len(self._models.dataset.catalog.train), seconds=0.05)
        return self._models.estimate_cost(
            "models", "answers", architecture, work, self._models.inference_resources
        )

    def estimate_shadow_run(self, cell: Cell) -> JobCost:
        models, work = self._models, WorkSize(inferred_rows=1000)
        cost = models.estimate_cost(
            "audits", f"shadow {cell.method}", models.architecture, work, models.inference_resources
        )
        if cell.space:  # a shadow has half of the data
            return replace(cost, seconds=cost.seconds + self.estimate_trial(cell).seconds / 2)
        return cost

    @cached_property
    def _measurement_work(self) -> WorkSize:
        """The work of measuring one run's models."""
        catalog = self._models.dataset.catalog
        return _estimate_inspection(
            min(len(catalog.train), 55_000) + len(catalog.test), self._table.scenario.step_count
        )

    @cached_property
    def _audit_workloads(self) -> list[Workload]:
        """The work of all audits on one run's models."""
        step_count = self._table.scenario.step_count
        return [
            self._estimate_audit_workload(name, step_count) for name in self._models.sweep.audits.on_models
        ]

    def _estimate_audit_workload(self, name: str, step_count: int) -> Workload:
        """An audit runs the whole network, even for a model that was measured on cached features."""
        models = self._models
        row_count = models.sweep.audits.on_models[name].estimate_forward_passes(
            len(models.dataset.catalog.train)
        )
        architecture = models.architecture.without_backbone() if models.on_features else models.architecture
        row_seconds = _AUDITED_BACKBONE_ROW_SECONDS if architecture.backbone else _ROW_SECONDS
        return architecture, _estimate_inspection(row_count, step_count, row_seconds)

    def _estimate_method(self, cell: Cell, is_final: bool, is_audited: bool) -> JobCost:
        assert cell.space
        models, scenario, method_class = self._models, self._table.scenario, cell.space.kind
        has_epochs = "epochs" in method_class.model_fields
        pass_count = (cell.space.fixed.get("epochs", cell.epochs) if has_epochs else 1) * scenario.step_count
        trained_rows = self._count_rows_per_pass(cell) * pass_count
        if is_final:
            work = replace(self._measurement_work, trained_rows=trained_rows)
        else:
            scored_rows = scenario.forget_rows + len(models.dataset.splits[1].rows)
            if self._table.tunes_for_removal:
                scored_rows += min(_MAX_ATTACKED_ROW_COUNT, len(models.dataset.catalog.train))
            work = WorkSize(
                trained_rows, scored_rows * (scenario.step_count if method_class.rebuilds else pass_count)
            )
        architecture = models.architecture
        if models.on_features or not method_class.changes_backbone:
            architecture = architecture.without_backbone()
        resources = models.sweep.resources.trial
        if resources.workers and not has_epochs:
            resources = resources.model_copy(update={"workers": 1})
        timing_group = f"{cell.space.code.use} {cell.epochs} {is_final} {is_audited}"
        audits = self._audit_workloads if is_audited else []
        return models.estimate_cost(
            "final runs" if is_final else "search", timing_group, architecture, work, resources, *audits
        )

    def _count_rows_per_pass(self, cell: Cell) -> float:
        """Counts the rows of one pass, under the lowest setting of each searched option."""
        assert cell.space
        training_rows = len(self._models.dataset.splits[0].rows)
        method = cell.space.build_method(
            {name: domain.build_grid(2)[0] for name, domain in cell.space.sampled.items()}
        )
        retain_rows, retain_option = float(training_rows), getattr(method, "retain", 1.0)
        if isinstance(retain_option, int):  # a count for each class
            retain_rows = min(retain_rows, retain_option * self._models.architecture.classes)
        elif isinstance(retain_option, float):
            retain_rows = min(retain_rows, retain_option * training_rows)
        row_counts = {
            "forget": self._table.scenario.forget_rows,
            "everything": training_rows,
            "retain": retain_rows,
        }
        return sum(row_counts[subset] for subset in method.get_required_data()) or _NOISE_ROW_COUNT
