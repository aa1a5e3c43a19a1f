"""Runs, scores and prunes a search's trials for one original model and one request."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NotRequired, TypedDict

from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.splits import ForgetRetainSplit, Request, Split
from unlearn_core.methods.base import Method
from unlearn_core.methods.context import ModelCandidates, SingleCandidate, TensorCache, compute_uncached
from unlearn_core.metrics.base import LatestRequestMasks, Measurement
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.apply import MethodRun, RequestedValues, UnlearningResult, apply_sequence
from unlearn_core.pipeline.construction import starts_clean
from unlearn_core.pipeline.evaluation import evaluate_model
from unlearn_core.pipeline.removal_objective import (
    RemovalObjective,
    compute_residual_penalty,
    select_tuning_split,
)
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.pipeline.scoring import MISS_WEIGHT, Scorer, TrialScore
from unlearn_core.space import OptionValue
from unlearn_core.training import distributed
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.initialization import UntrainedModel

_SUBSAMPLE_ROW_COUNT = 256
"""The rows of each kind on which an epoch is scored first, where there are several times as many."""
_SUBSAMPLE_MARGIN = 3 * math.hypot(1, MISS_WEIGHT) * math.sqrt(0.25 / _SUBSAMPLE_ROW_COUNT)
"""Three standard errors of a score on such a sample, at the accuracies where they are largest."""

_MIN_EPOCHS_BEFORE_PRUNING = 5
"""Forgetting often begins only after a plateau of a few epochs."""


def subsample_scorer(scorer: Scorer) -> Scorer | None:
    """Returns `scorer` on a fixed sample of its rows, or None if they are too few for that to save time."""
    sample = {
        name: rows.sample(_SUBSAMPLE_ROW_COUNT, seeds.generator("race", name))
        for name, rows in scorer.rows.items()
    }
    saves_time = 4 * sum(map(len, sample.values())) <= sum(map(len, scorer.rows.values()))
    return replace(scorer, rows=sample) if saves_time else None


def should_prune(pruning_threshold: float, scores: Mapping[int, float], last_epoch: int) -> bool:
    """Whether a run stays below `pruning_threshold` when the slope of its later half is extrapolated.

    Gains from training diminish, so that extrapolation is optimistic.

    Args:
        pruning_threshold: The score to reach.
        scores: The best score at each epoch that has been scored, in order.
        last_epoch: The epoch at which the run would end.
    """
    if len(scores) < _MIN_EPOCHS_BEFORE_PRUNING:
        return False
    recent_epochs = list(scores)[(len(scores) - 2) // 2 :]
    first_epoch, current_epoch = recent_epochs[0], recent_epochs[-1]
    best_score = max(scores[epoch] for epoch in recent_epochs[1:])
    slope = max(0.0, best_score - scores[first_epoch]) / (current_epoch - first_epoch)
    return best_score + slope * (last_epoch - current_epoch) < pruning_threshold


_VERDICT_RETAIN_ROWS = 256


class TrialPoint(TypedDict):
    """The score of one combination of the options that are read off a run, such as an epoch and an α."""

    options: dict[str, OptionValue]
    score: float
    forget_acc: float
    val_retain_acc: float
    collapsed: bool
    residual: NotRequired[float]
    """The quick attacks' residual, in a search for removal. `score` includes its penalty."""
    sampled: NotRequired[bool]
    """Whether the values are from a subsample, on which the point was far below the pruning threshold."""


class TrialResult(TypedDict):
    points: list[TrialPoint]
    """One for each combination that the run reached."""
    diverged: bool


