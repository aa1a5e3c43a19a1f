"""Compares rows by their decoded content, whatever their names, labels, file formats and containers."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterable

import numpy as np
from PIL import Image

from unlearn_core.data.catalog import SampleReader, SampleTable
from unlearn_core.data.images.decoding import decode_values
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.data.near_duplicates import find_near_duplicates

DIGEST_DTYPE = np.dtype("<u8")
NO_DIGEST = 0
"""Stands for an unreadable image, or a name that a row lacks. It matches nothing."""


class ContentComparer:
    """Computes digests and near duplicates in this process. Sweeps override both to cache them.

    Args:
        pixels: The model's preprocessing, or None if the rows are vectors.
    """

    def __init__(self, pixels: ImagePreprocessing | None) -> None:
        self.pixels = pixels

    def compute_digests(self, listing: SampleTable) -> np.ndarray:
        """Returns the content digest [n] of each row of `listing`."""
        return compute_content_digests(listing.reader, listing.rows)

    def compute_deleted_digests(self, listing: SampleTable) -> np.ndarray:
        """Returns `compute_digests` for rows that are to be deleted, which no cache on disk may record."""
        return compute_content_digests(listing.reader, listing.rows)

    def find_near_pairs(self, queries: SampleTable, corpus: SampleTable) -> list[tuple[int, int]]:
        """Returns the index in `queries` and the index in `corpus` of each pair of near duplicates."""
        matches = find_near_duplicates(queries, corpus, self.pixels)
        return [(match.query_index, match.corpus_index) for match in matches]


def compute_content_digests(reader: SampleReader, rows: np.ndarray) -> np.ndarray:
    """Returns 64 bits for each of `rows`, which all rows with the same decoded values share.

    Model folders store these digests, so their definition is fixed: the start of the SHA-256 of an image's
    upright RGB bytes, or of a vector's float32 bytes.
    """
    if not len(rows):
        return np.empty(0, DIGEST_DTYPE)
    if not isinstance(reader, EncodedImages):
        return truncate_digests(reader.compute_row_digests(rows))
    digests = [bytes(DIGEST_DTYPE.itemsize)] * len(rows)
    for result in reader.select_rows(rows).map_files(_hash_image):
        if isinstance(result.value, bytes):
            digests[result.position] = result.value
    return truncate_digests(digests)


def compute_name_digests(kind: str, names: Iterable[str]) -> np.ndarray:
    """Returns 64 bits for each of `names`, whose `kind` is `id`, `group`, `class` or `subclass`."""
    encoded = (f"{kind}:{name}".encode(errors="surrogatepass") for name in names)
    return truncate_digests(hashlib.sha256(name).digest() for name in encoded)


def truncate_digests(digests: Iterable[bytes]) -> np.ndarray:
    """Returns the first 64 bits of each of `digests`."""
    return np.frombuffer(b"".join(digest[: DIGEST_DTYPE.itemsize] for digest in digests), DIGEST_DTYPE)


def encode_digests(digests: np.ndarray) -> str:
    """Returns `digests` as Base64 text, for a JSON record."""
    return b64encode(digests.astype(DIGEST_DTYPE).tobytes()).decode()


def decode_digests(text: str) -> np.ndarray:
    """Returns the flat array that `encode_digests` encoded."""
    return np.frombuffer(b64decode(text), DIGEST_DTYPE)


def match_digests(digests: np.ndarray, reference_digests: np.ndarray) -> np.ndarray:
    """Returns a mask of the `digests` that occur in `reference_digests`."""
    return np.isin(digests, reference_digests) & (digests != NO_DIGEST)


def hash_decoded_image(decoded: Image.Image | np.ndarray) -> bytes:
    """Returns the SHA-256 of a result of `decode_values`."""
    values = decoded.astype("<f8") if isinstance(decoded, np.ndarray) else decoded
    return hashlib.sha256(values.tobytes()).digest()


def _hash_image(content: bytes, name: str) -> bytes:
    return hash_decoded_image(decode_values(content, name))
