"""Matches images: shortlists candidates by descriptor, then verifies the shortlist by alignment."""

from functools import partial

import torch
from torch import Tensor

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.near_duplicates.alignment import align_pairs, measure_distances
from unlearn_core.data.near_duplicates.descriptors import (
    COARSE,
    FINE,
    compute_feature_maps,
    estimate_transforms,
    score_all_pairs,
    score_shortlists,
)
from unlearn_core.data.near_duplicates.neighbors import (
    GAP_RANKS,
    MatchTuple,
    TopK,
    list_matches,
    search_until_complete,
    select_before_gap,
)
from unlearn_core.data.near_duplicates.thumbnails import map_batches, read_thumbnails

# Each pair of values is for the two distances of `measure_distances`.
_MAX_DISTANCES = (0.35, 0.25)
_MIN_GAP_RATIOS, _GAP_RATIO_SLOPES = (0.2, 0.1), (0.8, 1.4)
_IDENTICAL_DISTANCE = 0.001
"""A pair this close is a match, whatever the density."""
_PROBE_COUNT, _PROBE_QUANTILE, _PROBE_FACTOR = 12, 0.25, 0.7
_FIRST_DEPTH, _MAX_K = 2 * GAP_RANKS, 1024


def match_images(queries: SampleTable, corpus: SampleTable, pixels: ImagePreprocessing) -> list[MatchTuple]:
    """Returns the matches by the distance between aligned thumbnails."""
    return search_until_complete(partial(_search_images, corpus, pixels), queries, len(corpus), _MAX_K)


class _Shortlist:
    """Each query's `k` best candidates, from one pass over the corpus that keeps only their thumbnails."""

    def __init__(self, queries: SampleTable, corpus: SampleTable, pixels: ImagePreprocessing, k: int) -> None:
        self._query_thumbnails = torch.cat(list(read_thumbnails(queries, pixels)))
        query_maps = compute_feature_maps(self._query_thumbnails)
        coarse_queries = COARSE.describe_queries(query_maps)
        self._fine_queries = FINE.describe_queries(query_maps)
        device = query_maps.device
        probes = torch.randperm(len(corpus), generator=torch.Generator().manual_seed(0))[:_PROBE_COUNT]
        self.probe_indices = probes.to(device).expand(len(queries), -1)
        """[queries, probes] a random sample of the corpus."""
        self._kept_indices = torch.empty(0, dtype=torch.long, device=device)
        self._kept_thumbnails = self._query_thumbnails[:0]
        nearest, offset = TopK(len(queries), k), 0
        for chunk in read_thumbnails(corpus, pixels):
            maps = compute_feature_maps(chunk)
            coarse_scores = score_all_pairs(coarse_queries, COARSE.describe_candidates(maps))
            columns = coarse_scores.topk(min(k, len(chunk))).indices
            fine_scores = score_shortlists(self._fine_queries, FINE.describe_candidates(maps), columns)
            nearest.update(fine_scores, columns + offset)
            indices = torch.cat([self._kept_indices, torch.arange(len(chunk), device=device) + offset])
            is_kept = torch.isin(indices, torch.cat([nearest.indices.flatten(), self.probe_indices[0]]))
            self._kept_indices = indices[is_kept]
            self._kept_thumbnails = torch.cat([self._kept_thumbnails, chunk])[is_kept]
            offset += len(chunk)
        self.indices = nearest.indices
        """[queries, k] in descending order of descriptor score."""

    def verify_pairs(self, query_indices: Tensor, corpus_indices: Tensor) -> Tensor:
        """Returns the distances [n, m, 2] from the queries [n] to their rows of `corpus_indices` [n, m]."""
        kept_rows = torch.searchsorted(self._kept_indices, corpus_indices.flatten().contiguous())
        repeated = query_indices.repeat_interleave(corpus_indices.shape[1])
        return map_batches(self._verify_batch, repeated, kept_rows).view(*corpus_indices.shape, 2)

    def _verify_batch(self, query_indices: Tensor, kept_rows: Tensor) -> Tensor:
        queries = self._query_thumbnails[query_indices].float()
        candidates = self._kept_thumbnails[kept_rows].float()
        descriptors = FINE.describe_candidates(compute_feature_maps(candidates))
        transforms = estimate_transforms(self._fine_queries[query_indices], descriptors)
        return measure_distances(queries, candidates, align_pairs(queries, candidates, transforms))


