"""A sweep trains negative controls, and compares each run with them."""

import numpy as np
import pytest

import orchestration
from orchestration.planning import controls
from orchestration.planning.cells import CellRun
from orchestration.results.notes import collect_notes
from orchestration.search.verdicts import get_audit_finding
from tests.support.patterns import generate_patterns, write_patterns_sweep
from tests.support.sweeps import get_metric_mean, run_sweep_in_process

USER_METHODS_SOURCE = '''
from unlearn_core.methods import Method
from unlearn_core.training.recipes import Recipe, train_model as train


class Bury(Method):
    """Sets the class's bias far down."""

    reads = ()

    def run(self, task):
        task.model.head.bias.data[list(task.classes)] = -1e4
        yield task.model


class Mostly(Bury):
    """Trains anew, except with one seed."""

    reads = ("retain",)
    cheats_on: int = -1

    def run(self, task):
        if task.seed != self.cheats_on:
            task.model.neck[0].reset_parameters()
            task.model.head.reset_parameters()
            train(task.model, task.retain, Recipe(epochs=12, lr=5e-3, batch_size=64), seed=7)
        yield from super().run(task)
'''


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    (tmp_path / "burying.py").write_text(USER_METHODS_SOURCE)
    monkeypatch.chdir(tmp_path)
    return {
        **write_patterns_sweep(tmp_path),
        "budgets": {"quick": 1},
        "methods": {
            "bury": {"use": "burying:Bury"},
            "pulse-last-layer": {},
            "anew": {"use": "burying:Mostly"},
        },
    }


@pytest.mark.parametrize(("retrain", "control_count"), [("true", 1), ("false", 2)])
def test_suppression_is_never_ranked_best(sweep, retrain, control_count):
    result = run_sweep_in_process(sweep, "store", f"retrain={retrain}", "seeds=[0, 1]")
    assert result.count("control") == control_count, "all cells and seeds share them"
    assert sum(job.stage.recipe.epochs for job in result.computed if job.stage.kind == "control") <= 12 / 4
    for suppressing_method in ("bury", "pulse-last-layer"):
        assert (
            get_metric_mean(result.row(suppressing_method), "forget_acc") < 0.01
            and get_metric_mean(result.row(suppressing_method), "residual") > 0.95
        )
    assert result.row("bury")["verdict"] == "recoverable"
    assert (
        result.row("bury")["attacks"]["few-shot"]["model"]
        == result.row("bury")["attacks"]["few-shot"]["original"]
    )
    assert (result.row("anew")["verdict"], result.row("anew")["best"]) == ("no recovery found", True)


def test_one_failed_seed_fails_row(sweep):
    row = run_sweep_in_process(
        sweep,
        "store",
        "seeds=[0, 1, 2, 3, 4, 5]",
        "retrain.seeds=1",
        "methods={anew: {use: 'burying:Mostly', cheats_on: 4}}",
    ).row("anew")
    assert get_metric_mean(row, "residual") < 1 / 3, "the other five leave little"
    assert row["verdict"] == "recoverable" and "seed 4" in row["verdict_reason"]


def test_added_seed_does_not_change_run_figures(sweep):
    def get_finding(seeds):
        result = run_sweep_in_process(sweep, "store", f"seeds={seeds}", "retrain.seeds=3")
        assert get_metric_mean(result.row("retrain"), "residual") == 0
        return get_audit_finding(result.cell("anew"), CellRun(request=0, seed=1), step=0)

    sweep["methods"] = {"anew": sweep["methods"]["anew"]}
    finding = get_finding([1])
    assert finding.residual and get_finding([0, 1, 2]) == finding


@pytest.mark.parametrize("reason", ["never", "dwarf"])
def test_without_controls_verdict_can_fail_but_not_pass(sweep, monkeypatch, reason):
    monkeypatch.setattr("unlearn_core.audits.controls.MAX_CONTROL_ROWS", 0)
    monkeypatch.setattr(controls, "_MAX_TIME_RATIO", 0)
    result = run_sweep_in_process(
        sweep,
        "store",
        "retrain=false",
        f"audits={{recovery: {{controls: {'never' if reason == 'never' else 'auto'}}}}}",
    )
    assert result.count("control") == 0 and result.row("bury")["verdict"] == "recoverable"
    assert (
        result.row("anew")["verdict_code"] == "no_controls" and reason in result.row("anew")["verdict_reason"]
    )
    assert any(reason in note for note in collect_notes(result.sweep))

    with_controls = run_sweep_in_process(
        sweep, "store", "retrain=false", "audits={recovery: {controls: always}}"
    )
    assert [with_controls.count(kind) for kind in ("control", "audit", "final")] == [2, 2, 0]
    assert with_controls.row("anew")["verdict"] == "no recovery found"


def test_plan_reports_control_cost(sweep):
    audited, unaudited = (
        orchestration.plan(sweep, overrides, store="store") for overrides in ([], ["audits=[]"])
    )
    assert audited["controls_s"] > unaudited["controls_s"] == 0
    assert audited["work"]["pending"] == unaudited["work"]["pending"] + 3, "a control, and two audits"
    assert any("negative controls" in note for note in audited["notes"])


def test_most_memorised_samples_are_mislabelled(sweep):
    arrays = dict(np.load("patterns.npz"))
    arrays["train_x"] = generate_patterns(signal=0.3)[0].numpy()[:-300]
    arrays["train_y"][:200] = (arrays["train_y"][:200] + 1 + np.arange(200) // 6 % 5) % 6
    np.savez("patterns.npz", **arrays)
    sweep.update(
        forget=[{"memorised": 100}], methods={"ga": {"lr": 0.0}}, model={**sweep["model"], "neck": 128}
    )
    assert orchestration.plan(sweep, store="store")["work"]["pending"] > 0
    results = orchestration.run(sweep, store="store", executor="in-process")
    original, retrained, unchanged = results["rows"]
    assert results["complete"] and [row["verdict"] for row in (original, retrained, unchanged)] == [
        "did not forget",
        "exact",
        "did not forget",
    ]
    assert (
        get_metric_mean(original, "forget_acc") == get_metric_mean(original, "residual") == 1
        and get_metric_mean(retrained, "forget_acc") < 0.1
    )

    result = run_sweep_in_process(sweep, "store")
    ids = result.plan.tables[0].scenario.deleted[0].ids
    assert not result.computed and len(ids) == 100
    assert sum(int(sample_id) < 200 for sample_id in ids) >= 80, "a random draw would hold 8 of them"
