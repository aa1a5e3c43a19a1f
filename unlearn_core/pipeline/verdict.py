"""The verdict on a model, from training and validation data alone. Only `exact` is a guarantee."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import Field

from unlearn_core.audits.attacks.harm import has_large_excess
from unlearn_core.audits.findings import Finding
from unlearn_core.metrics.base import Measurement
from unlearn_core.options import Options
from unlearn_core.pipeline.guarantee import Construction, Guarantee
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS, VerdictName

_MIN_ACCURACY_GAP = 0.02
_EXACT_REASONS = {
    "refit": "it is the model that training without the forget set gives",
    "verified_refit": "fitting its head again without this data gives the same weights",
    "retrained": "it was trained without the forget set, from weights that never saw it",
}


class Verdict(NamedTuple):
    name: VerdictName
    reason: str
    code: str
    """Identifies the rule that applied, and stays the same when the wording of `reason` changes."""


class DamageLimits(Options):
    """The maximum drop in validation accuracy on retained data for a passing model."""

    overall: float = Field(0.05, ge=0, le=1)
    each_class: float = Field(0.2, ge=0, le=1)


@dataclass(frozen=True)
class VerdictEvidence:
    """The measurements and the audit finding of one model after one request."""

    measurement: Measurement
    original: Measurement
    retrained: Sequence[Measurement]
    finding: Finding | None
    """None if no audit has attacked it."""
    is_of_samples: bool = False
    is_harmful: bool = False
    limits: DamageLimits = field(default_factory=DamageLimits)
    class_names: Sequence[str] = ()
    """The name of each output. Without them, a reason gives a class's index."""


@dataclass(frozen=True)
class VerdictFacts:
    """What is established about a model, apart from its `VerdictEvidence`."""

    guarantee: Guarantee | None = None
    """The result of `decide_guarantee`. Its doubts prevent a pass."""
    construction: Construction | Literal["verified_refit"] | None = None
    """How the model is known to be built, or None if the evidence alone decides."""
    is_collapsed: bool = False
    output_damage: str | None = None
    """How the retained outputs of a multi-label model changed, if that exceeds the limit."""
    has_passed_before: bool = False
    """Whether the model passed before rounding, so that only a return of the data can fail it."""
    run_description: str | None = None
    """Identifies the run, if the verdict represents several."""
    missing_controls: str | None = None
    """Why negative controls are missing, which explains `inconclusive`."""
    unattacked_run_count: int = 0
    stored_verdict: Verdict | None = None
    """The verdict that a sweep has already given, which only the doubts of `guarantee` can change."""


def decide_verdict(evidence: VerdictEvidence | None, facts: VerdictFacts) -> Verdict:
    """Returns the verdict on one model, for sweeps, `forget` and `audit` alike.

    Args:
        evidence: The model's measurements. It may be None if `facts` has a construction, a collapse
            or a stored verdict.
        facts: All else that is established about the model.
    """
    if facts.output_damage:
        return Verdict("damages other classes", facts.output_damage, "output_damage")
    if facts.is_collapsed:
        return Verdict("collapsed", "it lost over half of the original's retain accuracy", "collapsed")
    name, reason, code = facts.stored_verdict or _apply_rules(evidence, facts)
    guarantee = facts.guarantee or Guarantee(None, ())
    if guarantee.doubts and name in PASSING_VERDICTS:
        return Verdict("not audited", "; ".join(doubt.reason for doubt in guarantee.doubts), "doubt")
    if facts.stored_verdict or (guarantee.doubts and name == "not audited"):
        return Verdict(name, reason, code)
    if name == "exact" and guarantee.trusted:
        reason += f" (taken on trust: {'; '.join(guarantee.trusted)})"
    if name != "exact" and facts.run_description:
        reason += f" ({facts.run_description})"
    if name == "inconclusive" and facts.missing_controls:
        reason += f"; {facts.missing_controls}"
    if name == "no recovery found" and facts.unattacked_run_count:
        reason += f"; {facts.unattacked_run_count} of the runs were not attacked"
    return Verdict(name, reason, code)


def _apply_rules(evidence: VerdictEvidence | None, facts: VerdictFacts) -> Verdict:
    """Applies the rules for `facts.construction`. Remaining harm fails a model however it was built."""
    if facts.construction:
        if evidence and facts.construction == "retrained" and (damage := _find_damage(evidence)):
            return damage
        harm_verdict = _find_remaining_harm(evidence) if evidence else None
        return harm_verdict or Verdict("exact", _EXACT_REASONS[facts.construction], facts.construction)
    assert evidence
    verdict, attack_verdict = _compute_empirical_verdict(evidence), _compute_attack_verdict(evidence.finding)
    is_still_clear = attack_verdict.name == "no recovery found" and verdict.name != "did not forget"
    return attack_verdict if facts.has_passed_before and is_still_clear else verdict


