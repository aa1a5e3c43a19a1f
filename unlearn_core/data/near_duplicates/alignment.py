"""Verifies pairs of thumbnails: aligns each pair, and measures the difference that remains."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.data.near_duplicates.thumbnails import (
    SIDE,
    blur_images,
    build_grid,
    compute_gradients,
    extract_band,
    is_inside,
    mask_black_fill,
    sample_points,
)

_ALIGNMENT_LEVELS = (((1.2, 3.0), 4), ((0.8, 2.0), 4))
"""The band and the iteration count of each level, from coarse to fine."""
_STEP_SIZE = 1.3
_COMPARISON_SIGMAS = (0.7, 1.6)
_TRIMMED_FRACTION, _MIN_OVERLAP = 0.15, 0.3


def align_pairs(queries: Tensor, candidates: Tensor, transforms: Tensor) -> Tensor:
    """Refines affine `transforms` [n, 3, 3] by inverse compositional Lucas-Kanade with robust weights."""

    def subsample(images: Tensor) -> Tensor:
        return images[:, 1:-1:2, 1:-1:2].flatten(1)

    grid = subsample(build_grid(SIDE, queries.device).T.view(3, SIDE, SIDE))
    damping = torch.eye(6, device=queries.device)
    query_mask, candidate_mask = mask_black_fill(queries), mask_black_fill(candidates)
    for sigmas, iteration_count in _ALIGNMENT_LEVELS:
        moving = extract_band(queries, sigmas, query_mask)
        fixed = extract_band(candidates, sigmas, candidate_mask)
        target = subsample(fixed)
        gradients = torch.stack([subsample(gradient) for gradient in compute_gradients(fixed)], 1)
        gradients *= subsample(candidate_mask)[:, None] * (SIDE / 2)
        jacobian = (gradients[:, :, None] * grid).flatten(1, 2)
        for _ in range(iteration_count):
            points = (transforms[:, :2] @ grid).mT
            warped = sample_points(moving, points)
            residuals = warped - target
            is_valid = is_inside(points) & (warped != 0)
            weighted = jacobian * (is_valid / (1 + 4 * residuals.square()))[:, None]
            step = torch.linalg.solve(
                weighted @ jacobian.mT + damping, (weighted * residuals[:, None]).sum(2)
            )
            transforms = transforms - _STEP_SIZE * transforms @ F.pad(step.view(-1, 2, 3), (0, 0, 0, 1))
    return transforms


def measure_distances(queries: Tensor, candidates: Tensor, transforms: Tensor) -> Tensor:
    """Returns two distances [n, 2] between aligned pairs, each about 1 minus a correlation of fine detail.

    The first covers the whole overlap. The second omits black fill and the worst `_TRIMMED_FRACTION`.
    """
    points = (transforms[:, :2] @ build_grid(SIDE, queries.device).T).mT
    warped = sample_points(queries, points, "bicubic").view_as(queries)
    overlap = is_inside(points).view_as(queries).float()
    query_mask = sample_points(mask_black_fill(queries), points).view_as(queries)
    unfilled = overlap * query_mask.minimum(mask_black_fill(candidates))
    distances = []
    for mask, trimmed_fraction in ((overlap, 0), (unfilled, _TRIMMED_FRACTION)):
        first, second = (extract_band(images, _COMPARISON_SIGMAS, mask) for images in (warped, candidates))
        errors, energies = (first - second).square(), first.square() + second.square()
        if trimmed_fraction:
            local_errors = blur_images(errors, 1.5) * mask
            subsampled = local_errors[:, ::2, ::2].flatten(1)
            cutoffs = subsampled.kthvalue(round((1 - trimmed_fraction) * subsampled.shape[1])).values
            is_kept = local_errors <= cutoffs[:, None, None]
            errors, energies = errors * is_kept, energies * is_kept
        distance = (errors.sum((1, 2)) + 0.1) / (energies.sum((1, 2)) + 0.1)
        distances.append(distance.where(mask.mean((1, 2)) >= _MIN_OVERLAP, 1))
    return torch.stack(distances, 1)
