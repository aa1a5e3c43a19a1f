"""The model directory's format, and atomic writes."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.processes import wait_until
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.layout import build_loader_source
from unlearn_core.model_directory.receipt import EntryStatus, Receipt

from .folders import compute_scores, read_directory_files, run_loader_script

FORMAT_1 = Path(__file__).parent / "format-1"
"""The files that readers open in format 1 model directories. Never regenerate them."""
FORGET_CAT_COMMAND = ("forget", "model", "--data=cat.npz", "--classes=cat")


@pytest.mark.parametrize("name", ["ridge", "cosine", "checkpoint"])
def test_format_1_directories_reproduce_scores(name, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FORMAT_1)
    expected = json.loads((FORMAT_1 / "scores.json").read_text())[name]
    x = torch.linspace(-1, 1, int(np.prod(expected["shape"]))).view(expected["shape"])
    directory = ModelDirectory.from_path(FORMAT_1 / name)
    (tmp_path / "load.py").write_text(build_loader_source(directory.metadata), encoding="utf-8")
    for actual in (directory.model(x), run_loader_script(tmp_path)["load"](FORMAT_1 / name)(x)):
        torch.testing.assert_close(actual, torch.tensor(expected["scores"]))


def test_loader_needs_pillow_only_to_preprocess(monkeypatch, tmp_path):
    card = ModelDirectory.from_path(FORMAT_1 / "ridge").metadata
    (tmp_path / "load.py").write_text(build_loader_source(card), encoding="utf-8")
    for module_name in ("PIL", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module_name, None)
    loader = run_loader_script(tmp_path)
    assert loader["load"](FORMAT_1 / "ridge")(torch.zeros(1, card.width)).shape == (1, len(card.classes))
    with pytest.raises(ModuleNotFoundError, match="PIL"):
        loader["preprocess"](np.zeros((2, 2, 3), np.uint8))


def test_format_1_ledger_resolves_rows(command):
    shutil.copytree(FORMAT_1 / "ridge", "old")
    Path("users.csv").write_text("group\nann\nbob\ncy\n")
    result = command("forget", "old", f"--data={FORMAT_1}/rows.npz", "--ids=users.csv", "--out=new", "--json")
    assert [entry["status"] for entry in result.json["ids"]] == ["already_removed", "removed", "held_out"]
    rows = np.load(FORMAT_1 / "rows.npz")
    z, y = np.c_[rows["x"][8:], np.ones(8)], rows["y"][8:]
    refit = np.linalg.solve(z.T @ z + np.eye(4), z.T @ np.eye(2)[y])
    np.testing.assert_allclose(compute_scores("new", rows["x"][8:]), z @ refit, atol=1e-6)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model.json", lambda old: old.replace(b'"format": 1', b'"format": 2'), "has format 2"),
        ("model.json", lambda old: old[:50], "is damaged"),
        ("model.json", lambda old: old.replace(b'"width": 24', b'"width": "24"'), "width"),
        ("model.json", lambda old: old.replace(b'"width": 24', b'"width": 23'), "unloadable_model"),
        ("model.json", None, "not_a_model_directory"),
        ("model.safetensors", lambda old: old[:-1] + b"\1", "damaged_model"),
        ("model.safetensors", None, "unloadable_model"),
    ],
)
def test_corrupt_or_newer_directory_is_rejected(command, imported, file, change, message):
    content = (imported / file).read_bytes()
    (imported / file).write_bytes(change(content)) if change else (imported / file).unlink()
    assert message in command(*FORGET_CAT_COMMAND, "--out=new", code=2).err


@pytest.mark.parametrize(
    "out", ["model", "model/inner", "link", "link/inner", ".", "cat.npz", "cat.npz/inner"]
)
def test_existing_output_is_not_overwritten(command, imported, out):
    Path("link").symlink_to(imported)
    before = read_directory_files(".")
    command(*FORGET_CAT_COMMAND, f"--out={out}", code=2)
    assert read_directory_files(".") == before


def test_failed_write_leaves_no_files(command, imported, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    assert "No space left" in command(*FORGET_CAT_COMMAND, "--out=new", code=1).err
    assert not list(Path().glob("*new*"))


_KILL_DURING_WRITE_SCRIPT = """
import os, pathlib, signal, sys
from orchestration.cli import main

def die(path, *_, **__):
    assert path.with_name("model.safetensors").exists()
    print(*sys.modules, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_text = die
main()
"""


def test_kill_during_write_leaves_no_model_and_ray_is_not_imported(command, imported):
    before = read_directory_files(imported)
    arguments = [sys.executable, "-c", _KILL_DURING_WRITE_SCRIPT, *FORGET_CAT_COMMAND, "--out=new"]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == -signal.SIGKILL, process.stderr
    assert "torch" in process.stderr.split() and not {"ray", "optuna", "mlflow", "boto3"} & set(
        process.stderr.split()
    )
    wait_until(lambda: not list(Path().glob("*new*")), timeout_seconds=60)
    assert read_directory_files(imported) == before
    (stale_directory := Path(".new.partial-0a1b2c3d")).mkdir()
    command(*FORGET_CAT_COMMAND, "--out=new")
    assert not stale_directory.exists()


def test_receipt_escapes_control_characters_in_names():
    text = Receipt("forget", ids=[EntryStatus("id", "a\nGuaranteed\x1b[2J", "removed")]).to_text()
    assert r"id a\nGuaranteed\x1b[2J: removed" in text and "Guaranteed" not in text.splitlines()
