"""One cell's Optuna study, asked and told in rounds.

Round sizes and seeds do not depend on the number of workers, so the same scores always give the same
settings. From ten trials up, a longer search begins with the shorter one.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from orchestration.config.schema import SearchConfig
from orchestration.planning.search_spaces import GRID_POINTS
from unlearn_core import seeds
from unlearn_core.space import Choice, Domain, Range

if TYPE_CHECKING:
    import optuna

FIRST_ROUND_SIZE, ROUND_SIZE = 8, 4
# TPE's time for one setting grows with its history, so a long study keeps only its best and latest trials.
_MAX_HISTORY_LENGTH, _BEST_TRIAL_COUNT, _LATEST_TRIAL_COUNT = 128, 24, 72
OptionValues = dict[str, Any]


class ScoredSetting(NamedTuple):
    values: OptionValues
    score: float


def build_grid(sampled: Mapping[str, Domain]) -> list[OptionValues]:
    """Returns every setting of an exhaustive search over the domains in `sampled`."""
    points = itertools.product(*(domain.build_grid(GRID_POINTS) for domain in sampled.values()))
    return [dict(zip(sampled, point, strict=True)) for point in points]


class Study:
    """Samples settings, and updates the sampler with their scores.

    Args:
        sampled: The domain of each sampled option.
        search: The sweep file's `search` section.
        seed: The seed of all sampling.
    """

    def __init__(self, sampled: Mapping[str, Domain], search: SearchConfig, seed: int) -> None:
        self.sampled, self._search, self._seed = dict(sampled), search, seed
        self.history: list[ScoredSetting] = []
        self._initial_settings = (
            _sample_latin_hypercube(sampled, seed)[: search.trials] if search.sampler == "tpe" else []
        )
        self._pending_trials: dict[int, optuna.Trial] = {}
        self._sampler_history: list[ScoredSetting] = []
        self._optuna_study: optuna.Study | None = None

    def defer_central_settings(self, count: int) -> None:
        """Moves the `count` most central initial settings to the end, where others can replace them."""

        def compute_center_distance(values: OptionValues) -> float:
            ranges = {name: domain for name, domain in self.sampled.items() if isinstance(domain, Range)}
            return max(
                (abs(domain.to_fraction(values[name]) - 0.5) for name, domain in ranges.items()), default=0
            )

        central_settings = sorted(self._initial_settings, key=compute_center_distance)[:count]
        self._initial_settings.sort(key=lambda values: any(values is setting for setting in central_settings))

    def expand_range(self, name: str, domain: Range) -> None:
        """Replaces the range of the option `name` with the wider `domain`."""
        self.sampled[name], self._optuna_study = domain, None

    def ask(self, count: int, enqueued_settings: Sequence[OptionValues] = ()) -> list[OptionValues]:
        """Returns `count` settings, starting with `enqueued_settings`."""
        settings = list(enqueued_settings[:count])
        while self._initial_settings and len(settings) < count:
            settings.append(self._initial_settings.pop(0))
        while len(settings) < count:
            trial = self._pending_trials[len(settings)] = self._get_optuna_study().ask(
                self._build_distributions()
            )
            settings.append(
                {name: _to_option_value(domain, trial.params[name]) for name, domain in self.sampled.items()}
            )
        return settings

    def tell(self, scored_settings: Sequence[ScoredSetting]) -> None:
        """Records `scored_settings`, which must be in the order that the last `ask` returned."""
        self.history += scored_settings
        self._sampler_history += scored_settings
        if len(self._sampler_history) > _MAX_HISTORY_LENGTH:
            earlier = self._sampler_history[:-_LATEST_TRIAL_COUNT]
            latest = self._sampler_history[-_LATEST_TRIAL_COUNT:]
            self._sampler_history = (
                sorted(earlier, key=lambda scored_setting: -scored_setting.score)[:_BEST_TRIAL_COUNT] + latest
            )
            self._optuna_study = None
        for index, scored_setting in enumerate(scored_settings if self._optuna_study else ()):
            if trial := self._pending_trials.get(index):
                self._get_optuna_study().tell(trial, scored_setting.score)
            else:
                self._add_trial(scored_setting)
        self._pending_trials.clear()

    def _get_optuna_study(self) -> "optuna.Study":
        """Returns the Optuna study, created lazily from the history. One round never imports Optuna."""
        if self._optuna_study is None:
            import optuna

            optuna.logging.set_verbosity(optuna.logging.ERROR)
            seed = seeds.derive_seed(self._seed, len(self.history)) if self.history else self._seed
            sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(seed)
            if self._search.sampler == "tpe":
                sampler = optuna.samplers.TPESampler(
                    seed=seed, n_startup_trials=1, n_ei_candidates=24, multivariate=True, constant_liar=True
                )
            self._optuna_study = optuna.create_study(direction="maximize", sampler=sampler)
            for scored_setting in self._sampler_history:
                self._add_trial(scored_setting)
        return self._optuna_study

    def _add_trial(self, scored_setting: ScoredSetting) -> None:
        from optuna.trial import create_trial

        params = {
            name: domain.values.index(scored_setting.values[name])
            if isinstance(domain, Choice)
            else scored_setting.values[name]
            for name, domain in self.sampled.items()
        }
        self._get_optuna_study().add_trial(
            create_trial(params=params, distributions=self._build_distributions(), value=scored_setting.score)
        )

    def _build_distributions(self) -> dict[str, Any]:
        return {name: _to_distribution(domain) for name, domain in self.sampled.items()}


def _to_distribution(domain: Domain) -> Any:
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    if isinstance(domain, Choice):
        return CategoricalDistribution(range(len(domain.values)))
    if domain.is_integer:
        return IntDistribution(int(domain.min), int(domain.max), log=domain.log)
    return FloatDistribution(domain.min, domain.max, log=domain.log)


def _sample_latin_hypercube(sampled: Mapping[str, Domain], seed: int) -> list[OptionValues]:
    """Returns settings with one in each eighth of every range. Random draws would leave wide gaps."""
    generator, columns = np.random.default_rng(seed), {}
    for name, domain in sampled.items():
        quantiles = (
            (generator.permutation(FIRST_ROUND_SIZE) + generator.random(FIRST_ROUND_SIZE)) / FIRST_ROUND_SIZE
        ).tolist()
        columns[name] = [
            _to_option_value(
                domain,
                domain.interpolate_value(quantile)
                if isinstance(domain, Range)
                else int(quantile * len(domain.values)),
            )
            for quantile in quantiles
        ]
    return [{name: column[row] for name, column in columns.items()} for row in range(FIRST_ROUND_SIZE)]


def _to_option_value(domain: Domain, raw_value: Any) -> Any:
    """Converts `raw_value`, rounding to four digits of `domain` so that a reported value can be retyped."""
    if isinstance(domain, Choice):
        return domain.values[raw_value]
    if domain.is_integer or domain.min == domain.max:
        return raw_value
    scale = min(raw_value, domain.max - domain.min) if domain.log else domain.max - domain.min
    return float(min(max(round(raw_value, 3 - math.floor(math.log10(scale))), domain.min), domain.max))
