"""Cost, the search for removal, the recommendation, and harmful rows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orchestration.report.answer import build_answer
from orchestration.results.ranking import RankedTable
from orchestration.results.recommendation import build_recommendation
from tests.support.images import write_colour_images
from tests.support.patterns import (
    TRAINING_ROWS,
    VECTOR_ARCHITECTURE,
    build_pattern_splits,
    write_patterns_sweep,
)
from tests.support.sweeps import build_sweep_plan, get_metric_mean, run_sweep_in_process
from unlearn_core import InputError
from unlearn_core.audits.inputs import select_audit_split, select_tuning_split
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.splits import Request


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {
        **write_patterns_sweep(tmp_path),
        "budgets": {"quick": 3},
        "methods": ["drop-output", "fresh"],
    }


def get_recommendation(result):
    return build_recommendation(RankedTable(result.sweep.tables[0]), "patterns", "store")


def test_cost_counts_processed_rows(sweep):
    methods = "{fresh: {epochs: 1.5}, ga: {epochs: 3}, ftr: {retain: 0.5}, delete: {}, drop-output: {}}"
    result = run_sweep_in_process(sweep, "store", f"methods={methods}", "audits=[]")
    retraining_cost = 3 * 12 * 1500
    assert {row["method"]: get_metric_mean(row, "cost") for row in result.rows} == pytest.approx(
        {
            "original": 0,
            "retrain": 1,
            "fresh": 1.5 / 12 + 500 / retraining_cost,  # one pass over validation rows calibrates it
            "ga": 3 * 3 * 300 / retraining_cost,
            "ftr": 3 * 3 * 750 / retraining_cost,
            "delete": (1 + 3 * 3) * 300 / retraining_cost,  # one forward pass of the teacher
            "drop-output": 0,
        }
    )
    searched = run_sweep_in_process(
        sweep, "other", "methods={delete: {epochs: 3}}", "audits=[]", "search={trials: 2}"
    )
    assert get_metric_mean(searched.row("delete"), "cost") == get_metric_mean(result.row("delete"), "cost"), (
        "though the teacher was stored"
    )


def test_head_method_cost_includes_feature_extraction(sweep, tmp_path):
    write_colour_images(tmp_path / "images")
    sweep.update(
        data={"folder": "images"}, model={"backbone": "small-cnn", "train": {"epochs": 10, "batch_size": 16}}
    )
    result = run_sweep_in_process(sweep, "store", "methods=[pulse]", "audits=[]", "forget=[{classes: [red]}]")
    assert get_metric_mean(result.row("pulse"), "cost") == pytest.approx(18 / (3 * 10 * 36), rel=0.1)


def test_cheapest_accurate_passing_row_is_recommended(sweep):
    methods = "{drop-output: {}, weak: {use: fresh, epochs: 0.6}, fresh: {epochs: 3}, long: {use: fresh}}"
    result = run_sweep_in_process(sweep, "store", f"methods={methods}", "budgets={quick: 6}")
    assert [result.row(name)["rank"] for name in ("fresh", "long")] == [1, 2]
    assert result.row("drop-output")["verdict"] == "recoverable"
    assert (
        get_recommendation(result)["passes"]
        and build_answer(get_recommendation(result), result.rows).word == "Yes"
    )

    suppressing = run_sweep_in_process(sweep, "store", "methods=[drop-output]")
    assert (
        build_answer(get_recommendation(suppressing), suppressing.rows).headline
        == "No. No method removed the data."
    )


def test_fresh_is_not_exact_if_damaged_or_frozen_backbone_saw_data(sweep, tmp_path):
    result = run_sweep_in_process(sweep, "store", "methods={fresh: {epochs: 1, lr_scale: 0.01}}", "audits=[]")
    assert result.row("fresh")["verdict"] in ("damages other classes", "collapsed")

    write_colour_images(tmp_path / "images")
    (tmp_path / "nets.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 3))"
    )
    torch.manual_seed(0)
    layers = {"1": torch.nn.Linear(192, 16), "3": torch.nn.Linear(16, 3)}
    torch.save(torch.nn.ModuleDict(layers).state_dict(), "own.pt")
    model = {"backbone": "nets:net", "weights": "own.pt", "image_size": 8}
    sweep.update(data={"folder": "images"}, model=model, forget=[{"classes": ["red"]}], budgets={"quick": 20})
    for frozen, verdict in (("false", "exact"), ("true", "not audited")):
        result = run_sweep_in_process(
            sweep, "store", f"model.frozen={frozen}", "audits=[]", "methods=[fresh]"
        )
        assert (result.row("fresh")["verdict"], result.row("retrain")["verdict"]) == (verdict, "not audited")


def test_residual_objective_selects_removal(sweep, monkeypatch):
    sweep["methods"] = {"scramble": {"damage": "noise", "share": {"values": [0.0, 1.0]}, "lr_scale": 0.3}}
    attacked_rows = {"run_quick_attacks": set(), "observe": set()}

    def wrap_attack(attack, rows):
        def record_and_attack(self, model, case, *args):
            rows.update(case.train.divide(case.request).forget.index.tolist())
            return attack(self, model, case, *args)

        return record_and_attack

    for name, rows in attacked_rows.items():
        monkeypatch.setattr(Recovery, name, wrap_attack(getattr(Recovery, name), rows))
    result = run_sweep_in_process(sweep, "store", "search={objective: residual}")
    unchanged, reinitialised = (trial.best for trial in result.cell("scramble").trials)
    assert unchanged.forget_acc == 0 and unchanged.score < unchanged.val_retain_acc - 0.2
    assert reinitialised.score > reinitialised.val_retain_acc - 0.08
    assert (result.row("scramble")["params"]["share"], result.row("scramble")["verdict"]) == (
        1,
        "no recovery found",
    )
    assert (
        attacked_rows["run_quick_attacks"]
        and not attacked_rows["run_quick_attacks"] & attacked_rows["observe"]
    )

    with pytest.raises(InputError, match="needs_audit"):
        build_sweep_plan(sweep, "store", "search={objective: residual}", "audits=[]")


@given(st.sets(st.integers(0, TRAINING_ROWS - 1), min_size=1, max_size=200))
def test_audit_rows_are_nonempty_and_disjoint_from_tuning_rows(rows):
    train, request = build_pattern_splits(VECTOR_ARCHITECTURE)[0], Request("samples", tuple(sorted(rows)))
    audit, tuning = (
        set(select_rows(train, request).divide(request).forget.index.tolist())
        for select_rows in (select_audit_split, select_tuning_split)
    )
    assert audit and audit | tuning == rows
    assert audit == tuning if len(rows) < 30 else audit.isdisjoint(tuning)


def test_stop_early_skips_costlier_rows_after_pass(sweep):
    result = run_sweep_in_process(
        sweep, "store", "stop_early=true", "budgets={short: 3, long: 30}", "retrain=false"
    )
    assert result.row("fresh", budget="short")["best"] and result.count("final") == 2
    assert "a cheaper row has passed" in result.row("fresh", budget="long")["reason"]


def test_fast_recipe_trains_originals_and_shadows(sweep):
    result = run_sweep_in_process(
        sweep, "store", "model.train={optimizer: muon}", "audits={ulira: {shadows: 8, fast_epochs: 1}}"
    )
    recipes = [job.stage.recipe for job in result.computed if job.stage.kind == "model"]
    assert sorted((recipe.optimizer, recipe.epochs) for recipe in recipes) == 8 * [("muon", 1)] + 2 * [
        ("muon", 3)
    ]
    assert get_metric_mean(result.row("original"), "test_acc") > 0.8
    with pytest.raises(InputError, match="chooses its own lr"):
        build_sweep_plan(sweep, "store", "model.train={optimizer: muon, lr: 0.1}")


def test_backdoor_is_removed_and_half_retraining_fails(sweep, tmp_path):
    write_colour_images(tmp_path / "images", train=150, test=20)
    sweep.update(
        data={"folder": "images", "validation": 0.3, "poison": {"backdoor": "red", "rows": 80}},
        model={"backbone": "small-cnn", "projection": "none", "train": {"epochs": 6, "batch_size": 32}},
        forget=[{"name": "all", "poisoned": 1.0}, {"name": "half", "poisoned": 0.5}],
        methods={"delete": {"lr": {"values": [0.0, 0.003, 0.01]}}},
        search={},
    )
    result = run_sweep_in_process(sweep, "store")
    assert get_metric_mean(result.row("original", scenario="all"), "harm") > 0.9
    assert [result.row("retrain", scenario=name)["verdict"] for name in ("all", "half")] == [
        "exact",
        "did not forget",
    ]
    assert get_metric_mean(result.row("retrain", scenario="all"), "harm") < 0.05
    assert result.row("delete", scenario="all")["params"]["lr"] > 0
    assert get_metric_mean(result.row("delete", scenario="all"), "harm") < 0.2


def test_swapped_labels_are_corrected(sweep):
    sweep["data"]["poison"] = {"swap": [0, 1], "rows": 280}
    result = run_sweep_in_process(sweep, "store", "forget=[{poisoned: 1.0}]", "methods=[fresh]")
    assert (
        get_metric_mean(result.row("original"), "harm")
        > 0.3
        > 0.1
        > get_metric_mean(result.row("fresh"), "harm")
    )
    assert [row["verdict"] for row in result.rows] == ["did not forget", "exact", "exact"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("forget=[{classes: [1], harmful: true}]", "for lists of samples"),
        ("forget=[{samples: ids.csv, check: patterns.npz}]", "needs `harmful: true`"),
        ("forget=[{poisoned: 0.5}]", "needs_poison"),
        ("data.poison={backdoor: 1, rows: 5}", "needs_images"),
        ("data.poison={swap: [1, 2], rows: 5000}", "only 600"),
    ],
)
def test_invalid_harm_options_are_rejected(sweep, override, message):
    with pytest.raises(InputError, match=message):
        build_sweep_plan(sweep, "store", override)
