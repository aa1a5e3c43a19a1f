"""The metrics, one to a file."""

from unlearn_core.metrics.accuracy import AccuracyMetric
from unlearn_core.metrics.base import Metric
from unlearn_core.metrics.class_damage import ClassDamage
from unlearn_core.metrics.entropy import EntropyMetric
from unlearn_core.metrics.membership import MembershipAttacks
from unlearn_core.metrics.retrain_gap import RetrainGap
from unlearn_core.metrics.spectral import SpectralAngles

METRICS: dict[str, Metric] = {
    "accuracy": AccuracyMetric(),
    "class-damage": ClassDamage(),
    "entropy": EntropyMetric(),
    "membership": MembershipAttacks(),
    "retrain-gap": RetrainGap(),
    "spectral": SpectralAngles(),
}
