"""Two membership attacks. Both are weak checks, and their ideal value is the retrained model's."""

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.metrics.base import Metric, MetricContext
from unlearn_core.metrics.info import MetricInfo

# An SVC's fit is quadratic in its size, and one feature needs few samples.
_MAX_SVC_SAMPLE_COUNT = 1000
_RBF_GAMMA = 1.0


class MembershipAttacks(Metric):
    """Each attack is fitted to separate retain rows from test rows, and then classifies the forget set."""

    is_attack = True
    reports = (
        MetricInfo("mia_entropy_member_rate", "called members, by entropy", "rate", "as retrained"),
        MetricInfo("mia_svc_nonmember_rate", "called non-members, by confidence", "rate", "as retrained"),
    )

    def measure(self, evaluation: MetricContext) -> dict[str, float]:
        if "test_retain" not in evaluation.outputs:
            return {}
        retain, forget, test = (evaluation.outputs[name] for name in ("retain", "forget", "test_retain"))
        test_entropy = torch.cat([outputs.entropy for outputs in evaluation.test_outputs])
        return {
            "mia_entropy_member_rate": compute_entropy_member_rate(
                retain.entropy, test_entropy, forget.entropy
            ),
            "mia_svc_nonmember_rate": compute_svc_nonmember_rate(
                retain.confidence, test.confidence, forget.confidence
            ),
        }


def _build_attack_dataset(members: Tensor, non_members: Tensor) -> tuple[Tensor, Tensor]:
    labels = torch.cat([torch.ones(len(members)), torch.zeros(len(non_members))])
    return torch.cat([members, non_members]).double()[:, None], labels


def compute_entropy_member_rate(retain: Tensor, test: Tensor, forget: Tensor) -> float:
    """Runs PULSE's attack, read as in SSD's code: balanced logistic regression on each row's entropy."""
    from sklearn.linear_model import LogisticRegression

    x, y = _build_attack_dataset(retain, test)
    attack = LogisticRegression(class_weight="balanced").fit(x.numpy(), y.numpy())
    return float(attack.predict(forget.double()[:, None].numpy()).mean())


def compute_svc_nonmember_rate(retain: Tensor, test: Tensor, forget: Tensor) -> float:
    """Runs The Art of Forgetting's attack, read as in SalUn's code: an RBF SVC on true-label confidence."""
    from sklearn.svm import SVC

    sample_count, generator = min(len(retain), len(test), _MAX_SVC_SAMPLE_COUNT), seeds.generator("svc")
    x, y = _build_attack_dataset(
        *(
            confidences[torch.randperm(len(confidences), generator=generator)[:sample_count]]
            for confidences in (retain, test)
        )
    )
    attack = SVC(C=3, kernel="rbf", gamma=_RBF_GAMMA, random_state=0).fit(x.numpy(), y.numpy())
    # libsvm predicts one sample at a time, which took a fifth of a run's whole measurement.
    support_vectors, weights = torch.tensor(attack.support_vectors_[:, 0]), torch.tensor(attack.dual_coef_[0])
    margins = [
        (block[:, None] - support_vectors).square_().mul_(-_RBF_GAMMA).exp_() @ weights
        for block in forget.double().split(64)
    ]
    return float((torch.cat(margins) + attack.intercept_[0] < 0).double().mean())
