"""Scores a search's trials by the residual in their features, on the tuning rows alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean

from unlearn_core.audits.attacks.harm import LISTED_LABELS_ATTACK, compute_harm_floor
from unlearn_core.audits.base import AuditInputs, Observation
from unlearn_core.audits.inputs import compute_tuning_mask, select_tuning_split, split_harm_rows
from unlearn_core.audits.recovery import Recovery
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.scoring import Scorer

# The penalty starts below the audit's limit of 0.25, since the audit's estimate has independent noise.
_PENALTY_THRESHOLD, _RESIDUAL_WEIGHT = 0.1, 0.5


def compute_residual_penalty(residual: float) -> float:
    """Returns the score penalty for `residual`. At 0.25 that is 7.5 points, and at 1 it is 45."""
    return _RESIDUAL_WEIGHT * max(0.0, residual - _PENALTY_THRESHOLD)


class RemovalObjective:
    """Attacks the models of one request's trials.

    Args:
        audit: The default audit, whose quick attacks are used.
        audit_inputs: The whole request, with all of its rows.
        controls: Models that never saw the forget set. With none, nothing is attacked.
    """

    def __init__(self, audit: Recovery, audit_inputs: AuditInputs, controls: Sequence[Classifier]) -> None:
        train, request = audit_inputs.train, audit_inputs.request
        self._audit, self._controls = audit, controls if compute_tuning_mask(train, request).any() else ()
        self._audit_inputs = replace(audit_inputs, train=select_tuning_split(train, request), harm=None)
        self._harm_rows = split_harm_rows(audit_inputs.harm)[0] if audit_inputs.harm else None

    def measure_residual(self, model: Classifier) -> float | None:
        """Returns the largest residual of the quick attacks on `model`, or None if none has power."""
        if not (self._controls and model.is_finite()) or self._audit_inputs.request.harmful:
            return None
        return self._compute_residual(self._audit.run_quick_attacks(model, self._audit_inputs))

    def calibrate_scorer(self, scorer: Scorer) -> Scorer:
        """Returns `scorer` with the controls' behaviour on the forget set as its target, not an estimate."""
        request = self._audit_inputs.request
        labels = scorer.rows["forget"].y.unique()
        if self._harm_rows and len(labels) == 1:
            # A method can correct the rows that it is given while the trigger still works on all others.
            rows = self._harm_rows
            if (rows.y != labels).any():
                rows = rows.select(rows.y != labels)
            return replace(scorer, rows={**scorer.rows, "forget": rows.relabel(labels.expand(len(rows)))})
        if not self._controls or request.kind == "classes":
            return scorer
        if request.harmful:
            floor = compute_harm_floor(
                self._control_observations[0], self._control_observations, LISTED_LABELS_ATTACK
            )
            return replace(scorer, target=floor.value)
        if request.kind == "samples" and self._has_power:
            return replace(scorer, miss_weight=0)
        return replace(scorer, target=self._control_accuracy)

    def _compute_residual(self, observation: Observation) -> float | None:
        residual = self._audit.find(
            observation, self._original_observation, self._control_observations, ()
        ).residual
        return residual.value if residual else None

    @cached_property
    def _has_power(self) -> bool:
        return self._compute_residual(self._original_observation) is not None

    @cached_property
    def _control_accuracy(self) -> float:
        rows = self._audit_inputs.train.divide(self._audit_inputs.request).forget
        return fmean(float((control.predict(rows) == rows.y).double().mean()) for control in self._controls)

    @cached_property
    def _original_observation(self) -> Observation:
        return self._audit.run_quick_attacks(self._audit_inputs.original, self._audit_inputs)

    @cached_property
    def _control_observations(self) -> list[Observation]:
        return [self._audit.run_quick_attacks(control, self._audit_inputs) for control in self._controls]
