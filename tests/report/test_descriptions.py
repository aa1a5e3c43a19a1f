"""Every format shows metrics as the sweep's own `metrics.json` describes them."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from orchestration.cli import app
from orchestration.report.metric_text import format_number
from orchestration.results.metric_descriptions import MetricDescriptions
from tests.report.conftest import SWEEP_NAME
from tests.support.sweeps import get_metric_mean

HEADING_PATTERN = "validation +test|>validation retain<|validation retain [|&]"


@pytest.fixture
def store(published, tmp_path):
    return shutil.copytree(published[0], tmp_path / "store")


@pytest.fixture
def saved(store):
    (file,) = store.glob("sweeps/*/metrics.json")
    return file


def invoke_cli(store, *arguments):
    result = CliRunner().invoke(app, [*arguments, "--store", str(store)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    "format_flags", [(), ("--format=html",), ("--format=markdown",), ("--format=latex",)]
)
def test_labels_units_and_columns_come_from_saved_file(published, store, saved, format_flags):
    seconds = format_number(
        MetricDescriptions.from_registry().get_info("request_s"),
        get_metric_mean(published[1]["rows"][0], "tow"),
    )
    assert re.search(HEADING_PATTERN, invoke_cli(store, "report", SWEEP_NAME, *format_flags))
    description = {
        "name": "tow",
        "label": "[b]rope",
        "unit": "seconds",
        "better": "higher",
        "column": 1,
        "newer": 0,
    }
    saved.write_text(json.dumps({"metrics": [description]}))
    text = invoke_cli(store, "report", SWEEP_NAME, *format_flags)
    assert "b]rope" in text.replace("\\", "") and seconds in text
    assert not re.search(HEADING_PATTERN, text)


@pytest.mark.parametrize("content", [None, "{", "[1]", '{"metrics": [{"name": "tow"}]}'])
def test_missing_or_corrupt_file_falls_back_to_registry(store, saved, content):
    expected = invoke_cli(store, "report", SWEEP_NAME, "--format=markdown")
    saved.unlink()
    if content:
        saved.write_text(content)
    assert invoke_cli(store, "report", SWEEP_NAME, "--format=markdown") == expected


def test_undescribed_metric_uses_default_format():
    descriptions = MetricDescriptions.from_registry()
    assert format_number(descriptions.get_info("forget_acc"), 0.25) == "25.0"
    assert {format_number(descriptions.get_info(name), 0.25) for name in ("alpha", "own_acc", "own_s")} == {
        "0.250"
    }


def test_no_format_imports_torch(store):
    script = """
import sys
from orchestration.cli import app

for form in ("", "html", "csv", "runs-csv", "markdown", "latex"):
    options = ["--format", form] if form else []
    assert not app(["report", *sys.argv[1:], *options], standalone_mode=False)
assert "torch" not in sys.modules
"""
    process = subprocess.run(
        [sys.executable, "-c", script, SWEEP_NAME, "--store", store], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert r"\bottomrule" in process.stdout


def test_metrics_file_is_deleted_with_sweep(store, saved):
    invoke_cli(store, "store", "rm", SWEEP_NAME)
    assert not saved.exists()
