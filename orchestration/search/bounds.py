"""Expands a default search range when the best setting lies at one of its bounds."""

from pydantic import ValidationError

from orchestration.planning.search_spaces import SearchSpace
from orchestration.search.study import FIRST_ROUND_SIZE, OptionValues, Study
from unlearn_core.pipeline.scoring import WORST_SCORE
from unlearn_core.space import Range

_EXPANSION_FACTOR, _PLATEAU_EXPANSION_FACTORS = 3.0, (10.0, 100.0)
_MAX_EXPANSION_FACTOR = 10_000
"""No value is tried that lies more than this factor beyond its default range."""


def expand_search_bounds(study: Study, space: SearchSpace) -> list[OptionValues]:
    """Expands each default range of `space` where the best setting of `study` is at a bound.

    Returns settings in the added intervals. A bound covers the outermost eighth of a range, where the first
    round has one setting, and everything beyond it. If most settings tie for the best score, they are assumed
    to be too small to have any effect, and the upper bound grows by `_PLATEAU_EXPANSION_FACTORS`.
    """
    best_trial = max(study.history, key=lambda trial: trial.score)
    tied_settings = [trial.values for trial in study.history if trial.score == best_trial.score]
    if best_trial.score <= WORST_SCORE:
        return []
    new_settings: list[OptionValues] = []
    for name in space.open_ended:
        default_range, current_range = space.sampled[name], study.sampled[name]
        assert isinstance(default_range, Range) and isinstance(current_range, Range)
        tried_values, base_setting = [trial.values[name] for trial in study.history], best_trial.values
        largest_tied_setting = max(tied_settings, key=lambda setting: setting[name])
        new_values = []
        if 2 * len(tied_settings) > len(tried_values) and largest_tied_setting[name] == max(tried_values):
            base_setting = largest_tied_setting
            new_values = [current_range.max * factor for factor in _PLATEAU_EXPANSION_FACTORS]
        elif (
            base_setting[name] == max(tried_values)
            and default_range.to_fraction(base_setting[name]) >= 1 - 1 / FIRST_ROUND_SIZE
        ):
            new_values = [current_range.max * _EXPANSION_FACTOR]
        elif (
            base_setting[name] == min(tried_values)
            and default_range.to_fraction(base_setting[name]) <= 1 / FIRST_ROUND_SIZE
        ):
            new_values = [current_range.min / _EXPANSION_FACTOR]
        for value in (float(f"{raw_value:.4g}") for raw_value in new_values):
            is_within_limit = (
                default_range.min / _MAX_EXPANSION_FACTOR
                <= value
                <= default_range.max * _MAX_EXPANSION_FACTOR
            )
            if is_within_limit and _is_valid_setting(space, {**base_setting, name: value}):
                current_range = Range(
                    min=min(current_range.min, value), max=max(current_range.max, value), log=True
                )
                study.expand_range(name, current_range)
                new_settings.append({**base_setting, name: value})
    return new_settings


def _is_valid_setting(space: SearchSpace, values: OptionValues) -> bool:
    try:
        space.build_method(values)
    except ValidationError:
        return False
    return True
