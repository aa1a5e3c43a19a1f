"""A trial scores an epoch on all rows only where a sample of them cannot rule it out."""

from dataclasses import replace

import pytest
import torch

from tests.core.model_fixtures import build_fast_method


@pytest.fixture
def case(features):
    fixture = features("sfx-ce")
    repeated_indices = torch.arange(len(fixture.validation.rows)).repeat(10)
    return replace(fixture, validation=fixture.validation.select(repeated_indices)).build_trial_context()


def test_epoch_far_below_threshold_is_scored_on_sample(case):
    method, requested_values = build_fast_method("ga", lr=0.0), {"epochs": [1]}
    (exact,) = case.run_trial(method, requested_values)["points"]
    (sampled,) = case.run_trial(method, requested_values, pruning_threshold=exact["score"] + 0.5)["points"]
    assert sampled["sampled"] and sampled["score"] == pytest.approx(exact["score"], abs=0.1)


def test_epoch_near_threshold_is_scored_on_all_rows(case):
    method, requested_values = build_fast_method("ga", lr=0.0), {"epochs": [1]}
    exact = case.run_trial(method, requested_values)
    assert (
        case.run_trial(method, requested_values, pruning_threshold=exact["points"][0]["score"] + 0.05)
        == exact
    )
