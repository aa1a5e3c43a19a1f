"""Retrains a request's model from weights that never saw its rows, with `fresh` or the user's function.

The construction decides such a model's verdict, so no control is trained unless it can change that.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestration.commands.forget.epoch_schedule import ErrorRate, TrainingOutcome, select_next_epochs
from orchestration.planning.cells import TablePlan
from orchestration.search.diagnosis import diagnose_originals
from orchestration.stages.workspace import Workspace
from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs, Observation
from unlearn_core.audits.findings import Finding
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.deletion.audited_deletion import SelectedModel
from unlearn_core.deletion.checks import PredictionComparison
from unlearn_core.deletion.context import DeletionContext
from unlearn_core.deletion.retained_data import RetainedData
from unlearn_core.errors import InputError
from unlearn_core.methods import create_method
from unlearn_core.metrics.confusion import count_predictions
from unlearn_core.model_directory.receipt import MethodAttempt
from unlearn_core.models.classifier import MASKED_SCORE, Classifier, predict_classes
from unlearn_core.models.comparison import are_weights_equal, get_backbone_weights
from unlearn_core.models.heads import IdentityHead
from unlearn_core.models.lineage import is_derived_from
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.auditing import Auditor, AuditResult, ControlTrainer, build_audit_result
from unlearn_core.pipeline.construction import starts_clean
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.public_start import find_contradictions
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.pipeline.verdict import Verdict, VerdictEvidence, VerdictFacts, decide_verdict
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS
from unlearn_core.training.user_function import (
    ContradictionError,
    TrainingFunction,
    describe_trusted_function,
    train_with_function,
)

_MAX_DIAGNOSED_ROWS = 1000
_HARM_VERDICTS = ("did not forget", "partly forgot")
_LR_SCALES_ON_FEATURES = (1.0, 0.5, 2.0)
"""On features a training takes seconds, so its rate is tuned. On a network, more epochs help more."""
_SUSPECT_SCORE = 0.5
"""The fraction of the original's score from which an attack casts doubt on a training function."""


@dataclass(frozen=True)
class Candidate:
    """One retrained model, which has a backbone only if the request trains that."""

    method: str
    options: dict[str, Any]
    model: Classifier
    is_clean: bool
    """Whether it is clean by construction, and not only by its audit."""
    verdict: Verdict
    predictions: PredictionComparison
    """On the retained validation rows."""

    @property
    def accuracy(self) -> float:
        return self.predictions.compute_accuracy("").after

    @property
    def is_passing(self) -> bool:
        return self.verdict.name in PASSING_VERDICTS

    def to_attempt(self, epochs: float | None) -> MethodAttempt:
        return MethodAttempt(self.method, self.verdict.name, self.verdict.reason, None, self.accuracy, epochs)


