"""The first release's store and model directories stay usable. README.md lists their content."""

import csv
import json
import runpy

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from orchestration.cli import app
from tests.support.released import SWEEPS, unpack_released
from tests.support.sweeps import find_row, get_metric_mean, run_sweep_in_process
from unlearn_core.model_directory.directory import ModelDirectory

REUSED_RECORD_COUNTS = {"pack": 8, "features": 2, "split": 13, "start": 1, "model": 10, "projection": 0}
"""All records of each kind that do not depend on the training loop, whose version has risen."""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpack_released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """The result of rerunning each sweep, on a separate copy of the store."""
    root = unpack_released(tmp_path_factory.mktemp("replayed"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNLEARN_CACHE_DIR", str(root / "cache"))
        return {name: run_sweep_in_process(root / f"{name}.yaml", root / "store") for name in SWEEPS}


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_stored_rows(root, sweep):
    return json.loads((root / "store/sweeps" / sweep / "results.json").read_text())["rows"]


def find_matching_row(rows, row):
    return find_row(rows, scenario=row["scenario"], method=row["method"], **row["axes"])


def load_test_data(root, sweep, loader):
    """Returns the test inputs of `sweep`, preprocessed by `loader`, and their class names."""
    if sweep == "vectors":
        arrays = np.load(root / "vectors.npz")
        return torch.tensor(arrays["test_x"]), arrays["classes"][arrays["test_y"]]
    if sweep == "users":
        table = pq.read_table(root / "users.parquet", filters=[("split", "=", "test")]).to_pydict()
        return torch.tensor(table["vector"]), np.array(table["label"])
    files = sorted(root.glob("images/test/*/*.png"))
    inputs = torch.stack([loader["preprocess"](Image.open(file)) for file in files])
    return inputs, np.array([file.parent.name for file in files])


@torch.no_grad()
def predict_test_classes(directory, root, sweep):
    """Returns the classes that load.py in `directory` predicts for `sweep`'s test data, and the labels."""
    loader = runpy.run_path(str(directory / "load.py"))
    inputs, labels = load_test_data(root, sweep, loader)
    return np.array(loader["classes"]())[loader["load"]()(inputs).argmax(1)], labels


def test_store_verifies(released):
    report = json.loads(invoke_cli("store", "verify", "--store", released / "store", "--json"))
    assert (report["records"], report["damaged"]) == (119, [])


@pytest.mark.parametrize("sweep", SWEEPS)
def test_each_sweep_reports_in_each_format(released, sweep):
    rows, command = read_stored_rows(released, sweep), ("report", sweep, "--store", released / "store")
    reported = json.loads(invoke_cli(*command, "--json"))["rows"]
    assert [row["metrics"] for row in reported] == [row["metrics"] for row in rows]
    for output_format in ("csv", "runs-csv"):
        lines = csv.DictReader(invoke_cli(*command, "--format", output_format).splitlines())
        original = next(line for line in lines if line["method"] == "original")
        assert float(original["test_retain_acc"]) == pytest.approx(
            get_metric_mean(rows[0], "test_retain_acc")
        )
    accuracy = f"{100 * get_metric_mean(rows[0], 'test_retain_acc'):.1f}"
    for output_format in ([], ["--format=html"], ["--format=markdown"], ["--format=latex"]):
        text = invoke_cli(*command, *output_format)
        assert accuracy in text
        assert all(row["method"] in text for row in rows)


@pytest.mark.parametrize(
    ("sweep", "method", "scenario", "axes"),
    [
        *[("vectors", method, "classes", {}) for method in ("original", "retrain", "pulse", "salun", "own")],
        ("vectors", "retrain", "sequence", {"step": 2}),
        ("vectors", "salun", "sequence", {"step": 1}),
        ("vectors", "own", "sequence", {"step": 1}),
        *[("users", method, "samples", {}) for method in ("original", "retrain", "exact")],
        *[("images", method, "classes", {}) for method in ("original", "pulse")],
        *[
            ("tuned", method, "classes", {"model.frozen": frozen})
            for method in ("original", "retrain", "ftr")
            for frozen in (False, True)
        ],
        *[("checkpoint", method, "classes", {}) for method in ("original", "mask-logits")],
    ],
)
def test_export_matches_stored_accuracy(released, tmp_path, monkeypatch, sweep, method, scenario, axes):
    flags = [f"--method={method}", f"--scenario={scenario}"]
    flags += [f"--axis={key}={json.dumps(value)}" for key, value in axes.items()]
    invoke_cli("export", sweep, "--store", released / "store", "--out", tmp_path / "model", *flags)

    monkeypatch.syspath_prepend(released)
    predictions, labels = predict_test_classes(tmp_path / "model", released, sweep)
    row = find_row(read_stored_rows(released, sweep), method=method, scenario=scenario, axes=axes)
    assert np.mean(predictions == labels) == pytest.approx(get_metric_mean(row, "test_acc"))


def test_outdated_audit_verdicts_are_reported_as_not_audited(released):
    audited_verdicts = ("no recovery found", "recoverable")
    withdrawn_count = 0
    for sweep in SWEEPS:
        reported = json.loads(invoke_cli("report", sweep, "--store", released / "store", "--json"))
        assert not [
            recommendation
            for recommendation in reported["recommendations"]
            if recommendation.get("verdict") in audited_verdicts
        ]
        for stored_row, reported_row in zip(read_stored_rows(released, sweep), reported["rows"], strict=True):
            withdrawn_count += stored_row["verdict"] in audited_verdicts
            assert reported_row["verdict"] == (
                "not audited" if stored_row["verdict"] in audited_verdicts else stored_row["verdict"]
            )
    assert withdrawn_count


@pytest.mark.parametrize("kind", REUSED_RECORD_COUNTS)
def test_records_independent_of_training_loop_are_reused(released, replayed, kind):
    stored_keys = {f"{kind}/{path.stem}" for path in (released / "store/records" / kind).iterdir()}
    planned_keys = {key for result in replayed.values() for key in result.plan.upstream}
    assert len(stored_keys & planned_keys) == REUSED_RECORD_COUNTS[kind]
    assert not stored_keys & {job.key for result in replayed.values() for job in result.computed}


@pytest.mark.parametrize("sweep", SWEEPS)
def test_each_sweep_reruns_without_decoding(released, replayed, sweep):
    result = replayed[sweep]
    assert not (result.scheduler.failures or result.count("pack") or result.count("start"))
    for row in read_stored_rows(released, sweep):
        assert find_matching_row(result.rows, row)["status"] == row["status"]


def test_ridge_rerun_recomputes_only_audit(released, replayed):
    sweep = "users"
    result = replayed[sweep]
    assert {job.stage.kind for job in result.computed} <= {"audit", "control"}
    for row in read_stored_rows(released, sweep):
        rerun_row = find_matching_row(result.rows, row)
        assert rerun_row["params"] == row["params"]
        for metric in row["metrics"]:
            assert get_metric_mean(rerun_row, metric) == pytest.approx(get_metric_mean(row, metric)), metric


def test_imported_chain_preserves_predictions_and_accepts_request(released, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(released)
    images, models = released / "images", released / "models"
    request = ("--data", images / "train", "--classes=blue", "--method=mask-logits")
    invoke_cli("forget", models / "without-red", *request, "--out", tmp_path / "next")

    for directory, retained_classes in (
        (models / "imported", {"blue", "green", "red", "yellow"}),
        (models / "without-red", {"blue", "green", "yellow"}),
        (tmp_path / "next", {"green", "yellow"}),
    ):
        predictions, labels = predict_test_classes(directory, released, "checkpoint")
        assert (predictions == labels).tolist() == [name in retained_classes for name in labels]
    assert set(ModelDirectory.from_path(tmp_path / "next").metadata.deleted.classes) == {"blue", "red"}


def test_ridge_chain_preserves_deletions_and_accepts_request(released, tmp_path):
    (tmp_path / "request.csv").write_text("group\nuser-05\nuser-10\n")
    request = ("--data", released / "users.parquet", "--ids", tmp_path / "request.csv")
    model = released / "models/ridge-without-users"
    receipt = json.loads(invoke_cli("forget", model, *request, "--out", tmp_path / "next", "--json"))

    assert {entry["name"]: entry["status"] for entry in receipt["ids"]} == {
        "user-05": "already_removed",
        "user-10": "removed",
    }
    assert receipt["model_before"] == json.loads((model / "receipt.json").read_text())["model_after"]
