"""The rules that map attack scores to a finding, and a finding to a verdict."""

import pytest
import torch

from unlearn_core.audits.attacks.membership import score_membership_attack
from unlearn_core.audits.findings import (
    FALSE_ALARM_RATE,
    Attack,
    AttackScore,
    Finding,
    compute_recall,
    select_worst_finding,
    weigh,
)
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.verdict import VerdictEvidence, VerdictFacts, decide_verdict


def build_attack(model, original=0.9, control=0.3, depth="features", error=0.01):
    figures = (None if value is None else AttackScore(value, error) for value in (model, original, control))
    return Attack(f"{depth} {model}", depth, *figures, chance=0.05)


def build_finding(*attacks, learns_features=True, accuracy_gap=0.0):
    return weigh(attacks, learns_features=learns_features, accuracy_gap=accuracy_gap)


@pytest.mark.parametrize(
    ("attacks", "options", "expected", "residual"),
    [
        ([build_attack(0.9)], {}, "found", 1),
        ([build_attack(0.99)], {}, "found", 1),
        ([build_attack(0.48)], {}, "found", 0.3),
        ([build_attack(0.2)], {}, "clear", 0),
        pytest.param([build_attack(0.42)], {}, "found", 0.2, id="significant alone"),
        pytest.param([build_attack(0.42)] * 8, {}, "within_noise", 0.2, id="not significant among eight"),
        ([build_attack(0.39)] * 8, {}, "clear", 0.15),
        pytest.param(
            [build_attack(0.3), build_attack(0.6, depth="inner layers")],
            {},
            "found",
            0.5,
            id="the largest counts",
        ),
        pytest.param(
            [build_attack(0.3), build_attack(0.35, 0.35)], {}, "clear", 0, id="no power counts for nothing"
        ),
        pytest.param([build_attack(0.03, 0.03, 0.0)], {}, "no_power", None, id="the original forgets too"),
        pytest.param([build_attack(0.3, error=0.3)], {}, "no_power", None, id="too few rows for power"),
        pytest.param([build_attack(0.48, error=0.09)], {}, "within_noise", 0.3, id="too few rows to accuse"),
        pytest.param(
            [build_attack(0.3, depth="outputs")],
            {},
            "no_feature_power",
            0,
            id="outputs cannot clear features",
        ),
        pytest.param(
            [build_attack(0.3, depth="outputs")], {"learns_features": False}, "clear", 0, id="only a head"
        ),
        pytest.param(
            [build_attack(0.6)],
            {"accuracy_gap": 0.25},
            "weak_controls",
            0.5,
            id="weak controls cannot accuse",
        ),
        pytest.param(
            [build_attack(0.42)], {"accuracy_gap": 0.25}, "weak_controls", 0.2, id="nor make a pass easier"
        ),
        pytest.param([build_attack(0.87)], {"accuracy_gap": 0.25}, "found", 0.95, id="beyond the gap"),
        pytest.param([build_attack(0.06)], {}, "blinded", 0),
        pytest.param([build_attack(0.88, control=None)], {}, "found", None, id="no control, and it fails"),
        pytest.param(
            [build_attack(0.05, control=None)], {}, "no_controls", None, id="no control, and it cannot pass"
        ),
        ([build_attack(0.9, control=None, depth="inner layers")], {}, "no_controls", None),
    ],
)
def test_finding_compares_attacks_with_controls(attacks, options, expected, residual):
    finding = build_finding(*attacks, **options)
    assert (finding.code or finding.outcome) == expected
    assert finding.to_metrics().get("residual") == pytest.approx(residual)
    assert (finding.outcome == "inconclusive") == ("settle it" in finding.reason)


