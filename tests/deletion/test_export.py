import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.images import write_colour_images

from .folders import compute_correct_mask, publish_sweep, read_directory_files, run_loader_script

HEADS = ["sfx-ce", "cos-ce"]
METHODS = {"pulse": {"lr": 0.02, "epochs": 3}, "ftr": {"lr": 0.3}, "mask-logits": {}, "exact": {}}


@pytest.fixture(scope="module")
def swept(tmp_path_factory, clusters):
    """A published sweep whose data file is deleted, so that exports can read only the store."""
    root = tmp_path_factory.mktemp("sweep")
    np.savez(root / "all.npz", **clusters)
    sweep = {
        "name": "pets",
        "data": {"features": str(root / "all.npz")},
        "model": {"neck": 16, "train": {"epochs": 3, "lr": 1e-2}},
        "compare": {"model.head": HEADS},
        "forget": [{"each_class": ["bee", "dog"]}, {"sequence": ["ant", "cat"]}],
        "seeds": [0, 5],
        "retrain": {"seeds": 1},
        "methods": {**METHODS, "wreck": {"use": "ga", "lr": 1e4}},
    }
    result = publish_sweep(sweep, root / "store")
    (root / "all.npz").unlink()
    return result, root / "store"


@pytest.fixture
def export(command, swept):
    return lambda *flags, code=0: command("export", "pets", "--store", swept[1], "--out=m", *flags, code=code)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("scenario", "method", "flags", "pair", "step", "forgotten_labels"),
    [
        ("each_class", "pulse", [], (0, 0), 0, [1]),
        ("each_class", "pulse", ["--request=DOG", "--seed=5"], (1, 5), 0, [3]),
        ("each_class", "ftr", ["--request=dog", "--budget=quick"], (1, 0), 0, [3]),
        ("each_class", "mask-logits", [], (0, 0), 0, [1]),
        ("each_class", "retrain", ["--request=dog"], (1, 0), 0, [3]),
        ("sequence", "ftr", [], (0, 0), 1, [0, 2]),
        ("sequence", "ftr", ["--axis=step=1"], (0, 0), 0, [0]),
        ("sequence", "retrain", ["--axis=step=1"], (0, 0), 0, [0]),
    ],
)
def test_export_reproduces_run_accuracy(
    export, swept, clusters, head, scenario, method, flags, pair, step, forgotten_labels
):
    before = read_directory_files(swept[1])
    flags = [*flags, "--max-drop=0.5"] if method == "pulse" else flags
    export(f"--axis=model.head={head}", f"--scenario={scenario}", f"--method={method}", *flags)
    (state,) = [
        cell_state
        for cell_state in swept[0].sweep.cells
        if cell_state.cell.method == method
        if (cell_state.table.plan.axes["model.head"], cell_state.table.plan.scenario.name) == (head, scenario)
    ]
    reported, is_correct = state.measurements[pair][step]["metrics"], compute_correct_mask("m", clusters)
    is_forgotten = np.isin(clusters["test_y"], forgotten_labels)
    assert (is_correct[is_forgotten].mean(), is_correct[~is_forgotten].mean()) == (
        reported["test_forget_acc"],
        reported["test_retain_acc"],
    )
    assert json.loads(Path("m/receipt.json").read_text())["removed"]["classes"] == list(
        clusters["classes"][forgotten_labels]
    )
    assert ("projection" in load_file("m/model.safetensors")) == (head == "cos-ce")
    has_warning = "NOT FULLY FORGOTTEN" in Path("m/receipt.txt").read_text()
    assert has_warning == (reported["forget_acc"] > 0.005) and read_directory_files(swept[1]) == before


def test_class_accuracy_drop_requires_max_drop(export):
    flags = ("--model=features/sfx-ce", "--scenario=each_class", "--method=pulse", "--json")
    receipt = export(*flags, code=1).json
    overall, worst = receipt["measured"][-2:]
    assert overall["before"] - overall["after"] < 0.05 and worst["before"] - worst["after"] > 0.25
    assert "to one class" in receipt["problems"][0] and not Path("m").exists()
    assert export(*flags, "--max-drop=0.4").json["effect"] == "suppressed"
    text = Path("m/receipt.txt").read_text()
    assert "Suppressed classes" in text and "Removed" not in text


def test_ambiguous_export_lists_valid_flags(export, swept):
    lines = export(code=2).err.splitlines()[1:]
    assert len(lines) == 4
    source = export(*shlex.split(lines[0]), "--json").json["source"]
    (best,) = [row for row in swept[0].rows[:7] if row["best"]]
    assert (source["method"], source["axes"], source["request"]) == (best["method"], best["axes"], "bee")


