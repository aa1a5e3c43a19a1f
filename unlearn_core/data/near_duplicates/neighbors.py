"""Streaming top-k search, and the rule that separates near duplicates from ordinary nearest neighbors."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.hardware import select_device

MatchTuple = tuple[int, int, float]
"""Query index, corpus index and similarity."""

NeighborSearch = Callable[[SampleTable, int], tuple[list[MatchTuple], Tensor]]
"""Matches queries among their k nearest neighbors. Also returns a mask of those that may have more."""

GAP_RANKS = 6
"""A gap is measured between neighbors this many ranks apart."""
_CHUNK_ROWS = 4096
_FIRST_K = 128
_MAX_PAIRS = 2**21
"""The most neighbors, over all queries, that one pass over the corpus keeps."""


def read_chunks(samples: SampleTable, pixels: ImagePreprocessing | None) -> Iterator[Tensor]:
    """Yields the inputs of `samples` in order, `_CHUNK_ROWS` at a time, on the best device."""
    for start in range(0, len(samples), _CHUNK_ROWS):
        rows = samples.rows[start : start + _CHUNK_ROWS]
        inputs = samples.reader.load_inputs(rows, pixels)
        yield inputs.index_select(0, torch.arange(len(rows), device=inputs.device)).to(select_device())


def search_until_complete(
    search: NeighborSearch, queries: SampleTable, corpus_size: int, max_k: int
) -> list[MatchTuple]:
    """Calls `search` with `_FIRST_K`, and again with `max_k` for the queries that may have more matches."""
    matches: list[MatchTuple] = []
    pending = torch.arange(len(queries))
    for k in (_FIRST_K, max_k):
        is_last = k >= min(corpus_size, max_k)
        incomplete = []
        for indices in pending.split(_MAX_PAIRS // min(k, corpus_size)):
            batch_matches, is_saturated = search(queries.select(indices.numpy()), k)
            is_incomplete = is_saturated.cpu() & (not is_last)
            query_indices, is_repeated = indices.tolist(), is_incomplete.tolist()
            matches += [(query_indices[i], j, score) for i, j, score in batch_matches if not is_repeated[i]]
            incomplete.append(indices[is_incomplete])
        if not len(pending := torch.cat(incomplete)):
            break
    return matches


class TopK:
    """The `k` highest scores of each query so far, in descending order, with their corpus indices."""

    def __init__(self, query_count: int, k: int) -> None:
        self._k = k
        self.scores = torch.empty(query_count, 0, device=select_device())
        self.indices = self.scores.long()

    def update(self, scores: Tensor, indices: Tensor) -> None:
        """Merges `scores` [queries, m] of the corpus rows `indices` [queries, m]."""
        merged_scores, merged_indices = (
            torch.cat([self.scores, scores], 1),
            torch.cat([self.indices, indices], 1),
        )
        order = merged_scores.argsort(dim=1, descending=True, stable=True)[:, : self._k]
        self.scores, self.indices = merged_scores.gather(1, order), merged_indices.gather(1, order)


def select_before_gap(distances: Tensor, compute_limit: Callable[[Tensor], Tensor]) -> Tensor:
    """Returns a mask [queries, k] of the neighbors up to the last gap in each query's sorted distances.

    Distances to distinct rows rise gradually, however dense the data is. Near duplicates, however many,
    are followed by a gap.

    Args:
        distances: [queries, k], with NaN for a pair that was not compared.
        compute_limit: Maps the distance `GAP_RANKS` ranks later to the largest that leaves a gap before it.
    """
    ranked = distances.sort(dim=1).values
    last_ranks = distances.isfinite().sum(1, keepdim=True).clamp(min=1) - 1
    later = ranked.gather(1, (torch.arange(ranked.shape[1]).to(last_ranks) + GAP_RANKS).minimum(last_ranks))
    if ranked.shape[1] <= GAP_RANKS:  # too few rows to measure the density
        later = torch.ones_like(later)
    return distances <= ranked.where(ranked <= compute_limit(later), -1).amax(1, keepdim=True)


def list_matches(is_match: Tensor, corpus_indices: Tensor, distances: Tensor) -> list[MatchTuple]:
    """Converts the entries that `is_match` selects. All arguments are [queries, k]."""
    columns = is_match.nonzero()[:, 0], corpus_indices[is_match], (1 - distances[is_match]).clamp(0, 1)
    return list(zip(*(column.tolist() for column in columns), strict=True))
