"""Scores a round of settings, and prunes those that cannot exceed the best trial.

Every decision is made between two batches of jobs, from their results alone. So a replay repeats it,
regardless of timing and the number of workers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol, cast

from orchestration.execution.scheduler import WorkflowStep
from orchestration.planning.search_spaces import FINALIST_FRACTION
from orchestration.search.selection import Objective, TrialSummary, get_point_score, summarize_trial
from orchestration.search.study import OptionValues
from orchestration.stages.jobs import Job
from unlearn_core.pipeline.trial import TrialResult

_NEAR_OPTIMAL_GAP = 0.05
"""The best trial is near-optimal if its score is within this distance of the upper bound."""
_PRUNING_MARGIN = 0.005
"""Subtracted from the pruning threshold, in case the upper bounds of the other runs increase."""


class TrialJobFactory(Protocol):
    def __call__(
        self, values: OptionValues, run_index: int, pruning_threshold: float | None, last_epoch: int | None
    ) -> Job:
        """Returns the job that scores `values` on the tuning run at `run_index`."""


@dataclass
class TrialPruner:
    """Scores one cell's settings, and prunes the trials that cannot exceed `best_trial`."""

    budget: str | None
    run_count: int
    """The number of tuning runs."""
    objective: Objective
    build_job: TrialJobFactory
    best_trial: TrialSummary | None = None
    """The best trial so far, which may be a smaller budget's."""
    trial_count: int = 0

    def __post_init__(self) -> None:
        self._upper_bounds = [-math.inf] * self.run_count

    def record_trial(self, trial: TrialSummary) -> None:
        """Updates the per-run upper bounds and `best_trial` from `trial`."""
        for run_index, score in enumerate(trial.score_upper_bounds):
            self._upper_bounds[run_index] = max(self._upper_bounds[run_index], score)
        if trial.best and (
            self.best_trial is None or trial.best.score > self.best_trial.get_objective_value()
        ):
            self.best_trial = trial

    def score_without_pruning(self, settings: Sequence[OptionValues]) -> WorkflowStep[list[TrialSummary]]:
        """Scores each of `settings` with all its epochs on every run."""
        jobs = [
            self.build_job(values, run_index, None, None)
            for values in settings
            for run_index in range(self.run_count)
        ]
        results = iter(cast(list[TrialResult], (yield jobs)))
        first_number, self.trial_count = self.trial_count, self.trial_count + len(settings)
        return [
            self._summarize_trial(
                first_number + index, values, [next(results) for _ in range(self.run_count)]
            )
            for index, values in enumerate(settings)
        ]

    def score_with_pruning(self, settings: Sequence[OptionValues]) -> WorkflowStep[list[TrialSummary]]:
        """Scores `settings` on the first run, and the best unpruned ones on the remaining runs."""
        first_number, self.trial_count = self.trial_count, self.trial_count + len(settings)
        pruning_threshold = self._compute_pruning_threshold()
        first_run_results = cast(
            list[TrialResult],
            (yield [self.build_job(values, 0, pruning_threshold, None) for values in settings]),
        )
        trials = [
            self._summarize_trial(first_number + index, values, [first_run_result])
            for index, (values, first_run_result) in enumerate(zip(settings, first_run_results, strict=True))
        ]
        for trial in trials:
            self.record_trial(trial if self.run_count == 1 else replace(trial, best=None))
        if self.run_count == 1:
            return trials
        ranked_indices = sorted(range(len(trials)), key=lambda index: -trials[index].get_objective_value())
        completed: dict[int, TrialSummary] = {}
        while not (completed and self.is_near_optimal):
            pruning_threshold = self._compute_pruning_threshold()
            candidates = [
                index
                for index in ranked_indices
                if index not in completed and _meets_threshold(trials[index], pruning_threshold)
            ]
            if not (promoted_indices := candidates[: math.ceil(len(settings) * FINALIST_FRACTION)]):
                break
            jobs = [
                self.build_job(
                    settings[index],
                    run_index,
                    None,
                    self._find_last_unpruned_epoch(first_run_results[index], pruning_threshold),
                )
                for index in promoted_indices
                for run_index in range(1, self.run_count)
            ]
            results = iter(cast(list[TrialResult], (yield jobs)))
            for index in promoted_indices:
                trial_results = [first_run_results[index], *(next(results) for _ in range(1, self.run_count))]
                completed[index] = self._summarize_trial(first_number + index, settings[index], trial_results)
                self.record_trial(completed[index])
        return [
            completed.get(index)
            or self._summarize_pruned_trial(trial, settings[index], list(completed.values()))
            for index, trial in enumerate(trials)
        ]

    @property
    def is_near_optimal(self) -> bool:
        """Whether `best_trial` is near the upper bound: no miss, and the best accuracy seen so far.

        Until then, scores vary too much between runs for the first run to rank the settings.
        """
        upper_bound = fmean(self._upper_bounds) if self.objective is get_point_score else 0.0
        return (
            self.best_trial is not None
            and upper_bound - self.best_trial.get_objective_value() <= _NEAR_OPTIMAL_GAP
        )

    def _compute_pruning_threshold(self) -> float | None:
        """Returns the first-run score below which a setting cannot exceed `best_trial`, or None.

        It assumes that the other runs reach their upper bounds. A job computes only the default score, so
        there is no threshold under another objective.
        """
        if self.best_trial is None or self.objective is not get_point_score:
            return None
        return round(
            self.run_count * self.best_trial.get_objective_value()
            - sum(self._upper_bounds[1:])
            - _PRUNING_MARGIN,
            4,
        )

    def _find_last_unpruned_epoch(
        self, first_run_result: TrialResult, pruning_threshold: float | None
    ) -> int | None:
        unpruned_epochs = [
            point["options"].get("epochs")
            for point in first_run_result["points"]
            if not point["collapsed"] and (pruning_threshold is None or point["score"] >= pruning_threshold)
        ]
        return cast(int | None, unpruned_epochs[-1])

    def _summarize_trial(self, number: int, values: OptionValues, results: list[TrialResult]) -> TrialSummary:
        return summarize_trial(self.budget, number, values, results, self.objective)

    def _summarize_pruned_trial(
        self, first_run_summary: TrialSummary, values: OptionValues, completed_trials: list[TrialSummary]
    ) -> TrialSummary:
        """Estimates a pruned trial's score from its difference to `best_trial` on the first run."""
        if first_run_summary.status in ("collapsed", "diverged") or self.best_trial is None:
            return first_run_summary
        score_difference = first_run_summary.get_objective_value() - self.best_trial.first_run_score
        estimate = self.best_trial.get_objective_value() + min(score_difference, 0.0)
        estimate = min([estimate, *(trial.best.score for trial in completed_trials if trial.best)])
        return replace(
            first_run_summary, status="dropped", values=values, best=None, epoch_curve=[], estimate=estimate
        )


def _meets_threshold(trial: TrialSummary, pruning_threshold: float | None) -> bool:
    return trial.best is not None and (pruning_threshold is None or trial.best.score >= pruning_threshold)
