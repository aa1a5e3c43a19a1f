"""Environment variables, which is how Ray, MLflow and the model hub are configured."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

NO_TELEMETRY = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the environment `variables`, and restores their previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
