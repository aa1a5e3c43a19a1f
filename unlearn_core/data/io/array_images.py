"""Presents an array of images as image files, so that it is resized and compared as any others are."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from unlearn_core.data.io.encoded_images import EncodedImages, FileLoader


@dataclass(frozen=True, eq=False)
class ArrayImages(EncodedImages):
    """Rows of an array, each of which is read as a PPM or PGM file."""

    name: str
    values: np.ndarray
    """[n, H, W, 1 or 3] uint8, which selections share."""
    indices: np.ndarray
    """Each image's index in `values`."""

    may_be_deep = False

    @property
    def root(self) -> str:
        return self.name

    def __len__(self) -> int:
        return len(self.indices)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker is sent only the selected images, and needs no access to the file."""
        return ArrayImages, (self.name, self.values[self.indices], np.arange(len(self)))

    def describe_location(self, row: int) -> str:
        return f"an image of {self.name}"

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(self, indices=self.indices[rows])

    def iter_loaders(self) -> Iterator[tuple[int, FileLoader]]:
        return ((row, partial(self._encode_image, row)) for row in range(len(self)))

    def get_change_token(self) -> None:
        return None

    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]:
        return [self._encode_image(row)[1] for row in rows.tolist()]

    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros(len(rows), np.int64)

    def _encode_image(self, row: int) -> tuple[bytes, bytes]:
        height, width, channel_count = self.values.shape[1:]
        header = f"{'P6' if channel_count == 3 else 'P5'} {width} {height} 255\n"
        content = header.encode() + self.values[self.indices[row]].tobytes()
        return content, hashlib.sha256(content).digest()
