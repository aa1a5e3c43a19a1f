"""Audits one model directory against another, whichever tool produced the models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs
from unlearn_core.audits.controls import ControlMode, plan_controls
from unlearn_core.audits.groups import ForgetGroups
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.data.class_names import build_class_index
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.ids.sample_lists import SampleList
from unlearn_core.data.sharded_array import MAX_RESIDENT_BYTES
from unlearn_core.data.splits import Request
from unlearn_core.deletion.checking import alignment, refit
from unlearn_core.deletion.checking.audit_rows import open_train_and_test, select_audit_rows
from unlearn_core.deletion.checking.result import DirectoryAuditResult, summarize_accuracies
from unlearn_core.deletion.checking.weight_provenance import WeightProvenance
from unlearn_core.deletion.options import parse_class_indices
from unlearn_core.deletion.request_data import (
    report_all_unreadable_images,
    resolve_columns,
    validate_preprocessing,
)
from unlearn_core.errors import InputError
from unlearn_core.hardware import select_device, select_precision
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.comparison import (
    are_weights_equal,
    get_backbone_weights,
    load_backbone_weights,
    reorder_outputs,
)
from unlearn_core.models.outputs import find_most_changed_output
from unlearn_core.pipeline.auditing import ControlTrainer
from unlearn_core.pipeline.guarantee import RowFacts, WeightFacts, decide_guarantee
from unlearn_core.pipeline.pair_audit import PairAudit
from unlearn_core.pipeline.verdict import DamageLimits
from unlearn_core.training.initialization import InitializationKind, build_initial_model, clone_reinitialized
from unlearn_core.training.user_function import (
    ContradictionError,
    RowNames,
    TrainingFunction,
    train_with_function,
)


@dataclass(frozen=True)
class AuditOptions:
    """The options of `unlearn audit`."""

    data: Path
    classes: Sequence[str] = ()
    ids: Sequence[Path] = ()
    retrained: Sequence[Path] = ()
    columns: dict[str, str] = field(default_factory=dict)
    controls: ControlMode = "auto"
    control_epochs: float | None = None
    skip_unreadable: bool = False
    """Whether to skip the images that cannot be decoded."""
    trained_epochs: int | None = None
    """The length of the original's training, which sizes the controls. By default `import` stored it."""
    train: TrainingFunction | None = None
    """The user's own training. Its model is checked and then used as one of `retrained` is."""


def audit_model_directories(
    before: Path, after: Path, options: AuditOptions, progress: Callable[[str], None]
) -> DirectoryAuditResult:
    """Audits the model directory `after`, and changes nothing. Bad input raises `InputError`.

    Args:
        before: The model that was trained on the data.
        after: The model that is claimed to have forgotten some of it.
        options: The data, what was to be forgotten, and the controls.
        progress: It is called with a line of text at the start of each step.
    """
    if bool(options.classes) == bool(options.ids):
        raise InputError(
            "name what was to be forgotten with either --classes or --ids", code="missing_request"
        )
    if options.controls == "never" and options.control_epochs is not None:
        raise InputError("--control-epochs has no effect with --controls never", code="conflicting_options")
    if options.controls == "never" and options.train:
        raise InputError(
            "the model of --train is checked against the controls, so it is not for --controls never",
            code="conflicting_options",
        )
    paths = {"BEFORE": before, "AFTER": after, **{f"--retrained {path}": path for path in options.retrained}}
    progress("opening the models and the data")
    model_directories = {name: ModelDirectory.from_path(path) for name, path in paths.items()}
    with report_all_unreadable_images([options.data], model_directories["BEFORE"].metadata, options.columns):
        return _DirectoryAudit(model_directories, options, progress).run()


