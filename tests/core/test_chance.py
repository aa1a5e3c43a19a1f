import numpy as np
import pytest

from unlearn_core.metrics.chance import get_accuracy_if_unknown, is_at_chance_level
from unlearn_core.metrics.confusion import SparseConfusionMatrix
from unlearn_core.metrics.permutation import find_permutation


def build_confusion(matrix):
    """Converts a dense `matrix`, with a row for each label and a column for each prediction."""
    matrix = np.asarray(matrix)
    return SparseConfusionMatrix.from_counts(
        [[label, label, answer, matrix[label, answer]] for label, answer in np.argwhere(matrix)]
    )


def build_cyclic_matrix(class_count, row_count, correct_count):
    """Returns a matrix with `correct_count` of `row_count` rows correct, and errors in the next class."""
    matrix = np.zeros((class_count, class_count), int)
    for row in range(row_count):
        matrix[row % class_count, (row + (row >= correct_count)) % class_count] += 1
    return matrix


def build_imagenet_matrix(correct_count, error_count):
    """Returns a 1000-class matrix with two labels, whose errors go to classes absent from the data."""
    matrix = np.zeros((1000, 1000), int)
    matrix[[3, 7, 3, 7], [3, 7, 500, 900]] = correct_count, correct_count, error_count, error_count
    return matrix


@pytest.mark.parametrize(
    ("validation", "train", "guesses"),
    [
        pytest.param(
            build_cyclic_matrix(10, 1000, 110),
            build_cyclic_matrix(10, 9000, 9000),
            True,
            id="11% on ten classes",
        ),
        pytest.param(
            build_cyclic_matrix(10, 9, 1), build_cyclic_matrix(10, 90, 90), True, id="11% of nine rows"
        ),
        pytest.param(
            build_cyclic_matrix(10, 30, 6), build_cyclic_matrix(10, 900, 900), True, id="a lucky 20%"
        ),
        pytest.param(
            build_cyclic_matrix(10, 1000, 300),
            build_cyclic_matrix(10, 9000, 2700),
            False,
            id="weak, but no guess",
        ),
        pytest.param(
            build_cyclic_matrix(100, 5000, 400),
            build_cyclic_matrix(100, 9000, 900),
            False,
            id="8% on a hundred classes",
        ),
        pytest.param(
            build_cyclic_matrix(2, 4, 2), build_cyclic_matrix(2, 36, 35), False, id="unlucky on four rows"
        ),
        pytest.param(
            build_cyclic_matrix(2, 4, 3), build_cyclic_matrix(2, 36, 18), True, id="lucky on four rows"
        ),
        pytest.param(
            build_cyclic_matrix(2, 2, 2), build_cyclic_matrix(2, 4, 4), False, id="perfect on six rows"
        ),
        pytest.param([[95, 0], [5, 0]], [[950, 0], [50, 0]], True, id="always the majority"),
        pytest.param([[9, 0], [0, 0]], [[99, 0], [1, 0]], True, id="the majority, with one other row"),
        pytest.param([[94, 1], [2, 3]], [[940, 10], [20, 30]], False, id="just above the majority"),
        pytest.param([[9000, 990], [1, 9]], [[9000, 990], [1, 9]], False, id="balanced, below the majority"),
        pytest.param(
            build_imagenet_matrix(20, 30), build_imagenet_matrix(200, 300), False, id="40% of two outputs"
        ),
        pytest.param(
            build_imagenet_matrix(0, 50), build_imagenet_matrix(0, 500), True, id="none of two outputs"
        ),
    ],
)
def test_chance_detection_handles_noise_and_imbalance(validation, train, guesses):
    assert is_at_chance_level(build_confusion(validation), build_confusion(train)) is guesses


def test_diverged_model_is_at_chance():
    diverged = SparseConfusionMatrix.from_counts([[0, 0, -1, 50], [1, 1, -1, 50]])
    assert is_at_chance_level(diverged, diverged)
    assert find_permutation(diverged, 2) is None


def test_low_or_chance_accuracy_marks_class_unknown():
    low_accuracy = build_confusion([[100, 0, 0], [95, 5, 0], [70, 0, 30]])
    assert [get_accuracy_if_unknown(low_accuracy, label, False, 3) for label in range(3)] == [
        None,
        0.05,
        None,
    ]
    by_chance = build_confusion([[100, 0, 0], [0, 70, 30], [0, 80, 20]])
    assert get_accuracy_if_unknown(by_chance, 2, False, 3) == 0.2


def test_permutation_gives_class_order():
    cycled = build_confusion([[9, 1, 0, 0], [0, 1, 9, 0], [0, 0, 1, 9], [0, 9, 0, 1]])
    assert find_permutation(cycled, 4).compute_class_order(4) == [0, 3, 1, 2]
    two_of_four = build_confusion([[0, 0, 0, 9], [9, 0, 0, 0]])
    assert find_permutation(two_of_four, 4).compute_class_order(4) == [1, 3, 2, 0]


@pytest.mark.parametrize(
    "matrix",
    [
        pytest.param([[50, 0, 0], [0, 20, 30], [0, 30, 20]], id="two classes that look alike"),
        pytest.param([[50, 0, 0], [0, 0, 90], [0, 0, 50]], id="one class swallowed by another"),
        pytest.param([[50, 0, 0, 0], [0, 50, 0, 0], [0, 0, 0, 50]], id="one class taken for an absent one"),
        pytest.param([[0, 0, 50]] * 3, id="one answer"),
        pytest.param(np.roll(np.eye(20, dtype=int), 1, axis=1), id="one row a class"),
        pytest.param(np.random.default_rng(0).multinomial(30, [0.1] * 10, 10), id="noise"),
    ],
)
def test_other_errors_are_not_permutations(matrix):
    assert find_permutation(build_confusion(matrix), len(matrix[0])) is None
