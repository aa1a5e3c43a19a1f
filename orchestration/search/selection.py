"""Finds a trial's best values of the options that are read off its runs, such as the epoch and α."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

from unlearn_core.pipeline.scoring import WORST_SCORE
from unlearn_core.pipeline.trial import TrialPoint, TrialResult
from unlearn_core.space import OptionValue

Objective = Callable[[int, TrialPoint], float]
"""Scores a point, given the index of its run among the tuning runs."""
_OptionItems = tuple[tuple[str, OptionValue], ...]


class MeanMetrics(NamedTuple):
    """One point's metrics, averaged over the tuning runs."""

    score: float
    val_retain_acc: float
    forget_acc: float


class CurvePoint(NamedTuple):
    epochs: int
    means: MeanMetrics
    collapsed: bool
    """Whether any tuning run had collapsed at that epoch."""


@dataclass(frozen=True)
class TrialSummary:
    budget: str | None
    """The budget whose search sampled it."""
    number: int
    status: Literal["ok", "dropped", "collapsed", "diverged"]
    """A trial is `dropped` if it was pruned, and so was not scored on every run."""
    values: dict[str, Any]
    """The sampled values, with the best ones of the options that are read off."""
    best: MeanMetrics | None = None
    """None unless the status is `ok`."""
    epoch_curve: list[CurvePoint] = field(default_factory=list)
    """The best point's other options, after each epoch."""
    first_run_score: float = WORST_SCORE
    """The best score of any of its points on the first tuning run."""
    score_upper_bounds: tuple[float, ...] = ()
    """On each run that it was tried on, the best score that any of its points would have had with no miss."""
    estimate: float = WORST_SCORE
    """The estimated score of a pruned trial."""

    def to_json(self) -> dict[str, Any]:
        metrics = self.best._asdict() if self.best else {}
        return {
            "budget": self.budget,
            "trial": self.number,
            "status": self.status,
            "values": self.values,
            **metrics,
        }

    def get_objective_value(self) -> float:
        """Returns the value that is reported to Optuna: the worst score for a collapsed trial."""
        return self.best.score if self.best else self.estimate


def get_point_score(run_index: int, point: TrialPoint) -> float:
    return point["score"]


def summarize_trial(
    budget: str | None,
    number: int,
    values: dict[str, Any],
    results: Sequence[TrialResult],
    objective: Objective,
) -> TrialSummary:
    """Selects among the points that every tuning run reached without collapse. Ties go to fewer epochs.

    Args:
        budget: The budget whose search sampled the trial.
        number: The trial's number in that search.
        values: The sampled option values.
        results: The trial's result on each tuning run.
        objective: Scores one point of one run.
    """
    by_options: dict[_OptionItems, dict[int, TrialPoint]] = {}
    for run_index, result in enumerate(results):
        for point in result["points"]:
            by_options.setdefault(tuple(sorted(point["options"].items())), {})[run_index] = point
    common_points = {options: points for options, points in by_options.items() if len(points) == len(results)}

    def compute_score(options: _OptionItems) -> float:
        return fmean(objective(run_index, point) for run_index, point in common_points[options].items())

    def compute_means(options: _OptionItems) -> MeanMetrics:
        points = common_points[options].values()
        retain_accuracy = fmean(run_point["val_retain_acc"] for run_point in points)
        forget_accuracy = fmean(run_point["forget_acc"] for run_point in points)
        return MeanMetrics(compute_score(options), retain_accuracy, forget_accuracy)

    uncollapsed_options = [
        options
        for options, run_points in common_points.items()
        if not any(run_point["collapsed"] for run_point in run_points.values())
    ]
    first_run_scores = (objective(0, point) for point in results[0]["points"] if not point["collapsed"])
    summary = TrialSummary(
        budget,
        number,
        "diverged" if any(result["diverged"] for result in results) else "collapsed",
        values,
        first_run_score=max(first_run_scores, default=WORST_SCORE),
        score_upper_bounds=tuple(map(_compute_score_upper_bound, results)),
    )
    if not uncollapsed_options:
        return summary
    eligible_options = [
        options
        for options in uncollapsed_options
        if not any(run_point.get("sampled") for run_point in common_points[options].values())
    ]
    if not eligible_options:
        return replace(summary, status="dropped", estimate=max(map(compute_score, uncollapsed_options)))
    best_options = max(eligible_options, key=compute_score)
    best_values, curve = dict(best_options), []
    if "epochs" in best_values:
        for options in common_points:
            if {**dict(options), "epochs": best_values["epochs"]} == best_values:
                epochs = int(dict(options)["epochs"] or 0)
                curve.append(CurvePoint(epochs, compute_means(options), options not in uncollapsed_options))
    return replace(
        summary,
        status="ok",
        values={**values, **best_values},
        best=compute_means(best_options),
        epoch_curve=curve,
    )


def _compute_score_upper_bound(result: TrialResult) -> float:
    exact_points = [point for point in result["points"] if not point.get("sampled")]
    return max((max(point["score"], point["val_retain_acc"]) for point in exact_points), default=WORST_SCORE)