@pytest.mark.parametrize("attack_count", [1, 8])
def test_false_alarm_rate_holds_for_any_number_of_attacks(attack_count):
    scores = 0.3 + 0.06 * torch.randn(3000, attack_count, generator=torch.Generator().manual_seed(0))
    outcomes = [
        build_finding(*(build_attack(score, error=0) for score in row)).outcome for row in scores.tolist()
    ]
    assert outcomes.count("found") / len(outcomes) == pytest.approx(FALSE_ALARM_RATE, abs=0.012)


def test_worst_class_determines_finding():
    clear, inconclusive, detected = (
        build_finding(build_attack(0.3)),
        build_finding(build_attack(0.3, 0.3)),
        build_finding(build_attack(0.6)),
    )
    assert (
        select_worst_finding([clear, detected, inconclusive]) is detected
        and select_worst_finding([clear, inconclusive]) is inconclusive
    )


def build_measurement(forget=0.0, retain=0.8, worst=0.8, target=0.0, rows=4000):
    return {
        "metrics": {"forget_acc": forget, "val_retain_acc": retain},
        "val_classes": {"0": (worst, 500), "1": (retain, 500)},
        "target": target,
        "forget_rows": rows,
    }


@pytest.mark.parametrize(
    ("measurement", "outcome", "verdict", "code"),
    [
        (build_measurement(0.5, retain=0.5), "clear", "did not forget", "forget_accuracy_kept"),
        (build_measurement(0.3, retain=0.74), "found", "damages other classes", "overall_damage"),
        (build_measurement(worst=0.55), "clear", "damages other classes", "class_damage"),
        (build_measurement(0.3), "found", "recoverable", "attack_found"),
        (build_measurement(0.1), "clear", "partly forgot", "forget_accuracy_high"),
        (build_measurement(), None, "not audited", "not_attacked"),
        (build_measurement(), "inconclusive", "inconclusive", "undecided"),
        (build_measurement(0.01, retain=0.77, worst=0.65), "clear", "no recovery found", "nothing_found"),
    ],
)
@pytest.mark.parametrize("retrained", [[], [build_measurement()]])
def test_first_matching_rule_gives_verdict(measurement, outcome, verdict, code, retrained):
    finding = outcome and Finding(outcome, "as given")
    result = decide_verdict(
        VerdictEvidence(measurement, build_measurement(0.9), retrained, finding), VerdictFacts()
    )
    assert (result.name, result.code) == (verdict, code)


def test_damage_reason_names_class_and_accuracies():
    evidence = VerdictEvidence(
        build_measurement(worst=0.55), build_measurement(0.9), [], None, class_names=["cat", "dog"]
    )
    assert "'cat' falls from 80.0% to 55.0%" in decide_verdict(evidence, VerdictFacts()).reason


@pytest.mark.parametrize(
    ("forget", "outcome", "control_range", "code"),
    [
        (0.92, "inconclusive", (0.7, 0.76), "forget_accuracy_kept"),
        (0.77, "inconclusive", (0.7, 0.76), "undecided"),
        (0.77, "clear", (0.7, 0.76), "nothing_found"),
        (0.77, "found", (0.7, 0.76), "attack_found"),
        (0.4, "inconclusive", (0.7, 0.76), "forget_accuracy_low"),
        (0.4, "clear", (0.7, 0.76), "nothing_found"),
        pytest.param(0.0, "inconclusive", (0.0, 0.02), "undecided", id="no clean model gets the rows right"),
        pytest.param(
            0.76, "inconclusive", (0.0, 0.02), "forget_accuracy_kept", id="so the target is no excuse"
        ),
        pytest.param(0.0, "inconclusive", None, "undecided", id="an estimated target cannot accuse"),
        pytest.param(0.92, "inconclusive", None, "forget_accuracy_kept", id="unless nothing changed"),
    ],
)
def test_sample_verdict_expects_forget_accuracy_of_controls(forget, outcome, control_range, code):
    measurement, original = (
        build_measurement(forget_accuracy, target=0.76, rows=500) for forget_accuracy in (forget, 0.92)
    )
    finding = Finding(outcome, "", expected_forget_accuracy=control_range)
    evidence = VerdictEvidence(measurement, original, [], finding, is_of_samples=True)
    assert decide_verdict(evidence, VerdictFacts()).code == code


