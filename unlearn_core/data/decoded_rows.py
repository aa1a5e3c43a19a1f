"""Decodes each image of a request once, for its digest, its thumbnail and the model's input."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from unlearn_core.data.catalog import InMemoryArray, SampleReader, SampleTable
from unlearn_core.data.content import DIGEST_DTYPE, ContentComparer, hash_decoded_image, truncate_digests
from unlearn_core.data.images.decoding import decode_square, decode_values, resize_and_crop, stack_images
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.encoded_images import EncodedImages
from unlearn_core.data.near_duplicates.thumbnails import get_thumbnail_preprocessing
from unlearn_core.data.sharded_array import MAX_RESIDENT_BYTES
from unlearn_core.errors import InputError


class _DecodedImage(NamedTuple):
    digest: bytes
    inputs: tuple[np.ndarray, ...]
    """The image under each requested preprocessing. It is empty if one of them fails."""


_UNREADABLE = _DecodedImage(bytes(DIGEST_DTYPE.itemsize), ())


class DecodedRowCache(ContentComparer):
    """A `ContentComparer` that keeps what it decodes, so that no later step opens an image again.

    Args:
        pixels: The model's preprocessing, or None if the rows are vectors.
        keeps_inputs: Whether `preload` will be called.
        keeps_thumbnails: Whether near duplicates will be searched for.
    """

    def __init__(self, pixels: ImagePreprocessing | None, keeps_inputs: bool, keeps_thumbnails: bool) -> None:
        super().__init__(pixels)
        preprocessings = [pixels] if pixels and keeps_inputs else []
        if pixels and keeps_thumbnails:
            preprocessings.append(get_thumbnail_preprocessing(pixels))
        self._digests: dict[SampleReader, dict[int, bytes]] = {}
        self._inputs: dict[ImagePreprocessing, dict[SampleReader, dict[int, np.ndarray]]] = {
            preprocessing: {} for preprocessing in preprocessings
        }
        """Has an entry for each preprocessing whose images still fit in `MAX_RESIDENT_BYTES`."""
        self._byte_counts = dict.fromkeys(preprocessings, 0)

    def compute_digests(self, listing: SampleTable) -> np.ndarray:
        reader = listing.reader
        if not isinstance(reader, EncodedImages):
            return super().compute_digests(listing)
        digests, rows = self._digests.setdefault(reader, {}), listing.rows.tolist()
        if missing_rows := [row for row in rows if row not in digests]:
            self._decode_rows(reader, missing_rows)
        return truncate_digests(digests[row] for row in rows)

    def compute_deleted_digests(self, listing: SampleTable) -> np.ndarray:
        return self.compute_digests(listing)

    def find_near_pairs(self, queries: SampleTable, corpus: SampleTable) -> list[tuple[int, int]]:
        thumbnail = self.pixels and get_thumbnail_preprocessing(self.pixels)
        return super().find_near_pairs(self._load(queries, thumbnail), self._load(corpus, thumbnail))

    def preload(self, listing: SampleTable) -> SampleTable:
        """Returns `listing` with its model inputs in memory, or unchanged if they have not all been kept."""
        return self._load(listing, self.pixels)

    def _load(self, listing: SampleTable, preprocessing: ImagePreprocessing | None) -> SampleTable:
        if preprocessing is None or not len(listing):
            return listing
        by_row = self._inputs.get(preprocessing, {}).get(listing.reader, {})
        inputs = [by_row[row] for row in listing.rows.tolist() if row in by_row]
        if len(inputs) < len(listing):  # reading the files again also reports any that is unreadable
            return listing
        if len({values.shape for values in inputs}) == 1:
            array = np.stack(inputs)
        elif 3 * math.prod(preprocessing.shape) * len(inputs) <= MAX_RESIDENT_BYTES:
            array = stack_images([Image.fromarray(values) for values in inputs], preprocessing)
        else:
            return listing
        return replace(listing, reader=InMemoryArray(array), rows=np.arange(len(listing)))

    def _decode_rows(self, reader: EncodedImages, rows: list[int]) -> None:
        preprocessings = list(self._inputs)
        for result in reader.select_rows(np.array(rows)).map_files(partial(_decode_file, preprocessings)):
            row = rows[result.position]
            image = result.value if isinstance(result.value, _DecodedImage) else _UNREADABLE
            self._digests[reader][row] = image.digest
            for preprocessing, values in zip(preprocessings, image.inputs, strict=False):
                self._byte_counts[preprocessing] += values.nbytes
                if self._byte_counts[preprocessing] > MAX_RESIDENT_BYTES:
                    self._inputs.pop(preprocessing, None)
                else:
                    self._inputs[preprocessing].setdefault(reader, {})[row] = values


def _decode_file(preprocessings: Sequence[ImagePreprocessing], content: bytes, name: str) -> _DecodedImage:
    decoded = decode_values(content, name)
    try:
        inputs = tuple(
            np.asarray(
                resize_and_crop(decoded, pixels)
                if isinstance(decoded, Image.Image) and pixels.exif == "apply"
                else decode_square(content, name, pixels)
            )
            for pixels in preprocessings
        )
    except InputError:  # its values are outside `levels`, which is an error only if the row is used
        inputs = ()
    return _DecodedImage(hash_decoded_image(decoded), inputs)
