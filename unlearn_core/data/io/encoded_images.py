"""The interface to encoded image files in any storage, and their parallel decoding."""

import hashlib
import pickle
import statistics
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch

from unlearn_core.data.catalog import SHARD_ROWS, split_row_numbers
from unlearn_core.data.dataset_view import InputArray
from unlearn_core.data.images.decoding import decode_square, preview_image, stack_images
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.process_pool import ProcessCall, count_processes
from unlearn_core.errors import InputError

FileLoader = Callable[[], tuple[bytes, bytes]]
"""Returns a file's content and its digest."""

_PREFETCH_IMAGE_COUNT = 512
"""The number of images decoded ahead of the consumer: about two GPU batches."""
_MAX_LISTED_ERRORS = 200
_MAX_CACHED_PIXELS = 2**26
"""These take 192 MiB."""
_MIN_PROCESS_POOL_BYTES = 2**23
"""This much, or `SHARD_ROWS` images, takes longer to decode than worker processes take to start."""
_CHUNK_BYTES, _MAX_CHUNK_ROWS = 2**21, 256
"""The size of one call to a worker process: about 50 ms of decoding."""
_REMOTE_CHUNK_FACTOR = 4
"""A larger chunk amortises the latency of a request."""


def is_unreadable_error(error: InputError) -> bool:
    """Whether `error` reports unreadable images."""
    return error.code == "unreadable_image"


def build_unreadable_error(messages: Sequence[str], hint: str = "") -> InputError:
    """Returns one error that lists `messages` about unreadable images, followed by `hint`."""
    lines = list(messages[:_MAX_LISTED_ERRORS])
    if len(messages) > 1:
        lines = [f"{len(messages):,} images cannot be read:", *(f"  {line}" for line in lines)]
    if len(messages) > _MAX_LISTED_ERRORS:
        lines.append(f"  and {len(messages) - _MAX_LISTED_ERRORS:,} more")
    return InputError("\n".join([*lines, hint] if hint else lines), code="unreadable_image")


def combine_digests(digests: Sequence[bytes]) -> str:
    """Returns the hash of a shard whose files have `digests`."""
    return hashlib.sha256(b"".join(digests)).hexdigest()


class DecodeResult(NamedTuple):
    """The result for one file. If it is unreadable, `problem` is the error message and `value` is None."""

    position: int
    value: object
    digest: bytes
    problem: str = ""


