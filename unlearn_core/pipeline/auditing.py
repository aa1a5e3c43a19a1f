"""Audits one model against its original, with no sweep. `unlearn audit` and the Python interface use this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypedDict

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs, Observation
from unlearn_core.audits.controls import plan_controls, train_control
from unlearn_core.audits.findings import Finding
from unlearn_core.audits.groups import ForgetGroups, GroupResults
from unlearn_core.audits.recovery import Recovery
from unlearn_core.metrics.base import Measurement
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.pipeline.verdict import Verdict, VerdictEvidence, VerdictFacts, decide_verdict
from unlearn_core.pipeline.verdict_names import AUDIT_RULES_VERSION
from unlearn_core.training.initialization import InitializationKind
from unlearn_core.training.recipes import Recipe


class AuditResult(TypedDict):
    verdict: str
    verdict_reason: str
    verdict_code: str
    audit_rules: int
    """The version of the rules that gave the verdict."""
    residual: float | None
    """From 1 (all still there) to 0 (nothing found). It needs a negative control and an attack with power."""
    residual_error: float | None
    attacks: dict[str, dict[str, float | None]]
    """Each attack's figure for the `model`, the `original` and the highest `control`, and its `residual`."""
    groups: GroupResults | None
    """For samples, the outcome of testing each group or row alone. It needs a negative control."""


def build_audit_result(verdict: Verdict, finding: Finding | None) -> AuditResult:
    """Returns `verdict` and the figures of `finding` as JSON values."""
    residual = finding.residual if finding else None
    return {
        "verdict": verdict.name,
        "verdict_reason": verdict.reason,
        "verdict_code": verdict.code,
        "audit_rules": AUDIT_RULES_VERSION,
        "residual": residual.value if residual else None,
        "residual_error": residual.error if residual else None,
        "attacks": finding.to_attack_scores() if finding else {},
        "groups": finding.groups if finding else None,
    }


@dataclass(frozen=True)
class ControlTrainer:
    """Trains negative controls briefly on the retained rows."""

    new_model: Callable[[int], Classifier]
    """Builds, for a seed, a model whose weights never saw the data."""
    start: InitializationKind = "scratch"
    epochs: float | None = None
    """The total for all controls. By default it is a fifth of a retraining's."""
    trained_epochs: float | None = None
    """The length of the original's training, if it is known."""

    def get_retraining_epochs(self, audit_inputs: AuditInputs) -> float:
        """Returns `trained_epochs`, or else the default recipe's length for `audit_inputs`."""
        retain, head = audit_inputs.train.divide(audit_inputs.request).retain, audit_inputs.original.head
        default_recipe = Recipe().fill_defaults(head.name, head.weight.shape[1], self.start, len(retain))
        return self.trained_epochs or default_recipe.epochs

    def get_total_epochs(self, audit_inputs: AuditInputs) -> float:
        """Returns `epochs`, or its default for `audit_inputs`."""
        return self.epochs or Recovery().control_share * self.get_retraining_epochs(audit_inputs)

    def train_controls(
        self, audit_inputs: AuditInputs, retrained_count: int, progress: Callable[[str], None]
    ) -> list[Classifier]:
        retain = audit_inputs.train.divide(audit_inputs.request).retain
        epochs, models = self.get_total_epochs(audit_inputs), []
        recipes = plan_controls(self.start, epochs, len(retain), retrained_count=retrained_count).recipes
        for index, recipe in enumerate(recipes):
            progress(f"training control {index + 1} of {len(recipes)}, for {recipe.epochs:g} epochs")
            seed = seeds.derive_seed("control", index)
            models.append(self.new_model(seed).to(retain.device))
            train_control(models[-1], self.start, retain, recipe, seed)
        return models


@dataclass(frozen=True)
class AuditOutcome:
    evidence: VerdictEvidence
    facts: VerdictFacts

    @property
    def verdict(self) -> Verdict:
        return decide_verdict(self.evidence, self.facts)

    @property
    def finding(self) -> Finding | None:
        """None for a model that has diverged."""
        return self.evidence.finding

    def with_facts(self, **changes: Any) -> "AuditOutcome":
        """Returns a copy whose `VerdictFacts` have the fields in `changes` replaced."""
        return replace(self, facts=replace(self.facts, **changes))

    def to_dict(self) -> AuditResult:
        return build_audit_result(self.verdict, self.finding)


class ModelRecord(NamedTuple):
    """All that a verdict needs of one model, which does not depend on the controls."""

    measurement: Measurement
    observation: Observation | None
    """None for a model that has diverged."""


@dataclass
class Auditor:
    """Attacks an original and its negative controls once, and then audits any number of models against them.

    Args:
        inputs: The request, its data and the original. The validation rows must be unseen by every model.
        retrained: Models that were trained in full without the forget set.
        brief_controls: Briefly trained controls, such as `ControlTrainer.train_controls` returns.
        audit: The audit, with its options.
        groups: For samples, the groups to test alone. By default each row is named by its index.
        class_names: The name in messages of each output.
    """

    inputs: AuditInputs
    retrained: Sequence[Classifier] = ()
    brief_controls: Sequence[Classifier] = ()
    audit: Recovery = field(default_factory=Recovery)
    groups: ForgetGroups | None = None
    class_names: Sequence[str] = ()

    def __post_init__(self) -> None:
        audit_inputs, validation = self.inputs, self.inputs.validation.rows
        is_correct = audit_inputs.original.predict(validation) == validation.y
        self._trial_context = TrialContext(
            audit_inputs.original,
            audit_inputs.train,
            audit_inputs.validation,
            is_correct,
            [audit_inputs.request],
            seed=0,
        )
        self._original_record = self.record_model(audit_inputs.original)
        self._retrained_records = [self.record_model(model) for model in self.retrained]
        self.set_brief_controls(self.brief_controls)

    def set_brief_controls(self, models: Sequence[Classifier]) -> None:
        """Attacks `models`, which replace `brief_controls`."""
        self.brief_controls = models
        self._brief_observations = [self._observe_model(model) for model in models]

    def record_model(self, model: Classifier) -> ModelRecord:
        """Measures and attacks `model`."""
        return ModelRecord(self._trial_context.measure_accuracies(model, step=0), self._observe_model(model))

    def judge_record(self, record: ModelRecord, retrained: Sequence[ModelRecord] = ()) -> AuditOutcome:
        """Compares `record` with the original, the controls, and any further `retrained` models."""
        original, retrained, finding = self._original_record, [*self._retrained_records, *retrained], None
        if record.observation and original.observation:
            controls = [*(reference.observation for reference in retrained), *self._brief_observations]
            finding = self.audit.find(
                record.observation, original.observation, list(filter(None, controls)), (), self.groups
            )
        evidence = VerdictEvidence(
            record.measurement,
            original.measurement,
            [reference.measurement for reference in retrained],
            finding,
            self.inputs.request.kind == "samples",
            class_names=self.class_names,
        )
        return AuditOutcome(evidence, VerdictFacts(is_collapsed=record.measurement["collapsed"]))

    def audit_model(self, model: Classifier) -> AuditOutcome:
        return self.judge_record(self.record_model(model))

    def _observe_model(self, model: Classifier) -> Observation | None:
        return self.audit.observe(model, self.inputs, verdict_only=True) if model.is_finite() else None
