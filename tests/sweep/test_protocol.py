import copy
from functools import partialmethod
from statistics import fmean, stdev

import numpy as np
import pytest

from orchestration.execution.scheduler import Scheduler
from orchestration.results.rows import compute_run_metrics, summarize_metric
from orchestration.search.selection import get_point_score, summarize_trial
from orchestration.store.records import Store
from orchestration.store.verification import delete_stale_descendants
from tests.support.sweeps import get_job_method, get_metric_mean, run_sweep_in_process, strip_timings
from unlearn_core.training.recipes import Recipe


def test_pulse_forgets_and_baselines_are_listed_first(sweep, tmp_path):
    result = run_sweep_in_process(sweep, tmp_path)
    assert [(row["method"], row["budget"]) for row in result.rows] == [
        ("original", None),
        ("retrain", None),
        ("pulse", "quick"),
        ("ga", "quick"),
    ]
    original, retrain, pulse = map(result.row, ("original", "retrain", "pulse"))
    assert get_metric_mean(original, "test_forget_acc") > 0.8
    assert get_metric_mean(retrain, "test_forget_acc") == get_metric_mean(retrain, "retrain_gap") == 0
    assert get_metric_mean(pulse, "test_forget_acc") < 0.05
    assert get_metric_mean(pulse, "test_retain_acc") > get_metric_mean(original, "test_retain_acc") - 0.05
    assert [row["method"] for row in result.rows if row["best"]] == [
        max(result.rows[2:], key=lambda row: get_metric_mean(row, "val_score"))["method"]
    ]


def test_final_runs_reproduce_selected_trial(sweep, tmp_path):
    """Both requests are tuned on, so the trial's score must equal that of the final models."""
    result = run_sweep_in_process(
        sweep, tmp_path, "methods=[pulse, ga, ftr, iu, ssd, unsir]", "budgets={quick: 2, optimum: 5}"
    )
    for row in result.rows[2:]:
        assert row["score"] == pytest.approx(get_metric_mean(row, "val_score"), abs=1e-12), row["method"]


def test_second_run_computes_nothing(sweep, tmp_path):
    first, second = (
        run_sweep_in_process(sweep, tmp_path),
        run_sweep_in_process({**sweep, "name": "another name"}, tmp_path),
    )
    assert first.computed
    assert not second.computed
    assert second.rows == first.rows


def test_more_trials_reuse_existing_trials(sweep, tmp_path):
    sweep["methods"] = ["ga"]
    short = run_sweep_in_process(sweep, tmp_path / "a", "search.trials=12")
    longer = run_sweep_in_process(sweep, tmp_path / "a", "search.trials=17")
    assert longer.cell("ga").trials[:12] == short.cell("ga").trials
    assert 0 < longer.count("trial") <= 5 + 2
    assert longer.count("model") == 0
    assert strip_timings(longer.rows) == strip_timings(
        run_sweep_in_process(sweep, tmp_path / "b", "search.trials=17").rows
    )


def test_new_seed_or_method_computes_only_new_jobs(sweep, tmp_path):
    run_sweep_in_process(sweep, tmp_path)
    seeded = run_sweep_in_process(sweep, tmp_path, "seeds=[0, 1]")
    assert (seeded.count("trial"), seeded.count("model"), seeded.count("final")) == (0, 3, 4)
    added = run_sweep_in_process(sweep, tmp_path, "seeds=[0, 1]", "methods.ftr={}")
    assert {get_job_method(job) for job in added.computed} == {"ftr"}


@pytest.mark.parametrize("stop_after", [3, 9, 25, 45])
def test_results_are_independent_of_interruption_and_worker_order(sweep, tmp_path, stop_after):
    uninterrupted = run_sweep_in_process(sweep, tmp_path / "whole", "search.trials=13")
    assert not run_sweep_in_process(
        sweep, tmp_path / "cut", "search.trials=13", stop_after=stop_after
    ).scheduler.finished
    resumed = run_sweep_in_process(sweep, tmp_path / "cut", "search.trials=13", workers=5)
    assert len(resumed.computed) == len(uninterrupted.computed) - stop_after
    assert strip_timings(resumed.rows) == strip_timings(uninterrupted.rows)


@pytest.mark.parametrize("objective", ["score", "retrain_gap"])
def test_selection_ignores_test_labels(sweep, arrays, tmp_path, objective):
    np.savez(
        tmp_path / "scrambled.npz",
        **{**arrays, "test_y": np.random.default_rng(1).permutation(arrays["test_y"])},
    )
    sweep.update(
        methods=["pulse", "ga", "ftr"],
        budgets={"quick": 1, "optimum": 3},
        forget=[{"classes": "bee"}, {"random": 40}],
    )
    sweep.update(search={"trials": 10, "objective": objective}, audits=["recovery"])
    clean = run_sweep_in_process(sweep, tmp_path / "a")
    scrambled = run_sweep_in_process(sweep, tmp_path / "b", f"data.features={tmp_path / 'scrambled.npz'}")
    assert (
        get_metric_mean(scrambled.rows[0], "test_retain_acc")
        < 0.3
        < get_metric_mean(clean.rows[0], "test_retain_acc")
    )
    selections = [
        [(row["params"], row["score"], row["verdict"], row["best"]) for row in result.rows]
        for result in (clean, scrambled)
    ]
    assert selections[0] == selections[1]


