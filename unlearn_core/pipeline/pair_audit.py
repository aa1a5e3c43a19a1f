"""Audits a pair of externally produced models, and verifies every claim about them that it can."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs
from unlearn_core.audits.controls import ESCALATED_SHARE, MIN_SCREENING_ROWS, SCREENING_SHARE
from unlearn_core.audits.findings import UNSETTLED_CODES, Finding
from unlearn_core.audits.groups import ForgetGroups
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.errors import InputError
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.auditing import Auditor, AuditOutcome, ControlTrainer, ModelRecord

_MIN_FORGET_ACCURACY, _MIN_GAIN_OVER_CHANCE = 1 / 3, 0.1
_MAX_CHECKED_ROWS = 500
_MIN_DECISIVE_RESIDUAL = 0.5
"""A model that is nearer to the controls than to the original may differ from them only in its recipe."""
_INPUT_HINT = "Check the order of the two models, the data, the order of the classes and the preprocessing"


@dataclass
class PairAudit:
    """Audits one model against its original, with controls and with retrained models that pass those.

    Args:
        case: The request, its data and the original.
        controls: Trains the negative controls. With None, there are none.
        retrained: Models that are claimed never to have seen the forget set, by their names in messages.
        progress: It is called with a line of text at the start of each step.
        class_names: The name in messages of each output. By default it is the index.
        groups: For samples, the groups to test alone.
    """

    inputs: AuditInputs
    controls: ControlTrainer | None
    retrained: Mapping[str, Classifier]
    progress: Callable[[str], None]
    class_names: Sequence[str] = ()
    groups: ForgetGroups | None = None
    notes: list[str] = field(default_factory=list, init=False)
    """The reason for each retrained model that was rejected."""

    def audit_model(self, model: Classifier) -> AuditOutcome:
        """Returns the audit of `model`. Input on which a verdict would mislead raises `InputError`."""
        for name in ("epochs", "trained_epochs") if self.controls else ():
            epochs = getattr(self.controls, name)
            if epochs is not None and not (isinstance(epochs, int | float) and 0 < epochs < math.inf):
                raise InputError(
                    f"the controls' {name} must be a number above 0, not {epochs!r}", code="invalid_value"
                )
        if self.retrained and not self.controls:
            raise InputError(
                "a retrained model is checked against the controls, so they cannot be left out",
                code="conflicting_options",
            )
        self._validate_original()
        self.progress("attacking the original and the model")
        auditor = Auditor(self.inputs, groups=self.groups, class_names=self.class_names)
        record = auditor.record_model(model)
        if self.controls is None:
            return auditor.judge_record(record)
        retraining_epochs = self.controls.get_retraining_epochs(self.inputs)
        if self._should_screen(retraining_epochs):
            self._train_controls(auditor, SCREENING_SHARE * retraining_epochs)
            outcome = auditor.judge_record(record)
            if outcome.verdict.name in ("recoverable", "did not forget", "collapsed") and not is_unsettled(
                outcome
            ):
                return outcome
        retrained = {name: auditor.record_model(reference) for name, reference in self.retrained.items()}
        schedule = [self.controls.get_total_epochs(self.inputs)]
        if self.controls.epochs is None:
            schedule.append(ESCALATED_SHARE * retraining_epochs)
        for total_epochs in schedule:
            self._train_controls(auditor, total_epochs)
            caveats = self._check_retrained_models(auditor, retrained)
            outcome = auditor.judge_record(
                record, [retrained[name] for name in retrained if name not in caveats]
            )
            if not is_unsettled(outcome, has_unused_retrained=bool(caveats)):
                break
        self.notes += [
            f"{name} was not used, since the controls cannot clear it: {reason}."
            for name, reason in caveats.items()
        ]
        missing_controls = f"{', '.join(caveats)} could not be cleared, and was not used" if caveats else None
        return outcome.with_facts(missing_controls=missing_controls)

    def _should_screen(self, retraining_epochs: float) -> bool:
        """Whether to try very short controls first. They can find a class, but never clear a model."""
        assert self.controls
        row_count = SCREENING_SHARE * retraining_epochs * len(self.inputs.train.rows)
        is_default = self.controls.epochs is None and not self.retrained
        return is_default and self.inputs.request.kind == "classes" and row_count >= MIN_SCREENING_ROWS

    def _train_controls(self, auditor: Auditor, total_epochs: float) -> None:
        assert self.controls
        models = replace(self.controls, epochs=total_epochs).train_controls(self.inputs, 0, self.progress)
        self.progress("attacking the controls")
        auditor.set_brief_controls(models)

    def _check_retrained_models(
        self, auditor: Auditor, retrained: Mapping[str, ModelRecord]
    ) -> dict[str, str]:
        """Returns a reason for each of `retrained` that the brief controls of `auditor` cannot clear.

        A retrained model that holds the data would raise every attack's baseline, and cause false passes.
        """
        caveats = {}
        for name, record in retrained.items():
            outcome = auditor.judge_record(record)
            finding, verdict = outcome.finding, outcome.verdict
            if finding is None or verdict.name == "collapsed":
                raise InputError(
                    f"{name} cannot stand for a retrained model: {verdict.reason}", code="unusable_control"
                )
            recognises_class = verdict.name == "did not forget" and self.inputs.request.kind == "classes"
            if (finding.outcome == "found" and not _has_small_residual(finding)) or recognises_class:
                raise InputError(
                    f"{name} is given as never trained on this data, but the audit finds the data in it: "
                    f"{verdict.reason if recognises_class else finding.reason}",
                    code="contaminated_control",
                )
            if finding.outcome != "clear":
                caveats[name] = finding.reason
        return caveats

    def _validate_original(self) -> None:
        """Raises `InputError` if the original misclassifies the data: any model would then seem to forget."""
        request = self.inputs.request
        parts, unseen = self.inputs.train.divide(request), self.inputs.validation.divide(request).retain
        if not len(parts.retain):
            raise InputError(
                "no training data would stay, so there is nothing to compare with", code="empty_retain_set"
            )
        if not len(unseen):
            raise InputError("the unseen data holds no rows of the classes that stay", code="no_unseen_rows")
        targets = {"the samples to forget": parts.forget}
        if request.kind == "classes":
            names = self.class_names or range(self.inputs.original.classes)
            targets = {
                f"the class {names[label]!r}": parts.forget.select(parts.forget.y == label)
                for label in request.items
            }
        for data_name, rows in targets.items():
            self._validate_accuracy(data_name, rows, _MIN_FORGET_ACCURACY)
        chance_accuracy = 1 / self.inputs.original.classes
        min_accuracy = chance_accuracy + _MIN_GAIN_OVER_CHANCE * (1 - chance_accuracy)
        self._validate_accuracy("the retained data", parts.retain, min_accuracy)
        self._validate_accuracy("the unseen data", unseen, min_accuracy)

    def _validate_accuracy(self, data_name: str, rows: DatasetView, min_accuracy: float) -> None:
        if not len(rows):
            raise InputError(f"the training data holds no rows of {data_name}", code="empty_forget_set")
        rows = rows.sample(_MAX_CHECKED_ROWS, seeds.generator("recognised"))
        accuracy = float((self.inputs.original.predict(rows) == rows.y).cpu().double().mean())
        if accuracy < min_accuracy:
            raise InputError(
                f"the model from before does not know {data_name}: it gets {accuracy:.1%} right. "
                f"{_INPUT_HINT}",
                code="unrecognised_data",
            )


def _has_small_residual(finding: Finding) -> bool:
    return finding.residual is not None and finding.residual.value < _MIN_DECISIVE_RESIDUAL


def is_unsettled(outcome: AuditOutcome, has_unused_retrained: bool = False) -> bool:
    """Returns whether longer controls could change the verdict of `outcome`."""
    finding, name = outcome.finding, outcome.verdict.name
    if finding and name == "recoverable":
        return _has_small_residual(finding)
    if finding is None or name not in ("inconclusive", "partly forgot"):
        return False
    return finding.code in UNSETTLED_CODES or has_unused_retrained
