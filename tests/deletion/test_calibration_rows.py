"""A retrained head is calibrated on no row that a request names, by id, group or content."""

from pathlib import Path

import numpy as np
import pytest

from tests.support.sweeps import run_sweep_in_process
from unlearn_core.methods.common import fast_training

from .test_retained import build_arrays, import_original

LISTED_TEST_ROWS, COPIED_TRAIN_ROWS, CONTROL_TEST_ROWS = slice(0, 30), slice(0, 30), slice(30, 60)


@pytest.fixture
def count_calibration_rows(monkeypatch):
    """Returns a function that counts how many of some inputs the latest calibration has received."""
    received, calibrate_head = set(), fast_training.calibrate_head

    def record_rows(model, labels, validation, balance):
        received.clear()
        received.update(row.half().numpy().tobytes() for batch in validation.batches() for row in batch.x)
        calibrate_head(model, labels, validation, balance)

    monkeypatch.setattr(fast_training, "calibrate_head", record_rows)
    return lambda x: sum(row.astype(np.float16).tobytes() in received for row in x)


@pytest.fixture
def arrays(command):
    """The test part of `shared.npz` has rows of the group `visitor`, and copies of the rows of `user-0`."""
    import_original(command)
    arrays = build_arrays()
    test_part = {
        f"test_{name}": np.concatenate([arrays[f"test_{name}"], arrays[f"train_{name}"][COPIED_TRAIN_ROWS]])
        for name in "xy"
    }
    rows = range(len(test_part["test_y"]))
    test_part["test_ids"] = np.array([f"test-{row}" for row in rows])
    test_part["test_groups"] = np.array(["visitor" if row < 30 else f"other-{row}" for row in rows])
    np.savez("shared.npz", **{**arrays, **test_part})
    erased = {name: values[30:] for name, values in arrays.items() if name.startswith("train_")}
    np.savez("erased.npz", **{**arrays, **test_part, **erased})
    Path("first.csv").write_text("group\nuser-0\nvisitor\n")
    Path("second.csv").write_text("group\nuser-1\n")
    return arrays


def assert_only_permitted_rows(count_calibration_rows, arrays):
    assert count_calibration_rows(arrays["test_x"][LISTED_TEST_ROWS]) == 0
    assert count_calibration_rows(arrays["train_x"][COPIED_TRAIN_ROWS]) == 0
    assert count_calibration_rows(arrays["test_x"][CONTROL_TEST_ROWS]) > 0


def test_forget_excludes_current_and_earlier_deletions(command, arrays, count_calibration_rows):
    options = ("--data=shared.npz", "--retain=shared.npz", "--check=shared.npz", "--ids=first.csv")
    command("forget", "v0", *options, "--out=v1")
    assert_only_permitted_rows(count_calibration_rows, arrays)
    command("forget", "v1", "--data=erased.npz", "--retain=erased.npz", "--ids=second.csv", "--out=v2")
    assert_only_permitted_rows(count_calibration_rows, arrays)


def test_sweep_on_trained_model_excludes_listed_test_rows(arrays, count_calibration_rows):
    sweep = {
        "name": "calibration",
        "data": {"features": "shared.npz", "validation": 0.5},
        "model": {"from": "v0"},
        "forget": [{"samples": "first.csv"}],
        "methods": ["fresh"],
        "budgets": {"quick": 2},
        "search": "none",
        "audits": [],
    }
    run_sweep_in_process(sweep, "store")
    assert_only_permitted_rows(count_calibration_rows, arrays)
