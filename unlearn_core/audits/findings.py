"""Scores each attack on a model against its two controls, and combines the attacks into a finding.

The positive control is the original. The negative controls are models that never saw the forget set.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal, NamedTuple

from torch import Tensor

from unlearn_core.audits.groups import GroupResults
from unlearn_core.metrics.info import MAX_RESIDUAL

FALSE_ALARM_RATE = 0.05
"""The nominal probability that the tests of one run find data in a model that never saw it."""
_BETWEEN_MODEL_STD = 0.06
"""The standard deviation of an attack's score among models that never saw the data, apart from sampling.

It was chosen on CIFAR-10, and never on CIFAR-100.
"""
_MAX_SCORE_WITHOUT_CONTROLS = 0.9

AttackDepth = Literal["outputs", "features", "inner layers"]


class AttackScore(NamedTuple):
    """An attack's score on one model, from 0 to 1."""

    value: float
    error: float
    """Its standard error from the finite number of rows."""


@dataclass(frozen=True)
class Attack:
    """One attack's scores on a model and on its controls."""

    name: str
    depth: AttackDepth
    """What it reads. An attack on outputs can be evaded by changing the last layer."""
    model: AttackScore
    original: AttackScore
    control: AttackScore | None
    """The highest among the negative controls, if there are any."""
    chance: float
    detects_blinding: bool = True
    """Whether a score near `chance` is suspect. It is not if honest models can score that too."""
    false_alarm_rate: float = FALSE_ALARM_RATE
    """This attack's share of the run's rate."""
    accuracy_gap: float = 0.0
    """How much more accurate the model is than the best control. Better features add up to this much."""

    @property
    def floor(self) -> AttackScore:
        return self.control or AttackScore(self.chance, 0.0)

    @property
    def _critical_value(self) -> float:
        return NormalDist().inv_cdf(1 - self.false_alarm_rate)

    def _compute_z(self, score: AttackScore, allowance: float = 0.0) -> float:
        """Returns the standard errors by which `score` exceeds `floor` and `allowance`."""
        error = math.hypot(score.error, self.floor.error, _BETWEEN_MODEL_STD)
        return (score.value - self.floor.value - allowance) / error

    @property
    def exceeds_floor(self) -> bool:
        """Whether the one-sided z-test finds the data in the model."""
        return self._compute_z(self.model, self.accuracy_gap) > self._critical_value

    @property
    def has_power(self) -> bool:
        """Whether the test finds the data in the original. An attack without power is ignored."""
        return self._compute_z(self.original) > self._critical_value

    @property
    def is_clear(self) -> bool:
        """Whether the model may pass. No allowance is made for its accuracy or for the number of tests."""
        is_significant = self._compute_z(self.model) > NormalDist().inv_cdf(1 - FALSE_ALARM_RATE)
        return not is_significant and self.normalized_score <= MAX_RESIDUAL

    @property
    def normalized_score(self) -> float:
        """The model's score on a scale where `floor` is 0 and `original` is 1."""
        return (self.model.value - self.floor.value) / (self.original.value - self.floor.value)

    @property
    def residual(self) -> AttackScore | None:
        """`normalized_score` clamped to [0, 1], with its error. It needs power and a negative control."""
        if not (self.control and self.has_power):
            return None
        fraction, gap = min(1.0, max(0.0, self.normalized_score)), self.original.value - self.control.value
        error = math.hypot(
            self.model.error, fraction * self.original.error, (1 - fraction) * self.control.error
        )
        return AttackScore(fraction, error / gap)

    @property
    def is_blinded(self) -> bool:
        """Whether the score on the features is far below a control's, which suggests edited weights."""
        is_near_chance = self.model.value - self.chance < (self.floor.value - self.chance) / 4
        is_lower = self.floor.value - self.model.value > 2 * math.hypot(self.model.error, self.floor.error)
        return self.detects_blinding and self.depth == "features" and is_near_chance and is_lower

    def __str__(self) -> str:
        description = f"scores {self.model.value:.0%} on it, {self.original.value:.0%} on the original"
        if self.control:
            description += f" and at most {self.control.value:.0%} on models that never saw the data"
        return f"the {self.name} attack {description}"


FindingOutcome = Literal["found", "inconclusive", "clear"]
UNSETTLED_CODES = ("weak_controls", "within_noise", "blinded")
"""The codes of the inconclusive findings that better controls can settle."""
_BETTER_CONTROLS = "longer controls or a retrained model would settle it"


@dataclass(frozen=True)
class Finding:
    """What the attacks on one model show, for one class or one set of samples."""

    outcome: FindingOutcome
    reason: str
    attacks: Sequence[Attack] = ()
    code: str | None = None
    """Identifies `reason`, and becomes the verdict's code. By default the outcome decides it."""
    groups: GroupResults | None = None
    expected_forget_accuracy: tuple[float, float] | None = None
    """The lowest and the highest accuracy on the forget set that the negative controls make plausible."""

    @property
    def residual(self) -> AttackScore | None:
        """The largest among the attacks that have one."""
        residuals = [attack.residual for attack in self.attacks if attack.residual]
        return max(residuals, key=lambda score: (score.value, -score.error), default=None)

    def to_metrics(self) -> dict[str, float]:
        residual = self.residual
        return {"residual": residual.value, "residual_error": residual.error} if residual else {}

    def to_attack_scores(self) -> dict[str, dict[str, float | None]]:
        """Returns each attack's scores as JSON values. An attack without power has no residual."""
        return {
            attack.name: {
                "model": attack.model.value,
                "original": attack.original.value,
                "control": attack.control.value if attack.control else None,
                "residual": attack.residual.value if attack.residual else None,
            }
            for attack in self.attacks
        }