DOUBTFUL_GUARANTEE = decide_guarantee(RowFacts(["copy"]), WeightFacts())


@pytest.mark.parametrize(
    ("measurement", "outcome", "facts", "expected"),
    [
        (build_measurement(), "found", {"construction": "verified_refit"}, "exact"),
        (
            build_measurement(),
            "clear",
            {"construction": "refit", "guarantee": DOUBTFUL_GUARANTEE},
            "not audited",
        ),
        (build_measurement(), "clear", {"guarantee": DOUBTFUL_GUARANTEE}, "not audited"),
        (build_measurement(), "found", {"guarantee": DOUBTFUL_GUARANTEE}, "recoverable"),
        (build_measurement(), "clear", {"construction": "refit", "is_collapsed": True}, "collapsed"),
        (
            build_measurement(),
            "clear",
            {"construction": "refit", "output_damage": "x"},
            "damages other classes",
        ),
        (build_measurement(worst=0.55), "clear", {"construction": "refit"}, "exact"),
        (build_measurement(worst=0.55), "clear", {"construction": "retrained"}, "damages other classes"),
        (build_measurement(worst=0.55), "clear", {"has_passed_before": True}, "no recovery found"),
        (build_measurement(0.5), "clear", {"has_passed_before": True}, "did not forget"),
        (build_measurement(), "found", {"has_passed_before": True}, "recoverable"),
        (build_measurement(), "inconclusive", {"has_passed_before": True}, "inconclusive"),
    ],
)
def test_facts_take_precedence_over_evidence(measurement, outcome, facts, expected):
    evidence = VerdictEvidence(measurement, build_measurement(0.9), [], Finding(outcome, ""))
    assert decide_verdict(evidence, VerdictFacts(**facts)).name == expected


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        ("found", "reason (run)"),
        ("inconclusive", "reason (run); no controls"),
        ("clear", "reason (run); 2 of the runs were not attacked"),
    ],
)
def test_reason_includes_only_relevant_facts(outcome, expected):
    evidence = VerdictEvidence(build_measurement(), build_measurement(0.9), [], Finding(outcome, "reason"))
    facts = VerdictFacts(run_description="run", missing_controls="no controls", unattacked_run_count=2)
    assert decide_verdict(evidence, facts).reason == expected


def test_recall_on_known_gaussians():
    scores = torch.randn(2, 20_000, 1, generator=torch.Generator().manual_seed(0))
    assert compute_recall(scores[0], scores[1]) == pytest.approx(0.05, abs=0.006)
    assert compute_recall(scores[0] + 2, scores[1]) == pytest.approx(0.639, abs=0.02)  # Φ(2 − 1.645)
    assert compute_recall(torch.zeros(9, 1), torch.zeros(99, 1)) == 0, "a constant detects nothing"


def test_membership_attack_is_two_sided_and_calibrated():
    generator, member_count = torch.Generator().manual_seed(0), 2000
    difficulty = 3 * torch.randn(6000, generator=generator).double()
    model_scores, reference = difficulty + torch.randn(2, 6000, generator=generator)
    labels, is_member = torch.arange(6000) % 3, torch.arange(6000) < member_count

    def compute_recall(confidences):
        return score_membership_attack(confidences, [reference], labels, member_count).value

    assert compute_recall(model_scores) == compute_recall(model_scores.exp()) < 0.07
    for shift in (2, -2):  # Φ(√2 − 1.645)
        assert compute_recall(model_scores + shift * is_member) == pytest.approx(0.41, abs=0.04)
    assert score_membership_attack(model_scores + 2 * is_member, [], labels, member_count).value < 0.2, (
        "references are what gives power"
    )
