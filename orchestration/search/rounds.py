"""Runs one cell's search: which settings each round tries, and when the search ends."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from orchestration.config.schema import SearchConfig
from orchestration.execution.scheduler import WorkflowStep
from orchestration.planning.search_spaces import SearchSpace, count_max_trials, is_exhaustive
from orchestration.search.bounds import expand_search_bounds
from orchestration.search.pruner import TrialPruner
from orchestration.search.selection import TrialSummary
from orchestration.search.study import (
    FIRST_ROUND_SIZE,
    ROUND_SIZE,
    OptionValues,
    ScoredSetting,
    Study,
    build_grid,
)
from unlearn_core.space import Choice, Range

_RESERVED_TRIAL_COUNT = 2
"""The trials that a search of about one round reserves, so that it too can expand a range."""
_MIN_SCORE_IMPROVEMENT = 0.001
_MIN_STALLED_TRIALS, _STALLED_TRIAL_FRACTION = 8, 1 / 4
"""A search stops after this many trials without improvement, or this fraction of its trials if larger."""


class StudyResult(NamedTuple):
    space: SearchSpace
    """The cell's space, with any ranges that the search has widened."""
    trials: list[TrialSummary]


def run_study(
    space: SearchSpace, search: SearchConfig, pruner: TrialPruner, seed: int, on_round: Callable[[int], None]
) -> WorkflowStep[StudyResult]:
    """Runs rounds of trials until the trial limit is reached or the score stops improving.

    Args:
        space: The search space.
        search: The sweep file's `search` section.
        pruner: Scores the settings. Its `best_trial`, if set, comes from a smaller budget.
        seed: The sampler's seed.
        on_round: Called at the start of each round with the number of trials left for later rounds.
    """
    max_trials = count_max_trials(space.sampled, search)
    if is_exhaustive(space.sampled, search):
        on_round(0)
        return StudyResult(space, (yield from pruner.score_without_pruning(build_grid(space.sampled))))
    study, trials = Study(space.sampled, search, seed), list[TrialSummary]()
    round_size = FIRST_ROUND_SIZE if search.race or search.sampler == "tpe" else max_trials
    if (
        space.open_ended
        and FIRST_ROUND_SIZE - _RESERVED_TRIAL_COUNT <= max_trials < FIRST_ROUND_SIZE + _RESERVED_TRIAL_COUNT
    ):
        round_size = max_trials - _RESERVED_TRIAL_COUNT
        study.defer_central_settings(min(max_trials, FIRST_ROUND_SIZE) - round_size)
    max_stalled_trials = max(_MIN_STALLED_TRIALS, _STALLED_TRIAL_FRACTION * max_trials)
    improvement_threshold = -float("inf")
    last_improvement = 0
    inherited_settings = _get_inherited_settings(pruner.best_trial, space)
    enqueued_settings = list[OptionValues]()
    while len(trials) < max_trials:
        settings = study.ask(min(round_size, max_trials - len(trials)), enqueued_settings)
        on_round(max_trials - len(trials) - len(settings))
        round_trials = yield from (
            pruner.score_with_pruning if search.race else pruner.score_without_pruning
        )(settings)
        study.tell(
            [
                ScoredSetting(values, trial.get_objective_value())
                for values, trial in zip(settings, round_trials, strict=True)
            ]
        )
        trials += round_trials
        if len(trials) == max_trials:
            break
        enqueued_settings, inherited_settings, round_size = (
            expand_search_bounds(study, space) + inherited_settings,
            [],
            ROUND_SIZE,
        )
        if pruner.best_trial is None or pruner.best_trial.get_objective_value() >= improvement_threshold:
            last_improvement = len(trials)
            improvement_threshold = (
                pruner.best_trial.get_objective_value() + _MIN_SCORE_IMPROVEMENT
                if pruner.best_trial
                else improvement_threshold
            )
        elif (
            search.race
            and not enqueued_settings
            and len(trials) - last_improvement >= max_stalled_trials
            and pruner.is_near_optimal
        ):
            break
    expanded_ranges = {name: domain for name, domain in study.sampled.items() if isinstance(domain, Range)}
    return StudyResult(replace(space, ranges={**space.ranges, **expanded_ranges}), trials)


def _get_inherited_settings(best_trial: TrialSummary | None, space: SearchSpace) -> list[OptionValues]:
    """Returns a smaller budget's `best_trial` setting, to try with more epochs, if it is in `space`."""
    if (
        best_trial is None
        or "epochs" not in space.read_off
        or not space.sampled.keys() <= best_trial.values.keys()
    ):
        return []
    values = {name: best_trial.values[name] for name in space.sampled}
    in_domain = (
        values[name] in domain.values
        if isinstance(domain, Choice)
        else domain.min <= values[name] <= domain.max
        for name, domain in space.sampled.items()
    )
    return [values] if all(in_domain) else []
