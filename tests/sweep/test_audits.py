"""The audits distinguish removal from output suppression."""

import numpy as np
import pytest
import torch

from orchestration.results.notes import collect_notes
from orchestration.results.ranking import RankedTable
from orchestration.results.recommendation import build_recommendation
from orchestration.results.rows import build_rows
from tests.support.sweeps import get_metric_mean, run_sweep_in_process
from unlearn_core.audits.findings import Finding
from unlearn_core.audits.ulira import run_likelihood_ratio_test
from unlearn_core.pipeline.model_summaries import compute_effective_rank

PASSING_VERDICTS = ("exact", "no recovery found")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    sweep = {
        "name": "digits",
        "data": {"name": "digits"},
        "model": {"backbone": "small-cnn", "train": {"epochs": 8}},
        "forget": [{"classes": [3]}],
        "seeds": [0, 1],
        "budgets": {"quick": 3},
        "methods": {
            "drift": {"use": "ga", "lr": 0, "bn": "train", "epochs": 3, "batch_size": 32},
            "mask-logits": {},
            "pulse": {"lr": 0.01},
        },
        "search": "none",
        "audits": {"recovery": {"diagnostics": True}},
    }
    return run_sweep_in_process(sweep, tmp_path_factory.mktemp("store"))


def test_batch_norm_drift_is_recoverable(digits):
    drift, original = digits.row("drift"), digits.row("original")
    assert get_metric_mean(drift, "forget_acc") < 0.6 * get_metric_mean(original, "forget_acc")
    assert get_metric_mean(drift, "recovered_bn_acc") == get_metric_mean(original, "recovered_bn_acc") > 0.95
    assert drift["verdict"] not in PASSING_VERDICTS


def test_masked_or_projected_class_remains_in_features(digits):
    for method in ("mask-logits", "pulse"):
        assert get_metric_mean(digits.row(method), "forget_acc") < 0.01
        assert get_metric_mean(digits.row(method), "probe_acc") == pytest.approx(
            get_metric_mean(digits.row("original"), "probe_acc")
        )
    assert digits.row("mask-logits")["verdict"] == "recoverable"
    assert [digits.row(name)["verdict"] for name in ("original", "retrain")] == ["did not forget", "exact"]


def test_verdict_outranks_score_and_ties_are_reported(sweep, tmp_path):
    sweep.update(audits=["recovery"], seeds=[0, 1, 2], search="none")
    sweep["methods"] = {
        "pulse": {"lr": 0.01},
        "twin": {"use": "pulse", "lr": 0.0101},
        "idle": {"use": "ga", "lr": 0},
    }
    result = run_sweep_in_process(sweep, tmp_path)
    table = result.sweep.tables[0]
    recommendation = build_recommendation(RankedTable(table), "small", "my store")
    assert {recommendation["method"], *(tie["method"] for tie in recommendation["tied_with"])} == {
        "pulse",
        "twin",
    }
    assert "--store 'my store'" in recommendation["export"]
    assert result.row("idle")["rank"] is None
    assert any("frozen backbone is the same in every model" in note for note in collect_notes(result.sweep))
    assert not {"relearn_acc", "probe_acc"} & result.row("pulse")["metrics"].keys(), "they decide no verdict"
    runner_up = result.cell(recommendation["tied_with"][0]["method"])
    runner_up.score += 1  # the tuning requests alone do not decide
    assert RankedTable(table).best.cell.method == recommendation["method"]
    for run, (measurement,) in runner_up.measurements.items():
        (before,) = result.cell("original", None).measurements[run]
        measurement.update(
            val_classes=before["val_classes"],
            metrics={**before["metrics"], "forget_acc": 0.0, "val_score": -1.0},
        )
        result.cell(recommendation["method"]).measurements[run][0]["metrics"]["forget_acc"] = 0.3
    runner_up.findings.update(dict.fromkeys(runner_up.findings, Finding("clear", "as given")))
    assert RankedTable(table).best is runner_up


