"""`unlearn ui`: MLflow's server with one worker and no job runners, on loopback."""

import os
import socket
import sys

from orchestration.environment import NO_TELEMETRY
from orchestration.tracking.location import TrackingBackend
from orchestration.tracking.mlflow_private import get_runs_page_url
from orchestration.tracking.writer import MLFLOW_CLIENT_ENVIRONMENT
from unlearn_core.errors import InputError


def serve_ui(tracking: TrackingBackend, port: int) -> None:
    """Replaces this process with an MLflow server on `port`, unless `tracking` is a server already."""
    if tracking.is_server:
        print(f"The runs are on the MLflow server at {tracking.display_uri}")
        return
    if tracking.embedded and not (tracking.embedded / "mlflow.db").exists():
        raise InputError(
            f"there are no runs in {tracking.embedded}; run a sweep first, or give --store", code="no_runs"
        )
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {error.strerror}; choose another with --port",
            code="port_unavailable",
        ) from error
    os.environ.update(
        {**NO_TELEMETRY, **MLFLOW_CLIENT_ENVIRONMENT, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    )
    from mlflow import MlflowClient

    for experiment in MlflowClient(tracking.uri).search_experiments(order_by=["creation_time DESC"]):
        if experiment.name != "Default":
            print(
                f"{experiment.name}: "
                f"{get_runs_page_url(f'http://127.0.0.1:{port}', experiment.experiment_id)}",
                flush=True,
            )
    # As an argument, any password in it could be read by the machine's other users.
    os.environ["MLFLOW_BACKEND_STORE_URI"] = tracking.uri
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    os.execv(
        sys.executable,
        [sys.executable, "-m", "mlflow", "server", *options, "--uvicorn-opts", "--log-level warning"],
    )
