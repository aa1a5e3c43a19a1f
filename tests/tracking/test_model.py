"""Loads the recommended model through MLflow, and removes all of its copies."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import mlflow
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from orchestration.cli import app
from orchestration.tracking import run_files
from tests.store.traces import (
    build_ridge_sweep,
    extract_weight_signatures,
    find_files_containing,
    generate_grouped_table,
    populate_store,
    read_all_files,
    run_store_command,
    write_list,
    write_table,
)
from tests.support.released import unpack_released
from tests.support.sweeps import find_row, get_metric_mean
from tests.support.walkthroughs import read_code_blocks
from tests.tracking.logged import ExperimentReader

pytestmark = pytest.mark.usefixtures("quick_database")
LOAD_MODEL_SCRIPT = """
import json, pickle, sys
import cloudpickle, mlflow, numpy, torch

def refuse(*arguments, **options):
    raise AssertionError("something was unpickled")

pickle.load = cloudpickle.load = torch.load = refuse
sys.modules["unlearn_core"] = sys.modules["orchestration"] = None
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(numpy.load(sys.argv[2])).argmax(1).tolist()))
"""


def test_model_loads_without_pickle_or_package_and_verifies(sweep, arrays, tmp_path):
    sweep.update(forget=[{"classes": ["bee"]}], methods=["pulse"])
    experiment = ExperimentReader(populate_store(sweep, tmp_path / "store"))
    run = experiment.get_single_run(best="true")
    np.save(tmp_path / "x.npy", arrays["test_x"])

    argv = [sys.executable, "-c", LOAD_MODEL_SCRIPT, f"runs:/{run.info.run_id}/model", tmp_path / "x.npy"]
    process = subprocess.run(
        argv, capture_output=True, text=True, env={**os.environ, "MLFLOW_TRACKING_URI": experiment.uri}
    )

    assert process.returncode == 0, process.stderr
    is_correct = np.array(json.loads(process.stdout)) == arrays["test_y"]
    is_forgotten, row = (
        arrays["classes"][arrays["test_y"]] == "bee",
        find_row(experiment.results["rows"], method="pulse"),
    )
    assert is_correct[~is_forgotten].mean() == pytest.approx(
        get_metric_mean(row, "test_retain_acc"), abs=0.01
    )
    assert (
        is_correct[is_forgotten].mean() == pytest.approx(get_metric_mean(row, "test_forget_acc"), abs=0.03)
        and is_correct[is_forgotten].mean() < 0.2
    )
    directory = experiment.download_artifact(run, "model")
    assert json.loads((directory / "receipt.json").read_text())["source"]["request"] == "bee"
    assert {path.suffix for path in directory.iterdir()} <= {
        "",
        ".csv",
        ".json",
        ".py",
        ".safetensors",
        ".txt",
        ".yaml",
    }
    assert CliRunner().invoke(app, ["verify", str(directory)]).exit_code == 0
    (directory / "unlearn_model.py").write_text("print('something else')")
    assert CliRunner().invoke(app, ["verify", str(directory)]).exit_code == 1


def test_image_model_accepts_images_and_rejects_raw_pixels(tmp_path):
    root = unpack_released(tmp_path)
    sweep_yaml = (root / "images.yaml").read_text().replace("[recovery]", "[]")
    (root / "images.yaml").write_text(sweep_yaml)
    experiment = ExperimentReader(populate_store(root / "images.yaml", root / "store"))
    directory = experiment.download_artifact(experiment.get_single_run(best="true"), "model")
    model, classes = (
        mlflow.pyfunc.load_model(str(directory)),
        json.loads((directory / "model.json").read_text())["classes"],
    )
    files = sorted(root.glob("images/test/*/*.png"))

    predictions = model.predict([Image.open(file) for file in files]).argmax(1)

    row = next(row for row in experiment.results["rows"] if row["best"])
    is_correct = np.array(
        [classes[prediction] == file.parent.name for prediction, file in zip(predictions, files, strict=True)]
    )
    is_forgotten = np.array(
        [
            file.parent.name in experiment.results["recommendations"][0]["subject"]["requests"]
            for file in files
        ]
    )
    assert is_correct[~is_forgotten].mean() == pytest.approx(get_metric_mean(row, "test_retain_acc"))
    signature = model.metadata.signature
    assert (signature.inputs.inputs[0].shape, signature.outputs.inputs[0].shape) == (
        (-1, 3, *(json.loads((directory / "model.json").read_text())["network"]["pixels"]["size"],) * 2),
        (-1, len(classes)),
    )
    assert "pillow==" in (directory / "requirements.txt").read_text()
    with pytest.raises(ValueError, match="not been preprocessed"):
        model.predict(np.zeros((1, 3, 8, 8), np.uint8))
    assert (
        len(
            {
                (dataset_input.dataset.name, dataset_input.dataset.digest)
                for run in experiment.list_runs()
                for dataset_input in run.inputs.dataset_inputs
                if "(" in dataset_input.dataset.name
            }
        )
        <= 2
    )


@pytest.mark.parametrize("has_database", [True, False])
@pytest.mark.parametrize("removal", ["rm", "erase"])
def test_removal_deletes_all_previously_recommended_models(removal, has_database, tmp_path, monkeypatch):
    source, store = write_table(tmp_path / "mine.parquet", generate_grouped_table(1)), tmp_path / "store"
    populate_store(build_ridge_sweep("mine", source, methods=["drop-output"]), store)
    with monkeypatch.context() as patch:  # as after a kill during the upload
        patch.setattr(run_files.shutil, "rmtree", lambda *_, **__: None)
        patch.setattr(os, "getpid", lambda: 2**31 - 1)
        populate_store(build_ridge_sweep("mine", source, methods=["drop-output", "exact"]), store)
    models = {
        name: content for name, content in read_all_files(store).items() if name.endswith("model.safetensors")
    }
    assert len(models) == 3 and len(list(store.glob("mlflow/artifacts/*/artifacts/model/MLmodel"))) == 2
    user_model_directory = store / "mlflow/artifacts" / ("0" * 32) / "artifacts/model"
    user_model_directory.mkdir(parents=True)
    (user_model_directory / "MLmodel").write_text("a model of the user's own")
    if not has_database:
        (store / "mlflow/mlflow.db").unlink()
    ids = ["--ids", write_list(tmp_path / "ids.csv", "group", "person-1-0003")] if removal == "erase" else []

    assert run_store_command(store, removal, source, *ids)[0] == 0

    remaining_files = read_all_files(store)
    assert not find_files_containing(remaining_files, *extract_weight_signatures(models), "Is it gone?")
    assert [Path(name) for name in remaining_files if "/mlflow/artifacts/" in name] == [
        user_model_directory / "MLmodel"
    ]


@pytest.mark.parametrize(
    ("method", "audits", "passes"),
    [("exact", ["recovery"], True), ("pulse", ["recovery"], False), ("pulse", [], False)],
)
def test_the_manuals_example_loads_only_a_passing_model(
    method, audits, passes, sweep, arrays, tmp_path, monkeypatch
):
    sweep.update(name="pets", forget=[{"classes": ["bee"]}], methods=[method], audits=audits)
    if method == "exact":
        sweep["model"] = {"head": "ridge"}
    logged = ExperimentReader(populate_store(sweep, tmp_path / "unlearn-store"))
    assert "model" in logged.list_artifact_paths(logged.get_single_run(best="true"))
    assert logged.results["recommendations"][0]["passes"] == passes
    monkeypatch.chdir(tmp_path)
    names, (code,) = {"inputs": arrays["test_x"]}, read_code_blocks("mlflow.md", "python")
    # MLflow caches a connection for each URI, so a relative one would reach the previous test's database.
    code = code.replace("sqlite:///", f"sqlite:///{tmp_path}/")
    try:
        with nullcontext() if passes else pytest.raises(LookupError, match="passed its audit"):
            exec(code, names)
    finally:
        mlflow.set_tracking_uri(None)
    assert ("model" in names) == passes
    assert not passes or names["scores"].shape == (len(arrays["test_x"]), len(arrays["classes"]))
