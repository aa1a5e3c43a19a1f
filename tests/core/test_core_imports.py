import re
import subprocess
import sys
from pathlib import Path

_IMPORT_ALL = """
import importlib, pkgutil, sys, unlearn_core
for module in pkgutil.walk_packages(unlearn_core.__path__, "unlearn_core."):
    importlib.import_module(module.name)
print(*sys.modules)
"""
FORBIDDEN = {"ray", "optuna", "mlflow", "boto3", "orchestration"}
ROOT = Path(__file__).parents[2]


def test_core_loads_no_orchestration_library():
    command = [sys.executable, "-c", _IMPORT_ALL]
    loaded = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split()
    assert "unlearn_core.methods.pulse" in loaded
    assert not FORBIDDEN & {name.partition(".")[0] for name in loaded}


def test_core_has_no_lazy_orchestration_import():
    statement = re.compile(r"^\s*(?:from|import) (\w+)", re.MULTILINE)
    imported = {
        name for file in ROOT.glob("unlearn_core/**/*.py") for name in statement.findall(file.read_text())
    }
    assert "torch" in imported and not FORBIDDEN & imported
