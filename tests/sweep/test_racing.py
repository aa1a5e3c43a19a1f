"""Pruning stops trials that cannot beat the best one, and a search expands default bounds."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestration.config.schema import SearchConfig
from orchestration.search.pruner import TrialPruner
from orchestration.search.selection import get_point_score
from orchestration.search.study import ScoredSetting, Study
from orchestration.store.records import Store
from tests.support.sweeps import get_metric_mean, run_sweep_in_process, strip_timings
from unlearn_core.methods import METHODS
from unlearn_core.pipeline.trial import TrialContext, should_prune
from unlearn_core.space import log_range


def count_trained_epochs(result, store):
    trials = [job for job in result.computed if job.stage.kind == "trial"]
    return sum(len(Store(store).get(job.key)["points"]) for job in trials)


def run_pruner(scores_by_run):
    """Prunes trials with the scores `scores_by_run` (None is a collapse). Returns the trials and jobs."""
    requested_jobs = []

    def run_job(values, run, bar, last_epoch):
        requested_jobs.append((values["n"], run))
        score = scores_by_run[values["n"]][run]
        point = {"options": {}, "score": score or 0, "collapsed": score is None}
        return {"points": [{**point, "forget_acc": 0, "val_retain_acc": 0.72}], "diverged": False}

    pruner = TrialPruner("quick", len(scores_by_run[0]), get_point_score, run_job)
    workflow = pruner.score_with_pruning([{"n": n} for n in range(len(scores_by_run))])
    results = next(workflow)
    try:
        while True:
            results = workflow.send(results)
    except StopIteration as stop:
        return stop.value, requested_jobs


def test_only_best_trial_of_first_run_continues():
    trials, requested_jobs = run_pruner([[0.2, 0.2], [0.7, 0.7], [0.69, 0.72], [None, 0.9]])
    assert [trial.status for trial in trials] == ["dropped", "ok", "dropped", "collapsed"]
    assert [n for n, run in requested_jobs if run == 1] == [1]
    assert trials[1].best.score == pytest.approx(0.7)
    objective_values = [trial.get_objective_value() for trial in trials]
    assert objective_values[3] < objective_values[0] < objective_values[2] < objective_values[1]


def test_next_best_trials_continue_until_near_optimal():
    trials, _ = run_pruner([[0.2, 0.2], [0.72, None], [0.71, 0.1], [0.7, 0.7]])
    assert [trial.status for trial in trials] == ["dropped", "collapsed", "ok", "ok"]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, 0.1), min_size=4, max_size=30), st.floats(-2, 0))
def test_concave_curve_is_not_pruned_below_final_score(gains, start):
    scores = [start]
    for gain in sorted(gains, reverse=True):
        scores.append(scores[-1] + gain)
    for epoch_count in range(1, len(scores) + 1):
        assert not should_prune(scores[-1] - 1e-9, dict(enumerate(scores[:epoch_count], 1)), len(scores))


def test_flat_or_falling_curve_is_pruned_after_five_epochs():
    assert not should_prune(0.8, dict(enumerate([0.1] * 4, 1)), 20)
    assert should_prune(0.8, dict(enumerate([0.1, 0.1, 0.1, 0.1, 0.11], 1)), 20)
    assert should_prune(0.8, dict(enumerate([0.9, 0.5, 0.4, 0.4, 0.3], 1)), 20)


def test_pruning_halves_epochs_with_same_score(sweep, tmp_path):
    sweep.update(methods=["salun"], budgets={"quick": 3, "optimum": 12}, retrain=False, search={"trials": 20})
    pruned, full = (
        run_sweep_in_process(sweep, tmp_path / "a"),
        run_sweep_in_process(sweep, tmp_path / "b", "search.race=false"),
    )
    assert [len(full.cell("salun", budget).trials) for budget in sweep["budgets"]] == [20, 40]
    assert {trial.status for trial in full.cell("salun", "optimum").trials} <= {"ok", "collapsed", "diverged"}
    assert count_trained_epochs(pruned, tmp_path / "a") < 0.5 * count_trained_epochs(full, tmp_path / "b")
    for budget in sweep["budgets"]:
        pruned_row, full_row = (result.row("salun", budget=budget) for result in (pruned, full))
        assert pruned_row["score"] == pytest.approx(get_metric_mean(pruned_row, "val_score"))
        assert pruned_row["score"] > full_row["score"] - 0.02


def test_pruning_ignores_damaging_epochs(sweep, tmp_path, monkeypatch):
    """With `lr` near zero no epoch improves the score, so the run is pruned at the first eligible epoch."""
    sweep.update(budgets={"quick": 1, "optimum": 12}, retrain=False, search={"trials": 2})
    sweep["methods"] = {"ftr": {"lr": {"min": 0.5, "max": 1.0}, "weight_decay": 0.01}}
    sweep["rules"] = [{"when": {"budget": "optimum"}, "set": {"methods.ftr.lr": {"min": 0.0, "max": 1e-9}}}]

    def get_trial_lengths(store):
        result = run_sweep_in_process(sweep, store)
        prunable_jobs = [
            job
            for job in result.computed
            if job.stage.kind == "trial" and job.stage.pruning_threshold is not None
        ]
        low_lr_jobs = [job for job in prunable_jobs if job.stage.setting.options["lr"] < 1e-6]
        return {len(Store(store).get(job.key)["points"]) for job in low_lr_jobs}

    sweep["budgets"]["quick"] = 8
    assert get_trial_lengths(tmp_path / "a") == {5}
    monkeypatch.setattr(METHODS["ftr"], "damaging_epochs", lambda self: 4)
    assert get_trial_lengths(tmp_path / "b") == {9}


def test_search_stops_when_near_optimal_and_converged(sweep, tmp_path):
    sweep.update(methods={"pulse": {}, "ftr": {"lr": 0.0}}, retrain=False, search={"trials": 24})
    result = run_sweep_in_process(sweep, tmp_path, "model.train.epochs=12")
    assert len(result.cell("pulse").trials) < 24
    assert len(result.cell("ftr").trials) == 24, "it has not forgotten, so it uses its whole allowance"


@pytest.mark.parametrize("trials", [8, 30])
def test_search_expands_default_bounds_but_not_explicit_bounds(sweep, tmp_path, monkeypatch, trials):
    lr_range = {"min": 1e-5, "max": 1e-2, "log": True}
    monkeypatch.setattr(
        METHODS["ga"], "space", lambda situation: {"lr": log_range(lr_range["min"], lr_range["max"])}
    )
    sweep.update(
        methods={"ga": {}, "given": {"use": "ga", "lr": lr_range}}, retrain=False, search={"trials": trials}
    )
    result = run_sweep_in_process(sweep, tmp_path)
    assert result.row("given")["params"]["lr"] <= lr_range["max"] < result.row("ga")["params"]["lr"]
    assert result.row("ga")["score"] > result.row("given")["score"] + 0.05
    assert len(result.cell("ga").trials) <= trials


def test_long_study_converges_with_truncated_history():
    study = Study({"lr": log_range(1e-6, 1)}, SearchConfig(trials=200), seed=0)
    for _ in range(50):
        suggestions = study.ask(4)
        study.tell([ScoredSetting(params, -abs(math.log10(params["lr"]) + 2)) for params in suggestions])
    late_errors = sorted(-trial.score for trial in study.history[-40:])
    assert late_errors[20] < 0.3, (
        "half of the late draws lie near the best value, where a tenth would by chance"
    )


def test_final_run_reuses_stored_trial_model(tmp_path, monkeypatch):
    sweep = {
        "name": "digits",
        "data": {"name": "digits"},
        "model": {"backbone": "small-cnn", "train": {"epochs": 2}},
        "forget": [{"classes": [3]}],
        "methods": {"ftr": {"retain": 20}},
        "budgets": {"quick": 3},
        "search": {"trials": 2},
        "retrain": False,
        "audits": [],
    }
    runs, unlearn = [], TrialContext.apply_steps
    monkeypatch.setattr(TrialContext, "apply_steps", lambda *arguments: runs.append(1) or unlearn(*arguments))
    reused = run_sweep_in_process(sweep, tmp_path / "a")
    assert not runs
    repeated = run_sweep_in_process(sweep, tmp_path / "b", "keep_mb=0")
    assert len(runs) == 1
    assert strip_timings(reused.rows) == strip_timings(repeated.rows)


def test_pruning_supports_method_without_per_epoch_results(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(METHODS["ga"], "read_off", ())
    result = run_sweep_in_process(sweep, tmp_path, "methods=[ga]", "retrain=false", "search.trials=4")
    assert result.row("ga")["score"] == pytest.approx(get_metric_mean(result.row("ga"), "val_score"))