def _search_images(
    corpus: SampleTable, pixels: ImagePreprocessing, queries: SampleTable, k: int
) -> tuple[list[MatchTuple], Tensor]:
    shortlist = _Shortlist(queries, corpus, pixels, k)
    distances, max_references, is_saturated = _verify_shortlist(shortlist)
    is_match = distances[..., 0] <= _IDENTICAL_DISTANCE
    for metric in range(2):
        compute_limit = partial(_compute_limit, metric, max_references[:, metric, None])
        is_match |= select_before_gap(distances[..., metric], compute_limit)
    return list_matches(is_match, shortlist.indices, distances.amin(2)), is_saturated


def _compute_limit(metric: int, max_references: Tensor, references: Tensor) -> Tensor:
    """Returns the largest distance of a match. Denser data, with lower `references`, needs a wider gap."""
    references = references.minimum(max_references)
    ratios = (_GAP_RATIO_SLOPES[metric] * references).clamp(min=_MIN_GAP_RATIOS[metric])
    return (ratios * references).clamp(max=_MAX_DISTANCES[metric])


def _measure_background(shortlist: _Shortlist, query_indices: Tensor) -> Tensor:
    """Returns the distances [n, 2] from these queries to random distinct rows.

    They bound the reference distance in low-variety data, where a whole class may precede a gap.
    """
    distances = shortlist.verify_pairs(query_indices, shortlist.probe_indices[query_indices])
    full_distances = distances[..., :1]
    is_distinct = full_distances >= full_distances.amax(1, keepdim=True).clamp(max=_MAX_DISTANCES[0])
    return distances.where(is_distinct, torch.nan).nanquantile(_PROBE_QUANTILE, dim=1)


def _verify_shortlist(shortlist: _Shortlist) -> tuple[Tensor, Tensor, Tensor]:
    """Verifies each query's candidates in order, doubling the depth while the last ones may be matches.

    Returns:
        The distances [queries, k, 2], with NaN beyond a query's depth; the upper bounds [queries, 2] of the
        reference distances; and a mask of the queries that may have matches beyond the shortlist.
    """
    indices, depth = shortlist.indices, _FIRST_DEPTH
    distances = torch.full((*indices.shape, 2), torch.nan, device=indices.device)
    max_references = torch.ones(len(indices), 2, device=indices.device)
    is_saturated = torch.zeros(len(indices), dtype=torch.bool, device=indices.device)
    active = torch.arange(len(indices), device=indices.device)

    def verify_ranks(rows: Tensor, ranks: slice) -> None:
        distances[rows, ranks] = shortlist.verify_pairs(rows, indices[rows, ranks])

    def select_close(rows: Tensor, pair_distances: Tensor, references: Tensor) -> Tensor:
        """Returns the `rows` with any of their `pair_distances` within the limit for `references`."""
        limits = torch.stack([_compute_limit(i, max_references[:, i], references[:, i]) for i in range(2)], 1)
        is_close = pair_distances <= limits.clamp(min=_IDENTICAL_DISTANCE)[:, None]
        return rows[is_close.flatten(1).any(1)[rows]]

    verify_ranks(active, slice(depth))
    active = select_close(active, distances, max_references)
    if indices.shape[1] <= GAP_RANKS or not len(active):
        return distances, max_references, is_saturated
    max_references[active] = _PROBE_FACTOR * _measure_background(shortlist, active)
    active = select_close(active, distances[:, depth - GAP_RANKS : depth], max_references)
    if indices.shape[1] <= depth or not len(active):
        return distances, max_references, is_saturated
    # Any gap lies before the end of the shortlist, so a query that has none there needs no more depth.
    last_distances = torch.ones_like(distances[:, :GAP_RANKS])
    last_distances[active] = shortlist.verify_pairs(active, indices[active, -GAP_RANKS:])
    is_saturated[select_close(active, last_distances, max_references)] = True
    references = last_distances.sort(dim=1).values[:, GAP_RANKS // 2]
    while depth < indices.shape[1]:
        active = select_close(active, distances[:, depth - GAP_RANKS : depth], references)
        if not len(active):
            break
        verify_ranks(active, slice(depth, 2 * depth))
        depth *= 2
    return distances, max_references, is_saturated
