"""Fake results, for benchmarks of the driver that need far more jobs than there is time to compute."""

import itertools
import random

from orchestration.stages.base import Stage
from orchestration.stages.inspections import InspectionStage, MeasurementStage
from orchestration.stages.trials import TrialStage
from orchestration.store.records import RecordResult


def build_fake_result(stage: Stage, class_count: int = 10) -> RecordResult:
    """Returns the fields that workflows read for `stage`. A setting's score is random, and rises by epoch."""
    if isinstance(stage, TrialStage):
        max_score = random.Random(repr(stage.setting.options)).uniform(0.5, 0.95)
        option_combinations = [
            dict(zip(stage.requested_values, values, strict=True))
            for values in itertools.product(*stage.requested_values.values())
        ]
        scores = [max_score * (1 - 0.2 / position) for position in range(1, len(option_combinations) + 1)]
        points = [
            {
                "options": options,
                "score": score,
                "forget_acc": 0.0,
                "val_retain_acc": score,
                "collapsed": False,
            }
            for options, score in zip(option_combinations, scores, strict=True)
        ]
        return {"points": points, "diverged": False}
    if isinstance(stage, MeasurementStage):
        metrics = dict.fromkeys(("retain_acc", "forget_acc", "val_retain_acc", "val_score"), 0.95)
        by_class = {str(label): (0.95, 500) for label in range(class_count)}
        return {"steps": [{"metrics": metrics, "val_classes": by_class, "forget_rows": 4500}]}
    return {"steps": [{}]} if isinstance(stage, InspectionStage) else {}
