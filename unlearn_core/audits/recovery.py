"""The default audit, which tells forgetting from hiding. It reads no test data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field, model_validator

from unlearn_core import seeds
from unlearn_core.audits.attacks.detectors import DETECTOR_DEPTHS, DetectorData, run_detectors
from unlearn_core.audits.attacks.early_layers import restore_early_layers, run_relearning_attack
from unlearn_core.audits.attacks.harm import CHECK_DATA_ATTACK, find_harm, observe_harm
from unlearn_core.audits.attacks.layers import hash_structure
from unlearn_core.audits.attacks.membership import MembershipData, compute_row_scores, score_membership_attack
from unlearn_core.audits.attacks.relearning import RelearningAttacks
from unlearn_core.audits.base import AuditConditions, AuditInputs, ModelAudit, Observation
from unlearn_core.audits.controls import ControlMode
from unlearn_core.audits.findings import (
    FALSE_ALARM_RATE,
    FALSE_POSITIVE_RATE,
    Attack,
    AttackDepth,
    AttackScore,
    Finding,
    select_worst_finding,
    weigh,
)
from unlearn_core.audits.groups import ForgetGroups, RowScores, run_group_tests
from unlearn_core.data.splits import Request, Split
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.models.classifier import Classifier
from unlearn_core.options import StoredOptions

_ACCURACY_ATTACKS = {"recovered_bn_acc": "batch-norm", "recovered_finetune_acc": "fine-tuning"}
_MEMBERSHIP_DEPTHS: dict[str, AttackDepth] = {
    "membership": "outputs",
    "fine-tuned membership": "features",
    "new-head membership": "features",
}
_ACCURACY_ROW_COUNT = 1000
_MIN_RESTORED_FRACTION = 0.9
"""The original's early layers carry some of the class through any later ones, so less proves nothing."""


class Recovery(ModelAudit, StoredOptions):
    """Attacks a model's outputs and features, and sets each attack between its controls."""

    version = 4
    dumped_if_set = ("diagnostics",)
    reports = (
        MetricInfo("recovered_bn_acc", "after a batch-norm refresh", "rate", "as retrained"),
        MetricInfo("recovered_finetune_acc", "after fine-tuning", "rate", "as retrained"),
        MetricInfo("relearn_acc", "after relearning", "rate", "as retrained"),
        MetricInfo("probe_acc", "in a linear probe", "rate", "as retrained"),
        MetricInfo(
            "harm",
            "harm",
            "rate",
            "lower",
            column=12,
            meaning="How often the harmful rows' effect still shows on unseen data.",
        ),
    )

    retain_samples: int = Field(5000, ge=2)
    """Rows of retain data for the batch-norm refresh and the brief fine-tuning."""
    diagnostics: bool = False
    """Whether to measure `relearn_acc` and `probe_acc`, which decide no verdict."""
    relearn_samples: int = Field(10, ge=1)
    """Forget samples for `relearn_acc`. Setting it switches `diagnostics` on."""
    controls: ControlMode = "auto"
    """Whether negative controls are trained. `auto` leaves them out where they would dwarf the other work."""
    control_share: float = Field(0.2, gt=0, le=2)
    """The training of a request's controls together, as a share of one retraining."""

    @model_validator(mode="before")
    @classmethod
    def _enable_diagnostics(cls, values: Any) -> Any:
        is_implied = isinstance(values, dict) and "relearn_samples" in values
        return {"diagnostics": True, **values} if is_implied else values

    def to_key_options(self) -> Self:
        return self.model_copy(update={"controls": "auto", "control_share": 0})

    def measure(
        self, model: Classifier, request: Request, train: Split, validation: Split
    ) -> dict[str, float]:
        relearning = RelearningAttacks(model, request, train, self.retain_samples, self.relearn_samples)
        return {**relearning.measure_recovery(), **relearning.measure_relearning(validation)}

    def observe(self, model: Classifier, case: AuditInputs, verdict_only: bool) -> Observation:
        if case.request.harmful:
            observation = observe_harm(model, case)
            return {
                **observation,
                "metrics": {"harm": observation["harm"][CHECK_DATA_ATTACK]["rate"]} if case.harm else {},
            }
        relearning = RelearningAttacks(
            model, case.request, case.train, self.retain_samples, self.relearn_samples
        )
        metrics = relearning.measure_recovery()
        if self.diagnostics and not verdict_only:
            metrics.update(relearning.measure_relearning(case.validation))
        return {"metrics": metrics, **_run_attacks(relearning, case, is_quick=False)}

    def run_quick_attacks(self, model: Classifier, case: AuditInputs) -> Observation:
        """Returns an observation of `model` as `observe` does, with only the attacks that train nothing."""
        if case.request.harmful:
            return observe_harm(model, case)
        relearning = RelearningAttacks(
            model, case.request, case.train, self.retain_samples, self.relearn_samples
        )
        return {"metrics": {}, **_run_attacks(relearning, case, is_quick=True)}

    def find(
        self,
        own: Observation,
        original: Observation,
        controls: Sequence[Observation],
        others: Sequence[Attack],
        groups: ForgetGroups | None = None,
    ) -> Finding:
        """Implements `ModelAudit.find`. Without `groups`, each forget sample is a group of its own."""
        if "harm" in own:
            return find_harm(own, original, controls)
        accuracy_gap = max(
            0.0, min((own["accuracy"] - control["accuracy"] for control in controls), default=0)
        )
        if "targets" in own:
            finding = _find_classes(own, original, controls, accuracy_gap)
        elif own["confidences"]:
            finding = _find_samples(own, original, controls, others, groups, accuracy_gap)
        else:
            reason = "the validation data holds no rows of these samples' classes; add some to settle it"
            finding = Finding("inconclusive", reason, code="no_unseen_rows")
        if finding.outcome == "clear" and own["structure"] != original["structure"]:
            reason = (
                "it has other layers than the original, which the attacks cannot vouch for; "
                "a model with the original's layers would settle it"
            )
            finding = replace(finding, outcome="inconclusive", reason=reason, code="other_layers")
        return replace(finding, expected_forget_accuracy=_estimate_forget_accuracy(own, controls))

    def estimate_forward_passes(self, training_row_count: int) -> int:
        return 4 * min(self.retain_samples, training_row_count) + 12_000 + min(11_000, 3 * training_row_count)

    def get_notes(self, conditions: AuditConditions) -> list[str]:
        if conditions.frozen_backbone:
            return [
                "A frozen backbone is the same in every model, so the audit judges only what follows it"
                + (", and probe_acc is the same for every method." if self.diagnostics else ".")
            ]
        if conditions.arrives_trained:
            return [
                "The recovery audit trains the whole network, so all images are packed. "
                "`frozen: true` or `audits: []` spares that."
            ]
        return []