class Retraining:
    """The retrainings of one request.

    Args:
        context: The request.
        data: Its rows.
        table: Describes the model and the rows to forget.
        workspace: Its store holds the table's decoded data and weights.
        progress: Is called with a line of text before each training.
    """

    def __init__(
        self,
        context: DeletionContext,
        data: RetainedData,
        table: TablePlan,
        workspace: Workspace,
        progress: Callable[[str], None],
    ) -> None:
        self._progress = progress
        self._context, self._data, self._table, self._workspace = context, data, table, workspace
        self._models, self._seed = table.models, context.options.seed or 0
        (self._request,) = table.scenario.requests[0]
        self._model_ref, self._test_key = self._models.plan_original(self._seed, top_only=False)
        self._trial_context = workspace.build_trial_context(
            self._model_ref, [self._request], self._seed, self._models.public_weights_key
        )
        self._original, self._train = self._trial_context.original, self._trial_context.train
        self._deleted_classes = [*context.classes, *context.earlier_classes]
        self.candidates: list[Candidate] = []
        self.is_time_limited = False
        """Whether the deadline has shortened or prevented a training."""

    def validate_original(self) -> None:
        """Raises `InputError` if the input model is near chance, or its outputs are in another order."""
        train = self._train
        is_sampled = torch.zeros(len(train.rows), dtype=torch.bool, device=train.rows.device)
        for mask in (is_forgotten := train.get_forget_mask(self._request), ~is_forgotten):
            indices = mask.nonzero()[:, 0]
            order = torch.randperm(len(indices), generator=seeds.generator("diagnosis"))
            is_sampled[indices[order[:_MAX_DIAGNOSED_ROWS].to(indices.device)]] = True
        confusion = {
            "train": count_predictions(self._original, train.select(is_sampled)),
            "validation": count_predictions(self._original, self._trial_context.validation),
        }
        if problem := diagnose_originals(self._table, {self._seed: confusion}).problem:
            raise InputError(f"{problem}. Check the model and the data", code="unusable_original")

    @cached_property
    def weight_facts(self) -> WeightFacts:
        """What is established about any retrained model's tensors, before one is trained."""
        facts, check = self._models.get_weight_facts("retrained"), self._models.public_start_check
        contradictions = list(find_contradictions(self._workspace.get_or_build(check))) if check else []
        function = self._context.options.train
        trusted = [describe_trusted_function(function.reference, function.source_digest)] if function else []
        return replace(
            facts, trusted=[*facts.trusted, *trusted], contradictions=[*facts.contradictions, *contradictions]
        )

    @property
    def has_doubts(self) -> bool:
        """Whether a fact about the initial weights prevents every method from passing."""
        return bool(decide_guarantee(RowFacts(), self.weight_facts).doubts)

    def iter_attempts(self, deadline: float, may_approximate: bool) -> Iterator[MethodAttempt]:
        """Trains until a longer training cannot change the result, and yields each attempt as it finishes.

        Args:
            deadline: The `time.monotonic()` by which later trainings must end. The first always finishes.
            may_approximate: Whether `potion-retrain` may follow if `fresh` learns a harm again.
        """
        options = self._context.options
        if self.has_doubts:
            yield _build_failed_attempt(
                options.train.reference if options.train else "fresh", self.weight_facts
            )
        elif options.train:
            yield self._attempt_function(options.train)
        else:
            # Under a deadline, a short training first measures the speed.
            trained_epochs = self._context.trained_epochs if deadline == math.inf else None
            epochs = options.method_options.get("epochs") or select_next_epochs([], trained_epochs)
            yield from self._iter_method_attempts("fresh", epochs, deadline)
            if may_approximate and (last := self.candidates[-1]).verdict.name in _HARM_VERDICTS:
                if time.monotonic() < deadline:
                    yield from self._iter_method_attempts("potion-retrain", last.options["epochs"], deadline)
                else:
                    self.is_time_limited = True

    @property
    def clean_candidates(self) -> list[Candidate]:
        """The finite candidates that are clean by construction, from the most accurate."""
        clean = (item for item in self.candidates if item.is_clean and item.model.is_finite())
        return sorted(clean, key=lambda candidate: -candidate.accuracy)

    def select_model(self) -> SelectedModel | None:
        """Returns the most accurate passing candidate, or None if none has passed."""
        passing = [candidate for candidate in self.candidates if candidate.is_passing]
        if not passing:
            return None
        best = max(passing, key=lambda candidate: candidate.accuracy)
        full_original = self._workspace.load_model(self._models.architecture, self._model_ref.weights)

        def attach_backbone(model: Classifier) -> Classifier:
            if model.has_backbone:
                return model
            return model.with_backbone(full_original.backbone, full_original.autocast)

        def compare_predictions(model: Classifier) -> PredictionComparison:
            rows = self._workspace.get_test_split(self._test_key, self._model_ref.data).rows
            return PredictionComparison.from_models(rows, self._original, self._select_part(model)).to_cpu()

        def audit_model(model: Classifier) -> AuditResult:
            if self._request.harmful:
                return build_audit_result(*self._judge_harm(self._select_part(model), best.is_clean))
            finding = self._run_quick_attacks(self._select_part(model)) if len(self._data.forget) else None
            return build_audit_result(best.verdict, finding)

        return SelectedModel(
            best.method,
            best.options,
            {**build_audit_result(best.verdict, None)},
            attach_backbone(best.model),
            full_original,
            [attach_backbone(candidate.model) for candidate in self.clean_candidates[:1]],
            self._models.learns_features,
            has_new_backbone=best.is_clean and not self._models.on_features,
            weight_facts=self.weight_facts,
            compare_on_test=compare_predictions,
            audit_again=audit_model,
        )

    def _select_part(self, model: Classifier) -> Classifier:
        return model if self._original.has_backbone else model.without_backbone()

    def _iter_method_attempts(
        self, method: str, epochs: float | None, deadline: float
    ) -> Iterator[MethodAttempt]:
        """Trains with `method` for `epochs`, and then for as long as the gap that is left requires."""
        fixed_options, outcomes = self._context.options.method_options, list[TrainingOutcome]()
        while epochs:
            self._progress(f"training {method} for {epochs:g} epochs")
            start_time = time.monotonic()
            self.candidates.append(
                candidate := self._train_method(method, {**fixed_options, "epochs": epochs})
            )
            seconds_per_epoch = (time.monotonic() - start_time) / epochs
            yield candidate.to_attempt(epochs)
            # Harm that remains comes from unlisted rows, which a longer training learns too.
            if "epochs" in fixed_options or candidate.verdict.name in (*_HARM_VERDICTS, "inconclusive"):
                return
            outcomes.append(TrainingOutcome(epochs, self._find_largest_gap(candidate), candidate.is_passing))
            epochs = select_next_epochs(outcomes, self._context.trained_epochs)
            if epochs and (affordable_epochs := (deadline - time.monotonic()) / seconds_per_epoch) < epochs:
                self.is_time_limited = True
                epochs = int(affordable_epochs) if affordable_epochs >= outcomes[-1].epochs + 1 else None

    def _train_method(self, method_name: str, options: dict[str, Any]) -> Candidate:
        is_tuned = not (self._context.model_directory.metadata.network or "lr_scale" in options)
        request = replace(
            UnlearningRequest.from_split(
                self._train, self._request, validation=self._trial_context.validation
            ),
            new_model=self._trial_context.new_model,
        )
        candidates = []
        for tuned_options in [{"lr_scale": scale} for scale in _LR_SCALES_ON_FEATURES] if is_tuned else [{}]:
            method = create_method(method_name, {**options, **tuned_options})
            result = apply_method(method, self._original, request, self._seed)
            candidates.append(
                self._judge_model(method_name, result.options, result.model, starts_clean(type(method)))
            )
        return max(candidates, key=lambda candidate: (candidate.is_passing, candidate.accuracy))

    def _attempt_function(self, function: TrainingFunction) -> MethodAttempt:
        self._progress(f"training with {function.reference}")
        try:
            model = self._train_with_function(function)
            self._check_with_attacks(model)
        except ContradictionError as error:
            reason = f"{function.reference} is said to use only its arguments, but {error}"
            facts = replace(self.weight_facts, contradictions=[reason])
            self._context.receipt.record_guarantee(decide_guarantee(RowFacts(), facts))
            return _build_failed_attempt(function.reference, facts)
        self.candidates.append(
            self._judge_model(function.reference, {"seed": self._seed}, model, is_clean=True)
        )
        return self.candidates[-1].to_attempt(self._context.trained_epochs)

    def _train_with_function(self, function: TrainingFunction) -> Classifier:
        """Returns the function's model, with the outputs of deleted classes masked."""
        models, parts = self._models, self._train.divide(self._request)
        # Two versions that began from the same random weights would look derived from each other.
        initial_seed = seeds.derive_seed(self._seed, self._context.receipt.model_before or "")
        model = self._workspace.build_initial_model(
            self._model_ref.architecture, models.public_weights_key, initial_seed
        ).to(self._workspace.device)
        public_weights = get_backbone_weights(model.clone()) if models.public_weights_key else None
        train_with_function(
            function,
            model,
            parts.retain,
            self._data.row_names.select(models.dataset.catalog.train.rows),
            self._seed,
            withheld=[parts.forget, self._trial_context.validation.rows],
            withheld_files=[*self._data.list_paths(), *_list_model_files(self._context)],
        )
        # Honest heads on the same features correlate, so only a copy of the layers after the backbone counts.
        head_weights, original_head_weights = (
            dict[str, Tensor](network.without_backbone().named_parameters())
            for network in (model, self._original)
        )
        if (head_weights and are_weights_equal(head_weights, original_head_weights)) or is_derived_from(
            get_backbone_weights(model), get_backbone_weights(self._original), public_weights
        ):
            raise ContradictionError(
                "its weights resemble the input model's. If it loads public weights, give those in "
                "--began-from instead; if it draws the initial weights again, try another --seed"
            )
        if not isinstance(model.head, IdentityHead):  # which has no row to erase
            model.masked[self._deleted_classes] = True
        return model

    def _check_with_attacks(self, model: Classifier) -> None:
        """Raises `ContradictionError` if an audit with controls finds the request's rows in `model`."""
        if self._request.harmful or not len(self._data.forget):
            return
        finding = self._run_quick_attacks(model)
        is_suspect = self._request.kind == "samples" and any(
            attack.has_power and attack.normalized_score > _SUSPECT_SCORE for attack in finding.attacks
        )
        if is_suspect or finding.outcome == "found":
            audited = (
                Auditor(self._audit_inputs, brief_controls=self._brief_controls).audit_model(model).finding
            )
            attacks = audited.attacks if audited and audited.outcome == "found" else ()
            for attack in attacks:
                # On easy data, honest trainings differ on `transfer` from chance to the original's score.
                if attack.name != "transfer" and attack.residual and attack.residual.value > _SUSPECT_SCORE:
                    raise ContradictionError(str(attack))

    @cached_property
    def _brief_controls(self) -> list[Classifier]:
        build_model = self._trial_context.new_model
        assert build_model
        trainer = ControlTrainer(
            lambda seed: build_model(seed).model,
            self._models.control_initialization,
            trained_epochs=self._context.trained_epochs,
        )
        return trainer.train_controls(self._audit_inputs, 0, self._progress)

    def _judge_model(
        self, method: str, options: dict[str, Any], model: Classifier, is_clean: bool
    ) -> Candidate:
        rows = self._validation_rows
        predictions = PredictionComparison(
            rows.y, predict_classes(self._original_scores), model.predict(rows)
        ).to_cpu()
        facts = _build_verdict_facts(self.weight_facts)
        verdict = decide_verdict(None, facts)
        if self._request.harmful and model.is_finite():
            verdict, _ = self._judge_harm(model, is_clean)
        # Remaining harm comes before damage, since it tells that no longer training can pass.
        damage = self._context.checks.describe_damage(predictions, "validation data", is_search=True)
        if verdict.name in PASSING_VERDICTS and damage:
            verdict = decide_verdict(None, replace(facts, output_damage=damage))
        return Candidate(method, options, model, is_clean, verdict, predictions)

    def _judge_harm(self, model: Classifier, is_clean: bool) -> tuple[Verdict, Finding]:
        """Returns the verdict on the harm that remains in `model`, whatever its accuracy."""
        find = partial(Recovery().find, observation := self._observe_model(model), self._original_observation)
        finding = find([], ())
        # A control can excuse only a rate near chance. So none is trained unless this model's own would.
        if finding.outcome != "clear" and find([observation], ()).outcome != finding.outcome:
            finding = find([self._observe_model(control) for control in self._brief_controls], ())
        measurement, facts = (
            self._trial_context.measure_accuracies(model, 0),
            _build_verdict_facts(self.weight_facts),
        )
        evidence = VerdictEvidence(measurement, measurement, (), finding, is_harmful=True)
        return decide_verdict(evidence, facts if is_clean else VerdictFacts()), finding

    @cached_property
    def _validation_rows(self) -> DatasetView:
        """The validation rows of the classes that stay."""
        rows = self._trial_context.validation.rows
        return rows.select(~torch.isin(rows.y, rows.y.new_tensor(self._deleted_classes)))

    @cached_property
    def _original_scores(self) -> Tensor:
        return self._original.over(self._validation_rows)

    def _find_largest_gap(self, candidate: Candidate) -> ErrorRate:
        """Returns the plain or the balanced error rate of `candidate`, whichever has the larger excess.

        The reference is the original without the deleted outputs, which is about as accurate as a retraining.
        """
        deleted_classes = self._validation_rows.y.new_tensor(self._deleted_classes)
        reference = predict_classes(self._original_scores.index_fill(1, deleted_classes, MASKED_SCORE)).cpu()
        labels, error_rates = candidate.predictions.labels, []
        for row_weights in (torch.ones(len(labels)), 1 / labels.bincount()[labels]):
            weights = row_weights / row_weights.sum()
            error, reference_error = (
                float(weights[predicted != labels].sum())
                for predicted in (candidate.predictions.after, reference)
            )
            variance = abs(reference_error * (1 - reference_error)) * float(weights.square().sum())
            error_rates.append(ErrorRate(error, reference_error, math.sqrt(variance)))
        return max(error_rates, key=lambda error_rate: error_rate.excess)

    @cached_property
    def _audit_inputs(self) -> AuditInputs:
        harm = self._table.scenario.harm
        return build_audit_inputs(
            self._request,
            self._train,
            self._trial_context.validation,
            self._original,
            self._models.learns_features,
            self._workspace.get_or_build(harm) if harm else None,
        )

    @cached_property
    def _original_observation(self) -> Observation:
        return self._observe_model(self._original)

    def _observe_model(self, model: Classifier) -> Observation:
        return Recovery().run_quick_attacks(model, self._audit_inputs)

    def _run_quick_attacks(self, model: Classifier) -> Finding:
        """Attacks `model` beside the original, with no control."""
        return Recovery().find(self._observe_model(model), self._original_observation, [], ())


def _build_verdict_facts(weight_facts: WeightFacts) -> VerdictFacts:
    return VerdictFacts(decide_guarantee(RowFacts(), weight_facts), "retrained")


def _build_failed_attempt(method: str, weight_facts: WeightFacts) -> MethodAttempt:
    """Returns the attempt of a model whose `weight_facts` block its guarantee."""
    verdict = decide_verdict(None, _build_verdict_facts(weight_facts))
    return MethodAttempt(method, verdict.name, verdict.reason, None, None, None)


def _list_model_files(context: DeletionContext) -> list[Path]:
    """Returns the files of the input model, and those of its earlier versions that are known."""
    directory = context.model_directory
    locations = [
        Path(location.removeprefix(prefix))
        for location in directory.metadata.copies
        for prefix in ("the checkpoint ", "the model folder ")
        if location.startswith(prefix)
    ]
    return [
        path
        for location in filter(None, (directory.source, *locations))
        for path in (location, *location.glob("*.pt"), *location.glob("*.safetensors"))
        if path.is_file()
    ]