@pytest.mark.parametrize(("head", "method"), [("sfx-ce", "pulse"), ("cos-ce", "mask-logits")])
def test_original_exports_without_scenario_and_accepts_request(export, command, clusters, head, method):
    export(f"--model=features/{head}", "--method=original")
    np.savez("all.npz", **clusters)
    command(
        "forget", "m", "--data=all.npz", "--classes=eel", f"--method={method}", "--check=all.npz", "--out=n"
    )
    is_eel = clusters["test_y"] == 4
    assert (
        compute_correct_mask("m", clusters)[is_eel].mean() > 0.8
        and compute_correct_mask("n", clusters)[is_eel].mean() <= 0.005
    )


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--method=puls"], 2, "the nearest is 'pulse'"),
        (["--method=pulse", "--budget=slow"], 2, "unknown budget"),
        (["--request=cat"], 2, "unknown request"),
        (["--seed=1"], 2, "unknown seed"),
        (["--axis=step=1"], 2, "unknown axis"),
        (["--axis=step"], 2, "KEY=VALUE"),
        (["--method=retrain", "--seed=5"], 2, "no model was retrained"),
        (["--method=exact"], 2, "needs the ridge head"),
        (["--method=original", "--request=dog"], 2, "--request is not for the original"),
        (["--method=retrain", "--max-drop=0.5"], 2, "--max-drop is for approximate methods"),
        (["--method=wreck"], 1, "collapsed"),
    ],
)
def test_invalid_export_is_rejected(export, flags, code, message):
    assert message in export("--model=features/sfx-ce", "--scenario=each_class", *flags, code=code).err
    assert not Path("m").exists()


def test_irreproducible_or_missing_run_fails(command, swept, monkeypatch):
    shutil.copytree(swept[1], "unlearn-store")
    arguments = (
        "export",
        "pets",
        "--model=features/sfx-ce",
        "--scenario=each_class",
        "--method=pulse",
        "--out=m",
    )
    monkeypatch.setattr("unlearn_core.training.trainer.Trainer.run", lambda *_: None)
    shutil.rmtree("unlearn-store/records/unlearned")
    assert "does not repeat" in command(*arguments, "--request=dog", code=1).out
    shutil.rmtree("unlearn-store/records/model")
    assert "run the sweep again" in command(*arguments, code=1).err
    assert not Path("m").exists()


_STANDALONE_SCRIPT = """
import sys
sys.modules.update(unlearn_core=None, orchestration=None)
sys.path.insert(0, "m")
from pathlib import Path
from PIL import Image
from load import classes, load, preprocess
model, files = load(), list(Path("images/test").glob("*/*"))
print(sum(classes()[model(preprocess(Image.open(f))[None]).argmax()] == f.parent.name for f in files))
"""


@pytest.mark.parametrize(
    ("model", "method"),
    [({}, "ftr"), ({}, "pulse"), ({"frozen": True, "head": "ridge"}, "exact")],
    ids=["whole network", "top of a trained network", "frozen backbone"],
)
def test_image_model_loads_without_package(command, tmp_path, model, method):
    sweep = {
        "name": "colours",
        "data": {"folder": str(write_colour_images(tmp_path / "images", side=12))},
        "model": {
            "backbone": "small-cnn",
            "image_size": 8,
            "train": {"epochs": 6, "batch_size": 16},
            **model,
        },
        "forget": [{"classes": ["red"]}],
        "methods": {method: {"lr": 0.03} if method == "pulse" else {}},
        "retrain": False,
    }
    reported = publish_sweep(sweep, "unlearn-store").row(method)["metrics"]["test_acc"]["mean"]
    command("export", "colours", f"--method={method}", "--out=m")
    assert reported >= 2 / 3
    if method == "ftr":
        process = subprocess.run(
            [sys.executable, "-c", _STANDALONE_SCRIPT], capture_output=True, text=True, check=True
        )
        assert int(process.stdout) / 18 == reported
        return
    loader_namespace, files = run_loader_script("m"), list(Path("images/test").glob("*/*"))
    predictions = loader_namespace["load"]()(
        torch.stack([loader_namespace["preprocess"](Image.open(file)) for file in files])
    ).argmax(1)
    assert (
        np.mean(
            [
                loader_namespace["classes"]()[label] == file.parent.name
                for label, file in zip(predictions, files, strict=True)
            ]
        )
        == reported
    )
    if method == "exact":
        Path("ids.csv").write_text("id\ntrain/blue/003.png\nred/001.png\n")
        result = command("forget", "m", "--data=images/train", "--ids=ids.csv", "--out=n", "--json")
        assert [entry["status"] for entry in result.json["ids"]] == ["removed", "already_removed"]