@dataclass(frozen=True)
class TrialContext:
    """An original model, its data, and what it is to forget."""

    original: Classifier
    train: Split
    validation: Split
    original_hits: Tensor
    """[len(validation)] marks the rows that the original classifies correctly."""
    steps: Sequence[Request]
    """One request, or a sequence of them."""
    seed: int
    tensor_cache: TensorCache = compute_uncached
    checkpointer: TrainingCheckpointer | None = None
    """Makes one call of `run_trial` or `apply_steps` resumable."""
    new_model: Callable[[int], UntrainedModel] | None = None
    """Builds the network for a seed, with weights that never saw the data."""
    removal: RemovalObjective | None = None
    """Makes `run_trial` tune for removal from the features."""
    on_best: Callable[[dict[str, OptionValue], UnlearningResult], None] | None = None
    """Is called with a copy of each model that is the best of its trial so far, with its read-off options."""

    def build_scorer(self, step: int) -> Scorer:
        """Returns the scorer for the union of the requests up to and including `step`."""
        cumulative_request = Request.union(self.steps[: step + 1])
        train = select_tuning_split(self.train, cumulative_request) if self.removal else self.train
        scorer = Scorer.from_request(
            cumulative_request, train, self.validation, self.original_hits, self.original.classes
        )
        return self.removal.calibrate_scorer(scorer) if self.removal else scorer

    def apply_steps(self, method: Method) -> Iterator[UnlearningResult]:
        """Applies `method`, and yields the model after each step."""
        return apply_sequence(
            method,
            self.original,
            self.train,
            self.steps,
            self.seed,
            self.tensor_cache,
            self.checkpointer,
            self.new_model,
            self.validation,
        )

    def run_trial(
        self, method: Method, requested_values: RequestedValues, pruning_threshold: float | None = None
    ) -> TrialResult:
        """Runs a trial, and scores each requested combination of read-off options.

        Args:
            method: The setting to try.
            requested_values: The values to read off the run.
            pruning_threshold: The minimum useful score. The run is pruned once it cannot reach that.
        """
        if len(self.steps) > 1:
            return self._score_sequence(method)
        request = replace(
            UnlearningRequest.from_split(self.train, self.steps[0], validation=self.validation),
            new_model=self.new_model,
        )
        scorer, checkpointer = (
            self._build_trial_scorer(method, 0),
            self.checkpointer or TrainingCheckpointer(),
        )
        sample_scorer = None if pruning_threshold is None else subsample_scorer(scorer)
        points: list[TrialPoint] = checkpointer.notes.setdefault("points", [])
        diverged = False
        run = MethodRun(
            method, self.original, request, self.seed, requested_values, self.tensor_cache, checkpointer
        )
        for epoch, candidates in run:
            epoch_points = (
                _screen_on_subsample(pruning_threshold, sample_scorer, candidates, epoch)
                if pruning_threshold is not None and sample_scorer
                else []
            )
            epoch_points = epoch_points or self._apply_residual_penalty(
                method, candidates, _compute_points(scorer, candidates, epoch)
            )
            if (
                self.on_best
                and isinstance(candidates, SingleCandidate)
                and _is_best(epoch_points[0], points, pruning_threshold)
            ):
                self.on_best(
                    epoch_points[0]["options"],
                    run.build_result(SingleCandidate(candidates.get_model(0).clone())),
                )
            points += epoch_points
            if distributed.broadcast_from_rank_zero(all(point["collapsed"] for point in epoch_points)):
                diverged = distributed.broadcast_from_rank_zero(candidates.has_diverged())
                if diverged or method.should_stop_on_collapse():
                    break
            if (
                pruning_threshold is not None
                and epoch
                and distributed.broadcast_from_rank_zero(
                    _should_prune_trial(method, points, requested_values, pruning_threshold)
                )
            ):
                break
        return TrialResult(points=points, diverged=diverged)

    def _score_sequence(self, method: Method) -> TrialResult:
        scores, diverged = [], False
        for step, result in enumerate(self.apply_steps(method)):
            candidates = SingleCandidate(result.model)
            scores += _score_candidates(self._build_trial_scorer(method, step), candidates)
            if distributed.broadcast_from_rank_zero(scores[-1].collapsed):
                diverged = not result.model.is_finite()
                break
        overall = scores[-1]._replace(score=fmean(score.score for score in scores))
        return TrialResult(
            points=self._apply_residual_penalty(method, candidates, [_build_point({}, overall)]),
            diverged=diverged,
        )

    def _build_trial_scorer(self, method: Method, step: int) -> Scorer:
        """Tunes a `method` that starts clean on retained data alone, so the forget set cannot affect it."""
        scorer = self.build_scorer(step)
        return replace(scorer, miss_weight=0) if starts_clean(type(method)) else scorer

    def _apply_residual_penalty(
        self, method: Method, candidates: ModelCandidates, points: list[TrialPoint]
    ) -> list[TrialPoint]:
        """Penalises all `points` by the residual of the best of `candidates`, which alone is attacked."""
        best_index = max(range(len(points)), key=lambda index: points[index]["score"])
        if self.removal is None or starts_clean(type(method)) or points[best_index]["collapsed"]:
            return points
        if (residual := self.removal.measure_residual(candidates.get_model(best_index))) is None:
            return points
        return [
            {**point, "score": point["score"] - compute_residual_penalty(residual), "residual": residual}
            for point in points
        ]

    def measure_all_metrics(self, model: Classifier, step: int, test: Split, attacks: bool) -> Measurement:
        """Computes every metric of `model`, which is the result of the steps up to and including `step`."""
        scorer = self.build_scorer(step)
        train, validation, test_parts = (
            split.divide(scorer.request) for split in (self.train, self.validation, test)
        )
        latest = None
        if len(self.steps) > 1:
            masks = (
                split.get_forget_mask(self.steps[step])[split.get_forget_mask(scorer.request)]
                for split in (self.train, test)
            )
            latest = LatestRequestMasks(*masks)
        return evaluate_model(
            model, scorer.request.kind, train, test_parts, validation, attacks, scorer, latest
        )

    def measure_accuracies(self, model: Classifier, step: int) -> Measurement:
        """Measures only what a verdict needs, which takes no test data and few retained training rows."""
        scorer = self.build_scorer(step)
        train, validation = self.train.divide(scorer.request), self.validation.divide(scorer.request)
        empty_test = ForgetRetainSplit(train.forget.select(slice(0)), train.retain.select(slice(0)))
        train_sample = ForgetRetainSplit(
            train.forget, train.retain.sample(_VERDICT_RETAIN_ROWS, seeds.generator("retain metrics"))
        )
        return evaluate_model(
            model, scorer.request.kind, train_sample, empty_test, validation, attacks=False, scorer=scorer
        )


