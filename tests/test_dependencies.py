import ast
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
PACKAGES = ("orchestration", "unlearn_core")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(line) for line in PROJECT["dependencies"]]
OPTIONAL = [Requirement(line) for line in PROJECT["optional-dependencies"]["hf"]]
DEVELOPMENT = [Requirement(line) for line in PROJECT["optional-dependencies"]["dev"]]
CONSTRAINT_LINES = [
    line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")
]
PINS = {
    canonicalize_name(name): version
    for name, _, version in (line.partition("==") for line in CONSTRAINT_LINES)
}


def iter_imported_modules(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    declared, providers = (
        {canonicalize_name(requirement.name) for requirement in REQUIRED + OPTIONAL},
        packages_distributions(),
    )

    def find_undeclared(sources):
        modules = {name for source in sources for name in iter_imported_modules(source)}
        return {
            name
            for name in modules - {*sys.stdlib_module_names, *PACKAGES}
            if not declared & set(map(canonicalize_name, providers.get(name, ())))
        }

    assert find_undeclared(["import os, PIL.Image\ndef late():\n    from pandas import DataFrame"]) == {
        "pandas"
    }
    assert not find_undeclared(path.read_text() for name in PACKAGES for path in (ROOT / name).rglob("*.py"))


def test_every_requirement_is_pinned_within_its_range():
    for requirement in REQUIRED + OPTIONAL + DEVELOPMENT:
        assert PINS[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_requirements_have_lower_and_upper_bounds():
    for requirement in REQUIRED + OPTIONAL:
        assert {specifier.operator for specifier in requirement.specifier} == {">=", "<"}, requirement


def test_constraints_are_exact_pins_and_match_dockerfile():
    assert [line for line in CONSTRAINT_LINES if not re.fullmatch(r"[a-z0-9.-]+==[a-z0-9.]+", line)] == []
    assert f"ARG RAY_VERSION={PINS['ray']}\n" in (ROOT / "clusters/Dockerfile").read_text()


def test_python_version_is_consistent():
    assert f"{PYTHON_VERSION}.0" in SpecifierSet(PROJECT["requires-python"])
    for dockerfile in ("clusters/Dockerfile", "clusters/mlflow/Dockerfile"):
        assert f"FROM python:{PYTHON_VERSION}-" in (ROOT / dockerfile).read_text()


def run_make_venv(directory, interpreters):
    """Runs `make venv` in `directory`, with only `interpreters` (name to target) as Pythons on PATH."""
    (bin_directory := directory / "bin").mkdir()
    for name, target in {**interpreters, "cat": shutil.which("cat"), "make": shutil.which("make")}.items():
        (bin_directory / name).symlink_to(target)
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, directory)
    environment = {"PATH": str(bin_directory)}
    return subprocess.run(["make", "venv"], cwd=directory, env=environment, capture_output=True, text=True)


def test_make_venv_replaces_other_python_version(tmp_path):
    other_version = shutil.which("false")  # fails the version check, as Python 3.15 does
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(other_version)
    result = run_make_venv(tmp_path, {"python3": other_version, f"python{PYTHON_VERSION}": sys.executable})
    assert result.returncode == 0, result.stderr
    version = subprocess.check_output([tmp_path / ".venv/bin/python", "--version"], text=True)
    assert version.startswith(f"Python {PYTHON_VERSION}.")


def test_make_venv_reports_missing_python(tmp_path):
    result = run_make_venv(tmp_path, {"python3": shutil.which("false")})
    assert result.returncode != 0 and not (tmp_path / ".venv").exists()
    assert f"uv python install {PYTHON_VERSION}" in result.stderr.splitlines()[0]
