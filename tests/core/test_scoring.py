"""The search score for each kind of request, against manually computed values."""

import pytest
import torch

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.pipeline.scoring import Scorer

from .model_fixtures import build_fast_method


def build_split(subclasses, is_training):
    """Sub-classes 2c and 2c + 1 make up class c."""
    subclass = torch.tensor(subclasses)
    return Split(DatasetView.from_array(torch.zeros(len(subclass), 1), subclass // 2), subclass, is_training)


def build_scorer(kind, *items):
    is_correct = torch.tensor(
        [1, 1, 1, 0, 1, 0, 1, 1]
    ).bool()  # by class: 3/4, 1/2 and 1; class 3 has no rows
    train, validation = (
        build_split([0, 0, 1, 2, 3, 4, 5, 6], True),
        build_split([0, 0, 1, 1, 2, 3, 4, 5], False),
    )
    return Scorer.from_request(Request(kind, items), train, validation, is_correct, 4)


def get_row_indices(request_scorer):
    return {name: rows.index.tolist() for name, rows in request_scorer.rows.items()}


def test_class_penalty_is_forget_accuracy():
    request_scorer = build_scorer("classes", 1)
    assert get_row_indices(request_scorer) == {"forget": [3, 4], "retain": [0, 1, 2, 3, 6, 7]}
    assert request_scorer.original_retain == pytest.approx(5 / 6)
    assert request_scorer.compute_score(forget=0.1, retain=0.8).score == pytest.approx(0.6)


def test_subclass_score_uses_chance_and_siblings():
    request_scorer = build_scorer("subclasses", 0)
    assert get_row_indices(request_scorer) == {
        "forget": [0, 1],
        "retain": [2, 3, 4, 5, 6, 7],
        "sibling": [2, 3],
    }
    assert request_scorer.compute_score(forget=0.35, retain=0.8, sibling=0.4).score == pytest.approx(
        0.6 - 2 * 0.1
    )
    assert request_scorer.compute_score(forget=0.0, retain=0.8, sibling=0.4).score == pytest.approx(0.6)


def test_subclasses_covering_class_have_no_siblings():
    request_scorer = build_scorer("subclasses", 0, 1)
    assert "sibling" not in request_scorer.rows
    assert request_scorer.compute_score(forget=0.25, retain=0.8).score == pytest.approx(0.8)


def test_sample_penalty_is_symmetric_around_target():
    request_scorer = build_scorer("samples", 0, 2, 3)
    assert get_row_indices(request_scorer) == {"forget": [0, 2, 3], "retain": list(range(8))}
    target = (3 / 4 + 3 / 4 + 1 / 2) / 3
    for forget in (target - 0.1, target + 0.1):
        assert request_scorer.compute_score(forget, retain=0.7).score == pytest.approx(0.5)


def test_class_without_validation_rows_uses_overall_accuracy():
    assert build_scorer("samples", 7).target == pytest.approx(6 / 8)


def test_collapse_threshold_is_half_retain_accuracy():
    request_scorer = build_scorer("samples", 0)
    assert [request_scorer.compute_score(0, retain).collapsed for retain in (0.374, 0.375)] == [True, False]


def test_collapse_stops_only_non_recovering_methods(features):
    fixture, requested_values = features("cos-ce"), {"epochs": [1, 2, 3]}
    ascent = fixture.build_trial_context().run_trial(build_fast_method("ga", lr=1e4), requested_values)
    assert [point["collapsed"] for point in ascent["points"]] == [True] and not ascent["diverged"]
    tuning = fixture.build_trial_context().run_trial(build_fast_method("ftr", lr=1e4), requested_values)
    assert len(tuning["points"]) == 3 and tuning["points"][0]["collapsed"]
    assert (
        features("msl-mse")
        .build_trial_context()
        .run_trial(build_fast_method("ftr", lr=1e4), requested_values)["diverged"]
    )
