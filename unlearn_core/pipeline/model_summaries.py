"""Small summaries of one model that the report plots. None of them reads test data."""

from typing import Any

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.splits import Request, Split
from unlearn_core.models.classifier import Classifier

_MAX_RETAIN_POINTS, _MAX_FORGET_POINTS, _COMPONENT_COUNT = 200, 50, 16


def _to_rounded_list(values: Tensor) -> list[Any]:
    return values.cpu().double().round(decimals=4).tolist()


def compute_effective_rank(matrix: Tensor) -> float:
    """Returns exp of the entropy of the normalised singular values of `matrix` (Roy and Vetterli, 2007)."""
    values = torch.linalg.svdvals(matrix.cpu().double())
    return float(torch.special.entr(values / values.sum().clamp(min=1e-300)).sum().exp())


def compute_spectrum(model: Classifier) -> dict[str, Any] | None:
    """Returns the eigenvalue magnitudes of `model.projection` in descending order, or None without one."""
    if model.projection is None or not model.is_finite():
        return None
    matrix = model.projection.detach().cpu()
    magnitudes = torch.linalg.eigvals(matrix).abs().sort(descending=True).values
    return {"eigenvalues": _to_rounded_list(magnitudes), "effective_rank": compute_effective_rank(matrix)}


def sample_features(
    model: Classifier, request: Request, train: Split, validation: Split
) -> dict[str, Any] | None:
    """Returns the principal components of the head's inputs on some retain and forget rows, for UMAP."""
    retain = validation.divide(request).retain.sample(_MAX_RETAIN_POINTS, seeds.generator("points"))
    forget = train.divide(request).forget.sample(_MAX_FORGET_POINTS, seeds.generator("points"))
    features = (
        torch.cat([model.over(rows, model.compute_head_inputs) for rows in (retain, forget)]).cpu().double()
    )
    if not features.isfinite().all():
        return None
    left_vectors, singular_values, _ = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    points = (left_vectors * singular_values / singular_values[0].clamp(min=1e-300))[:, :_COMPONENT_COUNT]
    return {
        "points": _to_rounded_list(points),
        "labels": [*retain.y.tolist(), *forget.y.tolist()],
        "forgotten": len(forget),
    }
