"""Checks each private interface in use against the installed Ray, without starting it."""

import inspect
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, create_autospec

import pytest
import ray

from orchestration.execution.ray import ray_private

RAY_DIRECTORY = Path(ray.__file__).parent


@pytest.mark.parametrize(
    ("name", "file"),
    [
        (ray_private.HEAD_NODE_RESOURCE.removeprefix("node:"), "_common/constants.py"),
        *((name, "_private/ray_constants.py") for name in ray_private.LOOPBACK_ONLY_VARIABLES),
        (ray_private.JOB_VARIABLE, "_private/runtime_env/constants.py"),
        (ray_private.NO_STACK_DUMP_VARIABLE, "_private/ray_constants.py"),
        (ray_private.JOB_DIRECTORY_NAME, "_private/ray_constants.py"),
        (ray_private.BOOTSTRAP_FILE, "dashboard/modules/usage_stats/usage_stats_head.py"),
        *(
            (name, "core/src/ray/raylet/raylet")
            for name in (*ray_private.NO_PRESTART_VARIABLES, ray_private.PRELOAD_VARIABLE)
        ),
        ("--autoscaling-config", "_private/services.py"),
    ],
)
def test_name_exists_in_ray_source(name, file):
    assert name.encode() in (RAY_DIRECTORY / file).read_bytes()


def test_loopback_context_restores_ray_constant(monkeypatch):
    from ray._private import ray_constants

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_private.force_loopback():
        assert not ray_constants.ENABLE_RAY_CLUSTER
        host, port = ray_private.get_address_and_free_port()
    assert ray_constants.ENABLE_RAY_CLUSTER
    assert host == "127.0.0.1"
    socket.create_server((host, port)).close()


def test_autoscaler_config_is_found_by_cluster_port(tmp_path):
    options = ["--gcs-address=127.0.0.1:7", "--autoscaling-config=cluster.yaml"]
    command = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()", *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=tmp_path) as autoscaler:
        autoscaler.stdout.readline()
        assert ray_private.find_autoscaler_config_file("localhost:7") == tmp_path / "cluster.yaml"
        assert ray_private.find_autoscaler_config_file("localhost:9") is None


def test_kuberay_config_call_matches_ray_signature(monkeypatch):
    from ray.autoscaler._private.kuberay import autoscaling_config

    producer_class = autoscaling_config.AutoscalingConfigProducer
    monkeypatch.setattr(autoscaling_config, "AutoscalingConfigProducer", producer := Mock())
    ray_private.get_kuberay_config("cluster", "space")
    arguments = inspect.signature(producer_class).bind(*producer.call_args.args).arguments
    assert arguments == {"ray_cluster_name": "cluster", "ray_cluster_namespace": "space"}
    assert list(inspect.signature(producer_class.__call__).parameters) == ["self"]


def test_tune_controller_lists_and_stops_trials():
    from ray.tune.execution.tune_controller import TuneController

    controller, trial = create_autospec(TuneController, instance=True), Mock(trial_id="a")
    controller.get_live_trials.return_value = {trial}
    ray_private.stop_trial(controller, ray_private.get_live_trials(controller)["a"])
    controller.stop_trial.assert_called_once_with(trial=trial)


def test_silent_callback_suppresses_tune_progress(capsys):
    from ray.tune.progress_reporter import TrialProgressCallback
    from ray.tune.utils.callback import _create_default_callbacks

    def capture_output(callbacks):
        for callback in _create_default_callbacks(callbacks, air_verbosity=None):
            if isinstance(callback, TrialProgressCallback):
                callback.on_trial_complete(0, [], Mock(last_result={}))
        return capsys.readouterr().out

    assert "completed" in capture_output([])
    assert capture_output([ray_private.create_silent_progress_callback()]) == ""


def test_function_starts_on_one_train_worker():
    from ray.train.v2._internal.execution.worker_group import WorkerGroup

    group = create_autospec(WorkerGroup, instance=True)
    ray_private.start_on_train_worker(group, 1, print)
    group.execute_single_async.assert_called_once_with(rank=1, fn=print)


def test_failed_train_job_returns_worker_errors():
    from ray.train import ControllerError, WorkerGroupError

    cause = KeyError("on purpose")
    assert ray_private.get_worker_failures(WorkerGroupError("", {1: cause})) == [cause]
    assert ray_private.get_worker_failures(ControllerError(cause)) == []


def test_dashboard_process_gets_private_home(tmp_path, monkeypatch):
    from ray._private import services

    popen = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(services, "ConsolePopen", popen)
    home = os.environ["HOME"]
    with ray_private.patch_process_startup({"HOME": str(tmp_path)}), pytest.raises(KeyboardInterrupt):
        assert os.environ["HOME"] == home
        services.start_api_server(
            include_dashboard=False,
            raise_on_failure=True,
            host="127.0.0.1",
            gcs_address="127.0.0.1:9",
            cluster_id_hex="0",
            node_ip_address="127.0.0.1",
            temp_dir=str(tmp_path),
            logdir=str(tmp_path),
            session_dir=str(tmp_path),
        )
    assert any("dashboard.py" in argument for argument in popen.call_args.args[0])
    assert popen.call_args.kwargs["env"]["HOME"] == str(tmp_path)


def test_agent_port_is_configurable():
    from ray._private import services

    assert "dashboard_agent_listen_port" in inspect.signature(services.start_raylet).parameters
