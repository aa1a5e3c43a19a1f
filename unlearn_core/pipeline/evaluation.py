"""Evaluates a model on a request, with one pass over the data for all metrics."""

from collections.abc import Sequence

from unlearn_core import seeds
from unlearn_core.audits import AUDITS
from unlearn_core.data.splits import ForgetRetainSplit, RequestKind, get_sibling_mask
from unlearn_core.metrics.base import LatestRequestMasks, Measurement, MetricContext
from unlearn_core.metrics.info import FINDING_METRICS, MetricInfo
from unlearn_core.metrics.outputs import ModelOutputs
from unlearn_core.metrics.registry import METRICS
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.scoring import Scorer

_MAX_RETAIN_ROWS = 50_000
# The pipeline reports these itself, because they come from a run and not from a model's outputs.
_RUN_METRICS = (
    MetricInfo(
        "val_score",
        "score",
        "rate",
        "higher",
        meaning="Validation retain accuracy less twice the miss on the forget set. Tuning raises it.",
        bounds=(None, 1),
    ),
    MetricInfo(
        "cost",
        "cost",
        "rate",
        "lower",
        column=85,
        meaning="The work of one request as a share of one retraining's, without tuning and audits.",
        bounds=(0, None),
    ),
    MetricInfo("network_rows", "forward passes of one row", "count", "lower"),
    MetricInfo("rows_read", "rows that the method was handed", "count", "lower"),
    MetricInfo(
        "request_s", "time", "seconds", "lower", column=90, meaning="The time that one request takes."
    ),
    MetricInfo(
        "setup_s",
        "set-up",
        "seconds",
        "lower",
        column=100,
        meaning="The time of work that all requests share.",
    ),
    MetricInfo("train_s", "training time", "seconds", "lower"),
)


def describe_metrics() -> dict[str, MetricInfo]:
    """Returns the description of every number that a metric, an audit or a run reports, by its name."""
    infos = [info for metric in METRICS.values() for info in metric.reports]
    infos += [info for audit in AUDITS.values() for info in audit.reports]
    return {info.name: info for info in (*infos, *FINDING_METRICS, *_RUN_METRICS)}


def evaluate_model(
    model: Classifier,
    kind: RequestKind,
    train: ForgetRetainSplit,
    test: ForgetRetainSplit,
    validation: ForgetRetainSplit | None = None,
    attacks: bool = True,
    scorer: Scorer | None = None,
    latest: LatestRequestMasks | None = None,
) -> Measurement:
    """Computes every metric that the data allows. A diverged model has only those that are defined for it.

    Args:
        model: The model to evaluate.
        kind: Whether the request is for classes, sub-classes or samples.
        train: The forget set and the retain set.
        test: The test rows of what is forgotten and of what is retained.
        validation: The validation rows, divided in the same way.
        attacks: Whether to compute the slower metrics, which attack the model.
        scorer: Gives `val_score`, and says whether the model has collapsed.
        latest: In a sequence, the rows of the newest request.
    """
    subsets = {
        "forget": train.forget,
        "retain": train.retain.sample(_MAX_RETAIN_ROWS, seeds.generator("retain metrics")),
        "test_forget": test.forget,
        "test_retain": test.retain,
        **({"val_retain": validation.retain} if validation else {}),
    }
    with_features = attacks and len(test.forget) > 0
    outputs = {
        name: ModelOutputs.from_model(model, subset, with_features and name != "forget")
        for name, subset in subsets.items()
        if len(subset)
    }
    evaluation = MetricContext(model, kind, train, test, outputs, latest)
    is_finite = all(subset.is_finite() for subset in outputs.values())
    metrics: dict[str, float] = {}
    for metric in METRICS.values():
        if (is_finite or not metric.needs_finite_outputs) and (attacks or not metric.is_attack):
            metrics.update(metric.measure(evaluation))
    collapsed = False
    if scorer:
        sibling_accuracy = None
        if "sibling" in scorer.rows:
            sibling_accuracy = outputs["val_retain"].compute_accuracy(
                get_sibling_mask(subsets["val_retain"], train.forget)
            )
        score = scorer.compute_score(metrics["forget_acc"], metrics["val_retain_acc"], sibling_accuracy)
        metrics["val_score"], collapsed = score.score, score.collapsed
    return Measurement(
        metrics=metrics,
        collapsed=collapsed,
        class_acc=outputs["test_retain"].compute_class_accuracies() if "test_retain" in outputs else {},
        confused_class=_find_confused_class(evaluation, validation) if kind == "classes" else None,
        idk_confusion=evaluation.chart_data.get("idk_confusion", []),
        idk_roc=evaluation.chart_data.get("idk_roc", []),
        val_classes=_compute_class_statistics(outputs["val_retain"]) if "val_retain" in outputs else {},
        forget_rows=len(train.forget),
        val_forget_rows=len(validation.forget) if validation else 0,
        target=scorer.target if scorer else 0.0,
    )


def compare_measurements(
    model: Measurement, original: Measurement | None, retrained: Sequence[Measurement]
) -> dict[str, float]:
    """Computes the metrics that compare `model` with `original` and with the `retrained` models."""
    return {
        name: value
        for metric in METRICS.values()
        for name, value in metric.compare(model, original, retrained).items()
    }


def _find_confused_class(evaluation: MetricContext, validation: ForgetRetainSplit | None) -> int:
    unseen = evaluation.outputs["forget"]
    if validation and len(validation.forget):
        unseen = ModelOutputs.from_model(evaluation.model, validation.forget, with_features=False)
    return unseen.find_most_predicted_class(evaluation.outputs["retain"].labels.unique())


def _compute_class_statistics(outputs: ModelOutputs) -> dict[str, tuple[float, int]]:
    counts = outputs.labels.bincount().tolist()
    return {
        label: (accuracy, counts[int(label)])
        for label, accuracy in outputs.compute_class_accuracies().items()
    }
