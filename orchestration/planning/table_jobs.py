"""Builds the jobs of one table."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import cast

from orchestration.planning.cells import MAX_ATTACKED_REQUESTS, Cell, CellRun, TablePlan
from orchestration.planning.controls import plan_table_controls
from orchestration.planning.search_spaces import SearchSpace, count_max_trials
from orchestration.planning.table_costs import TableCostEstimator
from orchestration.stages.first_release import list_legacy_records, list_legacy_shadow_records
from orchestration.stages.inspections import (
    AuditStage,
    BaselineStage,
    EvaluationSpec,
    FinalRunStage,
    InspectionStage,
    ModelViewsStage,
)
from orchestration.stages.jobs import Job, JobCost
from orchestration.stages.model_sources import (
    ModelSource,
    RetentionPolicy,
    TrainedModelSource,
    UnlearningModelSource,
)
from orchestration.stages.original_checks import ConfusionMatrixStage
from orchestration.stages.references import AuditRef, MethodSetting, ModelRef
from orchestration.stages.shadows import ShadowRunStage
from orchestration.stages.trials import RemovalObjectiveSpec, TrialStage
from orchestration.store.records import RecordKey
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.splits import Request
from unlearn_core.pipeline.construction import starts_clean


@dataclass(frozen=True)
class RunJobs:
    """The jobs that inspect one run's models. The measurement job also runs its companions, if any."""

    measurement: Job
    audits: dict[str, Job]
    views: Job | None

    @property
    def companions(self) -> list[Job]:
        return [*self.audits.values(), *([self.views] if self.views else [])]


