"""The seven heads of The Art of Forgetting (section 3.1 and appendix A), and a least-squares head."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HeadName = Literal["sfx-ce", "sfx-mse", "cos-ce", "cos-mse", "orc-ce", "orc-mse", "msl-mse", "ridge"]
"""A kind of head, then its loss: `ce` is cross-entropy and `mse` a squared error."""
DEFAULT_RIDGE_STRENGTH = 1.0


class Head(nn.Module):
    """Maps features [B, d] to scores [B, C], whose largest is the prediction."""

    weight: Tensor

    def __init__(self, name: HeadName) -> None:
        super().__init__()
        self.name = name
        self.squared_error = name.endswith("mse") or name == "ridge"

    def compute_projected_scores(self, projection: Tensor, features: Tensor) -> Tensor:
        """Returns the scores of `features` [B, d] after `projection` [d, d]."""
        return self(F.linear(features, projection))

    def loss(self, scores: Tensor, target: Tensor) -> Tensor:
        """Returns the mean loss of `scores` against `target`: labels [B] or vectors [B, C]."""
        if not self.squared_error:
            return F.cross_entropy(scores, target)
        if target.ndim == 1:
            target = torch.zeros_like(scores).scatter_(1, target[:, None], 1)
        return F.mse_loss(scores.softmax(1) if self.name == "sfx-mse" else scores, target)


class LinearHead(Head):
    """A linear layer whose scores are logits: the heads `sfx-ce`, `sfx-mse` and `msl-mse`."""

    def __init__(self, name: HeadName, linear: nn.Linear) -> None:
        super().__init__(name)
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)

    def compute_projected_scores(self, projection: Tensor, features: Tensor) -> Tensor:
        if len(self.weight) < len(features):  # (W P) h costs C d² in place of B d²
            return F.linear(features, self.weight @ projection, self.bias)
        return super().compute_projected_scores(projection, features)

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]


class IdentityHead(LinearHead):
    """The fixed head after a user's network that gives its own scores, with no single last linear layer."""

    def __init__(self, class_count: int) -> None:
        Head.__init__(self, "sfx-ce")
        self.register_buffer("weight", torch.eye(class_count))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        """Does nothing, since no checkpoint of the user's network could hold another matrix."""


class RidgeHead(LinearHead):
    """A linear layer fitted by least squares, from which training rows can be subtracted exactly.

    It depends on the data only through the sums ZᵀZ and ZᵀT. T holds the one-hot targets, and Z the features
    with a column of ones, so the bias is penalised like any weight.
    """

    gram: Tensor
    """[d + 1, d + 1] ZᵀZ."""
    moments: Tensor
    """[d + 1, C] ZᵀT."""
    peak: Tensor
    """[d + 1] the diagonal of ZᵀZ before any row was subtracted, which bounds the rounding in both sums."""

    def __init__(self, width: int, classes: int, strength: float) -> None:
        super().__init__("ridge", nn.Linear(width, classes))
        self.strength = strength
        self.register_buffer("gram", torch.zeros(width + 1, width + 1, dtype=torch.float64))
        self.register_buffer("moments", torch.zeros(width + 1, classes, dtype=torch.float64))
        self.register_buffer("peak", torch.zeros(width + 1, dtype=torch.float64), persistent=False)

    @property
    def counts(self) -> Tensor:
        """[C] the number of rows of each class that the sums hold."""
        return self.moments[-1].round().long()

    @property
    def sums(self) -> dict[str, Tensor]:
        """Both sums, by the names of their buffers."""
        return {"gram": self.gram, "moments": self.moments}

    def update_sums(self, features: Tensor, labels: Tensor, sign: int) -> None:
        """Adds rows to the sums or subtracts them. The weights change only with `solve`.

        Args:
            features: [B, d] in float64.
            labels: [B] their classes.
            sign: 1 to add, or -1 to subtract.
        """
        z = F.pad(features, (0, 1), value=1.0)
        if sign < 0:
            torch.maximum(self.peak, self.gram.diagonal(), out=self.peak)
        self.gram.addmm_(z.T, z, alpha=sign)
        self.moments.addmm_(z.T, F.one_hot(labels, len(self.weight)).double(), alpha=sign)

    def compute_cholesky_factor(self) -> Tensor:
        """Returns the Cholesky factor of ZᵀZ with the penalty on its diagonal."""
        system = self.gram.clone()
        system.diagonal().add_(self.strength)
        return torch.linalg.cholesky(system)

    def compute_solution(self) -> Tensor:
        """Returns the weights [d + 1, C] that the sums give, in float64 and with the bias last."""
        return torch.cholesky_solve(self.moments, self.compute_cholesky_factor())

    @torch.no_grad()
    def solve(self) -> None:
        """Sets the layer's weights to those that the sums give."""
        self.moments[:, self.counts == 0] = 0  # or rounding would leave a residue of a removed class
        solution = self.compute_solution()
        self.weight.copy_(solution[:-1].T)
        self.bias.copy_(solution[-1])


class CosineHead(Head):
    """A head whose scores are absolute cosines to class prototypes, learnt (`cos`) or fixed (`orc`).

    Cross-entropy follows the paper's appendix A, a softmax over the scores. `log_score` gives its
    equation 2 instead: minus the log of the true class's score.
    """

    def __init__(self, name: HeadName, width: int, classes: int, log_score: bool = False) -> None:
        super().__init__(name)
        self.log_score = log_score
        prototypes = nn.init.orthogonal_(torch.empty(classes, width))
        if name.startswith("orc"):
            self.register_buffer("weight", prototypes)  # not a parameter, so no method can move it
        else:
            self.weight = nn.Parameter(prototypes)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), F.normalize(self.weight)).abs()

    def loss(self, scores: Tensor, target: Tensor) -> Tensor:
        if self.log_score and not self.squared_error:
            return F.nll_loss(scores.clamp(min=1e-12).log(), target)
        return super().loss(scores, target)

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight)


def build_head(
    name: HeadName,
    width: int,
    classes: int,
    log_score: bool = False,
    bias: bool = True,
    ridge: float | None = None,
) -> Head:
    """Builds a head with random weights.

    Args:
        name: The kind of head and its loss.
        width: The number of features that it takes.
        classes: The number of scores that it gives.
        log_score: For a cosine head, whether the loss is minus the log of the true class's score.
        bias: For a linear head, whether it has a bias.
        ridge: For a ridge head, the strength of its penalty.
    """
    if name == "ridge":
        return RidgeHead(width, classes, ridge or DEFAULT_RIDGE_STRENGTH)
    if name.startswith(("cos", "orc")):
        return CosineHead(name, width, classes, log_score)
    return LinearHead(name, nn.Linear(width, classes, bias))
