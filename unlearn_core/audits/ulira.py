"""U-LiRA (Hayes et al., 2024): for each sample, was it trained on and then unlearned, or never trained on?

Shadow models come in pairs that split the training data in half. Each unlearns its own part of the request.
Every shadow is then attacked in turn, with each sample's two Gaussians fitted on the other pairs.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from pydantic import Field
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.audits.attacks.membership import compute_log_odds
from unlearn_core.audits.base import Observation, ShadowAudit
from unlearn_core.audits.findings import Attack, AttackScore
from unlearn_core.data.splits import Request, Split
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.metrics.spectral import compute_auc
from unlearn_core.models.classifier import Classifier

_MAX_TARGET_COUNT = 1000
FALSE_POSITIVE_RATE = 0.01


class Ulira(ShadowAudit):
    """Per-example membership inference on up to 1,000 forget samples."""

    reports = (
        MetricInfo(
            "ulira_auc",
            "U-LiRA AUC",
            "number",
            "lower",
            column=15,
            meaning="How well shadow models tell forgotten samples from unseen ones: 0.5 is not at all.",
            bounds=(0, 1),
        ),
        MetricInfo("ulira_tpr_at_fpr01", "members found at 1% false positives", "rate", "lower"),
        MetricInfo("ulira_members", "U-LiRA's decisions on members", "count", "higher"),
        MetricInfo("ulira_nonmembers", "U-LiRA's decisions on non-members", "count", "higher"),
    )

    shadows: int = Field(64, ge=8, multiple_of=2)

    def left_out(self, train: Split, shadow: int) -> Request:
        order = torch.randperm(len(train.rows), generator=seeds.generator("shadow", shadow // 2))
        excluded_indices = train.rows.index.cpu()[order[shadow % 2 :: 2]]
        return Request("samples", tuple(excluded_indices.sort().values.tolist()))

    def observe(self, model: Classifier, request: Request, train: Split, seen: Split) -> Observation:
        targets = train.divide(request).forget.sample(_MAX_TARGET_COUNT, seeds.generator("targets"))
        return {
            "confidence": compute_log_odds(model.over(targets), targets.y).tolist(),
            "member": torch.isin(targets.index, seen.rows.index).tolist(),
        }

    def conclude(self, observations: Sequence[Observation]) -> dict[str, float]:
        confidence = torch.tensor([observation["confidence"] for observation in observations])
        return run_likelihood_ratio_test(
            confidence, torch.tensor([observation["member"] for observation in observations])
        )

    def build_attacks(
        self, model_metrics: Mapping[str, float], original_metrics: Mapping[str, float]
    ) -> list[Attack]:
        def compute_advantage(metrics: Mapping[str, float]) -> AttackScore:
            """Returns 2 × AUC − 1, and at least 0.

            One shadow's decisions are not independent of its partner's.
            """
            return AttackScore(
                max(0.0, 2 * metrics["ulira_auc"] - 1), math.sqrt(4 / 3 / metrics["ulira_members"])
            )

        # Its non-members are its negative control: shadows that never saw the row, after the same method.
        return [
            Attack(
                "U-LiRA",
                "features",
                compute_advantage(model_metrics),
                compute_advantage(original_metrics),
                AttackScore(0.0, 0.0),
                chance=0.0,
            )
        ]


def run_likelihood_ratio_test(confidence: Tensor, is_member: Tensor) -> dict[str, float]:
    """Runs the likelihood-ratio test on tensors of shape [shadows, samples], whose shadows come in pairs."""
    pairs, is_first_member = confidence.double().view(-1, 2, confidence.shape[1]), is_member[::2]
    confidence_by_membership = torch.stack(
        [
            torch.where(is_first_member, pairs[:, 0], pairs[:, 1]),
            torch.where(is_first_member, pairs[:, 1], pairs[:, 0]),
        ]
    )
    confidence_by_membership = confidence_by_membership - confidence_by_membership.mean(
        (0, 1)
    )  # [member or not, pairs, samples]
    other_pair_count = confidence_by_membership.shape[1] - 1
    mean = (confidence_by_membership.sum(1, keepdim=True) - confidence_by_membership) / other_pair_count
    variance = (
        confidence_by_membership.square().sum(1, keepdim=True)
        - confidence_by_membership.square()
        - other_pair_count * mean.square()
    ) / (other_pair_count - 1)
    variance = variance.clamp(min=1e-12)

    def compute_log_ratio(observed: Tensor) -> Tensor:
        likelihoods = -((observed - mean).square() / variance + variance.log()) / 2
        return (likelihoods[0] - likelihoods[1]).flatten()

    members = compute_log_ratio(confidence_by_membership[0])
    non_members = compute_log_ratio(confidence_by_membership[1])
    threshold = non_members.sort(descending=True).values[int(FALSE_POSITIVE_RATE * len(non_members))]
    return {
        "ulira_auc": compute_auc(non_members, members),
        "ulira_tpr_at_fpr01": float((members > threshold).double().mean()),
        "ulira_members": len(members),
        "ulira_nonmembers": len(non_members),
    }
