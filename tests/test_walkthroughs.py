"""The two walk-throughs, run as they are printed. The last step of one is in `tests/cluster/`."""

import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from orchestration.cli import app
from orchestration.report.tables.markup import is_recommended
from tests.store.conftest import blank_database, quick_database
from tests.support.walkthroughs import ROOT, parse_commands, read_code_blocks, write_page_files

__all__ = ["blank_database", "quick_database"]


def run_shell_blocks(shell_blocks):
    """Runs the commands in this process, which saves importing torch for each, and returns their output."""
    outputs = []
    for block in shell_blocks:
        for (program, *arguments), exit_code in parse_commands(block):
            if program == "python":
                with torch.random.fork_rng(devices=[]):
                    runpy.run_path(*arguments, run_name="__main__")
                continue
            if arguments[0] == "run":  # on a busy machine the default would start Ray, and give the same rows
                arguments += ["--executor", "in-process"]
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("unlearn", exit_code), result.output
            outputs.append(result.stdout)
    return outputs


def test_engineer_walkthrough(tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/digits_net.py", tmp_path)
    monkeypatch.chdir(tmp_path)

    _, _, audit, receipt, verified = run_shell_blocks(read_code_blocks("engineer.md", "sh"))

    assert "Verdict: recoverable" in audit and "a chain of 2 receipts" in verified
    for part in ("Audit", "Measured", "Not guaranteed", "Known copies that remain"):
        assert f"\n{part}\n" in receipt
    assert json.loads((tmp_path / "v1/receipt.json").read_text())["audit"]["verdict"] == "exact"
    monkeypatch.syspath_prepend(tmp_path)
    exec(*read_code_blocks("engineer.md", "python"), namespace := {})
    names = sys.modules.pop("digits_net").NAMES
    files = sorted(tmp_path.glob("images/test/*/*.png"))
    pixels = torch.tensor(np.stack([Image.open(file).convert("RGB") for file in files])).permute(0, 3, 1, 2)
    predictions = [names[label] for label in namespace["model"](pixels / 127.5 - 1).argmax(1)]
    is_correct = [
        prediction == file.parent.name
        for prediction, file in zip(predictions, files, strict=True)
        if file.parent.name != "three"
    ]
    assert "three" not in predictions and np.mean(is_correct) > 0.95


@pytest.mark.usefixtures("quick_database")
def test_researcher_walkthrough(tmp_path, monkeypatch):
    write_page_files("researcher.md", tmp_path)
    monkeypatch.chdir(tmp_path)

    run_shell_blocks(read_code_blocks("researcher.md", "sh")[:-1])

    results = json.loads((tmp_path / "unlearn-store/sweeps/paper/results.json").read_text())
    (method_row,) = [row for row in results["rows"] if row["method"] == "unsure"]
    assert (method_row["status"], method_row["runs"]) == ("ok", 2) and results["work"]["reused"]
    assert "residual" in method_row["metrics"] and method_row["metrics"]["test_retain_acc"]["mean"] > 0.8
    lines = (tmp_path / "table.tex").read_text().splitlines()
    label = r"\textbf{unsure}" if is_recommended(method_row) else "unsure"
    assert any(line.startswith(label) and method_row["verdict"] in line for line in lines)