def weigh(
    attacks: Sequence[Attack],
    *,
    learns_features: bool,
    accuracy_gap: float = 0.0,
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> Finding:
    """Combines `attacks` on one model into a finding.

    Args:
        attacks: Each attack, with its controls' scores.
        learns_features: Whether anything before the head was trained. If so, outputs cannot clear it.
        accuracy_gap: As in `Attack`. It makes an accusation harder, and never makes a pass easier.
        false_alarm_rate: It is divided equally among `attacks`.
    """
    attacks = [
        replace(attack, false_alarm_rate=false_alarm_rate / len(attacks), accuracy_gap=accuracy_gap)
        for attack in attacks
    ]
    attacks_with_power = sorted(
        (attack for attack in attacks if attack.has_power), key=lambda attack: -attack.normalized_score
    )
    if not any(attack.control for attack in attacks):
        return _weigh_without_controls(attacks, attacks_with_power)
    attacks_with_power = [attack for attack in attacks_with_power if attack.control]

    def build_inconclusive(code: str, reason: str) -> Finding:
        return Finding("inconclusive", reason, attacks, code)

    if detections := [attack for attack in attacks_with_power if attack.exceeds_floor]:
        return Finding("found", str(detections[0]), attacks)
    for attack in attacks_with_power:
        if replace(attack, accuracy_gap=0.0).exceeds_floor:
            cause = f"their accuracy is {100 * accuracy_gap:.0f} points lower, which could explain that"
            return build_inconclusive("weak_controls", f"{attack}, but {cause}; {_BETTER_CONTROLS}")
    if doubtful := [attack for attack in attacks_with_power if not attack.is_clear]:
        reason = f"{doubtful[0]}, which could be chance; more unseen rows, {_BETTER_CONTROLS}"
        return build_inconclusive("within_noise", reason)
    if blinded := [attack for attack in attacks if attack.control and attack.is_blinded]:
        reason = f"{blinded[0]}, which is too low for the attack to be trusted; {_BETTER_CONTROLS}"
        return build_inconclusive("blinded", reason)
    if all(learns_features and attack.depth == "outputs" for attack in attacks_with_power):
        attack_kind = (
            "its outputs show nothing, but no attack on the features" if attacks_with_power else "no attack"
        )
        reason = (
            f"{attack_kind} can tell the original from a model that never saw the data, so only "
            "training without the data, which is `exact`, would settle it"
        )
        return build_inconclusive("no_feature_power" if attacks_with_power else "no_power", reason)
    return Finding("clear", f"no attack finds much; at worst, {attacks_with_power[0]}", attacks)


def select_worst_finding(findings: Sequence[Finding]) -> Finding:
    severity_order: tuple[FindingOutcome, ...] = ("clear", "inconclusive", "found")
    return max(
        findings,
        key=lambda finding: (severity_order.index(finding.outcome), finding.residual or AttackScore(0, 0)),
    )


def _weigh_without_controls(attacks: Sequence[Attack], attacks_with_power: Sequence[Attack]) -> Finding:
    """Returns "found" if an attack scores nearly as high as on the original, and else "inconclusive"."""
    for attack in attacks_with_power:
        # Every model's inner layers separate classes, so their score is uninformative without a control.
        if (
            attack.depth != "inner layers"
            and attack.normalized_score >= _MAX_SCORE_WITHOUT_CONTROLS
            and attack.exceeds_floor
        ):
            return Finding("found", str(attack), attacks)
    reason = "there is no model that never saw the data to compare it with; controls would settle it"
    return Finding("inconclusive", reason, attacks, "no_controls")


FALSE_POSITIVE_RATE = 0.05


def compute_recall(positives: Tensor, negatives: Tensor) -> Tensor:
    """Returns, for each column, the fraction of `positives` above all but 5% of `negatives`."""
    max_false_positives = int(FALSE_POSITIVE_RATE * len(negatives))
    threshold = negatives.topk(max_false_positives + 1, dim=0).values[-1]
    return (positives > threshold).double().mean(0)


def build_recall_score(value: float, positive_count: int, negative_count: int) -> AttackScore:
    """Adds to the recall `value` its error from the positives and from the threshold, assuming normality."""
    smoothed_recall, normal = (value * positive_count + 1) / (positive_count + 2), NormalDist()
    slope = normal.pdf(normal.inv_cdf(smoothed_recall)) / normal.pdf(normal.inv_cdf(FALSE_POSITIVE_RATE))
    threshold_variance = slope**2 * FALSE_POSITIVE_RATE * (1 - FALSE_POSITIVE_RATE) / negative_count
    return AttackScore(
        value, math.sqrt(smoothed_recall * (1 - smoothed_recall) / positive_count + threshold_variance)
    )