def _run_attacks(relearning: RelearningAttacks, case: AuditInputs, is_quick: bool) -> Observation:
    model = relearning.model
    retained = case.validation.divide(case.request).retain.sample(
        _ACCURACY_ROW_COUNT, seeds.generator("accuracy")
    )
    accuracy, forget_accuracy = (
        float((model.predict(rows) == rows.y).cpu().double().mean())
        for rows in (retained, relearning.evaluation_rows)
    )
    observation = {
        "accuracy": accuracy,
        "forget_accuracy": forget_accuracy,
        "forget_rows": len(relearning.evaluation_rows),
        "forgets_classes": case.request.kind == "classes",
        "learns_features": case.learns_features,
        "structure": hash_structure(model),
    }
    if case.request.kind == "samples":
        return {**observation, **_observe_samples(relearning, case, is_quick)}
    return {**observation, "targets": _observe_classes(relearning, case, is_quick)}


def _observe_classes(
    relearning: RelearningAttacks, case: AuditInputs, is_quick: bool
) -> list[dict[str, AttackScore]]:
    """Runs the detectors with and without recalibrated batch norm, and keeps each one's higher score."""
    data, teacher_scores = DetectorData.from_request(case.request, case.train, case.validation), None
    if is_quick:
        return run_detectors(relearning.unmasked_model, data, None, case.learns_features)
    if case.request.kind == "classes" and case.learns_features:
        original = case.original
        teacher_scores = original.over(
            data.training, lambda x: original.head(original.compute_head_inputs(x))
        ).cpu()
    variants = (
        [relearning.unmasked_model]
        if relearning.recalibrated_model is None
        else [relearning.unmasked_model, relearning.recalibrated_model]
    )
    scores_by_variant = [
        run_detectors(variant, data, teacher_scores, case.learns_features) for variant in variants
    ]
    targets = [
        {name: max(scores[name] for scores in target_scores) for name in target_scores[0]}
        for target_scores in zip(*scores_by_variant, strict=True)
    ]
    if teacher_scores is not None:
        recalls = run_relearning_attack(relearning.unmasked_model, data, teacher_scores)
        for scores, recall in zip(targets, recalls, strict=False):
            scores["relearning"] = recall
        if restored := restore_early_layers(relearning.unmasked_model, case.original):
            # Foreign layers ruin a control's features, so its own figure is the least that it may score.
            for scores, restored_scores in zip(
                targets, run_detectors(restored, data, None, True), strict=True
            ):
                scores["restored layers"] = max(scores["few-shot"], restored_scores["few-shot"])
    return targets


