"""The accuracy loss of the retained classes that unlearning is most likely to affect."""

from collections.abc import Sequence

from unlearn_core.data.splits import get_sibling_mask
from unlearn_core.metrics.base import Measurement, Metric, MetricContext
from unlearn_core.metrics.info import MetricInfo


class ClassDamage(Metric):
    """The similar class is a sub-class's siblings, or the one that the original confuses with a class."""

    needs_finite_outputs = False
    reports = (
        MetricInfo("similar_class_acc", "similar class", "rate", "higher"),
        MetricInfo("worst_class_drop", "worst class's fall", "rate", "lower"),
    )

    def measure(self, evaluation: MetricContext) -> dict[str, float]:
        if evaluation.kind != "subclasses" or "test_retain" not in evaluation.outputs:
            return {}
        sibling_mask = get_sibling_mask(evaluation.test.retain, evaluation.train.forget)
        return (
            {"similar_class_acc": evaluation.outputs["test_retain"].compute_accuracy(sibling_mask)}
            if sibling_mask.any()
            else {}
        )

    def compare(
        self, model: Measurement, original: Measurement | None, retrained: Sequence[Measurement]
    ) -> dict[str, float]:
        if not (original and original["class_acc"]):
            return {}
        accuracy = model["class_acc"]
        drops = [
            original_accuracy - accuracy[label] for label, original_accuracy in original["class_acc"].items()
        ]
        metrics = {"worst_class_drop": max(0.0, *drops)}
        if (similar_class := str(original["confused_class"])) in accuracy:
            metrics["similar_class_acc"] = accuracy[similar_class]
        return metrics
