"""The relearning attack accepts any number of forget samples, and always mixes in retain data."""

import numpy as np
import pytest

from tests.support.sweeps import get_metric_mean, run_sweep_in_process
from tests.support.vectors import generate_six_clusters
from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.training.trainer import Trainer


@pytest.mark.parametrize(
    ("relearn_samples", "forget_rows", "retain_rows"),
    [(10, 10, 118), (127, 127, 1), (128, 128, 128), (129, 129, 129), (5000, 180, 180)],
)
def test_each_pass_has_forget_and_retain_rows(
    tmp_path, monkeypatch, relearn_samples, forget_rows, retain_rows
):
    np.savez(
        tmp_path / "x.npz",
        **generate_six_clusters(seed=0, width=8, spread=3, train_per_class=400, test_per_class=10),
    )
    passes, run = [], Trainer.run

    def count_and_run(loop, rows, *args, **kwargs):
        if isinstance(rows, ConcatDatasetView):
            labels = np.concatenate([part.y for part in rows._parts])
            passes.append((sum(labels == 1), sum(labels != 1)))
        run(loop, rows, *args, **kwargs)

    monkeypatch.setattr(Trainer, "run", count_and_run)
    sweep = {
        "name": "relearning",
        "data": {"features": str(tmp_path / "x.npz")},
        "model": {"train": {"epochs": 5, "lr": 0.01}},
        "forget": [{"classes": "bee"}],
        "retrain": False,
        "budgets": {"quick": 1},
        "methods": ["mask-logits"],
        "search": "none",
        "audits": {"recovery": {"relearn_samples": relearn_samples}},
    }
    result = run_sweep_in_process(sweep, tmp_path / "store")

    assert not result.scheduler.failures
    assert passes == [(forget_rows, retain_rows)] * 40  # twenty each for the original and the method
    assert get_metric_mean(result.row("mask-logits"), "relearn_acc") > 0.9
