"""These tests need only the core and pytest. `make test-gpu` runs those that take a real GPU."""

import os

import pytest
import torch

from tests.core.model_fixtures import build_features_fixture, build_network_fixture, load_digit_tensors
from tests.gpu.recording import RecordingBackend, count_graph_calls
from tests.gpu.simulation import simulate_gpu
from unlearn_core.hardware import count_usable_gpus
from unlearn_core.training import cuda_graph

torch.set_num_threads(1)  # the tests' tiny models are many times slower on a GPU host's many threads
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic algorithms need it


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        callspec = getattr(item, "callspec", None)
        if "real_gpu" in item.fixturenames or (
            callspec and "real_gpu" in (callspec.params.get("gpu"), callspec.params.get("graphs"))
        ):
            item.extra_keyword_matches.add("real_gpu")
            if not count_usable_gpus():  # a mark, so that no fixture is made first
                item.add_marker(pytest.mark.skip("there is no GPU"))


@pytest.fixture
def real_gpu():
    return torch.device("cuda", 0)


@pytest.fixture(params=["simulated", "real_gpu"])
def gpu(request):
    """A CUDA device, with TF32 off so that float32 results can be compared with the CPU's."""
    if request.param == "simulated":
        with simulate_gpu() as mode:
            yield mode.device
    else:
        device = request.getfixturevalue("real_gpu")
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield device


@pytest.fixture(params=["recorded", "real_gpu"])
def graphs(request, monkeypatch):
    """A device with graphs and deterministic kernels, and the counts of its captures and replays."""
    if request.param == "recorded":
        yield count_graph_calls(monkeypatch, torch.device("cpu"), lambda device: RecordingBackend())
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield count_graph_calls(monkeypatch, request.getfixturevalue("real_gpu"), cuda_graph.create_backend)
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def model_fixtures():
    """Trained on the CPU, before any simulation begins."""
    x, y = load_digit_tensors()
    fixtures = {
        head: build_features_fixture(head, x, y).select_first(120)
        for head in ("sfx-ce", "cos-mse", "orc-ce", "ridge")
    }
    return {**fixtures, "network": build_network_fixture("sfx-ce", x, y).select_first(80)}