class TableJobFactory:
    def __init__(self, table: TablePlan) -> None:
        self._table, self._models = table, table.models
        self.costs = TableCostEstimator(table)
        self.control_plan = plan_table_controls(table, self.costs)

    def build_original_jobs(self, run: CellRun) -> RunJobs:
        model_ref, test_key = self._models.plan_original(run.seed, top_only=True)
        source = TrainedModelSource(
            model_ref, model_ref, self._table.scenario.requests[run.request], first_step=0
        )
        cost = self.costs.estimate_baseline(model_ref.architecture, is_audited=False)
        jobs = self._build_inspection_jobs(source, run, test_key, cost, with_views=True)
        # Searches wait for this measurement, so its companions are jobs of their own.
        measurement_stage = replace(cast(BaselineStage, jobs.measurement.stage), companions=())
        measurement = replace(jobs.measurement, stage=measurement_stage)
        if check := self._models.public_start_check:  # no legacy record has these metrics
            measurement = Job(replace(measurement_stage, source=replace(source, public_start=check)), cost)
        step_count = self._table.scenario.step_count
        audits = {
            name: replace(job, cost=self.costs.estimate_audit(name, step_count))
            for name, job in jobs.audits.items()
        }
        return RunJobs(measurement, audits, jobs.views)

    def build_retrained_jobs(self, run: CellRun, step: int) -> RunJobs:
        steps = self._table.scenario.requests[run.request][: step + 1]
        model_ref, test_key = self._models.plan_retrained(run.seed, Request.union(steps))
        original, _ = self._models.plan_original(run.seed, top_only=False)
        source = TrainedModelSource(model_ref, original, steps, first_step=step)
        cost = self.costs.estimate_baseline(model_ref.architecture, run.is_attacked)
        return self._build_inspection_jobs(source, run, test_key, cost, with_views=False)

    def build_control_audit_jobs(self, run: CellRun, step: int) -> list[dict[str, Job]]:
        """Returns the audit jobs, by audit name, of each control of `run` at `step`."""
        if not run.is_attacked:
            return []
        steps, jobs = self._table.scenario.requests[run.request][: step + 1], []
        original, _ = self._models.plan_original(run.seed, top_only=False)
        for control in self.plan_control_models(Request.union(steps)):
            source = TrainedModelSource(control, original, steps, step)
            jobs.append(
                {
                    audit_stage.audit.name: Job(
                        replace(audit_stage, verdict_only=True),
                        self.costs.estimate_audit(audit_stage.audit.name, 1),
                    )
                    for audit_stage in self._build_audit_stages(source, run)
                }
            )
        return jobs

    def plan_control_models(self, excluded_request: Request) -> tuple[ModelRef, ...]:
        """Returns the control models that are trained without `excluded_request`."""
        recipes = self.control_plan.recipes
        return self._models.plan_retrained_controls() or tuple(
            self._models.plan_control(excluded_request, recipe, index) for index, recipe in enumerate(recipes)
        )

    def list_baseline_audit_costs(self) -> list[JobCost]:
        """Returns the cost of each job that audits the original, or trains or attacks a control model."""
        plan = self.control_plan
        training_costs = [self._models.estimate_control_cost(recipe) for recipe in plan.recipes]
        audit_names = self._models.sweep.audits.on_models
        control_audits = len(plan.recipes) * [self.costs.estimate_audit(name, 1) for name in audit_names]
        original_audits = [
            self.costs.estimate_audit(name, self._table.scenario.step_count) for name in audit_names
        ]
        attacked_run_count = sum(run.is_attacked for run in self._table.runs)
        control_costs = [*training_costs, *len(self._models.sweep.seeds) * control_audits]
        return plan.requests * control_costs + attacked_run_count * original_audits

    def build_confusion_matrix_job(self, seed: int) -> Job:
        """Returns the job that computes the confusion matrices of the original with `seed`."""
        model_ref, _ = self._models.plan_original(seed, top_only=True)
        return Job(
            ConfusionMatrixStage(model_ref), self.costs.estimate_confusion_matrix(model_ref.architecture)
        )

    def build_trial_job(
        self,
        cell: Cell,
        run: CellRun,
        setting: MethodSetting,
        pruning_threshold: float | None,
        last_epoch: int | None,
    ) -> Job:
        """Returns the job that scores a setting on one run.

        Args:
            cell: The cell whose search sampled the setting.
            run: The tuning run.
            setting: The method, without the options that are read off.
            pruning_threshold: The score below which a result cannot be selected, if one is known.
            last_epoch: The epoch to stop at, if it is before the end of the budget.
        """
        assert cell.space
        model_ref, _ = self._models.plan_original(run.seed, top_only=not cell.space.kind.changes_backbone)
        steps = self._table.scenario.requests[run.request]
        removal = None
        if self._table.tunes_for_removal:
            # Tuning cannot reduce the residual in a backbone that the method never updates.
            method_class, request = cell.space.kind, Request.union(steps)
            is_attacked = (method_class.changes_backbone or self._models.on_features) and not starts_clean(
                method_class
            )
            controls = self.plan_control_models(request) if is_attacked else ()
            harm = self._table.scenario.harm if is_attacked else None
            removal = RemovalObjectiveSpec(
                Recovery.version, model_ref, request, controls, self._models.learns_features, harm
            )
        requested_values = dict(cell.space.read_off)
        if last_epoch and "epochs" in requested_values:
            requested_values["epochs"] = [
                epochs for epochs in requested_values["epochs"] if int(epochs or 0) <= last_epoch
            ]
        stage = TrialStage(
            model_ref,
            steps,
            run.seed,
            setting,
            self.get_worker_count(cell),
            requested_values,
            removal=removal,
            pruning_threshold=pruning_threshold,
            keep_bytes=self._compute_trial_weight_quota(cell.space),
        )
        return Job(stage, self.costs.estimate_trial(cell))

    def _compute_trial_weight_quota(self, space: SearchSpace) -> float:
        """Returns the bytes of weights that one trial job may store: `keep_mb` over the maximum job count."""
        search = self._table.search
        assert search
        return (
            self._models.sweep.keep_mb
            * 1e6
            / (count_max_trials(space.sampled, search) * self._tuning_run_count)
        )

    @cached_property
    def _tuning_run_count(self) -> int:
        return len(self._table.select_tuning_runs())

    def build_final_jobs(self, cell: Cell, run: CellRun, setting: MethodSetting) -> RunJobs:
        assert cell.space
        model_ref, test_key = self._models.plan_original(
            run.seed, top_only=not cell.space.kind.changes_backbone
        )
        steps = self._table.scenario.requests[run.request]
        source = UnlearningModelSource(
            model_ref, steps, run.seed, setting, self.get_worker_count(cell), self._get_retention_policy(run)
        )
        cost = self.costs.estimate_final_run(cell, run)
        return self._build_inspection_jobs(source, run, test_key, cost, with_views=True)

    def build_shadow_jobs(
        self, cell: Cell, audit_name: str, request_index: int, setting: MethodSetting | None
    ) -> list[Job]:
        audit = self._models.sweep.audits.on_shadows[audit_name]
        audit_ref = AuditRef(audit_name, audit.version, audit.to_key_options())
        steps, cost = self._table.scenario.requests[request_index], self.costs.estimate_shadow_run(cell)
        stages = [
            ShadowRunStage(shadow.model_ref, shadow.excluded_request, steps, shadow.seed, setting, audit_ref)
            for shadow in self._table.shadows[audit_name]
        ]
        return [Job(stage, cost, partial(list_legacy_shadow_records, stage)) for stage in stages]

    def get_worker_count(self, cell: Cell) -> int:
        """Returns the data-parallel worker count of `cell`, which is equal in trials and final runs."""
        return self.costs.estimate_trial(cell).slot.workers or 1

    def _get_retention_policy(self, run: CellRun) -> RetentionPolicy:
        """Returns the policy for `run`. A cell's `keep_mb` is allocated to its attacked runs in order."""
        if not run.is_attacked:
            return RetentionPolicy()
        sweep = self._models.sweep
        attacked_request_count = min(MAX_ATTACKED_REQUESTS, len(self._table.scenario.requests))
        previous_run_count = sweep.seeds.index(run.seed) * attacked_request_count + run.request
        return RetentionPolicy(
            last_step=not previous_run_count, all_within_bytes=sweep.keep_mb * 1e6 / (previous_run_count + 1)
        )

    def _build_inspection_jobs(
        self, source: ModelSource, run: CellRun, test_key: RecordKey, cost: JobCost, with_views: bool
    ) -> RunJobs:
        audits = self._build_audit_stages(source, run) if run.is_attacked else []
        views = [ModelViewsStage(source)] if audits and with_views and run == self._table.runs[0] else []
        stage_class = FinalRunStage if isinstance(source, UnlearningModelSource) else BaselineStage
        measurement_stage = stage_class(
            source, EvaluationSpec.from_registered_metrics(test_key, run.is_attacked), (*audits, *views)
        )
        standalone_cost = replace(cost, phase="audits", timing_group=f"audit {cost.timing_group}")

        def build_job(stage: InspectionStage) -> Job:
            return Job(
                stage,
                cost if stage is measurement_stage else standalone_cost,
                partial(list_legacy_records, stage, measurement_stage),
            )

        return RunJobs(
            build_job(measurement_stage),
            {audit_stage.audit.name: build_job(audit_stage) for audit_stage in audits},
            build_job(views[0]) if views else None,
        )

    def _build_audit_stages(self, source: ModelSource, run: CellRun) -> list[AuditStage]:
        models = self._models
        return [
            AuditStage(
                source,
                AuditRef(name, audit.version, audit.to_key_options()),
                models.plan_original(run.seed, top_only=False)[0],
                models.learns_features,
                excludes_tuning_rows=self._table.tunes_for_removal,
                harm=self._table.scenario.harm,
            )
            for name, audit in models.sweep.audits.on_models.items()
        ]
