"""Predictive entropy on the forget set and on the retain set."""

from unlearn_core.metrics.base import Metric, MetricContext
from unlearn_core.metrics.info import MetricInfo


class EntropyMetric(Metric):
    """The mean entropy of the softmax, in nats."""

    reports = (
        MetricInfo("forget_entropy", "forget entropy", "number", "as retrained"),
        MetricInfo("retain_entropy", "retain entropy", "number", "as retrained"),
    )

    def measure(self, evaluation: MetricContext) -> dict[str, float]:
        outputs = evaluation.outputs
        return {
            f"{name}_entropy": float(outputs[name].entropy.double().mean()) for name in ("forget", "retain")
        }
