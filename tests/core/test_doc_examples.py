"""The examples and tables of the pages on methods, metrics and Python."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import orchestration
from unlearn_core import unlearn
from unlearn_core.methods import METHODS
from unlearn_core.models.classifier import entropy
from unlearn_core.pipeline.evaluation import compare_measurements

from .model_fixtures import CLASS_3_REQUEST, MULTI_CLASS_REQUEST

DOCS = Path(__file__).parents[2] / "docs"
USER_MODEL_EXAMPLE, SWEEP_EXAMPLE, USER_METHOD_EXAMPLE = re.findall(
    r"```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL
)
[USER_METHOD_YAML] = re.findall(r"```yaml\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def given(digit_images):
    x, y = digit_images
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:600]), y[:600]).backward()
        optimizer.step()
    return {"model": model, "x": x[:600], "y": y[:600], "test_x": x[600:900], "test_y": y[600:900]}


def test_user_model_example_forgets_class(given):
    namespace = dict(given)
    exec(USER_MODEL_EXAMPLE, namespace)
    assert namespace["metrics"]["test_forget_acc"] < 0.1 and namespace["metrics"]["test_retain_acc"] > 0.85


def test_user_method_example_raises_entropy(given):
    namespace, forget = {"__name__": __name__}, given["y"] == 3
    exec(USER_METHOD_EXAMPLE, namespace)
    x = given["x"][forget]
    result = unlearn(given["model"], namespace["MyMethod"](lr=0.05), forget=(x, given["y"][forget]))
    assert entropy(result(x)).mean() > 2 * entropy(given["model"](x)).mean()


def test_sweep_example_is_planned(tmp_path, monkeypatch):
    """`plan` stands in for `run`, which would start Ray."""
    plans = []

    def run(sweep, overrides, *, store, tracking):
        plans.append(orchestration.plan(sweep, overrides, store=store))
        return {"rows": []}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(orchestration, "run", run)
    exec(SWEEP_EXAMPLE, {})
    assert {"pulse", "ga"} <= {cell["method"] for cell in plans[0]["cells"]}


def test_sweep_file_loads_user_method(tmp_path):
    (tmp_path / "my_module.py").write_text(USER_METHOD_EXAMPLE)
    header = "name: own\ndata: {name: digits}\nmodel: {backbone: small-cnn}\nforget: [{classes: [3]}]\n"
    (tmp_path / "sweep.yaml").write_text(header + USER_METHOD_YAML)
    cells = orchestration.plan(tmp_path / "sweep.yaml", store=tmp_path / "store")["cells"]
    assert "strength" in str([cell for cell in cells if cell["method"] == "mine"])


@pytest.mark.parametrize("name", METHODS)
def test_methods_table_matches_reads_and_serves(name):
    letters = {"forget": "F", "retain": "R", "everything": "D"}
    reads = ", ".join(letters[data_name] for data_name in METHODS[name].reads) or "Nothing"
    serves = "Classes" if METHODS[name].serves == ("classes",) else "Any"
    assert f"| `{name}` | {reads} | {serves} |" in (DOCS / "methods.md").read_text()


def test_every_metric_is_documented(features):
    fixture = features("sfx-ce")
    measurement = fixture.build_trial_context(MULTI_CLASS_REQUEST, CLASS_3_REQUEST).measure_all_metrics(
        fixture.model, 1, fixture.validation, attacks=True
    )
    names = {*measurement["metrics"], *compare_measurements(measurement, measurement, [measurement])}
    assert len(names) > 20
    assert not {name for name in names if f"`{name}`" not in (DOCS / "metrics.md").read_text()}
