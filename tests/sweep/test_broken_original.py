import json
from pathlib import Path

import numpy as np
import pytest
import torch
from rich.console import Console

import orchestration
from orchestration.commands.export.query import RunQuery, find_run
from orchestration.commands.run.manifest import build_manifest
from orchestration.report import terminal
from orchestration.report.tables import markup
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.notes import collect_notes
from orchestration.results.ranking import RankedTable
from orchestration.results.recommendation import build_recommendation
from orchestration.search import workflows
from orchestration.stages import models
from orchestration.store.records import Store
from orchestration.store.sweeps import SweepDirectory
from tests.support.images import write_colour_images
from tests.support.sweeps import get_metric_mean, run_sweep_in_process, strip_timings
from unlearn_core import InputError

SUPERCLASSES_OVERRIDE = "data.superclasses={insects: [ant, bee], pets: [cat, dog], wild: [eel, fox]}"


def get_diagnoses(result):
    return [
        build_recommendation(RankedTable(table), "small", "store").get("diagnosis")
        for table in result.sweep.tables
    ]


def replace_features(sweep, directory, arrays):
    np.savez(directory / "changed.npz", **arrays)
    return {**sweep, "data": {"features": str(directory / "changed.npz")}}


def make_classes_unlearnable(arrays, labels, source_label):
    """Replaces the rows of `labels` with five copies each of rows of the class `source_label`."""
    x, y = arrays["train_x"], arrays["train_y"]
    is_retained = ~np.isin(y, labels)
    return {
        **{name: value for name, value in arrays.items() if name != "train_ids"},
        "train_x": np.concatenate([x[is_retained], x[y == source_label][: 5 * len(labels)]]),
        "train_y": np.concatenate([y[is_retained], np.repeat(labels, 5)]),
    }


@pytest.fixture
def blank(sweep, arrays, tmp_path):
    noise = 1e-6 * np.random.default_rng(0).normal(size=arrays["train_x"].shape)
    return replace_features(sweep, tmp_path, {**arrays, "train_x": noise.astype(np.float32)})


@pytest.mark.parametrize("forget", ["{each_class: [bee, dog]}", "{random: 30}"])
def test_identical_training_rows_are_rejected(sweep, arrays, tmp_path, forget):
    sweep = replace_features(sweep, tmp_path, {**arrays, "train_x": arrays["train_x"] * 0})
    with pytest.raises(InputError, match="empty_retain_set"):
        run_sweep_in_process(sweep, tmp_path / "store", f"forget=[{forget}]")


@pytest.fixture
def no_dogs(sweep, arrays, tmp_path):
    return replace_features(sweep, tmp_path, make_classes_unlearnable(arrays, [3], source_label=0))


def test_accurate_original_skips_diagnosis(sweep, tmp_path):
    forget = "forget=[{each_class: [bee, dog]}, {classes: [ant, cat]}, {sequence: [eel, fox]}, {random: 30}]"
    result = run_sweep_in_process(sweep, tmp_path, forget, "search=none", "retrain=false")
    assert get_diagnoses(result) == [None] * 4
    assert result.count("answers") == 0


@pytest.mark.parametrize("forget", ["{each_class: [bee, dog]}", "{random: 30}"])
def test_chance_level_original_stops_table_before_search(blank, tmp_path, forget):
    result = run_sweep_in_process(blank, tmp_path / "store", f"forget=[{forget}]", workers=2)
    (diagnosis,) = get_diagnoses(result)
    assert "is near chance" in diagnosis and "always answers" in diagnosis and "Likely causes" in diagnosis
    assert (result.count("trial"), result.count("final")) == (0, 0)
    assert {(row["best"], row["rank"], row["verdict"]) for row in result.rows} == {(False, None, None)}
    rerun = run_sweep_in_process(blank, tmp_path / "store", f"forget=[{forget}]")
    assert not rerun.computed and rerun.rows == result.rows
    plan = orchestration.plan(blank, [f"forget=[{forget}]"], store=tmp_path / "store")
    assert plan["work"]["pending"] == 0 and any(diagnosis in note for note in plan["notes"])


