"""Checks the package that `submit` uploads, with Ray's packaging and unpacking but no cluster."""

import os
import shlex
from pathlib import Path

import pytest
from ray._private.runtime_env.packaging import unzip_package
from ray.dashboard.modules.dashboard_sdk import SubmissionClient
from ray.job_submission import JobSubmissionClient

from orchestration.execution.ray.submit import Submission
from tests.support.images import write_colour_images

SWEEP = """
name: shipped
data: {folder: ../venv/images}
model: {backbone: small-cnn}
forget: [{classes: red}]
methods: [ga]
"""


class StubSubmitResponse:
    status_code = 200

    def json(self):
        return {"job_id": "job", "submission_id": "job"}


@pytest.fixture
def submit(monkeypatch, tmp_path):
    """Submits with Ray's client and a stubbed transport. Returns the job's unpacked directory."""
    received = {}

    def record_request(self, method, endpoint, *, data=None, json_data=None, **kwargs):
        received[method] = data or json_data
        return StubSubmitResponse()

    monkeypatch.setenv("RAY_AUTH_TOKEN", "test-token")
    monkeypatch.setattr(SubmissionClient, "_check_connection_and_version_with_url", lambda *_, **__: None)
    monkeypatch.setattr(SubmissionClient, "_package_exists", lambda *_: False)
    monkeypatch.setattr(JobSubmissionClient, "_do_request", record_request)

    def submit_sweep(sweep):
        Submission(sweep, [], "http://127.0.0.1:9", str(tmp_path / "store"))
        (tmp_path / "upload.zip").write_bytes(received["PUT"])
        unzip_package(tmp_path / "upload.zip", tmp_path / "node", False, unlink_zip=False)
        assert (tmp_path / "node/orchestration/__main__.py").exists()
        return tmp_path / "node" / shlex.split(received["POST"]["entrypoint"])[1]

    return submit_sweep


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_upload_includes_inputs_and_excludes_hidden_files(submit, tmp_path, monkeypatch):
    project = tmp_path / "project"
    images = write_colour_images(project / "venv/images", 3, 1, names=["red", "venv", "__pycache__"])
    os.utime(images / "train/red/000.png", (0, 0))
    expected = read_files(images)
    (images / ".gitignore").write_text("001.png\n")
    (images / "train/.rayignore").write_text("red/\n")
    (images / ".git").mkdir()
    (images / ".git/config").write_text("private")
    for name in ("sweeps", "empty"):
        (project / name).mkdir()
    (project / "sweeps/sweep.yaml").write_text(SWEEP)
    monkeypatch.chdir(project / "empty")

    directory = submit(Path("../sweeps/sweep.yaml"))

    assert len(expected) == 12
    assert read_files(directory / "../venv/images") == expected
    assert (directory / "../sweeps/sweep.yaml").read_text() == SWEEP
