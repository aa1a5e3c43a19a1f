"""Adds the files that make a model directory an MLflow model."""

import ast
import json
import shutil
from importlib.metadata import version
from pathlib import Path

from orchestration.tracking import mlflow_private
from unlearn_core.model_directory.metadata import LOADER_FILE, ModelMetadata

ENTRY_SCRIPT = "unlearn_model.py"
"""The script that MLflow runs. No other program's model has a file of this name."""
MLMODEL_FILE = "MLmodel"
_PACKAGE_BY_MODULE = {
    **{name: name for name in ("numpy", "safetensors", "timm", "torch", "torchvision", "transformers")},
    "PIL": "pillow",
}
"""The package of each library that a loader may import."""


def add_mlflow_files(directory: Path, metadata: ModelMetadata) -> None:
    """Adds `MLmodel`, the entry script and the requirements to `directory`, which must have its loader."""
    shutil.copyfile(Path(__file__).with_name(ENTRY_SCRIPT), directory / ENTRY_SCRIPT)
    modules = _find_imported_modules(directory / LOADER_FILE)
    network = metadata.network
    if network and network.config and json.loads(network.config)["model_type"] == "timm_wrapper":
        modules.add("timm")  # transformers imports it for this type only
    packages = ["mlflow", *sorted(_PACKAGE_BY_MODULE[name] for name in modules & _PACKAGE_BY_MODULE.keys())]
    # A local label, such as `+cpu`, names a build that the public index lacks.
    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in packages]
    vector_length = (network and network.inputs) or metadata.width
    input_shape = metadata.pixels.input_shape if metadata.pixels else (vector_length,)
    mlflow_private.write_model_metadata(
        directory / MLMODEL_FILE, ENTRY_SCRIPT, requirements, input_shape, metadata.output_count
    )


def _find_imported_modules(script: Path) -> set[str]:
    modules: set[str] = set()
    for node in ast.walk(ast.parse(script.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module or "")
    return {module.partition(".")[0] for module in modules}