def test_memorised_random_labels_are_near_chance(sweep, arrays, tmp_path):
    shuffled = {**arrays, "train_y": np.random.default_rng(0).permutation(arrays["train_y"])}
    result = run_sweep_in_process(
        replace_features(sweep, tmp_path, shuffled), tmp_path / "store", "retrain=false"
    )
    assert "is near chance" in get_diagnoses(result)[0]


def test_one_failed_seed_stops_table(sweep, tmp_path, monkeypatch):
    def train(model, rows, recipe, seed, *args, original_train=models.train_model):
        if seed != 7:
            original_train(model, rows, recipe, seed, *args)

    monkeypatch.setattr(models, "train_model", train)
    result = run_sweep_in_process(sweep, tmp_path, "seeds=[0, 7, 2]", "retrain=false")
    assert get_diagnoses(result)[0].startswith("the original of seed 7 is near chance")


@pytest.mark.parametrize(
    "forget", ["{classes: [dog]}", "{each_class: all}", "{classes: [bee, dog]}", "{sequence: [bee, dog]}"]
)
def test_never_learned_class_is_reported_and_other_tables_continue(no_dogs, tmp_path, forget):
    result = run_sweep_in_process(
        no_dogs, tmp_path / "store", f"forget=[{forget}, {{classes: [cat]}}]", "retrain=false"
    )
    diagnosis, other_diagnosis = get_diagnoses(result)
    assert "never knew 'dog' (0.0% right), judged" in diagnosis and other_diagnosis is None
    assert [RankedTable(table).best is not None for table in result.sweep.tables] == [False, True]


def test_never_learned_subclass_is_reported(no_dogs, tmp_path):
    forget = "forget=[{subclasses: [dog]}, {subclasses: [cat]}]"
    diagnosis, other_diagnosis = get_diagnoses(
        run_sweep_in_process(no_dogs, tmp_path / "store", SUPERCLASSES_OVERRIDE, forget, "search=none")
    )
    assert "never knew 'dog'" in diagnosis and other_diagnosis is None


def test_diagnosis_ignores_test_data(sweep, arrays, tmp_path):
    mislabelled = {**arrays, "test_y": (arrays["test_y"] + 1) % 6}
    result = run_sweep_in_process(
        replace_features(sweep, tmp_path, mislabelled), tmp_path / "store", "retrain=false"
    )
    assert get_metric_mean(result.row("original"), "test_acc") < 0.1
    assert get_diagnoses(result) == [None] and result.row("pulse")["best"]


@pytest.fixture
def twenty(sweep, tmp_path):
    """Twenty classes, of which the first cannot be learnt."""
    generator, y = np.random.default_rng(0), np.repeat(np.arange(20), 30)
    x = (4 * np.eye(20)[y] + generator.normal(size=(600, 20)) / 2).astype(np.float32)
    arrays = {"train_x": x, "train_y": y, "test_x": x[::3] + 0.1, "test_y": y[::3]}
    return {
        **replace_features(sweep, tmp_path, make_classes_unlearnable(arrays, [0], source_label=1)),
        "forget": [{"each_class": "all"}],
        "methods": ["pulse"],
        "search": {"trials": 1, "requests": 20},
        "retrain": False,
    }


def test_one_never_learned_class_is_excluded(twenty, tmp_path):
    result = run_sweep_in_process(twenty, tmp_path / "store")
    best = build_recommendation(RankedTable(result.sweep.tables[0]), "small", "store")
    assert (best["method"], best["left_out"], "diagnosis" in best) == ("pulse", ["0"], False)
    assert [row["runs"] for row in result.rows] == [19, 19] and result.count("trial") == 19
    assert any("never knew '0'" in note for note in collect_notes(result.sweep))
    sweep_manifest = build_manifest(result.plan, Store(tmp_path / "store"))
    assert find_run(result.rows, sweep_manifest, RunQuery()).request == 1
    assert find_run(result.rows, sweep_manifest, RunQuery(request="5")).request == 5
    with pytest.raises(OSError, match="the original never knew it"):
        find_run(result.rows, sweep_manifest, RunQuery(request="0"))
    results = orchestration.run(twenty, store=tmp_path / "store")
    assert results["complete"] and results["tracking"]["synced"]
    assert "never knew &#39;0&#39;" in Path(results["report"]).read_text()


