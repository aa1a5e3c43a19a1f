"""The model of one run, read from the store or computed again, with the data that it was measured on."""

from dataclasses import dataclass, replace
from functools import cached_property

from orchestration.commands.export.index import format_run_key
from orchestration.commands.export.selection import SelectedRun
from orchestration.results.migrations import get_unchecked_reason
from orchestration.results.schema.details import TableDetails
from orchestration.results.schema.manifest import IndexedCell, ModelPart, SerializedObject
from orchestration.results.schema.results import CellKeys, ResultRow
from orchestration.results.stored_guarantees import load_weight_facts
from orchestration.results.table_id import TableId, get_cell_details, get_step
from orchestration.results.verdict_order import get_worst_step_row
from orchestration.stages.first_release import find_legacy_weights
from orchestration.stages.model_sources import RetentionPolicy, UnlearningModelSource
from orchestration.stages.references import MethodCode, MethodSetting, ModelRef, TrainingData
from orchestration.stages.user_code import UserCode
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request, Split
from unlearn_core.errors import InputError
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.guarantee import WeightFacts
from unlearn_core.pipeline.scoring import has_collapsed


@dataclass(frozen=True)
class StoredRun:
    """A selected run, with access to its models, its data and its measurements."""

    selected_run: SelectedRun
    workspace: Workspace
    code: dict[str, UserCode]
    """The user's own modules that the sweep used, by digest."""
    rows: list[ResultRow]
    """All of the sweep's rows."""
    details: TableDetails
    """The sweep's metrics for each run of this table."""

    @cached_property
    def weight_facts(self) -> WeightFacts:
        """What the sweep established about the model's tensors, for `decide_guarantee`."""
        facts = load_weight_facts(self.selected_run.table, self.cell)
        measured_contradictions = [
            reason for row in self._step_rows for reason in row.get("contradictions", ())
        ]
        return replace(
            facts, contradictions=list(dict.fromkeys([*facts.contradictions, *measured_contradictions]))
        )

    @property
    def has_public_weights(self) -> bool:
        """Whether a user's network was initialized without the data, and no evidence contradicts that."""
        table = self.selected_run.table
        has_caveat = self.weight_facts.contradictions or get_unchecked_reason(table, None)
        return table.get("public_weights", False) and not has_caveat

    @property
    def is_exact(self) -> bool:
        """Whether its method's result equals that of training without the data."""
        return self.cell["exact"] or self.starts_clean if self.cell else True

    @property
    def starts_clean(self) -> bool:
        """Whether its method retrains, with its own recipe, from weights that never saw the data."""
        return bool(self.cell and self.cell.get("starts_clean"))

    @property
    def has_new_backbone(self) -> bool:
        """Whether its method replaced the whole network, so that nothing of the original's is left."""
        return self.starts_clean and not self.selected_run.table.get("on_features")

    @property
    def is_user_trained(self) -> bool:
        """Whether the original is the user's own, which the sweep did not train."""
        return self.original_ref.data.validation_from is not None

    @property
    def worst_step_row(self) -> ResultRow:
        """The row with the worst verdict among the steps applied to the model."""
        return get_worst_step_row(self._step_rows)

    @property
    def _step_rows(self) -> list[ResultRow]:
        selected_row = self.selected_run.row
        previous_rows = [
            row
            for row in self.rows
            if (row["method"], row["budget"]) == (selected_row["method"], selected_row["budget"])
            and TableId.from_keys(row) == TableId.from_keys(selected_row)
            and get_step(row) < get_step(selected_row)
        ]
        return [*previous_rows, selected_row]

    @cached_property
    def architecture(self) -> Architecture:
        """The description of the whole model, including any frozen backbone."""
        return Architecture.model_validate(self.selected_run.table["architecture"])

    @cached_property
    def cell(self) -> IndexedCell | None:
        """The index's entry for the run's method, or None for the original and the retrained model."""
        row = self.selected_run.row
        if row["budget"] is None:
            return None
        cells = {(cell["method"], cell["budget"]): cell for cell in self.selected_run.table["cells"]}
        return cells[row["method"], row["budget"]]

    @cached_property
    def all_steps(self) -> tuple[Request, ...]:
        """Every step of the run's request, including those after the chosen one."""
        steps = self.selected_run.table["requests"][self.selected_run.request]
        return tuple(
            Request(
                step["kind"],
                tuple(step["items"]),
                step.get("harmful", False),
                tuple(step.get("duplicates", ())),
                tuple(step.get("test_rows", ())),
            )
            for step in steps
        )

    @property
    def steps(self) -> tuple[Request, ...]:
        """The steps applied to the model."""
        return (
            ()
            if self.selected_run.row["method"] == "original"
            else self.all_steps[: self.selected_run.step + 1]
        )

    @cached_property
    def original_ref(self) -> ModelRef:
        """The original as this row measured it: the full network, or its head on cached features."""
        serialized_ref, _ = self._original_entry
        data = serialized_ref["data"]
        pixels = data["pixels"] and ImagePreprocessing.model_validate(data["pixels"])
        return ModelRef(
            Architecture.model_validate(serialized_ref["architecture"]),
            RecordKey(serialized_ref["weights"]),
            TrainingData(data["train"], data["validation_from"], pixels),
        )

    @property
    def splits(self) -> tuple[Split, Split]:
        """The original's training split and its validation split."""
        return self.workspace.get_splits(self.original_ref.data)

    @property
    def test_split(self) -> Split:
        """The original's test split."""
        _, test_key = self._original_entry
        return self.workspace.get_test_split(test_key, self.original_ref.data)

    @property
    def original(self) -> Classifier:
        """The original, in the form that `original_ref` describes."""
        return self.workspace.get_model(self.original_ref.architecture, self.original_ref.weights)

    @property
    def original_sha256(self) -> str | None:
        """The hash of the original's weights, as the store holds them."""
        record = self.workspace.store.get_record(self.original_ref.weights)
        return record["tensors"]["sha256"] if record else None

    @property
    def reported_metrics(self) -> dict[str, float] | None:
        """The sweep's metrics for a method's run, or None for a baseline."""
        return self._get_metrics(self.selected_run.row) if self.cell else None

    @property
    def is_collapsed(self) -> bool:
        """Whether this run lost over half of the original's retain accuracy."""
        if not (run_metrics := self.reported_metrics):
            return False
        original_metrics = self._get_metrics({"method": "original", "budget": None})
        return has_collapsed(run_metrics["val_retain_acc"], original_metrics["val_retain_acc"])

    def _get_metrics(self, cell: CellKeys) -> dict[str, float]:
        selection = self.selected_run
        run_key = selection.table["request_names"][selection.request], selection.seed, selection.step + 1
        runs = get_cell_details(self.details, cell)["runs"]
        return next(run["metrics"] for run in runs if (run["request"], run["seed"], run["step"]) == run_key)

    def load_model(self) -> Classifier:
        """Returns the run's whole model, with its backbone even if the sweep worked on cached features."""
        model = self._load_measured_model()
        if self.architecture.backbone is None or self.original_ref.architecture.backbone:
            return model
        weights_key = self.selected_run.table["frozen_backbone"] or self.original_ref.weights
        backbone = self.architecture.backbone.build()
        backbone.load_state_dict(self.workspace.load_backbone_weights(RecordKey(weights_key)))
        return model.with_backbone(backbone)

    def _load_measured_model(self) -> Classifier:
        """Returns the model as the sweep measured it, running the method again if it was not stored."""
        architecture, selection = self.original_ref.architecture, self.selected_run
        if not self.steps:
            return self.original
        if not self.cell:
            weight_keys = selection.table["retrained"].get(format_run_key(selection.request, selection.seed))
            if weight_keys is None:
                raise InputError(f"no model was retrained with seed {selection.seed}", code="missing_run")
            return self.workspace.get_model(architecture, weight_keys[selection.step])
        source = UnlearningModelSource(
            self.original_ref,
            self.all_steps,
            selection.seed,
            self._setting,
            self.cell["workers"],
            RetentionPolicy(),
        )
        if (model := source.load_stored_model(self.workspace, selection.step)) is not None:
            return model
        if self.steps == self.all_steps and (key := find_legacy_weights(self.workspace.store, source)):
            return self.workspace.get_model(architecture, key)
        with self._setting.load_method() as method:
            context = self.workspace.build_trial_context(
                self.original_ref, self.steps, selection.seed, self._setting.public_weights_key
            )
            for result in context.apply_steps(method):
                model = result.model
        assert model is not None
        return model

    @property
    def _original_entry(self) -> tuple[SerializedObject, RecordKey]:
        """The stored form of the original's reference, and the key of its test split."""
        part: ModelPart = "whole" if self.steps else "top"
        if self.cell:
            part = self.cell["part"]
        reference, test_key = self.selected_run.table["originals"][part][str(self.selected_run.seed)]
        return reference, RecordKey(test_key)

    @cached_property
    def _setting(self) -> MethodSetting:
        assert self.cell
        code = self.cell["code"]
        # A row leaves out the options whose value is None.
        options = {**dict.fromkeys(self.cell["options"]), **self.selected_run.row["params"]}
        method = MethodCode(**code, user_code=self.code.get(code["source_digest"]))
        public_weights_key = self.cell.get("public")
        return MethodSetting(
            method, options, public_weights_key=RecordKey(public_weights_key) if public_weights_key else None
        )
