"""Accuracy on each data subset."""

import torch

from unlearn_core.metrics.base import Metric, MetricContext
from unlearn_core.metrics.info import MetricInfo


class AccuracyMetric(Metric):
    """A diverged model's predictions count as incorrect."""

    needs_finite_outputs = False
    reports = (
        MetricInfo(
            "test_retain_acc",
            "test retain",
            "rate",
            "higher",
            column=40,
            meaning="Accuracy on test data of the kind that stays. It decides nothing.",
        ),
        MetricInfo(
            "test_forget_acc",
            "test forget",
            "rate",
            "as retrained",
            column=50,
            meaning="Accuracy on test data of the classes to forget. It decides nothing.",
        ),
        MetricInfo(
            "forget_acc",
            "forget set accuracy",
            "rate",
            "as retrained",
            column=20,
            meaning="How much of the data to forget the model still labels rightly. A model that only "
            "hides the data scores low too.",
        ),
        MetricInfo("retain_acc", "retain", "rate", "higher"),
        MetricInfo(
            "val_retain_acc",
            "validation retain",
            "rate",
            "higher",
            column=30,
            meaning="Accuracy on held-out data of the kind that stays. Damage and the recommendation are "
            "judged by it.",
        ),
        MetricInfo("test_acc", "test", "rate", "as retrained"),
        MetricInfo("latest_forget_acc", "forget, newest request", "rate", "as retrained"),
        MetricInfo("latest_test_forget_acc", "test forget, newest request", "rate", "as retrained"),
    )

    def measure(self, evaluation: MetricContext) -> dict[str, float]:
        metrics = {f"{name}_acc": outputs.compute_accuracy() for name, outputs in evaluation.outputs.items()}
        if test_outputs := evaluation.test_outputs:
            is_correct = torch.cat([subset.predicted == subset.labels for subset in test_outputs])
            metrics["test_acc"] = float(is_correct.double().mean())
        if evaluation.latest:
            for name, mask in evaluation.latest._asdict().items():
                if mask.any():
                    metrics[f"latest_{name}_acc"] = evaluation.outputs[name].compute_accuracy(mask)
        return metrics