def _score_candidates(scorer: Scorer, candidates: ModelCandidates) -> list[TrialScore]:
    accuracies = {name: candidates.compute_accuracies(rows) for name, rows in scorer.rows.items()}
    return [
        scorer.compute_score(**{name: values[index] for name, values in accuracies.items()})
        for index in range(len(candidates.options))
    ]


def _compute_points(
    scorer: Scorer, candidates: ModelCandidates, epoch: dict[str, OptionValue]
) -> list[TrialPoint]:
    scores = _score_candidates(scorer, candidates)
    return [
        _build_point({**epoch, **options}, score)
        for options, score in zip(candidates.options, scores, strict=True)
    ]


def _screen_on_subsample(
    pruning_threshold: float,
    sample_scorer: Scorer,
    candidates: ModelCandidates,
    epoch: dict[str, OptionValue],
) -> list[TrialPoint]:
    """Returns the points of `candidates` on a subsample if all are far below the threshold, else none."""
    points = _compute_points(sample_scorer, candidates, epoch)
    if distributed.broadcast_from_rank_zero(
        max(point["score"] for point in points) + _SUBSAMPLE_MARGIN < pruning_threshold
    ):
        return [{**point, "sampled": True} for point in points]
    return []


def _is_best(point: TrialPoint, earlier_points: list[TrialPoint], pruning_threshold: float | None) -> bool:
    is_eligible = not point["collapsed"] and (
        pruning_threshold is None or point["score"] >= pruning_threshold
    )
    return is_eligible and all(point["score"] > earlier_point["score"] for earlier_point in earlier_points)


def _should_prune_trial(
    method: Method, points: list[TrialPoint], requested_values: RequestedValues, pruning_threshold: float
) -> bool:
    """Whether the remaining epochs cannot reach `pruning_threshold`, from the scores since repair began."""
    scores: dict[int, float] = {}
    for point in points:
        if (epoch := int(point["options"]["epochs"] or 0)) > method.damaging_epochs():
            scores[epoch] = max(point["score"], scores.get(epoch, point["score"]))
    return should_prune(
        pruning_threshold,
        scores,
        max((int(value or 0) for value in requested_values.get("epochs", ())), default=0),
    )


def _build_point(options: dict[str, OptionValue], score: TrialScore) -> TrialPoint:
    return TrialPoint(
        options=options,
        score=score.score,
        forget_acc=score.forget_acc,
        val_retain_acc=score.val_retain_acc,
        collapsed=score.collapsed,
    )
