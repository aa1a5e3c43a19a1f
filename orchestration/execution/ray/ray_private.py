"""Every use of a private or undocumented interface of Ray. Check these first when Ray is upgraded.

Importing this module does not import Ray.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

HEAD_NODE_RESOURCE = "node:__internal_head__"
"""A resource that Ray gives the head node of every cluster."""
LOOPBACK_ONLY_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Despite its name, this variable makes Ray's processes listen only on loopback on Linux too."""
NO_PRESTART_VARIABLES = {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
"""These variables stop Ray from starting workers ahead of need."""
PRELOAD_VARIABLE = "RAY_preload_python_modules"
"""This variable names the modules that each worker imports as it starts."""
NO_STACK_DUMP_VARIABLE = "RAY_DISABLE_FAILURE_SIGNAL_HANDLER"
"""Unless this is 1 when Ray is imported, its start makes SIGTERM abort the process with a stack dump."""
JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""This variable is set in the process of a submitted job."""
JOB_DIRECTORY_NAME = "runtime_resources"
"""A job's files are unpacked below a directory of this name, and deleted when it ends."""
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
"""Unless HOME holds this file, a head asks cloud metadata addresses which cloud it is on."""


def is_submitted_job() -> bool:
    return JOB_VARIABLE in os.environ


@contextmanager
def force_loopback() -> Iterator[None]:
    """Applies `LOOPBACK_ONLY_VARIABLES` in this process, even if Ray was imported before they were set."""
    from ray._private import ray_constants

    previous_value = ray_constants.ENABLE_RAY_CLUSTER
    ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = previous_value


@contextmanager
def patch_process_startup(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets the environment `variables` in the processes that Ray starts, but not in this one.

    Their agent also binds any free port. If another Ray held its default port, it would wait three seconds.
    """
    from ray._private import services

    start_process, start_raylet = services.start_ray_process, services.start_raylet

    def start_with_variables(*arguments: Any, **options: Any) -> Any:
        options["env_updates"] = {**(options.get("env_updates") or {}), **variables}
        return start_process(*arguments, **options)

    def start_with_free_port(*arguments: Any, **options: Any) -> Any:
        return start_raylet(*arguments, **{**options, "dashboard_agent_listen_port": 0})

    services.start_ray_process, services.start_raylet = start_with_variables, start_with_free_port
    try:
        yield
    finally:
        services.start_ray_process, services.start_raylet = start_process, start_raylet


def reload_authentication() -> None:
    """Makes Ray take its token from the environment, even if the user's program has imported it before."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def find_autoscaler_config_file(gcs_address: str) -> Path | None:
    """Returns the file that this cluster's autoscaler was started with, if it runs on this machine."""
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or ()
        options = dict(
            argument.split("=", 1) for argument in arguments if argument.startswith("--") and "=" in argument
        )
        if options.get("--gcs-address", "").rpartition(":")[2] == port and "--autoscaling-config" in options:
            return Path(process.cwd(), Path(options["--autoscaling-config"]).expanduser())
    return None


def get_kuberay_config(cluster: str, namespace: str) -> dict[str, Any]:
    """Returns the autoscaling configuration of a KubeRay cluster, as its own autoscaler reads it."""
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer

    return AutoscalingConfigProducer(cluster, namespace)()


def get_live_trials(tune_controller: Any) -> dict[str, Any]:
    """Returns the trials that have not ended, by their ids."""
    return {trial.trial_id: trial for trial in tune_controller.get_live_trials()}


def stop_trial(tune_controller: Any, trial: Any) -> None:
    """Ends a trial at once, even one that is waiting for a worker or will report nothing more."""
    tune_controller.stop_trial(trial)


def create_silent_progress_callback() -> Any:
    """Returns a callback to replace Tune's own, which announces some stopped trials even at `verbose=0`."""
    from ray.tune.progress_reporter import TrialProgressCallback

    class SilentProgressCallback(TrialProgressCallback):
        def on_trial_complete(self, *arguments: Any, **info: Any) -> None:
            pass

    return SilentProgressCallback()


def get_address_and_free_port() -> tuple[str, int]:
    """Returns this node's address within the cluster, and a port that is free on it."""
    from ray.train._internal.utils import get_address_and_port

    return get_address_and_port()


def start_on_train_worker(worker_group: Any, rank: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function on one worker of a Ray Train job, and returns a reference for `ray.get`."""
    return worker_group.execute_single_async(rank, function, *arguments)


def get_worker_failures(error: Exception) -> list[Exception]:
    """Returns what the workers of a failed Ray Train job raised, or nothing if its controller failed."""
    return list(getattr(error, "worker_failures", {}).values())
