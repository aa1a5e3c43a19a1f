"""The choice of each retraining's length from the accuracy gap that is left."""

from hypothesis import given
from hypothesis import strategies as st

from orchestration.commands.forget.epoch_schedule import ErrorRate, TrainingOutcome, select_next_epochs


def simulate_search(compute_error, reference, trained_epochs=None):
    outcomes = []
    while epochs := select_next_epochs(outcomes, trained_epochs):
        error = ErrorRate(compute_error(epochs), reference, 0.004)
        outcomes.append(TrainingOutcome(epochs, error, error.value < reference + 0.05))
    return [outcome.epochs for outcome in outcomes]


def test_length_follows_gap():
    assert simulate_search(lambda epochs: 0.08, 0.08) == [2]
    assert simulate_search(lambda epochs: 0.1 * (epochs / 2) ** -0.35, 0.08) == [2, 7]
    assert simulate_search(lambda epochs: 0.15 * (epochs / 2) ** -0.35, 0.08) == [2, 12]


def test_known_training_length_needs_no_short_attempt():
    assert simulate_search(lambda epochs: 0.15 * (epochs / 2) ** -0.35, 0.08, trained_epochs=60) == [12]


def test_passing_model_ends_search_when_epochs_gain_nothing():
    assert len(simulate_search(lambda epochs: 0.1, 0.08)) == 2


@given(st.lists(st.floats(0, 1), min_size=20, max_size=20), st.floats(0, 1), st.none() | st.integers(1, 300))
def test_total_length_is_bounded(errors, reference, trained_epochs):
    lengths = simulate_search(lambda _: errors.pop(), reference, trained_epochs)
    assert lengths == sorted(set(lengths)) and sum(lengths) <= 3 * max(32, trained_epochs or 0)
