"""Small image descriptors, whose dot products rank the candidates for alignment.

A query is described under several affine views, and a candidate in four orientations. Each descriptor holds
its even and its odd part under a rotation by 180 degrees, so `even + |odd|` scores the other four as well.
"""

import math
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.data.near_duplicates.thumbnails import (
    blur_images,
    build_grid,
    compute_gradients,
    extract_band,
    map_batches,
    mask_black_fill,
)

_WINDOW_RADIUS = 0.85
_EDGE_WEIGHT, _ORIENTATION_WEIGHT = 0.7, 1.5
_BAND_SIGMAS, _POOLING_SIGMA = (0.7, 2.0), 0.85
"""In pixels of the feature maps, which have half the resolution of a thumbnail."""


def _build_view(scale_x: float, scale_y: float, degrees: float, x: float = 0, y: float = 0) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return torch.tensor([[scale_x * cos, -scale_y * sin, x], [scale_x * sin, scale_y * cos, y], [0, 0, 1]])


def _build_shifted_views(scale: float, degrees: float, step: float, step_count: int) -> list[Tensor]:
    shifts = [step * index for index in range(-step_count, step_count + 1)]
    return [_build_view(scale, scale, degrees, x, y) for x, y in product(shifts, repeat=2)]


ORIENTATIONS = torch.stack([_build_view(mirror, 1, degrees) for mirror, degrees in product((1, -1), (0, 90))])


@dataclass(frozen=True, eq=False)
class DescriptorLevel:
    """The resolution of a descriptor, and the views that a query needs at that resolution."""

    grid_side: int
    views: Tensor
    """[views, 3, 3] affine maps from a candidate's coordinates to the query's."""

    def describe_queries(self, feature_maps: Tensor) -> Tensor:
        """Returns unit vectors [n, views, d]."""
        return map_batches(lambda batch: self._describe(batch, self.views), feature_maps)

    def describe_candidates(self, feature_maps: Tensor) -> Tensor:
        """Returns unit vectors [n, orientations, d]."""
        return map_batches(lambda batch: self._describe(batch, ORIENTATIONS), feature_maps)

    def _describe(self, feature_maps: Tensor, views: Tensor) -> Tensor:
        views, grid = views.to(feature_maps.device), build_grid(self.grid_side, feature_maps.device)
        grid = grid[grid[:, :2].norm(dim=1) < 1.05]
        grid[:, :2] *= _WINDOW_RADIUS
        points = grid @ views[:, :2].mT
        samples = F.grid_sample(
            feature_maps, points.expand(len(feature_maps), -1, -1, -1), align_corners=False
        )
        intensity, edges, axial, diagonal = samples.unbind(1)
        # An edge's direction is a doubled angle, so it turns by twice the view's rotation.
        doubled = 2 * torch.atan2(views[:, 1, :1], views[:, 0, :1])
        cos, sin, handedness = doubled.cos(), doubled.sin(), views.det().sign()[:, None]
        axial, diagonal = cos * axial + sin * diagonal, handedness * (cos * diagonal - sin * axial)
        values = torch.stack([intensity, edges, axial, diagonal], -1)
        half = (len(grid) + 1) // 2
        first, opposite = values[:, :, :half].flatten(2), values.flip(2)[:, :, :half].flatten(2)
        return F.normalize(torch.cat([first + opposite, first - opposite], 2), dim=2)


def compute_feature_maps(thumbnails: Tensor) -> Tensor:
    """Returns [n, 4, side, side]: intensity, edge strength, and two components of edge direction.

    The last three are pooled after a nonlinearity, so they keep fine detail and still tolerate misalignment.
    """
    return map_batches(_compute_feature_maps, thumbnails)