class _DirectoryAudit:
    def __init__(
        self,
        model_directories: dict[str, ModelDirectory],
        options: AuditOptions,
        progress: Callable[[str], None],
    ) -> None:
        self._model_directories, self._options, self._progress = model_directories, options, progress
        self._before = model_directories["BEFORE"]
        self._after = model_directories["AFTER"]
        self._provenance = WeightProvenance()
        metadata = self._before.metadata
        self._output_orders = {
            name: alignment.match_outputs(name, directory.metadata, metadata)
            for name, directory in model_directories.items()
        }
        for name, model_directory in model_directories.items():
            alignment.validate_same_inputs(name, model_directory.metadata, metadata)
        self._classes = parse_class_indices(options.classes, build_class_index(metadata.classes))
        columns = resolve_columns(metadata, options.columns)
        tags = self._classes if metadata.task == "multi-label" else ()
        source = open_train_and_test(options.data, metadata, columns, options.skip_unreadable, tags)
        assert source.train
        self._metadata = metadata = alignment.resolve_intensity_range(
            list(model_directories.values()), source.train
        )
        sample_lists = SampleList.read_all(options.ids, columns)
        self._rows = select_audit_rows(
            source, metadata, {"BEFORE": self._before, "AFTER": self._after}, self._classes, sample_lists
        )
        for name, model_directory in model_directories.items():
            alignment.validate_retained_outputs(
                name, model_directory.metadata, metadata, self._rows.deleted_classes
            )
        self._train, self._notes = self._rows.train.to_dataset(), list(self._rows.notes)
        self._is_frozen = self._has_shared_clean_backbone()
        if metadata.pixels and not self._train.pixels and not self._is_frozen:
            raise InputError(
                f"{source.name} holds features, and the models' backbone may have been trained on this data, "
                "so it must be attacked too. Give the images",
                code="needs_images",
            )

    def run(self) -> DirectoryAuditResult:
        self._validate_original_ledger()
        validate_preprocessing(
            self._before, self._rows.train, set(self._rows.deleted_classes) - set(self._classes)
        )
        models = self._align_models()
        audit_inputs = self._create_audit_inputs(models.pop("BEFORE"))
        after, control_trainer = models.pop("AFTER"), self._create_control_trainer(audit_inputs)
        if function := self._options.train:
            models[f"the model of --train {function.reference}"] = self._train_with_function(
                function, audit_inputs
            )
        pair_audit = PairAudit(
            audit_inputs,
            control_trainer,
            models,
            self._progress,
            self._metadata.classes,
            self._list_groups(audit_inputs.request),
        )
        outcome = pair_audit.audit_model(after)
        is_refit = not outcome.facts.is_collapsed and self._is_refit()
        duplicate_ids = [] if is_refit or self._classes else self._rows.retained_duplicate_ids
        guarantee = decide_guarantee(RowFacts(duplicate_ids), WeightFacts("refit" if is_refit else None))
        outcome = outcome.with_facts(
            guarantee=guarantee,
            construction="verified_refit" if is_refit else None,
            output_damage=self._find_output_damage(audit_inputs, after),
        )
        return {
            **outcome.to_dict(),
            "classes": [self._metadata.classes[label] for label in self._classes],
            "accuracy": summarize_accuracies(outcome, self._metadata.classes),
            "notes": [*self._notes, *self._provenance.notes, *pair_audit.notes],
            "not_tested": self._list_untested(outcome.verdict.name == "exact"),
        }

    def _list_groups(self, request: Request) -> ForgetGroups | None:
        """Returns the groups of the rows of `request`, whose indices may be those of extracted features."""
        if self._classes:
            return None
        groups = ForgetGroups.from_table(
            self._rows.train.sample_table, np.flatnonzero(self._rows.forget).tolist()
        )
        return replace(groups, names=dict(zip(request.items, groups.names.values(), strict=True)))

    def _find_output_damage(self, audit_inputs: AuditInputs, after: Classifier) -> str | None:
        """Describes damage to the retained outputs of a multi-label `after`. Attacks read only the argmax."""
        if self._metadata.task != "multi-label":
            return None
        rows, limit = audit_inputs.validation.rows, DamageLimits().overall
        output, changed_fraction = find_most_changed_output(
            audit_inputs.original.over(rows), after.over(rows), self._rows.deleted_classes
        )
        if changed_fraction > limit:
            output_name = self._metadata.classes[output]
            return f"{changed_fraction:.1%} of the answers of {output_name!r} on unseen rows have changed"
        self._notes.append(
            f"Of the multi-label outputs that stay, at most {changed_fraction:.1%} of the answers have "
            "changed."
        )
        return None

    def _has_shared_clean_backbone(self) -> bool:
        """Whether all models have the same backbone, and it cannot have seen the data."""
        first = self._before
        return self._provenance.has_clean_backbone(first) and all(
            self._get_network_signature(directory) == self._get_network_signature(first)
            and are_weights_equal(get_backbone_weights(directory.model), get_backbone_weights(first.model))
            for directory in self._model_directories.values()
        )

    @staticmethod
    def _get_network_signature(model_directory: ModelDirectory) -> object:
        network = model_directory.metadata.network
        return network and (network.name, network.pixels)

    def _validate_original_ledger(self) -> None:
        """Raises `InputError` if BEFORE's ledger has no forget row. Image features vary with the hardware."""
        if self._before.ledger and not self._train.pixels and self._rows.forget.any():
            forget = self._train.select(torch.from_numpy(self._rows.forget))
            if not len(refit.select_fitted_rows(self._before, forget)):
                raise InputError(
                    "BEFORE's ledger says that it was trained on none of the rows to forget, so there is "
                    "nothing to audit. Check the order of the two models, and the data",
                    code="empty_forget_set",
                )

    def _align_models(self) -> dict[str, Classifier]:
        """Returns each directory's model with the original's inputs and outputs, on the best device."""
        models = {
            name: reorder_outputs(directory.model, self._output_orders[name])
            for name, directory in self._model_directories.items()
        }
        preprocessings = [directory.metadata.pixels for directory in self._model_directories.values()]
        if self._is_frozen:
            models = {name: model.without_backbone() for name, model in models.items()}
        elif len({(pixels.mean, pixels.std) for pixels in preprocessings if pixels}) > 1:
            models = {
                name: alignment.renormalize_model(
                    model, self._model_directories[name].metadata, self._metadata
                )
                for name, model in models.items()
            }
        return {name: model.to(select_device()) for name, model in models.items()}

    def _create_audit_inputs(self, original: Classifier) -> AuditInputs:
        rows, device = self._rows, select_device()
        train = self._train.select(torch.from_numpy(rows.forget | rows.retain))
        unseen = rows.unseen.to_dataset()
        train, unseen = _move_to_device(device, train), _move_to_device(device, unseen)
        if self._is_frozen and (train.pixels or not self._metadata.pixels):
            full_model = self._before.model.clone().to(device)
            train, unseen = full_model.extract_features(train), full_model.extract_features(unseen)
        forget_indices = train.index.cpu()[rows.forget[rows.forget | rows.retain]]
        request = (
            Request("classes", tuple(self._classes))
            if self._classes
            else Request("samples", tuple(forget_indices.tolist()))
        )
        is_head_only = self._is_frozen and all(
            map(self._provenance.has_clean_neck, (self._before, self._after))
        )
        return build_audit_inputs(request, train, unseen, original, learns_features=not is_head_only)

    def _create_control_trainer(self, audit_inputs: AuditInputs) -> ControlTrainer | None:
        options, architecture = self._options, self._metadata.to_architecture()
        if options.controls == "never":
            return None
        if self._is_frozen:
            architecture = architecture.without_backbone()
        # A ridge fit would train no features.
        if architecture.head == "ridge" and audit_inputs.learns_features:
            architecture = architecture.model_copy(update={"head": "sfx-ce", "ridge": None})
        backbone = architecture.backbone
        public_weights = self._provenance.load_published_weights(self._metadata) if backbone else None

        def create_model(seed: int) -> Classifier:
            model = architecture.build(seed)
            model.autocast = model.autocast and select_precision(select_device()) == "bfloat16"
            if public_weights:
                return load_backbone_weights(model, public_weights)
            # A user's factory may load weights.
            return clone_reinitialized(model, seed) if backbone and backbone.own else model

        start: InitializationKind = "scratch" if backbone and backbone.pixels else "frozen"
        control_trainer = ControlTrainer(
            create_model,
            "pretrained" if public_weights else start,
            options.control_epochs,
            options.trained_epochs or self._metadata.trained_epochs,
        )
        plan = plan_controls(
            control_trainer.start,
            control_trainer.get_total_epochs(audit_inputs),
            int(self._rows.retain.sum()),
            mode=options.controls,
            is_required=bool(options.retrained or options.train) or options.control_epochs is not None,
            is_affordable=lambda _: backbone is None,
        )
        if plan.skip_reason:
            self._notes.append(
                f"No controls were trained, since they would take {plan.row_count:,.0f} rows through the "
                "network, and without them a model can fail but cannot pass. --controls always trains them."
            )
            self._progress(self._notes[-1])
            return None
        return control_trainer

    def _train_with_function(self, function: TrainingFunction, audit_inputs: AuditInputs) -> Classifier:
        """Returns the model that `function` trains on the retained rows. It starts as the controls do."""
        self._progress(f"training with {function.reference}")
        architecture, rows, seed = (
            self._metadata.to_architecture(),
            self._rows,
            seeds.derive_seed("audit function"),
        )
        if architecture.head == "ridge":
            raise InputError(
                "a ridge head is fitted in closed form, so it takes no --train", code="inapplicable_option"
            )
        if self._is_frozen:
            architecture = architecture.without_backbone()
        model = build_initial_model(architecture, seed, None)
        if architecture.backbone and (
            public_weights := self._provenance.load_published_weights(self._metadata)
        ):
            load_backbone_weights(model, public_weights)
        parts, names = (
            audit_inputs.train.divide(audit_inputs.request),
            RowNames.from_tables(rows.train.sample_table),
        )
        if parts.retain.source.shape[0] < len(names.ids):  # features were extracted from only these rows
            names = names.select(np.flatnonzero(rows.forget | rows.retain))
        try:
            train_with_function(function, model.to(select_device()), parts.retain, names, 0, [parts.forget])
        except ContradictionError as error:
            raise error.to_input_error(function.reference) from error
        return model

    def _is_refit(self) -> bool:
        after, provenance = self._after, self._provenance
        if after.ledger is None:
            return False
        self._progress("fitting the ridge head again")
        mismatch: str | None = "the layers before its head may have been trained on this data"
        if provenance.has_clean_backbone(after) and provenance.has_clean_neck(after):
            output_by_label = np.array(
                [-1 if output is None else output for output in self._output_orders["AFTER"]]
            )
            rows = self._train.relabel(torch.from_numpy(output_by_label[self._train.y.numpy()]))
            rows = after.to_training_features(replace(rows, pixels=rows.pixels and after.metadata.pixels))
            mismatch = refit.find_refit_mismatch(after, rows, self._rows.forget | self._rows.copies)
        if mismatch:
            self._notes.append(f"AFTER has a ridge head, but is not shown to be exact: {mismatch}.")
        return mismatch is None

    def _list_untested(self, is_exact: bool) -> list[str]:
        untested = ["Copies of the data or of the old model elsewhere, and rows that --data does not hold."]
        if not is_exact:
            untested.append("Stronger attacks than these, such as those with many shadow models.")
        if self._provenance.load_published_weights(self._metadata):
            untested.append(
                "What the published backbone learnt from its own training data, which may be alike."
            )
        return untested


def _move_to_device(device: torch.device, rows: DatasetView) -> DatasetView:
    source = rows.source
    if isinstance(source, torch.Tensor) and source.nbytes <= MAX_RESIDENT_BYTES:
        source = source.to(device)
    return DatasetView(source, rows.index.to(device), rows.y.to(device), rows.pixels)