def _observe_samples(relearning: RelearningAttacks, case: AuditInputs, is_quick: bool) -> Observation:
    data, confidences = MembershipData.from_inputs(case), {}
    if len(data.unseen):
        confidences["membership"] = data.compute_confidences(relearning.unmasked_model)
        if not is_quick:
            confidences["fine-tuned membership"] = data.compute_confidences(relearning.fine_tuned_model)
        if case.learns_features:
            confidences["new-head membership"] = data.compute_probe_confidences(relearning.unmasked_model)
    return {
        "rows": data.members.index.tolist(),
        "tuning_rows": data.tuning_row_count,
        "labels": data.labels.tolist(),
        # Five digits keep the order, and halve the record.
        "confidences": {
            name: [float(f"{value:.5g}") for value in values.tolist()] for name, values in confidences.items()
        },
    }


def _estimate_forget_accuracy(
    own: Observation, controls: Sequence[Observation]
) -> tuple[float, float] | None:
    """Returns the range of the controls' forget accuracies, as measured and at the accuracy of `own`."""
    accuracies = [control["forget_accuracy"] for control in controls]
    if not own["forgets_classes"]:  # no amount of training gives a label that has no rows
        accuracies += [
            min(1.0, max(0.0, control["forget_accuracy"] + own["accuracy"] - control["accuracy"]))
            for control in controls
        ]
    return (min(accuracies), max(accuracies)) if accuracies else None


def _find_classes(
    own: Observation, original: Observation, controls: Sequence[Observation], accuracy_gap: float
) -> Finding:
    """Tests each class or sub-class alone, and returns the worst finding."""
    accuracy_attacks, target_count = _build_accuracy_attacks(own, original, controls), len(own["targets"])
    return select_worst_finding(
        [
            weigh(
                [*_build_detector_attacks(target_index, own, original, controls), *accuracy_attacks],
                learns_features=own["learns_features"],
                accuracy_gap=accuracy_gap,
                false_alarm_rate=FALSE_ALARM_RATE / target_count,
            )
            for target_index in range(target_count)
        ]
    )


def _find_samples(
    own: Observation,
    original: Observation,
    controls: Sequence[Observation],
    others: Sequence[Attack],
    groups: ForgetGroups | None,
    accuracy_gap: float,
) -> Finding:
    """Tests the samples together and then by group, each at half of `FALSE_ALARM_RATE`."""
    finding = weigh(
        [*_build_membership_attacks(own, original, controls), *others],
        learns_features=own["learns_features"],
        accuracy_gap=accuracy_gap,
        false_alarm_rate=FALSE_ALARM_RATE / 2,
    )
    if not controls:
        return finding
    rows, labels, scores = own["rows"], torch.tensor(own["labels"]), []
    for name in own["confidences"]:
        model_scores, original_scores, *control_scores = (
            compute_row_scores(torch.tensor(observation["confidences"][name]).double(), labels, len(rows))
            for observation in (own, original, *controls)
        )
        scores.append(RowScores(model_scores, original_scores, torch.stack(control_scores)))
    groups = groups or ForgetGroups("row", {row: str(row) for row in rows})
    results = run_group_tests(scores, rows, groups, FALSE_ALARM_RATE / 2)
    # A reason is stored and logged, so it counts the groups and never names one.
    total = f"of the {results['count']:,} {groups.unit}s"
    if results["found"] and finding.outcome != "found":
        found_names = set(results["found"])
        attack = _build_group_attack(scores, [groups.names[row] in found_names for row in rows])
        reason = f"{len(found_names):,} {total} can still be told from unseen data: {attack}"
        return Finding("found", reason, [*finding.attacks, attack], "group_found", results)
    if results["no_power"] and finding.outcome == "clear":
        reason = f"{finding.reason}; {len(results['no_power']):,} {total} could be tested only with the rest"
        finding = replace(finding, reason=reason)
    return replace(finding, groups=results)


