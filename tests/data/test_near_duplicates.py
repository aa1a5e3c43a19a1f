from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from tests.support.image_edits import EDITS, augment_image, build_listing, encode_image
from tests.support.images import write_colour_images
from tests.support.vectors import generate_six_clusters
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.near_duplicates import find_near_duplicates, neighbors
from unlearn_core.data.sources import ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog

PIXELS = ImagePreprocessing(size=32)


@cache
def load_photos():
    """Returns 40 disjoint, textured tiles of scikit-learn's two photos."""
    tiles = [
        photo[top : top + 80, left : left + 80]
        for photo in load_sample_images().images
        for top in range(0, 400, 80)
        for left in range(0, 640, 80)
    ]
    tiles.sort(key=lambda tile: -tile.mean(2).std())
    return [Image.fromarray(tile) for tile in tiles[:40]]


@cache
def load_digit_images():
    digits = np.random.default_rng(2).permutation(load_digits().images)
    return [Image.fromarray((digit * 255 / 16).astype(np.uint8)).convert("RGB") for digit in digits]


def find_image_pairs(queries, corpus):
    listings = [
        build_listing(np.stack([image.resize(images[0].size) for image in images]))
        for images in (queries, corpus)
    ]
    return [match[:2] for match in find_near_duplicates(*listings, PIXELS)]


def find_vector_pairs(queries, corpus, labels=None):
    return [
        match[:2]
        for match in find_near_duplicates(build_listing(queries), build_listing(corpus, labels), None)
    ]


def list_diagonal(count):
    return [(index, index) for index in range(count)]


@pytest.mark.parametrize("edit", EDITS)
def test_edited_photos_match_only_their_originals(edit):
    photos, rng = load_photos(), np.random.default_rng(0)
    corpus = [EDITS[edit](photo, rng) for photo in photos[:4]] + photos[4:]
    assert find_image_pairs(photos[:4], corpus) == list_diagonal(4)


def test_every_orientation_matches():
    photos = load_photos()
    corpus = [photos[0].transpose(method) for method in Image.Transpose] + photos[1:]
    assert find_image_pairs(photos[:1], corpus) == [(0, index) for index in range(7)]


@pytest.mark.parametrize("sibling_count", [2, 30, 200])
def test_all_augmented_siblings_match_an_augmented_query(sibling_count):
    photos, rng = load_photos(), np.random.default_rng(0)
    query, *siblings = (augment_image(photos[0], rng) for _ in range(sibling_count + 1))
    distinct = photos[1:] * (1 + sibling_count // 40)
    assert find_image_pairs([query], siblings + distinct) == [(0, index) for index in range(sibling_count)]


def test_rotated_digits_match_their_siblings_and_no_other_digit():
    digits = [image.resize((16, 16), Image.Resampling.BILINEAR) for image in load_digit_images()[:300]]

    def rotate_images(images, angles):
        rotated = [image.rotate(angle, Image.Resampling.BILINEAR) for image in images for angle in angles]
        return [encode_image(image, "JPEG", 95) for image in rotated]

    corpus = rotate_images(digits[:15], (3, -3)) + rotate_images(digits[15:], (0, 3, -3))
    expected = [(index // 2, index) for index in range(30)]
    assert find_image_pairs(rotate_images(digits[:15], (0,)), corpus) == expected


def test_distinct_digits_rarely_match():
    digits = load_digit_images()
    assert len(find_image_pairs(digits[:50], digits[50:650])) <= 1


def test_image_files_match_an_array_and_indices_refer_to_the_listings(tmp_path):
    train = build_catalog(open_source(resolve_location(write_colour_images(tmp_path)), ReadOptions())).train
    images = train.reader.load_inputs(train.rows, PIXELS).index_select(0, torch.tensor([3, 41])).numpy()
    matches = find_near_duplicates(build_listing(images), train.select(np.arange(1, 60, 2)), PIXELS)
    assert [match[:2] for match in matches] == [(0, 1), (1, 20)]
    assert [match.similarity for match in matches] == pytest.approx([1, 1], abs=0.01)


def test_results_are_deterministic_and_independent_of_chunk_size(monkeypatch):
    photos, rng = load_photos(), np.random.default_rng(0)
    corpus = photos[3:] + [augment_image(photo, rng) for photo in photos[:3]]
    listings = build_listing(np.stack(photos[:3])), build_listing(np.stack(corpus))
    matches = find_near_duplicates(*listings, PIXELS)
    assert find_near_duplicates(*listings, PIXELS) == matches
    monkeypatch.setattr(neighbors, "_CHUNK_ROWS", 7)
    assert (
        [match[:2] for match in matches]
        == find_image_pairs(photos[:3], corpus)
        == [(0, 37), (1, 38), (2, 39)]
    )


@pytest.mark.parametrize("corpus_size", [0, 1, 2, 7, 13])
def test_small_corpus(corpus_size):
    photos, rng = load_photos(), np.random.default_rng(0)
    corpus = build_listing(np.stack([augment_image(photos[0], rng), *photos[2:]])[:corpus_size])
    matches = find_near_duplicates(build_listing(np.stack(photos[:2])), corpus, PIXELS)
    assert [match[:2] for match in matches] == list_diagonal(min(corpus_size, 1))
    vectors = rng.normal(size=(20, 32)).astype(np.float32)
    queries = vectors[[0, -1]].astype(np.float16)
    assert find_vector_pairs(queries, vectors[:corpus_size]) == list_diagonal(min(corpus_size, 1))


def test_uniform_images_match_nothing():
    uniform = [Image.new("RGB", (80, 80), (level,) * 3) for level in range(0, 256, 15)]
    assert find_image_pairs(uniform[::6], uniform + load_photos()) == []


@pytest.mark.parametrize(
    ("width", "perturb"),
    [
        (2, lambda values: values.half()),
        (64, lambda values: values.bfloat16()),
        (64, lambda values: values * (1 + 1e-6)),
        (64, lambda values: values + 0.1 * torch.randn(values.shape, generator=torch.manual_seed(0))),
    ],
    ids=["float16", "bfloat16", "recomputed", "noise"],
)
def test_perturbed_vectors_match_only_their_originals(width, perturb, monkeypatch):
    monkeypatch.setattr(neighbors, "_CHUNK_ROWS", 100)
    arrays = generate_six_clusters(0, width, 1, 50, 1)
    queries = perturb(torch.from_numpy(arrays["train_x"][:20])).float().numpy()
    assert find_vector_pairs(queries, arrays["train_x"], arrays["train_y"]) == list_diagonal(20)


@pytest.mark.parametrize(("width", "spread"), [(4, 1), (16, 0.5), (16, 3), (64, 10)])
def test_distinct_clustered_vectors_do_not_match(width, spread):
    arrays = generate_six_clusters(0, width, spread, 40, 10)
    assert find_vector_pairs(arrays["test_x"], arrays["train_x"], arrays["train_y"]) == []


def test_vector_copies_beyond_initial_neighbour_count_match():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(1000, 32)).astype(np.float32)
    vectors[1:300] = vectors[0] + rng.normal(0, 0.02, (299, 32))
    assert find_vector_pairs(vectors[[500, 0]], vectors) == [(0, 500), *((1, index) for index in range(300))]


def test_non_finite_values_do_not_hide_other_matches():
    vectors = np.random.default_rng(0).normal(size=(50, 16)).astype(np.float32)
    vectors[10, 0], vectors[11, 0] = np.nan, np.inf
    assert find_vector_pairs(vectors[:12].astype(np.float16), vectors) == list_diagonal(12)
