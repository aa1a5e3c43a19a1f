"""Finds rows that are re-encoded, augmented or recomputed versions of others. See docs/deletion.md."""

from typing import NamedTuple

import torch

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.near_duplicates.images import match_images
from unlearn_core.data.near_duplicates.vectors import match_vectors


class NearDuplicate(NamedTuple):
    """A matching pair. The indices are into the two listings, not row numbers of their sources."""

    query_index: int
    corpus_index: int
    similarity: float
    """From 0 to 1, where 1 means identical (for images, after alignment)."""


@torch.no_grad()
def find_near_duplicates(
    queries: SampleTable, corpus: SampleTable, pixels: ImagePreprocessing | None
) -> list[NearDuplicate]:
    """Returns every matching pair, sorted by `query_index` and then `corpus_index`.

    Args:
        queries: The rows whose near duplicates are searched for.
        corpus: The rows that are searched. Their density calibrates each query's threshold.
        pixels: The model's preprocessing, of which only `levels` is used, or None for vectors.
    """
    if not len(queries) or not len(corpus):
        return []
    matches = match_images(queries, corpus, pixels) if pixels else match_vectors(queries, corpus)
    return sorted(NearDuplicate(*match) for match in matches)
