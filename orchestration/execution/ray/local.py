"""Starts a private Ray for one run: bound to loopback, with no outbound traffic, and removed on exit."""

import gc
import logging
import os
import secrets
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from orchestration.environment import override_environment
from orchestration.execution.ray import cleanup_process, ray_private
from orchestration.planning.resources.machine import Machine

_MAX_ERROR_FILES, _MAX_ERROR_LINES, _MAX_DAEMON_LINES = 5, 30, 10
_TAIL_BYTES = 2**16


def copy_log_tails(ray_directory: Path, event: str) -> None:
    """Logs `event`, with the tails of the newest error streams and of the logs of Ray's two daemons.

    The logs are in `ray_directory`, which is deleted when the run ends.
    """
    log_directory = ray_directory / "ray" / "session_latest" / "logs"
    logger.warning("%s The ends of Ray's logs follow.", event)
    with suppress(OSError):
        error_logs = [path for path in log_directory.glob("*.err") if path.stat().st_size]
        for path in sorted(error_logs, key=lambda path: path.stat().st_mtime)[-_MAX_ERROR_FILES:]:
            # Ray heads each worker's stream with lines such as `:job_id:01`.
            _log_lines(
                path,
                [line for line in _read_last_lines(path) if not line.startswith(":")][-_MAX_ERROR_LINES:],
            )
    for path in (log_directory / "raylet.out", log_directory / "gcs_server.out"):
        # The daemons dump hundreds of lines of statistics every minute.
        _log_lines(
            path,
            [line for line in _read_last_lines(path) if not line.startswith("[state-dump]")][
                -_MAX_DAEMON_LINES:
            ],
        )


def _log_lines(path: Path, lines: list[str]) -> None:
    if lines:
        logger.warning("%s ends:\n%s", path.name, "\n".join(lines))


def _read_last_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []


if TYPE_CHECKING:  # workers import this module, and need no planner
    from orchestration.execution.executor import StartupTask

logger = logging.getLogger(__name__)
_USER_HOME_VARIABLE = "UNLEARN_USER_HOME"
# Ray reads its token once in a process, so a second run must use the same one.
_AUTH_TOKEN = secrets.token_hex(32)


def is_private() -> bool:
    """Returns whether the calling worker belongs to a private Ray."""
    return _USER_HOME_VARIABLE in os.environ


def restore_home() -> None:
    """Restores the user's HOME in a private Ray's worker, for its caches and credentials."""
    if is_private():
        os.environ["HOME"] = os.environ[_USER_HOME_VARIABLE]


def shutdown_ray() -> None:
    """Disconnects from Ray, with garbage collection paused.

    Ray ends the process if another thread's collection frees a handle during the shutdown.
    """
    import ray

    gc.collect()
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        ray.shutdown()
    finally:
        if was_gc_enabled:
            gc.enable()


@contextmanager
def start_private_ray(
    machine: Machine, preload_module: str = "", during_startup: "StartupTask | None" = None
) -> Iterator[Path]:
    """Runs a private Ray inside the `with` block, and yields its temporary directory.

    Args:
        machine: The CPUs and GPUs that Ray may use.
        preload_module: A module for each worker to import as it starts.
        during_startup: Called in this thread while Ray starts in another.
    """
    # Ray's sockets are in this directory, and a socket's path may have only about 100 characters.
    ray_directory = tempfile.mkdtemp(prefix="ul", dir="/tmp")
    Path(ray_directory, ray_private.BOOTSTRAP_FILE).write_text("{}")
    loopback_interface = "lo" if "lo" in psutil.net_if_addrs() else "lo0"
    driver_variables = {
        "RAY_TMPDIR": ray_directory,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
        **ray_private.LOOPBACK_ONLY_VARIABLES,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",  # one report is sent even when disabled
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_COLOR_PREFIX": "0",
        ray_private.NO_STACK_DUMP_VARIABLE: "1",
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    }
    head_variables = {
        "HOME": ray_directory,
        _USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        cleanup_process.MARKER_VARIABLE: ray_directory,
        # A worker is given its GPU only later, and an import that touched CUDA would settle on the first.
        **({ray_private.PRELOAD_VARIABLE: preload_module} if preload_module and not machine.gpus else {}),
        **ray_private.NO_PRESTART_VARIABLES,  # Tune cannot use them, for its own workers have a runtime_env
        ray_private.NO_STACK_DUMP_VARIABLE: "0",  # a dump says why a worker died
        "SPT_NOENV": "1",  # or a worker's title would overwrite the marker variable
    }
    cleanup_command = [sys.executable, "-P", cleanup_process.__file__, ray_directory]
    with (
        subprocess.Popen(cleanup_command, stdin=subprocess.PIPE, start_new_session=True) as process,
        override_environment(driver_variables),
        ray_private.force_loopback(),
        # Linux ends Ray's processes with the thread that started them, so it must outlive them.
        ThreadPoolExecutor(1, "ray-start") as startup_executor,
    ):
        startup_future = startup_executor.submit(_init_ray, machine, Path(ray_directory), head_variables)
        try:
            if during_startup:
                during_startup(startup_future.done)
            startup_future.result()
            yield Path(ray_directory)
        finally:
            wait([startup_future])
            shutdown_ray()
            process.communicate()


def _init_ray(machine: Machine, ray_directory: Path, head_variables: dict[str, str]) -> None:
    import ray

    logger.info("Ray is starting.")
    ray_private.reload_authentication()
    try:
        with ray_private.patch_process_startup(head_variables):
            ray.init(
                address="local",
                num_cpus=int(machine.cpus),
                num_gpus=int(machine.gpus),
                include_dashboard=False,
                object_store_memory=512 * 2**20,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except Exception:
        copy_log_tails(ray_directory, "Ray failed to start.")
        raise
    logger.info("Ray has started.")
