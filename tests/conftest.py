import os
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from orchestration.environment import NO_TELEMETRY
from orchestration.store.backends import s3
from tests.support import servers
from tests.support.released import unpack_second_release
from tests.support.vectors import generate_six_clusters

os.environ.update(NO_TELEMETRY, HF_HUB_OFFLINE="1")
for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_", "MLFLOW_TRACKING"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

SLOW_TEST_PREFIXES = (
    "tests/commands/",
    "tests/core/test_fast_paths.py::test_bfloat16_is_within",
    "tests/core/test_forgetting.py",
    "tests/core/test_galleries.py",
    "tests/core/test_process_groups.py",
    "tests/deletion/test_exact.py::test_hundred_requests_equal_refit",
    "tests/deletion/test_export.py",
    "tests/deletion/test_right_rows.py",
    "tests/execution/",
    "tests/models/test_hugging_face.py",
    "tests/models/test_serving.py",
    "tests/real/",
    "tests/report/",
    "tests/store/test_erasure.py",
    "tests/store/test_fence.py",
    "tests/store/test_incomplete_removal.py",
    "tests/store/test_removal.py",
    "tests/store/test_s3.py",
    "tests/store/test_status.py",
    "tests/store/test_what_is_kept.py",
    "tests/sweep/test_broken_original.py",
    "tests/sweep/test_gpu_slots.py",
    "tests/sweep/test_protocol.py",
    "tests/sweep/test_racing.py",
    "tests/sweep/test_single_pass.py",
    "tests/test_shipped_sweeps.py",
    "tests/test_walkthroughs.py",
    "tests/tracking/",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW_TEST_PREFIXES):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def network_guard(tmp_path_factory):
    log = tmp_path_factory.mktemp("guard") / "network.log"
    log.touch()
    os.environ["NETWORK_GUARD_LOG"] = str(log)
    guard_directory = Path(__file__).parent / "support" / "guard"
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(guard_directory), os.environ.get("PYTHONPATH")])
    )
    return log


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("s3")
    with servers.run_s3_server(directory) as proxy:
        os.environ.update(AWS_ENDPOINT_URL=proxy.url)
        s3.get_client.cache_clear()
        s3.get_client().create_bucket(Bucket="tests")
        yield proxy


@pytest.fixture
def bucket(s3_server):
    """An empty prefix."""
    return f"s3://tests/{uuid.uuid4().hex[:8]}/my store"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("UNLEARN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex))


@pytest.fixture(autouse=True)
def no_outside_traffic(network_guard):
    yield
    attempts = network_guard.read_text()
    network_guard.write_text("")
    assert not attempts


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    """A copy of the store, model directories and inputs of commit f2a8ba3, with its network importable."""
    directory = unpack_second_release(tmp_path)
    monkeypatch.syspath_prepend(directory)
    return directory


@pytest.fixture(scope="session")
def arrays():
    return generate_six_clusters(seed=0, width=16, spread=1, train_per_class=100, test_per_class=40)


@pytest.fixture(scope="session")
def features(tmp_path_factory, arrays):
    path = tmp_path_factory.mktemp("data") / "features.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture
def sweep(features):
    return {
        "name": "small",
        "data": {"features": str(features)},
        "model": {"neck": 24, "train": {"epochs": 8, "lr": 1e-2, "batch_size": 64}},
        "forget": [{"each_class": ["bee", "dog"]}],
        "budgets": {"quick": 2},
        "methods": ["pulse", "ga"],
        "audits": [],
        "search": {"trials": 4, "requests": 2},
    }
