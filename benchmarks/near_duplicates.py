"""Misses, false alarms and speed of `find_near_duplicates`. docs/performance.md has the results."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

from benchmarks.timing import BenchmarkContext, BenchmarkResults, time_call
from tests.support.image_edits import EDITS, augment_image, build_listing
from unlearn_core.data.images.decoding import resize_and_crop, stack_images
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.near_duplicates import NearDuplicate, find_near_duplicates

_PIXELS = ImagePreprocessing(size=32, crop_mode="squash")
_CASES = ("unchanged", *EDITS, "both-augmented", "other-image")
"""The first is a control that must be found, and the last is one that must not."""
_QUERIES_PER_CASE, _TIMED_QUERIES = 240, 500
_SHEET_ROWS, _SHEET_COLUMNS = 10, 10


def measure_near_duplicates(context: BenchmarkContext) -> BenchmarkResults:
    """`--cifar10` may name any directory of `train/CLASS/*` and `test/CLASS/*`."""
    yield from _measure_digits()
    if context.imagenet:
        yield from _measure_photos(context.imagenet)
    if context.cifar10:
        yield from _measure_split(context.cifar10, context.kept / "near-duplicates.png")
    else:
        yield {"skipped": "it needs --cifar10"}


def _load_images(paths: Sequence[Path]) -> list[Image.Image]:
    return [Image.open(path).convert("RGB") for path in paths]


def _pack_images(images: Sequence[Image.Image]) -> np.ndarray:
    fitted = [resize_and_crop(image, _PIXELS).resize((32, 32), Image.Resampling.BILINEAR) for image in images]
    return stack_images(fitted, _PIXELS)


def _build_pairs(case: str, images: list[Image.Image]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the queries, and one version of each, so that no other version can help to find it."""
    rng = np.random.default_rng(_CASES.index(case))
    queries = versions = images
    if case == "both-augmented":
        queries, versions = ([augment_image(image, rng) for image in images] for _ in range(2))
    elif case == "other-image":
        versions = [*images[1:], images[0]]
    elif case != "unchanged":
        versions = [EDITS[case](image, rng) for image in images]
    return _pack_images(queries), _pack_images(versions)


def _search(queries: np.ndarray, corpus: np.ndarray) -> list[NearDuplicate]:
    pixels = _PIXELS if queries.ndim == 4 else None
    return find_near_duplicates(build_listing(queries), build_listing(corpus), pixels)


def _count_misses(matches: list[NearDuplicate], query_indices: range) -> dict[str, int]:
    """The version of query i is row i of the corpus."""
    matched_indices = {match.query_index for match in matches if match.query_index == match.corpus_index}
    return {"queries": len(query_indices), "missed": len(set(query_indices) - matched_indices)}


def _measure_photos(directory: Path) -> BenchmarkResults:
    """Edits are applied at full resolution. The other photos' versions are the rest of the corpus."""
    photos = _load_images(sorted(directory.rglob("*.JPEG"))[:_QUERIES_PER_CASE])
    for case in _CASES:
        matches = _search(*_build_pairs(case, photos))
        offset = int(case == "other-image")
        false_alarms = sum(query != (row + offset) % len(photos) for query, row, _ in matches)
        misses = _count_misses(matches, range(len(photos)))
        yield {"data": "imagenet", "case": case, **misses, "false_alarms": false_alarms}


def _measure_split(directory: Path, sheet_path: Path) -> BenchmarkResults:
    """Test images are the queries, and their versions join the training images in the corpus."""
    rng = np.random.default_rng(0)
    train = _pack_images(_load_images(sorted(directory.glob("train/*/*"))))
    paths = sorted(directory.glob("test/*/*"))
    count = min(_QUERIES_PER_CASE, len(paths) // len(_CASES))
    images = _load_images([paths[index] for index in rng.permutation(len(paths))[: count * len(_CASES)]])
    pairs = [_build_pairs(case, images[index * count :][:count]) for index, case in enumerate(_CASES)]
    queries, versions = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    for query_array, corpus in ((queries[:_TIMED_QUERIES], train), (queries, np.r_[versions, train])):
        start = time.process_time()
        matches, seconds = time_call(_search, query_array, corpus)
        times = {"seconds": seconds, "cpu_seconds": time.process_time() - start}
        yield {"data": directory.name, "queries": len(query_array), "corpus": len(corpus), **times}
    for index, case in enumerate(_CASES):
        misses = _count_misses(matches, range(index * count, (index + 1) * count))
        yield {"data": directory.name, "case": case, **misses}
    flagged = [match for match in matches if match.corpus_index >= len(versions)]
    sample = [flagged[index] for index in rng.permutation(len(flagged))[: _SHEET_ROWS * _SHEET_COLUMNS]]
    _save_sheet([np.hstack([queries[query], corpus[row]]) for query, row, _ in sample], sheet_path)
    yield {
        "data": directory.name,
        "flagged_training_pairs": len(flagged),
        "flagged_training_rows": len({match.corpus_index for match in flagged}),
        "sample": str(sheet_path),
    }


def _save_sheet(pairs: list[np.ndarray], path: Path) -> None:
    """Saves flagged pairs for inspection, since real data has near duplicates of its own."""
    width, height = 136, 72
    sheet = Image.new("RGB", (_SHEET_COLUMNS * width, _SHEET_ROWS * height), "white")
    for index, pair in enumerate(pairs):
        row, column = divmod(index, _SHEET_COLUMNS)
        sheet.paste(Image.fromarray(pair).resize((128, 64)), (column * width, row * height))
    sheet.save(path)


def _measure_digits() -> BenchmarkResults:
    """All of scikit-learn's digits are distinct, so each match between two of them is a false alarm."""
    rng = np.random.default_rng(1)
    digits = rng.permutation(load_digits().images) * 255 / 16
    images = digits.astype(np.uint8)[..., None].repeat(3, 3)
    yield {"data": "digit-images", "queries": 500, "false_alarms": len(_search(images[:500], images[500:]))}
    vectors = digits.reshape(len(digits), -1).astype(np.float32)
    queries = torch.from_numpy(vectors[:500])
    noise = torch.from_numpy(rng.normal(size=queries.shape)) * vectors.var(0).mean() ** 0.5
    rounded = {"float16": queries.half(), "bfloat16": queries.bfloat16()}
    noisy = {f"noise-{level}": queries + level * noise for level in (0.01, 0.05, 0.1, 1)}
    for case, versions in (rounded | noisy).items():
        matches = _search(vectors[:500], np.r_[versions.float().numpy(), vectors[500:]])
        false_alarms = sum(query != row for query, row, _ in matches)
        misses = _count_misses(matches, range(500))
        yield {"data": "digit-vectors", "case": case, **misses, "false_alarms": false_alarms}
