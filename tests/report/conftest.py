import shutil
from contextlib import chdir

import numpy as np
import pytest

import orchestration
from tests.support.own_methods import write_user_methods
from tests.support.processes import write_sweep_file

SWEEP_NAME = "<script>alert(1)</script> [bold]'\"/../x"
METHOD_LABEL, SCENARIO_NAME = "=cmd|' /C calc'!A0 <img src=x onerror=alert(2)>", "50% & $x_1$ #\\input{f} *a*"
LONG_METHOD_LABEL = "a_method_with_a_name_" + "that_never_ends_" * 5
CLASSES = [
    "<b>ant</b>",
    "-bee",
    "</script><script>alert(3)</script>",
    "dog",
    "é",
    "<a href='http://127.0.0.1:9'>fox</a>",
]


@pytest.fixture(scope="session")
def published(tmp_path_factory, arrays):
    """The store and results of a finished sweep whose names all need escaping in some format."""
    directory = tmp_path_factory.mktemp("published")
    np.savez(directory / "f.npz", **{**arrays, "classes": np.array(CLASSES)})
    sweep = {
        "name": SWEEP_NAME,
        "data": {"features": str(directory / "f.npz")},
        "model": {"neck": 24, "train": {"epochs": 8, "lr": 1e-2, "batch_size": 64}},
        "compare": {"model.head": ["sfx-ce", "msl-mse"]},
        "forget": [{"each_class": [1, 2], "name": SCENARIO_NAME}],
        "seeds": [0, 1],
        "budgets": {"quick": 1, "optimum": 3},
        "methods": {METHOD_LABEL: {"use": "pulse"}, "ga": {}},
        "search": {"trials": 4, "requests": 2},
    }
    return directory / "store", orchestration.run(sweep, store=directory / "store", executor="in-process")


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """The store and results of a sweep with 100 classes, long names, a sequence, samples and a failure.

    Its data and its own method are named by relative paths, and the sweep was changed on the command line.
    """
    directory, generator = tmp_path_factory.mktemp("awkward"), np.random.default_rng(0)
    centres, arrays = 2 * generator.normal(size=(100, 24)), {}
    for split, rows_per_class in (("train", 30), ("test", 5)):
        labels = np.repeat(np.arange(100), rows_per_class)
        points = centres[labels] + generator.normal(size=(len(labels), 24))
        arrays.update({f"{split}_x": points.astype(np.float32), f"{split}_y": labels})
    names = [f"a-class-whose-name-{label}-goes-on-and-on-and-on" for label in range(100)]
    (directory / "sweeps").mkdir()
    np.savez(directory / "f.npz", classes=np.array(names), **arrays)
    write_user_methods(directory / "sweeps")
    sweep = {
        "name": "awkward",
        "data": {"features": "../f.npz"},
        "model": {"neck": 32, "train": {"epochs": 4, "lr": 1e-2, "batch_size": 128}},
        "forget": [{"sequence": [names[1], names[2]], "name": "a scenario " * 8 + "x"}, {"random": 60}],
        "seeds": [0, 1],
        "budgets": {"quick": 3},
        "methods": {LONG_METHOD_LABEL: {"use": "pulse"}, "ga": {}, "broken": {"use": "own:Raises"}},
        "search": "none",
    }
    write_sweep_file(directory / "sweeps/sweep.yaml", sweep)
    with chdir(directory):
        results = orchestration.run(
            "sweeps/sweep.yaml", ["methods.ga.lr=1e-7"], store=directory / "store", executor="in-process"
        )
    return directory / "store", results


@pytest.fixture(scope="package")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[loopback_only, "--disable-quic"])
