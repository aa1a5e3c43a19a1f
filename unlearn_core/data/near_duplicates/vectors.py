"""Matches feature vectors that differ by rounding or slight noise."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.near_duplicates.neighbors import (
    MatchTuple,
    TopK,
    list_matches,
    read_chunks,
    search_until_complete,
    select_before_gap,
)

_MAX_DISTANCE, _MAX_RATIO = 0.2, 0.3
_CHANCE_RATE = 1e-4
"""In d dimensions a distance ratio r occurs by chance at a rate near r**d, which is kept below this."""
_ROUNDING_ERROR = 2**-8
"""The largest relative error of bfloat16."""
_MAX_ROUNDING_DISTANCE, _MAX_CLUSTER_DISTANCE = 0.02, 0.05
_MIN_CLUSTER_SIZE, _MAX_K = 5, 4096
_MEDIAN_SAMPLE_SIZE, _MAX_RMS_TO_MEDIAN = 256, 3


def match_vectors(queries: SampleTable, corpus: SampleTable) -> list[MatchTuple]:
    """Returns the matches by Euclidean distance, relative to a query's RMS distance to the corpus."""
    return search_until_complete(partial(_search_vectors, corpus), queries, len(corpus), _MAX_K)


def _search_vectors(corpus: SampleTable, queries: SampleTable, k: int) -> tuple[list[MatchTuple], Tensor]:
    query_vectors = torch.cat(list(_read_vectors(queries)))
    nearest, offset = TopK(len(queries), k), 0
    squared_sums = query_vectors.new_zeros(len(queries), 1)
    sampled_distances, stride = [], math.ceil(len(corpus) / _MEDIAN_SAMPLE_SIZE)
    for chunk in _read_vectors(corpus):
        chunk_distances = torch.cdist(query_vectors, chunk)
        squared_sums += chunk_distances.norm(dim=1, keepdim=True).square()
        sampled_distances.append(chunk_distances[:, -offset % stride :: stride].clone())
        top_distances, columns = chunk_distances.topk(min(k, len(chunk)), largest=False)
        nearest.update(-top_distances, columns + offset)
        offset += len(chunk)
    # The lower bound applies if the corpus holds nothing but copies of the query.
    rounding_errors = _ROUNDING_ERROR * query_vectors.norm(dim=1, keepdim=True)
    # A few extreme rows dominate the RMS distance, and would make all the others look alike.
    medians = torch.cat(sampled_distances, dim=1).median(dim=1, keepdim=True).values
    scales = (squared_sums / len(corpus)).sqrt().minimum(_MAX_RMS_TO_MEDIAN * medians).clamp(min=1e-30)
    scales = scales.where(scales > rounding_errors, rounding_errors / _ROUNDING_ERROR)
    distances = -nearest.scores / scales
    max_ratio = min(_MAX_RATIO, _CHANCE_RATE ** (1 / query_vectors.shape[1]))

    def select_matches(max_distance: float) -> Tensor:
        return select_before_gap(distances, lambda later: (max_ratio * later).clamp(max=max_distance))

    # A trained network maps a class to a tight cluster, so a group of that size must be closer still.
    class_size = np.median(np.unique(corpus.labels, return_counts=True)[1])
    is_match = select_matches(_MAX_DISTANCE)
    is_cluster = is_match.sum(1, keepdim=True) >= max(_MIN_CLUSTER_SIZE, float(class_size) / 2)
    is_match = select_matches(_MAX_CLUSTER_DISTANCE).where(is_cluster, is_match)
    is_match |= distances <= (rounding_errors / scales).clamp(max=_MAX_ROUNDING_DISTANCE)
    return list_matches(is_match, nearest.indices, distances), distances[:, -1] <= _MAX_CLUSTER_DISTANCE


def _read_vectors(samples: SampleTable) -> Iterator[Tensor]:
    """Yields chunks as float64, since `cdist` loses small distances to cancellation in float32."""
    return (chunk.flatten(1).double().nan_to_num(0, 0, 0) for chunk in read_chunks(samples, None))