def test_value_at_range_boundary_is_reported(sweep, tmp_path):
    sweep.update(methods={"ga": {"lr": {"min": 0.01, "max": 0.1, "log": True}}}, search={"sampler": "grid"})
    cell = run_sweep_in_process(sweep, tmp_path).cell("ga")
    for lr, expected in (
        (0.01, {"lr": "min"}),
        (0.011, {"lr": "min"}),
        (0.012, {}),
        (0.088, {}),
        (0.09, {"lr": "max"}),
    ):
        cell.params = {"lr": lr}
        assert build_rows(cell)[0]["at_edge"] == expected


def test_likelihood_ratio_attack_on_known_gaussians():
    generator = torch.Generator().manual_seed(0)
    first = torch.rand(32, 500, generator=generator) < 0.5
    member = torch.stack([first, ~first], dim=1).flatten(0, 1)
    null_scores = torch.randn(64, 500, generator=generator) + 10 * torch.randn(500, generator=generator)
    null_metrics, shifted_metrics = (
        run_likelihood_ratio_test(null_scores, member),
        run_likelihood_ratio_test(null_scores + 2 * member, member),
    )
    assert null_metrics["ulira_auc"] == pytest.approx(0.5, abs=0.015)
    assert null_metrics["ulira_tpr_at_fpr01"] == pytest.approx(0.01, abs=0.004)
    assert shifted_metrics["ulira_auc"] == pytest.approx(0.921, abs=0.01)  # Φ(2 / √2)
    assert shifted_metrics["ulira_tpr_at_fpr01"] == pytest.approx(0.372, abs=0.06)  # Φ(2 − 2.326)
    assert (shifted_metrics["ulira_members"], shifted_metrics["ulira_nonmembers"]) == (16_000, 16_000)


def test_ulira_detects_overfitting_but_not_exact_unlearning(sweep, tmp_path):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(400, 120)), generator.integers(4, size=400)
    x[np.arange(400), y] += 2
    np.savez(tmp_path / "wide.npz", train_x=x[:300], train_y=y[:300], test_x=x[300:], test_y=y[300:])
    sweep.update(
        data={"features": str(tmp_path / "wide.npz")}, model={"head": "ridge"}, forget=[{"random": 60}]
    )
    sweep.update(
        methods={"exact": {}, "idle": {"use": "ga", "lr": 0}},
        search="none",
        audits={"ulira": {"shadows": 32}},
    )
    result = run_sweep_in_process(sweep, tmp_path / "store")
    assert get_metric_mean(result.row("original"), "ulira_auc") > 0.8
    assert get_metric_mean(result.row("exact"), "ulira_auc") == pytest.approx(0.5, abs=0.06)
    assert (result.row("exact")["verdict"], get_metric_mean(result.row("exact"), "ulira_members")) == (
        "exact",
        16 * 60,
    )
    assert result.count("model") == 2 + 32
    assert (
        get_metric_mean(result.row("exact"), "residual") < 0.25
        and get_metric_mean(result.row("idle"), "residual") == 1
    )
    assert list(result.row("idle")["attacks"]) == ["U-LiRA"]


def test_ulira_runs_on_full_network_and_sequence(tmp_path):
    sweep = {
        "name": "digits",
        "data": {"name": "digits"},
        "model": {"backbone": "small-cnn", "projection": {"post_hoc": 0.1}, "train": {"epochs": 1}},
        "forget": [{"sequence": [3, 4]}],
        "budgets": {"quick": 1},
        "methods": ["pulse", "ftr"],
        "search": "none",
        "retrain": False,
        "audits": {"ulira": {"shadows": 8}},
    }
    result = run_sweep_in_process(sweep, tmp_path)
    assert not result.scheduler.failures
    assert ["ulira_auc" in row["metrics"] for row in result.rows] == [False] * 3 + [True] * 3


def test_effective_rank():
    assert compute_effective_rank(torch.diag(torch.tensor([3.0, 3.0, 3.0, 0.0]))) == pytest.approx(3)
    assert compute_effective_rank(torch.diag(torch.tensor([2.0, 1.0, 1.0]))) == pytest.approx(2**1.5)
