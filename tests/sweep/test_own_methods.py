import json
import site
import sys
from dataclasses import asdict
from importlib.machinery import PathFinder

import pytest

from orchestration.stages.user_code import UserCode
from tests.support.processes import write_sweep_file
from tests.support.sweeps import get_job_method, get_metric_mean, run_sweep_in_process
from unlearn_core import InputError

USER_METHODS_SOURCE = """
import torch
from unlearn_core import InputError
from unlearn_core.methods import Method

class Hide(Method):
    reads = ()

    def run(self, task):
        from own_helpers.choice import hidden

        task.model.masked[hidden(task)] = True
        yield task.model

class Raises(Method):
    reads = ()

    def run(self, task):
        yield 1 / 0

class Refuses(Method):
    reads = ()

    def run(self, task):
        raise InputError("not this data")

class Draws(Method):
    reads = ()

    def run(self, task):
        task.shared("direction", lambda: {"direction": torch.randn(4)})
        task.model.head.bias.data += torch.randn(6)
        yield task.model

class Peeks(Method):
    reads = ("forget",)

    def run(self, task):
        yield task.retain
"""


@pytest.fixture
def file(sweep, tmp_path):
    (tmp_path / "own_helpers").mkdir()
    (tmp_path / "own_helpers/choice.py").write_text("def hidden(task):\n    return list(task.classes)\n")
    (tmp_path / "own_methods.py").write_text(USER_METHODS_SOURCE)
    return write_sweep_file(
        tmp_path / "sweep.yaml", {**sweep, "methods": {"mine": {"use": "own_methods:Hide"}, "ga": {}}}
    )


def test_editing_module_or_dependency_invalidates_results(file, tmp_path):
    assert get_metric_mean(run_sweep_in_process(file, tmp_path / "store").row("mine"), "forget_acc") == 0
    assert not run_sweep_in_process(file, tmp_path / "store").computed
    (tmp_path / "own_helpers/choice.py").write_text("def hidden(task):\n    return []\n")
    edited = run_sweep_in_process(file, tmp_path / "store")
    assert get_metric_mean(edited.row("mine"), "forget_acc") == get_metric_mean(
        edited.row("original"), "forget_acc"
    )
    assert {get_job_method(job) for job in edited.computed} == {"own_methods:Hide"}
    (tmp_path / "own_methods.py").write_text(
        USER_METHODS_SOURCE.replace("hidden(task)]", "list(task.classes)]")
    )
    assert get_metric_mean(run_sweep_in_process(file, tmp_path / "store").row("mine"), "forget_acc") == 0
    assert "own_methods" not in sys.modules


@pytest.mark.parametrize(
    ("name", "reason"),
    [("Raises", "ZeroDivisionError"), ("Peeks", "does not declare"), ("Refuses", "not this data")],
)
def test_error_fails_only_its_cell_and_is_not_stored(file, tmp_path, name, reason):
    for _ in range(2):
        result = run_sweep_in_process(file, tmp_path / "store", f"methods.mine.use=own_methods:{name}")
        assert [row["status"] for row in result.rows] == ["ok", "ok", "failed", "ok"]
        assert reason in result.row("mine")["reason"]
        assert result.scheduler.failures


def test_invalid_module_raises_input_error(file, tmp_path):
    with pytest.raises(InputError, match="the nearest is 'Hide'"):
        run_sweep_in_process(file, tmp_path, "methods.mine.use=own_methods:Hid")
    for source, message in (
        ("def (", "cannot read"),
        ("import absent", "No module named"),
        ("class Hide: ...", "subclass"),
    ):
        (tmp_path / "own_methods.py").write_text(source)
        with pytest.raises(InputError, match=message):
            run_sweep_in_process(file, tmp_path)


def test_random_draws_are_independent_of_shared_cache(file, tmp_path):
    row = run_sweep_in_process(file, tmp_path / "store", "methods.mine.use=own_methods:Draws").row("mine")
    assert row["score"] == pytest.approx(get_metric_mean(row, "val_score"), abs=1e-12), (
        "the trial computed it, and the final run read it"
    )


def test_pth_libraries_are_not_user_code(tmp_path, monkeypatch):
    package_directories = {
        "editable": "checkout",
        "layered": "base/site-packages",
        "added_by_code": "bundle",
        "hooked": "elsewhere",
        "sibling": "project",
        "appended": "scripts",
    }
    for name, directory in package_directories.items():
        (tmp_path / directory / name).mkdir(parents=True)
        (tmp_path / directory / name / "__init__.py").write_text("from . import part")
        (tmp_path / directory / name / "part.py").touch()
    (tmp_path / "bundle/added_by_code-1.0.dist-info").mkdir()
    (tmp_path / "project/network.py").write_text(f"import {', '.join(package_directories)}")
    (site_directory := tmp_path / "venv/site-packages").mkdir(parents=True)
    lines = [f"{tmp_path / 'checkout'}", "../../project"]
    lines += [
        f"import site; site.addsitedir({str(tmp_path / site_path)!r})"
        for site_path in ("base/site-packages", "bundle")
    ]
    (site_directory / "links.pth").write_text("\n".join(lines))

    class ImportHook:
        def find_spec(self, name, path=None, target=None):
            return PathFinder.find_spec(name, [str(tmp_path / "elsewhere")])

    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "scripts")])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, ImportHook()])
    site.addsitedir(str(site_directory))

    code = UserCode.capture("network", tmp_path / "project")
    assert set(code.modules) == {"network", "sibling", "sibling.part", "appended", "appended.part"}
    editable_code = UserCode.capture("editable", tmp_path / "project")
    assert set(editable_code.modules) == {"editable", "editable.part"}, (
        "the package that a sweep names is its code"
    )
    assert UserCode.from_stored(json.loads(json.dumps(asdict(code)["modules"]))) == code


def test_libraries_on_pythonpath_are_not_user_code(tmp_path, monkeypatch):
    search_directory, site_directory = tmp_path / "libraries", tmp_path / "venv/site-packages"
    for package in ("installed", "helpers", "timm"):
        (search_directory / package).mkdir(parents=True)
        (search_directory / package / "__init__.py").touch()
    (search_directory / "single_file.py").touch()
    (metadata_directory := search_directory / "some_distribution-1.0.dist-info").mkdir()
    (metadata_directory / "RECORD").write_text("installed/__init__.py,,\nsingle_file.py,,\n")
    (site_directory / "symlinked").mkdir(parents=True)
    (site_directory / "symlinked/__init__.py").touch()
    (search_directory / "symlinked").symlink_to(site_directory / "symlinked")
    (search_directory / "network.py").write_text("import installed, single_file, symlinked, timm, helpers")
    monkeypatch.setenv("PYTHONPATH", str(search_directory))
    monkeypatch.setattr(sys, "path", [str(search_directory), *sys.path, str(site_directory)])

    assert set(UserCode.capture("network", tmp_path).modules) == {"network", "helpers"}