class EncodedImages(ABC):
    """Encoded image files, which implement both `SampleReader` and `Shard`."""

    may_be_deep = True
    """False if a sample of them is known to have 8 bits a channel."""
    readers = 1
    """How many reads to have in flight for each core."""

    @property
    @abstractmethod
    def root(self) -> str:
        """The path or URI that contains all the files."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def describe_location(self, row: int) -> str:
        """Returns the location of the image `row`, for a message."""

    @abstractmethod
    def select_rows(self, rows: np.ndarray) -> Self:
        """Returns the images at `rows`, in that order and in a form that is small to serialize."""

    @abstractmethod
    def iter_loaders(self) -> Iterator[tuple[int, FileLoader]]:
        """Yields each image's index and its loader, in the order that is cheapest to read."""

    @abstractmethod
    def get_change_token(self) -> str | None: ...

    @abstractmethod
    def compute_row_digests(self, rows: np.ndarray) -> list[bytes]: ...

    @abstractmethod
    def get_row_sizes(self, rows: np.ndarray) -> np.ndarray: ...

    def estimate_row_bytes(self) -> int:
        """Returns the mean size of a few files, or 0 if that is unknown."""
        return max(0, int(self.get_row_sizes(np.arange(len(self))[:: len(self) // 8 + 1]).mean()))

    @property
    def is_remote(self) -> bool:
        return "://" in self.root

    def iter_chunks(self, row_count: int) -> Iterator[tuple[np.ndarray, "EncodedImages"]]:
        """Yields `row_count` indices at a time in read order, with those images for another process."""
        for start in range(0, len(self), row_count):
            rows = np.arange(start, min(start + row_count, len(self)))
            yield rows, self.select_rows(rows)

    def split_into_shards(self, rows: np.ndarray) -> list[Self]:
        return [self.select_rows(shard) for shard in split_row_numbers(rows)]

    def compute_digest(self) -> str:
        return combine_digests(self.compute_row_digests(np.arange(len(self))))

    def load_inputs(self, rows: np.ndarray, pixels: ImagePreprocessing | None) -> InputArray:
        assert pixels
        return _LazyImageArray(self.select_rows(rows), pixels)

    def read(self, pixels: ImagePreprocessing | None) -> tuple[np.ndarray, str]:
        assert pixels
        array = StreamingImageArray(self, pixels)
        return array.index_select(0, torch.arange(len(self))).numpy(), array.compute_digest()

    def find_unreadable(self) -> dict[int, str]:
        """Decodes every image, and returns an error message for each index at which that fails."""
        results = self.map_files(_measure_image)
        return dict(sorted((result.position, result.problem) for result in results if result.problem))

    @cached_property
    def typical_sizes(self) -> list[tuple[int, int]]:
        """The width and height of a few of the images."""
        sample = self.select_rows(np.arange(len(self))[:: len(self) // 15 + 1])
        results = list(sample.map_files(_measure_image))
        if all(result.problem for result in results):
            raise build_unreadable_error([result.problem for result in results], "No other was tried.")
        return [result.value for result in results if isinstance(result.value, tuple)]

    def compute_typical_side(self) -> int:
        """Returns the median short side of `typical_sizes`."""
        return statistics.median_low(min(size) for size in self.typical_sizes)

    def map_files(
        self, decode_file: Callable[[bytes, str], object], ahead: bool = False
    ) -> Iterator[DecodeResult]:
        """Applies `decode_file` to each file's content and name, in the order of `iter_loaders`.

        For many files, worker processes start at once, before any result is read.

        Args:
            decode_file: Decodes one file. If it cannot be pickled, it runs in threads.
            ahead: Whether threads too prefetch while the caller works, even on a single core.
        """
        if (process_count := count_processes()) > 1 and len(self) > 1 and _can_pickle(decode_file):
            row_bytes = self.estimate_row_bytes() or (_CHUNK_BYTES // 16 if self.is_remote else 1)
            if len(self) >= SHARD_ROWS or len(self) * row_bytes >= _MIN_PROCESS_POOL_BYTES:
                chunk_bytes = _CHUNK_BYTES * (_REMOTE_CHUNK_FACTOR if self.is_remote else 1)
                chunk_rows = max(
                    1, min(chunk_bytes // row_bytes, _MAX_CHUNK_ROWS, len(self) // process_count)
                )
                calls = (
                    ProcessCall(partial(_decode_chunk, rows, chunk, decode_file))
                    for rows, chunk in self.iter_chunks(chunk_rows)
                )
                window = max(min(-(-SHARD_ROWS // chunk_rows), 16 * process_count), 2 * process_count)
                return _iter_results(deque(islice(calls, window)), calls)
        return self.map_files_in_threads(decode_file, min(32, torch.get_num_threads() * self.readers), ahead)

    def map_files_in_threads(
        self, decode_file: Callable[[bytes, str], object], thread_count: int, ahead: bool = False
    ) -> Iterator[DecodeResult]:
        """Implements `map_files` in this process."""

        def process_file(index: int, load: FileLoader) -> DecodeResult:
            try:
                content, digest = load()
                return DecodeResult(index, decode_file(content, self.describe_location(index)), digest)
            except InputError as error:
                if not is_unreadable_error(error):
                    raise
                return DecodeResult(index, None, b"", str(error))

        if thread_count == 1 and not ahead:
            yield from (process_file(*file) for file in self.iter_loaders())
            return
        with ThreadPoolExecutor(thread_count) as pool:
            futures = deque[Future[DecodeResult]]()
            for file in self.iter_loaders():
                futures.append(pool.submit(process_file, *file))
                if len(futures) > (_PREFETCH_IMAGE_COUNT if ahead else 4 * thread_count):
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()


def _measure_image(content: bytes, name: str) -> tuple[int, int]:
    return preview_image(content, name).size


def _decode_array(content: bytes, name: str, pixels: ImagePreprocessing) -> np.ndarray:
    return np.asarray(decode_square(content, name, pixels))


def _can_pickle(function: object) -> bool:
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def _decode_chunk(
    rows: np.ndarray, chunk: EncodedImages, decode_file: Callable[[bytes, str], object]
) -> list[DecodeResult]:
    results = chunk.map_files_in_threads(decode_file, chunk.readers)
    return [result._replace(position=int(rows[result.position])) for result in results]


def _iter_results(
    pending_calls: deque[ProcessCall[list[DecodeResult]]],
    later_calls: Iterator[ProcessCall[list[DecodeResult]]],
) -> Iterator[DecodeResult]:
    try:
        while pending_calls:
            results = pending_calls.popleft().wait_for_result()
            pending_calls.extend(islice(later_calls, 1))
            yield from results
    finally:
        for call in pending_calls:
            call.cancel()


class StreamingImageArray:
    """An array [n, side, side, 3] of images, whose first rows can be read while the rest are decoded.

    Args:
        images: The files. If any is unreadable, the error lists all unreadable ones.
        pixels: The preprocessing that decides their size.
        ahead: Whether to prefetch while the caller works.
    """

    device = torch.device("cpu")

    def __init__(self, images: EncodedImages, pixels: ImagePreprocessing, ahead: bool = False) -> None:
        self._pixels, self._decoded = pixels, dict[int, tuple[np.ndarray, bytes]]()
        self._results = images.map_files(partial(_decode_array, pixels=pixels), ahead)
        self._row_count = len(images)
        self.seconds = 0.0
        """How long `index_select` has waited for images."""

    @cached_property
    def shape(self) -> torch.Size:
        return torch.Size([self._row_count, *stack_images(self._size_examples, self._pixels).shape[1:]])

    @cached_property
    def _size_examples(self) -> list[np.ndarray]:
        """An image of each size, for every batch: small images keep their size only if all have it."""
        example_by_size = {}
        for index in range(self._row_count):
            (image,) = self.get_images([index])
            example_by_size[image.shape[:2]] = image
            if len(example_by_size) > 1 or self._pixels.shape in example_by_size:
                break
        return list(example_by_size.values())

    def index_select(self, dim: int, index: torch.Tensor) -> torch.Tensor:
        start_time = time.perf_counter()
        examples = self._size_examples
        images = stack_images([*examples, *self.get_images(index.tolist())], self._pixels)[len(examples) :]
        self.seconds += time.perf_counter() - start_time
        return torch.from_numpy(images)

    def get_images(self, indices: Sequence[int]) -> list[np.ndarray]:
        """Returns the images at `indices`, after `resize_and_crop`."""
        for index in indices:
            while index not in self._decoded:
                self._decode_next()
        return [self._decoded[index][0] for index in indices]

    def get_digests(self) -> list[bytes]:
        """Returns the digest of each file, once all have been read."""
        return [self._decoded[row][1] for row in range(self._row_count)]

    def compute_digest(self) -> str:
        return combine_digests(self.get_digests())

    def _decode_next(self) -> None:
        result = next(self._results)
        if not isinstance(result.value, np.ndarray):
            raise build_unreadable_error(
                [remaining.problem for remaining in (result, *self._results) if remaining.problem]
            )
        self._decoded[result.position] = result.value, result.digest


class _LazyImageArray:
    """Decodes each batch on demand, so that the images need not fit in memory.

    The first `_MAX_CACHED_PIXELS` pixels are cached, since an audit makes several passes over its data.
    """

    device = torch.device("cpu")

    def __init__(self, images: EncodedImages, pixels: ImagePreprocessing) -> None:
        self._images, self._pixels = images, pixels
        self.shape = (len(images), *pixels.shape, 3)
        self._cache: dict[int, np.ndarray] = {}
        self._free_pixel_count = _MAX_CACHED_PIXELS

    def index_select(self, dim: int, index: torch.Tensor) -> torch.Tensor:
        rows = index.tolist()
        uncached_rows = [row for row in rows if row not in self._cache]
        decoded = {}
        if uncached_rows:
            array = StreamingImageArray(self._images.select_rows(np.array(uncached_rows)), self._pixels)
            decoded = dict(zip(uncached_rows, array.get_images(range(len(uncached_rows))), strict=True))
        for row, image in decoded.items():
            if self._free_pixel_count > 0:
                self._cache[row] = image
                self._free_pixel_count -= image.shape[0] * image.shape[1]
        images = [decoded[row] if row in decoded else self._cache[row] for row in rows]
        return torch.from_numpy(stack_images(images, self._pixels))