def _compute_feature_maps(thumbnails: Tensor) -> Tensor:
    images = thumbnails.float()
    mask = mask_black_fill(images)
    dx, dy = (gradient * mask for gradient in compute_gradients(blur_images(images, 0.6)))
    energy = dx.square() + dy.square() + 0.25
    saturation = energy + 0.3 * energy.mean((1, 2), keepdim=True)
    directions = (dx.square() - dy.square()) / saturation, 2 * dx * dy / saturation
    pooled = blur_images(torch.stack([_halve_resolution(part) for part in directions], 1), _POOLING_SIGMA)
    pooled -= 0.7 * pooled.mean((2, 3), keepdim=True)
    small_mask = _halve_resolution(mask)
    intensity, edges = (
        extract_band(_halve_resolution(values * mask) / (small_mask + 1e-6), _BAND_SIGMAS, small_mask)[
            :, None
        ]
        for values in (images, 40 * energy.sqrt().sqrt())
    )
    weighted_maps = (1, intensity), (_EDGE_WEIGHT, edges), (_ORIENTATION_WEIGHT, pooled)
    return torch.cat([weight * _normalize_maps(maps) for weight, maps in weighted_maps], 1)


def _halve_resolution(images: Tensor) -> Tensor:
    rows = images[:, ::2] + images[:, 1::2]
    return (rows[:, :, ::2] + rows[:, :, 1::2]) / 4


def _normalize_maps(maps: Tensor) -> Tensor:
    return F.normalize(maps.flatten(1), eps=1e-3).view_as(maps)


COARSE = DescriptorLevel(
    grid_side=5,
    views=torch.stack([*_build_shifted_views(1, 0, 0.24, 1), _build_view(1, 1, 20), _build_view(1, 1, -20)]),
)
FINE = DescriptorLevel(
    grid_side=6,
    views=torch.stack(
        [
            *_build_shifted_views(1, 0, 0.17, 2),
            *(view for scale in (0.83, 1.2) for view in _build_shifted_views(scale, 0, 0.15, 1)),
            *(view for degrees in (12, -12) for view in _build_shifted_views(1, degrees, 0.15, 1)),
            *(_build_view(scale, scale, degrees) for scale, degrees in product((0.83, 1.2), (12, -12))),
            *(_build_view(1, 1, degrees) for degrees in (24, -24)),
            *(_build_view(x, y, 0) for x, y in ((0.72, 1), (1, 0.72), (1.39, 1), (1, 1.39))),
        ]
    ),
)


def correlate_descriptors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the dot products [..., m, n] of the even parts and of the odd parts of [..., m or n, d]."""
    (first_even, first_odd), (second_even, second_odd) = first.chunk(2, -1), second.chunk(2, -1)
    return first_even @ second_even.mT, first_odd @ second_odd.mT


def score_all_pairs(queries: Tensor, candidates: Tensor) -> Tensor:
    """Returns the best correlation [queries, candidates] over all views and orientations.

    Args:
        queries: [queries, views, d].
        candidates: [candidates, orientations, d].
    """
    block_scores = []
    # On a CPU, each block of products fits in the cache.
    for block in candidates.split(128 if queries.is_cpu else len(candidates)):
        columns = block.transpose(0, 1).flatten(0, 1)
        scores = []
        for query_block in queries.split(32 if queries.is_cpu else 256):
            even, odd = correlate_descriptors(query_block.flatten(0, 1), columns)
            scores.append(even.add_(odd.abs_()).view(len(query_block), -1, len(block)).amax(1))
        block_scores.append(torch.cat(scores))
    return torch.cat(block_scores, 1)


def score_shortlists(queries: Tensor, candidates: Tensor, shortlists: Tensor) -> Tensor:
    """Returns what `score_all_pairs` does, for only the candidate indices `shortlists` [queries, k]."""
    step = max(1, (256 if queries.is_cpu else 2**15) // shortlists.shape[1])
    scores = []
    for query_block, indices in zip(queries.split(step), shortlists.split(step), strict=True):
        rows = candidates.index_select(0, indices.flatten()).view(len(indices), -1, candidates.shape[2])
        even, odd = correlate_descriptors(rows, query_block)
        scores.append(even.add_(odd.abs_()).view(*indices.shape, -1).amax(2))
    return torch.cat(scores)


def estimate_transforms(queries: Tensor, candidates: Tensor) -> Tensor:
    """Returns the affine map [n, 3, 3] that scores best for each pair of `FINE` descriptors."""
    even, odd = correlate_descriptors(queries, candidates)
    best = torch.cat([even + odd, even - odd], 2).flatten(1).argmax(1)
    orientations = torch.cat([ORIENTATIONS, ORIENTATIONS @ _build_view(-1, -1, 0)])
    return (FINE.views[:, None] @ orientations.mT).flatten(0, 1).to(best.device)[best]
