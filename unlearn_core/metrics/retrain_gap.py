"""The distance between a model's accuracies and those of models retrained without the forget set."""

import math
from collections.abc import Sequence
from statistics import fmean

from unlearn_core.metrics.base import Measurement, Metric
from unlearn_core.metrics.info import BENCHMARK_METRICS, MetricInfo

_ACCURACIES = ("forget_acc", "retain_acc", "test_acc")


class RetrainGap(Metric):
    """The accuracies of several retrained models are averaged."""

    reports = (
        MetricInfo(
            "retrain_gap",
            "retrain gap",
            "rate",
            "lower",
            column=80,
            meaning="The mean distance from the retrained model's forget, retain and test accuracies.",
        ),
        MetricInfo("average_gap", "average gap", "rate", "lower"),
        MetricInfo("tow", "tug of war", "number", "higher"),
    )

    def compare(
        self, model: Measurement, original: Measurement | None, retrained: Sequence[Measurement]
    ) -> dict[str, float]:
        if not retrained or "test_acc" not in model["metrics"]:
            return {}
        gaps = {
            name: abs(model["metrics"][name] - fmean(other["metrics"][name] for other in retrained))
            for name in (*_ACCURACIES, *BENCHMARK_METRICS.values())
            if all(name in measurement["metrics"] for measurement in (model, *retrained))
        }
        accuracy_gaps = [gaps[name] for name in _ACCURACIES]
        metrics = {"retrain_gap": fmean(accuracy_gaps), "tow": math.prod(1 - gap for gap in accuracy_gaps)}
        if gaps.keys() >= set(BENCHMARK_METRICS.values()):
            metrics["average_gap"] = fmean(gaps[name] for name in BENCHMARK_METRICS.values())
        return metrics