def test_new_test_data_reuses_models_and_trials(sweep, arrays, tmp_path):
    run_sweep_in_process(sweep, tmp_path)
    np.savez(tmp_path / "other.npz", **{**arrays, "test_x": arrays["test_x"] + 1})
    result = run_sweep_in_process(sweep, tmp_path, f"data.features={tmp_path / 'other.npz'}")
    assert {job.stage.kind for job in result.computed} == {"pack", "split", "baseline", "final"}


def test_optimum_budget_also_selects_from_quick_trials(sweep, tmp_path):
    sweep.update(budgets={"quick": 2, "optimum": 4}, methods={"ga": {}})
    sweep["rules"] = [{"when": {"budget": "optimum"}, "set": {"methods.ga.lr": {"values": [0]}}}]
    result = run_sweep_in_process(sweep, tmp_path)
    quick, optimum = result.row("ga", budget="quick"), result.row("ga", budget="optimum")
    assert optimum["params"] == quick["params"]
    assert optimum["params"]["lr"] > 0
    assert (optimum["searched"], optimum["best"]) == (quick["searched"], False)
    sweep["rules"][0]["set"]["methods.ga.lr"] = 0
    assert run_sweep_in_process(sweep, tmp_path).row("ga", budget="optimum")["params"]["lr"] == 0, (
        "a fixed value holds"
    )


def test_diverged_trial_is_stored(sweep, tmp_path):
    sweep.update(
        methods={"ftr": {"lr": {"values": [1e30, 0.1]}, "weight_decay": 0}}, search={"sampler": "grid"}
    )
    result = run_sweep_in_process(sweep, tmp_path)
    assert [trial.status for trial in result.cell("ftr").trials] == ["diverged", "ok"]
    assert (result.row("ftr")["status"], result.row("ftr")["params"]["lr"]) == ("ok", 0.1)
    assert not result.scheduler.failures
    assert not run_sweep_in_process(sweep, tmp_path).computed


def test_collapsed_run_is_reported_but_never_selected(sweep, tmp_path):
    sweep["methods"] = {"ga": {"lr": 1e30}, "mask-logits": {}}
    tuned, untuned = (
        run_sweep_in_process(sweep, tmp_path).row("ga"),
        run_sweep_in_process(sweep, tmp_path, "search=none"),
    )
    assert (tuned["status"], tuned["runs"], tuned["metrics"]) == ("collapsed", 0, {})
    assert (untuned.row("ga")["status"], untuned.row("ga")["collapsed_runs"]) == ("collapsed", 2)
    assert get_metric_mean(untuned.row("ga"), "test_retain_acc") == 0
    assert not any(row["best"] for row in untuned.rows), "a control is never the best"


def test_epoch_is_ineligible_if_any_request_collapsed():
    def build_point(epochs, score, collapsed=False):
        return {
            "options": {"epochs": epochs},
            "score": score,
            "collapsed": collapsed,
            "forget_acc": 0,
            "val_retain_acc": 1,
        }

    first = {"points": [build_point(1, 0.2), build_point(2, 0.9), build_point(3, 0.9)], "diverged": False}
    second = {"points": [build_point(1, 0.4), build_point(2, 0.9, collapsed=True)], "diverged": False}
    best = summarize_trial("quick", 0, {"lr": 1}, [first, second], get_point_score)
    assert (best.values, best.best.score) == ({"lr": 1, "epochs": 1}, pytest.approx(0.3))


def test_grid_runs_all_points_and_derives_alpha(sweep, tmp_path):
    space = {
        "lr": {"min": 1e-3, "max": 1e-1, "log": True, "points": 3},
        "alpha": {"min": 0.6, "max": 1, "points": 9},
    }
    result = run_sweep_in_process(
        {**sweep, "methods": {"pulse": space}, "search": {"sampler": "grid", "trials": 1}}, tmp_path
    )
    assert [trial.values["lr"] for trial in result.cell("pulse").trials if "lr" in trial.values] == [
        1e-3,
        1e-2,
        1e-1,
    ]
    assert result.count("trial") == 3 * 2
    assert result.row("pulse")["params"]["alpha"] == get_metric_mean(result.row("pulse"), "alpha")
    assert "level" not in result.row("pulse")["params"]


