"""Checks a table's original and its preprocessing, so that no recommendation rests on a faulty model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestration.execution.scheduler import WorkflowStep
from orchestration.planning.cells import TablePlan
from orchestration.planning.models.planner import ModelJobPlanner
from orchestration.planning.resources.costs import WorkSize
from orchestration.stages.jobs import Job
from orchestration.stages.original_checks import PreprocessingCheckStage
from orchestration.store.records import RecordResult
from unlearn_core.metrics.chance import AccuracyEstimate, get_accuracy_if_unknown, is_at_chance_level
from unlearn_core.metrics.confusion import SparseConfusionMatrix
from unlearn_core.metrics.permutation import find_permutation
from unlearn_core.metrics.preprocessing_mismatch import MAX_SAMPLE_ROWS, PreprocessingMismatch, select_sample
from unlearn_core.models.hugging_face.repositories import is_published

# A table excludes the requests for classes that the original never learned, up to this fraction of them.
_MAX_EXCLUDED_FRACTION = 1 / 20
_MAX_NAMES_SHOWN = 10


@dataclass(frozen=True)
class OriginalCheckResult:
    problem: str | None = None
    """Why the table must end with no recommendation."""
    causes: Sequence[str] = ()
    """The likely causes of `problem`, in terms of the sweep file."""
    left_out: list[int] = field(default_factory=list)
    """The indices of the requests that the table excludes."""


def diagnose_originals(
    table: TablePlan, confusion_results: Mapping[int, RecordResult]
) -> OriginalCheckResult:
    """Checks each seed's original from its entry in `confusion_results`. One faulty seed ends `table`.

    Raises `InputError` if a user's trained model has its outputs in another order than was assumed.
    """
    train = {
        seed: SparseConfusionMatrix.from_counts(result["train"]) for seed, result in confusion_results.items()
    }
    validation = {
        seed: SparseConfusionMatrix.from_counts(result["validation"])
        for seed, result in confusion_results.items()
    }
    if table.models.dataset.arrives_trained:
        for result in confusion_results.values():
            _validate_output_order(
                table, SparseConfusionMatrix.from_counts(result["train"] + result["validation"])
            )
    if near_chance_seeds := [
        seed for seed in confusion_results if is_at_chance_level(validation[seed], train[seed])
    ]:
        seed = near_chance_seeds[0]
        return _diagnose_near_chance(table, near_chance_seeds, validation[seed], train[seed])
    if table.scenario.kind == "samples":  # rows that the original gets wrong may still have shaped it
        return OriginalCheckResult()
    return _diagnose_unknown_classes(table, train)


def _validate_output_order(table: TablePlan, confusion: SparseConfusionMatrix) -> None:
    names = table.models.dataset.catalog.classes
    if (permutation := find_permutation(confusion, len(names))) is None:
        return
    label, output = next(iter(permutation.moves.items()))
    reordered_names = json.dumps(
        [names[index] for index in permutation.compute_class_order(len(names))], ensure_ascii=False
    )
    raise table.models.variant.root.create_error(
        ["model", "classes"],
        f"the labels look like a permutation of the model's answers: {len(permutation.moves)} classes are "
        f"misplaced, and {names[label]!r}, for one, is answered as {names[output]!r}. Another order of its "
        f"outputs takes its accuracy from {permutation.accuracy_before:.1%} to "
        f"{permutation.accuracy_after:.1%}. If the labels are right, set model.classes: {reordered_names}",
        code="permuted_classes",
    )


def _describe_originals(table: TablePlan, seeds: Sequence[int]) -> str:
    if len(seeds) == len(table.models.sweep.seeds):
        return "the original"
    return f"the original of seed{'s' if len(seeds) > 1 else ''} {', '.join(map(str, seeds))}"


def _diagnose_near_chance(
    table: TablePlan, seeds: Sequence[int], validation: SparseConfusionMatrix, train: SparseConfusionMatrix
) -> OriginalCheckResult:
    accuracy = AccuracyEstimate.from_confusion(validation)
    constant_prediction = train.get_constant_prediction()
    message = (
        f"{_describe_originals(table, seeds)} is near chance: it gets {accuracy.value:.1%} of "
        f"{accuracy.rows:,.0f} validation rows right, where guessing gives {accuracy.chance:.1%}"
    )
    if constant_prediction is not None and constant_prediction >= 0:
        message += f", and it always answers {table.models.dataset.catalog.classes[constant_prediction]!r}"
    elif constant_prediction is not None:
        message += ", and its scores are not finite"
    if table.models.dataset.arrives_trained:
        causes = [
            "preprocessing other than it was trained with (model.image_size, model.preprocess)",
            "outputs in another order (model.classes)",
            "the wrong checkpoint (model.weights)",
        ]
    elif AccuracyEstimate.from_confusion(train).is_above_chance():
        causes = ["too little data to learn more than the training rows by heart"]
    else:
        causes = ["a recipe that does not train it (model.train: lr, epochs)"]
    input_kind = "features" if table.models.dataset.catalog.width else "images"
    causes += [
        f"{input_kind} that are blank or badly scaled",
        f"labels that do not belong to their {input_kind}",
    ]
    return OriginalCheckResult(message, causes)


def _diagnose_unknown_classes(
    table: TablePlan, train: Mapping[int, SparseConfusionMatrix]
) -> OriginalCheckResult:
    scenario, catalog = table.scenario, table.models.dataset.catalog
    is_subclass = scenario.kind == "subclasses"
    requested_items = [{item for step in steps for item in step.items} for steps in scenario.requests]
    if (
        model_directory := table.models.origin.directory
    ) and not is_subclass:  # its features may hold a class that it hides
        suppressed_labels = {
            label
            for label, name in enumerate(catalog.classes)
            if name in model_directory.metadata.deleted.classes
        }
        requested_items = [items - suppressed_labels for items in requested_items]
    unknown_accuracies: dict[int, float] = {}
    affected_seeds: dict[int, None] = {}
    for seed, confusion in train.items():
        for item in sorted(set().union(*requested_items)):
            accuracy = get_accuracy_if_unknown(confusion, item, is_subclass, len(catalog.classes))
            if accuracy is not None:
                unknown_accuracies.setdefault(item, accuracy)
                affected_seeds[seed] = None
    affected_requests = [
        request for request, items in enumerate(requested_items) if items & unknown_accuracies.keys()
    ]
    if len(affected_requests) <= _MAX_EXCLUDED_FRACTION * len(requested_items):
        return OriginalCheckResult(left_out=affected_requests)
    names = catalog.labels if is_subclass else catalog.classes
    descriptions = [
        f"{names[item]!r} ({accuracy:.1%} right)" for item, accuracy in unknown_accuracies.items()
    ]
    if len(descriptions) > _MAX_NAMES_SHOWN:
        descriptions[_MAX_NAMES_SHOWN:] = [f"and {len(descriptions) - _MAX_NAMES_SHOWN} more"]
    if table.models.dataset.arrives_trained:
        causes = ["a checkpoint that was not trained on it", "outputs in another order (model.classes)"]
    else:
        causes = ["too few training rows of it", "too short a recipe (model.train)"]
    return OriginalCheckResult(
        f"{_describe_originals(table, list(affected_seeds))} never knew {', '.join(descriptions)}, judged on "
        "the rows to forget, so a low accuracy afterwards would show nothing",
        [*causes, "wrong labels. Mend the original, or leave that out of `forget`"],
    )


def check_preprocessing(models: ModelJobPlanner) -> WorkflowStep[None]:
    """Raises `InputError` if the training rows show that a user's trained model has another preprocessing."""
    backbone, origin, inputs = models.architecture.backbone, models.origin, models.dataset
    if not (inputs.arrives_trained and backbone and backbone.pixels and backbone.own):
        return
    if models.is_single_request:  # `forget` has checked its data
        return
    config = models.sweep.model
    is_as_published = is_published(config.backbone or "") and config.weights in (None, "imagenet")
    if origin.task == "multi-label" or (is_as_published and not (config.preprocess or config.image_size)):
        return
    deleted_names = origin.directory.metadata.deleted.classes if origin.directory else ()
    deleted_labels = tuple(
        label for label, name in enumerate(inputs.catalog.classes) if name in deleted_names
    )
    model_ref, _ = models.plan_original(models.sweep.seeds[0], top_only=True)
    sample = select_sample(inputs.catalog.train, inputs.labels[0][0], deleted_labels)
    stage = PreprocessingCheckStage(
        models.architecture, model_ref.weights, model_ref.data.train, deleted_labels, *sample
    )
    work = WorkSize(inferred_rows=5 * MAX_SAMPLE_ROWS)
    (result,) = yield [
        Job(
            stage,
            models.estimate_cost(
                "models", "preprocessing", models.architecture, work, models.inference_resources
            ),
        )
    ]
    if result["mismatch"]:
        mismatch = PreprocessingMismatch(**result["mismatch"])
        message = mismatch.format_message(inputs.catalog.classes, is_imported=bool(origin.directory))
        raise models.variant.root.create_error(["model"], message, code="preprocessing_mismatch")