@pytest.mark.parametrize("sweep_name", ["sweep", "blank", "twenty"])
def test_search_during_check_gives_same_rows(request, sweep_name, tmp_path, monkeypatch):
    sweep, rows = request.getfixturevalue(sweep_name), []
    for seconds in (0, 1e9):
        monkeypatch.setattr(workflows, "_MAX_CHECK_WAIT_SECONDS", seconds)
        result = run_sweep_in_process(sweep, tmp_path / str(seconds), workers=4)
        assert result.count("trial") or (seconds and sweep_name == "blank")
        rows.append(strip_timings(result.rows))
    assert rows[0] == rows[1]


def test_diagnosis_replaces_stored_recommendation(blank, tmp_path, monkeypatch):
    store = tmp_path / "store"
    with monkeypatch.context() as patcher:
        patcher.setattr(workflows, "find_suspect_seeds", lambda table, runs: [])
        run_sweep_in_process(blank, store)
        assert orchestration.run(blank, store=store)["recommendations"][0]["method"]
    assert [job.stage.kind for job in run_sweep_in_process(blank, store).computed] == ["answers"]
    results = orchestration.run(blank, store=store)
    (entry,) = results["recommendations"]
    assert (results["complete"], results["stopped"], entry["method"]) == (False, entry["diagnosis"], None)
    assert results["tracking"]["synced"]
    console = Console(record=True, width=200)
    terminal.show_results(console, results, None)
    output = " ".join(console.export_text().split())
    assert entry["diagnosis"][1:] in output and "Is it gone? Unknown." in output and "Export:" not in output
    assert "<dd>The original is near chance" in Path(results["report"]).read_text()
    for render in (markup.format_markdown, markup.format_latex):
        assert "the original is near chance" in render(
            results["rows"], (), MetricDescriptions.from_registry()
        )
    sweep_manifest = SweepDirectory(Store(store), "small").read("manifest.json")
    for method in (None, "pulse", "retrain"):
        with pytest.raises(OSError, match="nothing to export, because the original is near chance"):
            find_run(results["rows"], sweep_manifest, RunQuery(method))
    assert find_run(results["rows"], sweep_manifest, RunQuery("original")).row["method"] == "original"


@pytest.mark.parametrize("names", [["1", "2", "10"], ["red", "green", "blue"], ["b", "c", "a"]])
def test_permuted_outputs_error_suggests_class_order(names, tmp_path, monkeypatch):
    (tmp_path / "by_colour.py").write_text(
        "from torch import nn\n\ndef network():\n"
        "    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))\n"
    )
    monkeypatch.chdir(tmp_path)
    torch.save({"2.weight": torch.eye(3), "2.bias": torch.zeros(3)}, "model.pt")
    sweep = {
        "name": "colours",
        "data": {"folder": str(write_colour_images(tmp_path / "images", names=names))},
        "model": {"backbone": "by_colour:network", "weights": "model.pt", "train": "none", "image_size": 8},
        "forget": [{"classes": [names[0]]}],
        "methods": ["mask-logits"],
        "audits": [],
        "precision": "float32",
    }
    for start_sweep in (run_sweep_in_process, lambda sweep, store: orchestration.plan(sweep, store=store)):
        with pytest.raises(InputError, match="look like a permutation") as error:
            start_sweep(sweep, tmp_path / "store")
        suggested_classes = str(error.value).rpartition("model.classes: ")[2]
        assert json.loads(suggested_classes) == names
    result = run_sweep_in_process(sweep, tmp_path / "store", f"model.classes={suggested_classes}")
    assert get_metric_mean(result.row("original"), "test_acc") == 1 and result.count("answers") == 0
