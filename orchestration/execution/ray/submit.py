"""Submits a sweep as a Ray job, and polls the job for its log, results and exit code."""

import json
import logging
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orchestration.config.loader import load_sweep
from orchestration.environment import override_environment
from orchestration.execution.ray.job_archive import stage_job_files, zip_directory
from orchestration.store.records import Store
from orchestration.store.redaction import strip_credentials
from unlearn_core.errors import InputError, escape_message

_RESULTS_LINE_PREFIX = '{"schema": '
_POLL_SECONDS, _CONNECTION_TIMEOUT_SECONDS = 1, 60


class Submission:
    """A submission is a sweep that has been sent to a cluster, with its code and files.

    Args:
        sweep: The sweep file.
        overrides: Changes to the sweep, such as `search.trials=5`.
        address: The cluster's dashboard.
        store: An `s3://` location, or an absolute path that every node shares.
        options: Further options for the job's `unlearn run`. Whoever can list the jobs can read them.
    """

    def __init__(
        self, sweep: Path, overrides: Sequence[str], address: str, store: str, options: Sequence[str] = ()
    ) -> None:
        source = load_sweep(sweep, overrides)
        if not store.startswith(("s3://", "/")):
            raise InputError(
                "give --store as s3://..., or as an absolute path that every node shares",
                code="store_not_shared",
            )
        if not address.startswith(("http://", "https://")):
            raise InputError(
                "--address is the cluster's dashboard, such as http://127.0.0.1:8265", code="invalid_address"
            )
        options = ["--json", "--store", Store(store).location, *options]
        with tempfile.TemporaryDirectory() as temporary_directory:
            staging_directory, archive = (
                Path(temporary_directory, "job"),
                Path(temporary_directory, "job.zip"),
            )
            working_directory, sweep_path = stage_job_files(source, sweep, staging_directory)
            zip_directory(staging_directory, archive)
            command = shlex.join(
                ["python", "-m", "orchestration", "run", *options, "--", str(sweep_path), *overrides]
            )
            self.name = str(source.root.to_plain()["name"])
            self.id = self._submit_job(
                address, f"cd {shlex.quote(str(working_directory))} && exec {command}", archive
            )

    def _submit_job(self, address: str, entrypoint: str, archive: Path) -> str:
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray").setLevel(logging.ERROR)
        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        # Ray would prefer these variables to the address that it is given.
        with override_environment({"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": address}):
            try:
                self._client = JobSubmissionClient(address)
                return self._client.submit_job(
                    entrypoint=entrypoint,
                    runtime_env={"working_dir": str(archive)},
                    metadata={"sweep": self.name},
                )
            except (OSError, RuntimeError, AuthenticationError) as error:
                raise InputError(
                    f"cannot submit to {strip_credentials(address)}: {str(error).splitlines()[0]}",
                    code="unreachable_cluster",
                ) from error

    def stream_until_finished(self) -> tuple[int, dict[str, Any] | None]:
        """Copies the job's log to standard error, and returns its exit code and results. Ctrl-C stops it."""
        log_offset, results, last_response_time = 0, None, time.monotonic()
        try:
            while True:
                try:
                    info, log = self._client.get_job_info(self.id), self._client.get_job_logs(self.id)
                except (OSError, RuntimeError) as error:
                    if time.monotonic() - last_response_time > _CONNECTION_TIMEOUT_SECONDS:
                        raise OSError(
                            f"lost touch with job {self.id}, which may still be running: {error}"
                        ) from error
                    time.sleep(_POLL_SECONDS)
                    continue
                last_response_time, has_ended = time.monotonic(), info.status.is_terminal()
                new_text = log[log_offset : len(log) if has_ended else log.rfind("\n") + 1]
                log_offset += len(new_text)
                for line in new_text.split("\n"):
                    if line.startswith(_RESULTS_LINE_PREFIX):
                        results = json.loads(line)
                    elif line:
                        print(escape_message(line), file=sys.stderr)
                if has_ended:
                    return self._get_exit_code(info, results), results
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            self._client.stop_job(self.id)
            raise

    def _get_exit_code(self, info: Any, results: dict[str, Any] | None) -> int:
        """Returns the exit code for a job that has ended. Ray's own command gives 0 for a stopped job."""
        if results:
            return 0 if results["complete"] else 1
        if info.driver_exit_code == 2:
            return 2
        print(
            f"The job ended as {info.status} with no results: "
            + escape_message((info.message or "").partition("\n")[0]),
            file=sys.stderr,
        )
        return 1