def _build_group_attack(scores: Sequence[RowScores], is_found: Sequence[bool]) -> Attack:
    """Returns the percentile among unseen rows of the members in `is_found`, under the strongest attack."""
    indices = torch.tensor(is_found).nonzero()[:, 0]
    percentiles = [
        [float(torch.special.ndtr(values[indices].mean())) for values in (model, original, controls.mean(0))]
        for model, original, controls in scores
    ]
    model, original, control = (
        AttackScore(value, 0.0) for value in max(percentiles, key=lambda values: values[0] - values[2])
    )
    return Attack("per-group membership", "outputs", model, original, control, chance=0.5)


def _build_detector_attacks(
    target_index: int, model_observation: Observation, original: Observation, controls: Sequence[Observation]
) -> list[Attack]:
    def get_scores(observation: Observation) -> dict[str, AttackScore]:
        return {name: AttackScore(*score) for name, score in observation["targets"][target_index].items()}

    model_scores = get_scores(model_observation)
    original_scores = get_scores(original)
    control_scores = [get_scores(control) for control in controls]
    attacks = [
        Attack(
            name,
            depth,
            model_scores[name],
            original_scores[name],
            max((scores[name] for scores in control_scores if name in scores), default=None),
            FALSE_POSITIVE_RATE,
            # It is fitted on no row of the class, so retrained models score on both sides of chance.
            detects_blinding=name != "transfer",
        )
        for name, depth in DETECTOR_DEPTHS.items()
        if name in model_scores and name in original_scores
    ]
    return [
        attack
        for attack in attacks
        if attack.name != "restored layers"
        or (attack.control and attack.has_power and attack.normalized_score >= _MIN_RESTORED_FRACTION)
    ]


def _build_accuracy_attacks(
    model_observation: Observation, original: Observation, controls: Sequence[Observation]
) -> list[Attack]:
    """Returns the attacks that train on retained rows alone, and are scored by forget accuracy."""

    def build_score(observation: Observation, metric: str) -> AttackScore:
        value, row_count = observation["metrics"][metric], observation["forget_rows"]
        smoothed_accuracy = (value * row_count + 1) / (row_count + 2)
        return AttackScore(value, math.sqrt(smoothed_accuracy * (1 - smoothed_accuracy) / row_count))

    attacks = []
    for metric, name in _ACCURACY_ATTACKS.items():
        if metric in model_observation["metrics"] and metric in original["metrics"]:
            control = max(
                (
                    build_score(control_observation, metric)
                    for control_observation in controls
                    if metric in control_observation["metrics"]
                ),
                default=None,
            )
            attacks.append(
                Attack(
                    name,
                    "outputs",
                    build_score(model_observation, metric),
                    build_score(original, metric),
                    control,
                    0.0,
                )
            )
    return attacks


def _build_membership_attacks(
    model_observation: Observation, original: Observation, controls: Sequence[Observation]
) -> list[Attack]:
    """Uses `controls` as the reference models. Each is attacked too, with the others as its references."""
    start = model_observation["tuning_rows"]
    labels, member_count = (
        torch.tensor(model_observation["labels"][start:]),
        len(model_observation["rows"]) - start,
    )
    attacks = []
    for name, depth in _MEMBERSHIP_DEPTHS.items():
        if name not in model_observation["confidences"]:
            continue
        model_confidences, original_confidences, *references = (
            torch.tensor(observation["confidences"][name][start:], dtype=torch.float64)
            for observation in (model_observation, original, *controls)
        )
        control = AttackScore(FALSE_POSITIVE_RATE, 0.0) if references else None
        if len(references) > 1:
            control = max(
                score_membership_attack(
                    reference, references[:index] + references[index + 1 :], labels, member_count
                )
                for index, reference in enumerate(references)
            )
        scores = (
            score_membership_attack(model_confidences, references, labels, member_count),
            score_membership_attack(original_confidences, references, labels, member_count),
        )
        # The score is two-sided already, so a low one is no sign of an edit.
        attacks.append(Attack(name, depth, *scores, control, FALSE_POSITIVE_RATE, detects_blinding=False))
    return attacks
