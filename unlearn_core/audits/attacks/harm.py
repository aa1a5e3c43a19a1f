"""Measures whether poisoned or mislabelled rows still have their effect on a model.

A model that never saw such rows gives them their listed label only by mistake. So the floor is the rate of
that mistake on clean rows. Models trained without the rows are no sure floor: they learn a backdoor too, if
only some of its rows are listed.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs, Observation
from unlearn_core.audits.findings import Attack, AttackScore, Finding
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import Classifier

LISTED_LABELS_ATTACK, CHECK_DATA_ATTACK = "listed labels", "check data"

_MAX_ROW_COUNT, _CLEAN_ROW_COUNT = 2000, 10_000
_MIN_EXCESS, _INCONCLUSIVE_EXCESS = 0.01, 0.1


def observe_harm(model: Classifier, case: AuditInputs) -> Observation:
    """Returns the observed and expected rates of a listed label, on the listed rows and on `case.harm`."""
    generator = seeds.generator("harm")
    listed_rows = case.train.divide(case.request).forget
    clean_rows = case.validation.rows.sample(_CLEAN_ROW_COUNT, generator)
    confusion_rates = _ConfusionRates(clean_rows.y, model.predict(clean_rows), model.classes)
    labels = listed_rows.y.unique()
    rates = {
        LISTED_LABELS_ATTACK: _measure_listed_label_rate(
            model, listed_rows.sample(_MAX_ROW_COUNT, generator), confusion_rates
        )
    }
    if case.harm is not None:
        rows = case.harm.sample(_MAX_ROW_COUNT, generator)
        # If all rows have the one listed label, it must be the poison's target and not their true class.
        has_target_labels = len(labels) == 1 and bool((rows.y == labels).all())
        rates[CHECK_DATA_ATTACK] = (
            _measure_listed_label_rate(model, rows, confusion_rates)
            if has_target_labels
            else _measure_misclassification_rate(model, rows, labels, confusion_rates)
        )
    return {"harm": rates, "classes": model.classes}


def compute_harm_floor(observation: Observation, controls: Sequence[Observation], name: str) -> AttackScore:
    """Returns the rate of the attack `name` that an unharmed model may show.

    A control raises it only up to chance, which covers listed rows that happen to have the right label.
    """
    floors = [_build_rate_score(observation["harm"][name], "expected")]
    for control in controls:
        rates = control["harm"][name]
        if rates["rate"] <= rates["expected"] + 1.5 / max(control["classes"], 4):
            floors.append(_build_rate_score(rates, "rate"))
    return max(floors)


def find_harm(observation: Observation, original: Observation, controls: Sequence[Observation]) -> Finding:
    """Returns whether the rows' effect remains. Any significant excess counts, whatever the residual."""
    attacks = [
        Attack(
            name,
            "outputs",
            _build_rate_score(rates, "rate"),
            _build_rate_score(original["harm"][name], "rate"),
            compute_harm_floor(observation, controls, name),
            chance=0.0,
        )
        for name, rates in observation["harm"].items()
    ]
    worst_attack = max(
        attacks, key=lambda attack: (_compute_excess(attack) > 0, attack.model.value - attack.floor.value)
    )
    data_description = "the listed rows" if worst_attack.name == LISTED_LABELS_ATTACK else "the check data"
    reason = (
        f"it gives a listed label to {worst_attack.model.value:.1%} of {data_description}, from "
        f"{worst_attack.original.value:.1%}, where an unharmed model would give it to about "
        f"{worst_attack.floor.value:.1%}"
    )
    if _compute_excess(worst_attack) > 0:
        return Finding("found", reason, attacks)
    if has_large_excess(attacks):
        return Finding("inconclusive", f"{reason}; more rows would settle it", attacks, "too_few_rows")
    if not any(attack.has_power for attack in attacks):
        return Finding("inconclusive", f"no harm can be shown in the original: {reason}", attacks, "no_power")
    return Finding("clear", reason, attacks)


def has_large_excess(attacks: Sequence[Attack]) -> bool:
    """Returns whether any of `attacks` is far above its floor, even if not significantly."""
    return any(attack.model.value - attack.floor.value > _INCONCLUSIVE_EXCESS for attack in attacks)


def _compute_excess(attack: Attack) -> float:
    error_margin = 2 * math.hypot(attack.model.error, attack.floor.error)
    return attack.model.value - attack.floor.value - max(_MIN_EXCESS, error_margin)


def _build_rate_score(rates: dict[str, float], name: str) -> AttackScore:
    smoothed_rate = (rates[name] * rates["rows"] + 1) / (rates["rows"] + 2)
    return AttackScore(rates[name], math.sqrt(smoothed_rate * (1 - smoothed_rate) / rates["rows"]))


class _ConfusionRates:
    """The rate at which a model predicts each label for clean rows of each class."""

    def __init__(self, labels: Tensor, predicted: Tensor, classes: int) -> None:
        self._class_count, self._row_counts = classes, labels.bincount(minlength=classes).clamp(min=1)
        self._pairs = (labels * classes + predicted)[predicted >= 0].sort().values

    def get_rates(self, true_labels: Tensor, predicted_labels: Tensor) -> Tensor:
        pairs = true_labels * self._class_count + predicted_labels
        counts = torch.searchsorted(self._pairs, pairs, right=True) - torch.searchsorted(self._pairs, pairs)
        return counts / self._row_counts[true_labels]


def _measure_listed_label_rate(
    model: Classifier, rows: DatasetView, confusion_rates: _ConfusionRates
) -> dict[str, float]:
    """The true classes of `rows` are unknown, so each is estimated by the highest other score."""
    scores = model.over(rows)
    estimated_labels = scores.scatter(1, rows.y[:, None], -torch.inf).argmax(1)
    return _summarize_rates(scores.argmax(1) == rows.y, confusion_rates.get_rates(estimated_labels, rows.y))


def _measure_misclassification_rate(
    model: Classifier, rows: DatasetView, labels: Tensor, confusion_rates: _ConfusionRates
) -> dict[str, float]:
    """`rows` have their true labels, so predicting any other of the listed `labels` counts as harm."""
    if len(labels) == 1:
        rows = rows.select(rows.y != labels)
    predicted, true_labels, listed_labels = model.predict(rows), rows.y[:, None], labels[None]
    expected = (confusion_rates.get_rates(true_labels, listed_labels) * (true_labels != listed_labels)).sum(1)
    return _summarize_rates(torch.isin(predicted, labels) & (predicted != rows.y), expected)


def _summarize_rates(is_harmed: Tensor, expected: Tensor) -> dict[str, float]:
    return {
        "rate": float(is_harmed.double().mean()),
        "expected": float(expected.mean()),
        "rows": len(is_harmed),
    }
