"""Finds rows whose stored bytes are identical, without decoding any. Guarantees use `content` instead."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from unlearn_core.data.catalog import SampleTable


class IdenticalRows(NamedTuple):
    """The indices, in each of two sample tables, of all the rows that have one content."""

    requested_indices: list[int]
    duplicate_indices: list[int]


def find_identical_rows(queries: SampleTable, corpus: SampleTable) -> list[IdenticalRows]:
    """Returns the indices of each content that both `queries` and `corpus` hold.

    Args:
        queries: The rows whose copies are searched for. Their indices are `own`.
        corpus: The rows that are searched. Their indices are `others`.
    """
    if not len(queries) or not len(corpus):
        return []
    query_sizes, corpus_sizes = (
        queries.reader.get_row_sizes(queries.rows),
        corpus.reader.get_row_sizes(corpus.rows),
    )
    query_indices = np.flatnonzero(np.isin(query_sizes, corpus_sizes))
    corpus_indices = np.flatnonzero(np.isin(corpus_sizes, query_sizes))
    if not len(query_indices):
        return []
    queries_by_digest: dict[bytes, list[int]] = defaultdict(list)
    for query_index, digest in zip(
        query_indices.tolist(), queries.reader.compute_row_digests(queries.rows[query_indices]), strict=True
    ):
        queries_by_digest[digest].append(query_index)
    copies_by_digest: dict[bytes, list[int]] = defaultdict(list)
    for corpus_index, digest in zip(
        corpus_indices.tolist(), corpus.reader.compute_row_digests(corpus.rows[corpus_indices]), strict=True
    ):
        if digest in queries_by_digest:
            copies_by_digest[digest].append(corpus_index)
    return [
        IdenticalRows(queries_by_digest[digest], copy_indices)
        for digest, copy_indices in copies_by_digest.items()
    ]


def find_copy_ids(queries: SampleTable, corpus: SampleTable) -> list[str]:
    """Returns the ids of the rows in `corpus` that are copies of any of `queries`."""
    indices = [index for match in find_identical_rows(queries, corpus) for index in match.duplicate_indices]
    return corpus.ids[sorted(indices)].tolist()
