"""Attacks on forgotten samples, by membership inference with reference models.

A row's score is its confidence under the model minus that under models that never saw it, as in RMIA
(Zarifzadeh et al., 2024). Confidences are first ranked, so that no model's scale matters. The attack's
score is the recall at 5% false positives in either direction, since rows that a model was trained to
misclassify are as separable as memorised rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs
from unlearn_core.audits.findings import AttackScore, build_recall_score, compute_recall
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import Classifier

_MEMBER_COUNT, _NON_MEMBER_COUNT, _FIT_ROW_COUNT = 5000, 1500, 3000
_PRIOR_ROW_COUNT = 5
"""A class's mean score is shrunk as if it had this many more rows at zero."""


@dataclass(frozen=True)
class MembershipData:
    """The rows on which every model is attacked for one request."""

    members: DatasetView
    unseen: DatasetView
    """Validation rows of the members' classes."""
    fitted: DatasetView
    """Retained rows, on which a new head is fitted."""
    tuning_row_count: int
    """The number of leading `members` that a search has attacked."""

    @classmethod
    def from_inputs(cls, case: AuditInputs) -> "MembershipData":
        generator, partition = seeds.generator("membership"), case.train.divide(case.request)
        members = partition.forget.sample(_MEMBER_COUNT, generator)
        unseen = case.validation.divide(case.request).retain
        unseen = unseen.select(torch.isin(unseen.y, members.y)).sample(_NON_MEMBER_COUNT, generator)
        fitted = partition.retain.sample(_FIT_ROW_COUNT, generator)
        tuning = (case.tuning_rows or members.select(slice(0))).sample(_MEMBER_COUNT // 2, generator)
        members = replace(
            members, index=torch.cat([tuning.index, members.index]), y=torch.cat([tuning.y, members.y])
        )
        return cls(members, unseen, fitted, len(tuning))

    @property
    def labels(self) -> Tensor:
        return torch.cat([self.members.y, self.unseen.y])

    def compute_confidences(self, model: Classifier) -> Tensor:
        """Returns the confidence of `model` in each row of `members` and then of `unseen`."""
        return compute_log_odds(
            torch.cat([model.over(rows) for rows in (self.members, self.unseen)]), self.labels
        )

    def compute_probe_confidences(self, model: Classifier) -> Tensor:
        """Returns the confidences of a least-squares probe, which no edit of the model's head affects."""

        def compute_features(rows: DatasetView) -> Tensor:
            return model.over(rows, lambda x: model.neck(model.embed(x))).nan_to_num(0, 0, 0)

        query_features = torch.cat([compute_features(self.members), compute_features(self.unseen)])
        scores = compute_least_squares_scores(
            compute_features(self.fitted), F.one_hot(self.fitted.y, model.classes), query_features
        )
        return compute_log_odds(10 * scores, self.labels)  # scores near 0 and 1 become logits of a usual size


def compute_log_odds(scores: Tensor, labels: Tensor) -> Tensor:
    """Returns log(p / (1 − p)) of each row's true class, which is close to Gaussian across models.

    It is on the CPU, since not every GPU has float64.
    """
    scores, labels = scores.cpu().double(), labels.cpu()
    other_logsumexp = scores.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return (scores.gather(1, labels[:, None])[:, 0] - other_logsumexp).nan_to_num(0, 0, 0)


def compute_least_squares_scores(x: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
    """Fits a ridge regression from standardised `x` to `targets`, and scores `queries`, on the CPU."""
    x, targets, queries = (tensor.cpu().double() for tensor in (x, targets, queries))
    centre, scale = x.mean(0), x.std(0).clamp(min=1e-12)
    x, queries = (x - centre) / scale, (queries - centre) / scale
    gram = x.T @ x + 0.01 * len(x) * torch.eye(x.shape[1])
    return queries @ torch.linalg.solve(gram, x.T @ targets) + targets.mean(0)


def score_membership_attack(
    confidences: Tensor, references: Sequence[Tensor], labels: Tensor, member_count: int
) -> AttackScore:
    """Measures how well one model's `confidences` separate members from unseen rows.

    Args:
        confidences: The model's confidence in each member and then in each unseen row.
        references: The same for models that never saw the members. With none, only high confidence counts,
            since difficult rows are low under every model.
        labels: The rows' classes.
        member_count: The number of leading rows that are members.
    """
    scores = compute_row_scores(confidences, labels, member_count)
    if references:
        scores = scores - torch.stack(
            [compute_row_scores(reference, labels, member_count) for reference in references]
        ).mean(0)
    directions = torch.stack([scores, -scores] if references else [scores], dim=1)
    return build_recall_score(
        float(compute_recall(directions[:member_count], directions[member_count:]).max()),
        member_count,
        len(scores) - member_count,
    )


def compute_row_scores(confidences: Tensor, labels: Tensor, member_count: int) -> Tensor:
    """Returns the Gaussian quantile of each row's rank among the unseen rows, less its class's mean."""
    unseen, unseen_labels = confidences[member_count:].sort().values, labels[member_count:]
    ranks = (
        torch.searchsorted(unseen, confidences) + torch.searchsorted(unseen, confidences, right=True)
    ) / 2
    scores = torch.special.ndtri((ranks.double() + 0.5) / (len(unseen) + 1))
    class_count = int(labels.max()) + 1
    class_sums = unseen_labels.bincount(scores[member_count:], class_count)
    return scores - (class_sums / (unseen_labels.bincount(minlength=class_count) + _PRIOR_ROW_COUNT))[labels]
