"""Lets `mlflow.pyfunc.load_model` load the model in this folder, through `load.py` and with no pickle.

`predict` returns an array with a row of scores for each input. It takes an array of vectors or of
preprocessed images, or a list of PIL images.
"""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel

_BATCH_SIZE = 64


class DirectoryModel(PythonModel):
    def load_context(self, context: Any) -> None:
        # It is run by its path, because every model's loader has the same name.
        loader = runpy.run_path(str(Path(__file__).with_name("load.py")))
        self._model, self._preprocess = loader["load"](), loader["preprocess"]

    @torch.no_grad()
    def predict(self, context: Any, model_input: np.ndarray, params: Any = None) -> np.ndarray:
        # MLflow enforces any other type hint, and with this one it lets a list of images through too.
        starts = range(0, len(model_input), _BATCH_SIZE)
        batches = (self._to_batch(model_input[start : start + _BATCH_SIZE]) for start in starts)
        return torch.cat([self._model(batch) for batch in batches]).numpy()

    def _to_batch(self, inputs: Any) -> torch.Tensor:
        if isinstance(inputs, list) and hasattr(inputs[0], "getbands"):
            return torch.stack([self._preprocess(image) for image in inputs])
        values = np.asarray(inputs)
        if values.ndim == 4 and values.dtype.kind != "f":
            raise ValueError("these pixels have not been preprocessed; give a list of PIL images instead")
        return torch.tensor(values, dtype=torch.float32)


set_model(DirectoryModel())