def _compute_empirical_verdict(evidence: VerdictEvidence) -> Verdict:
    """Returns the first verdict whose rule applies to `evidence`."""
    if evidence.is_harmful:
        return _compute_harm_verdict(evidence)
    finding, accuracy_verdict = evidence.finding, _test_forget_accuracy(evidence)
    if accuracy_verdict and accuracy_verdict.name == "did not forget":
        return accuracy_verdict
    if damage := _find_damage(evidence):
        return damage
    if finding and finding.outcome == "found":
        return Verdict("recoverable", finding.reason, finding.code or "attack_found")
    return accuracy_verdict or _compute_attack_verdict(finding)


def _test_forget_accuracy(evidence: VerdictEvidence) -> Verdict | None:
    """Compares accuracy on the forget set with that of models that never saw it."""
    measurement, finding = evidence.measurement, evidence.finding
    # Retrained models differ widely in accuracy on hard samples, and the attacks have controls for that.
    if evidence.is_of_samples and finding and finding.outcome == "clear":
        return None
    accuracy, original_accuracy = (
        model["metrics"]["forget_acc"] for model in (measurement, evidence.original)
    )
    references = [retrained["metrics"]["forget_acc"] for retrained in evidence.retrained]
    references = references or list((finding and finding.expected_forget_accuracy) or ())
    # With no such model, the score's target is an estimate. It is certain only for a class, where it is 0.
    is_estimate = not references and measurement["target"] > 0
    references = references or [measurement["target"]]
    expected = min(max(accuracy, min(references)), max(references))
    smoothed = (expected * measurement["forget_rows"] + 1) / (measurement["forget_rows"] + 2)
    rate = smoothed if evidence.is_of_samples else expected
    two_standard_errors = 2 * math.sqrt(2 * rate * (1 - rate) / measurement["forget_rows"])
    reason = (
        f"accuracy on the forget set is {accuracy:.1%}, from {original_accuracy:.1%}, where a model that "
        f"never saw it {'would get about' if is_estimate else 'gets'} {expected:.1%}"
    )
    if accuracy - expected > max((original_accuracy - expected) / 2, two_standard_errors):
        return Verdict("did not forget", reason, "forget_accuracy_kept")
    if is_estimate or abs(accuracy - expected) <= max(_MIN_ACCURACY_GAP, two_standard_errors):
        return None
    if accuracy > expected:
        return Verdict("partly forgot", reason, "forget_accuracy_high")
    reason += ", and so low a figure reveals which samples were removed"
    return Verdict("partly forgot", reason, "forget_accuracy_low") if evidence.is_of_samples else None


def _compute_harm_verdict(evidence: VerdictEvidence) -> Verdict:
    harm_verdict = _find_remaining_harm(evidence)
    if harm_verdict and harm_verdict.name == "did not forget":
        return harm_verdict
    return _find_damage(evidence) or harm_verdict or _compute_attack_verdict(evidence.finding)


def _find_remaining_harm(evidence: VerdictEvidence) -> Verdict | None:
    """Returns a verdict if harmful rows still affect the model. The retrained model is not the target."""
    finding, target = evidence.finding, evidence.measurement["target"]
    if not evidence.is_harmful:
        return None
    if finding is None:
        accuracy, original = (
            model["metrics"]["forget_acc"] for model in (evidence.measurement, evidence.original)
        )
        reason = f"it still gives {accuracy:.1%} of the rows their listed labels, from {original:.1%}"
        is_remaining = accuracy - target > max((original - target) / 2, 0.1)
        return Verdict("did not forget", reason, "harm_remains") if is_remaining else None
    if finding.outcome != "found":
        return _compute_attack_verdict(finding) if has_large_excess(finding.attacks) else None
    has_large_residual = finding.residual is None or finding.residual.value > 0.5
    return Verdict(
        "did not forget" if has_large_residual else "partly forgot", finding.reason, "harm_remains"
    )


def _compute_attack_verdict(finding: Finding | None) -> Verdict:
    if finding is None:
        return Verdict("not audited", "no attack was tried on it", "not_attacked")
    if finding.outcome == "clear":
        return Verdict("no recovery found", finding.reason, "nothing_found")
    return Verdict("inconclusive", finding.reason, finding.code or "undecided")


def _find_damage(evidence: VerdictEvidence) -> Verdict | None:
    measurement, original, limits = evidence.measurement, evidence.original, evidence.limits

    def build_verdict(subject: str, before: float, after: float, code: str) -> Verdict:
        return Verdict("damages other classes", f"{subject} falls from {before:.1%} to {after:.1%}", code)

    # A class with few validation rows needs a larger drop to be significant.
    excesses = {
        label: accuracy
        - measurement["val_classes"][label][0]
        - max(limits.each_class, 1.5 / math.sqrt(count))
        for label, (accuracy, count) in original["val_classes"].items()
    }
    if excesses and excesses[label := max(excesses, key=excesses.__getitem__)] > 0:
        name = repr(evidence.class_names[int(label)]) if evidence.class_names else label
        before, after = (model["val_classes"][label][0] for model in (original, measurement))
        return build_verdict(f"validation accuracy on the class {name}", before, after, "class_damage")
    before, after = (model["metrics"]["val_retain_acc"] for model in (original, measurement))
    if before - after > limits.overall:
        return build_verdict("validation retain accuracy", before, after, "overall_damage")
    return None