def test_intervals_are_over_seeds_and_std_is_over_runs():
    values = {(0, 0): 0.0, (1, 0): 0.2, (0, 1): 0.1, (1, 1): 0.3, (0, 2): 0.2, (1, 2): 0.4}
    half_width = (
        4.302653 * 0.1 / 3**0.5
    )  # Student's t for two degrees of freedom; the seeds' means are 0.1, 0.2, 0.3
    assert summarize_metric(values) == {
        "mean": pytest.approx(0.2),
        "std": pytest.approx(stdev(values.values())),
        "ci95": pytest.approx([0.2 - half_width, 0.2 + half_width]),
        "n": 6,
    }
    assert summarize_metric({(0, 0): 0.1, (1, 0): 0.3})["ci95"] is None


def test_seed_without_retrained_model_uses_other_seeds(sweep, tmp_path):
    result = run_sweep_in_process(
        sweep, tmp_path, "seeds=[0, 1, 2]", "retrain={seeds: 2, train: {epochs: 1}}", "search=none"
    )
    assert (result.row("retrain")["runs"], result.row("ga")["runs"]) == (4, 6)
    assert {
        job.stage.recipe.epochs
        for job in result.computed
        if job.stage.kind == "model" and job.stage.excluded_request
    } == {1}
    method_metrics, retrained = (
        compute_run_metrics(result.cell("ga"), 0),
        compute_run_metrics(result.cell("retrain", None), 0),
    )
    for seed, peers in ((1, [1]), (2, [0, 1])):
        names = ("forget_acc", "retain_acc", "test_acc")
        gaps = [
            abs(method_metrics[0, seed][name] - fmean(retrained[0, peer][name] for peer in peers))
            for name in names
        ]
        assert method_metrics[0, seed]["retrain_gap"] == pytest.approx(fmean(gaps))


def test_corrupt_records_and_tensors_are_quarantined_and_recomputed(sweep, tmp_path):
    reference = run_sweep_in_process(copy.deepcopy(sweep), tmp_path)
    for final in (tmp_path / "records/final").iterdir():
        final.write_bytes(final.read_bytes().replace(b'"forget_acc":0', b'"forget_acc":1'))
    for kind in ("model", "pack"):
        for file in (tmp_path / "tensors" / kind).iterdir():
            file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    rerun = run_sweep_in_process(sweep, tmp_path)
    assert strip_timings(rerun.rows) == strip_timings(reference.rows)
    assert (rerun.count("model"), rerun.count("pack"), rerun.count("trial")) == (1, 2, 0)
    assert {path.name for path in (tmp_path / "damaged").iterdir()} == {"final", "model", "pack"}


def test_diverged_original_fails_with_cause(sweep, tmp_path):
    result = run_sweep_in_process(sweep, tmp_path, "model.train={optimizer: sgd, lr: 1e30, epochs: 2}")
    assert {row["status"] for row in result.rows} == {"failed"}
    assert "lower the recipe's lr" in result.row("pulse")["reason"]


def test_cells_finish_before_next_cell_starts(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(Scheduler, "take_jobs", partialmethod(Scheduler.take_jobs, max_seconds=0))
    result = run_sweep_in_process(sweep, tmp_path, stop_after=4 + 7 + 10)
    assert [row["status"] for row in result.rows] == ["ok", "ok", "ok", "pending"]


@pytest.mark.parametrize("is_reproducible", [True, False])
def test_dependent_results_are_dropped_if_replacement_model_differs(
    sweep, tmp_path, monkeypatch, is_reproducible
):
    sweep["search"] = {**sweep["search"], "race": False}
    first = run_sweep_in_process(sweep, tmp_path, "retrain=false")
    next((tmp_path / "tensors/model").iterdir()).write_text("cut")
    if not is_reproducible:  # as on other hardware
        monkeypatch.setattr(Recipe, "compute_learning_rate", lambda recipe, epoch, within: 1.01 * recipe.lr)
    assert run_sweep_in_process(sweep, tmp_path, "retrain=false", "methods.ftr={}").count("model") == 1
    assert delete_stale_descendants(Store(tmp_path)) != is_reproducible
    rerun = run_sweep_in_process(sweep, tmp_path, "retrain=false")
    assert (rerun.count("model"), rerun.count("trial")) == (0, 0 if is_reproducible else first.count("trial"))
    assert strip_timings(rerun.rows) == strip_timings(
        run_sweep_in_process(sweep, tmp_path / "fresh", "retrain=false").rows
    )
    assert not delete_stale_descendants(Store(tmp_path))


@pytest.mark.parametrize(("limits", "order"), [("{}", ["salun", "ga"]), ("{hours: 1}", ["ga", "salun"])])
def test_longest_cell_runs_first_unless_limited(sweep, tmp_path, monkeypatch, limits, order):
    monkeypatch.setattr(Scheduler, "take_jobs", partialmethod(Scheduler.take_jobs, max_seconds=0))
    result = run_sweep_in_process(sweep, tmp_path, "methods=[ga, salun]", "retrain=false", f"limits={limits}")
    final_methods = [get_job_method(job) for job in result.computed if job.stage.kind == "final"]
    assert list(dict.fromkeys(final_methods)) == order
