"""Each driver of a sweep writes a heartbeat to the store, which is all that `status` and `stop` need."""

import json
import threading
import time
import uuid
from contextlib import suppress
from typing import Any

from orchestration.store.backends.fence import FencedError
from orchestration.store.sweeps import SweepDirectory
from unlearn_core.errors import InputError

_HEARTBEAT_INTERVAL_SECONDS, _HEARTBEAT_TIMEOUT_SECONDS = 3, 45
USAGE_FIELDS = ("hours", "gpu_hours")


def _read_heartbeats(directory: SweepDirectory) -> list[dict[str, Any]]:
    heartbeats = (directory.read(name) for name in directory.list_files("drivers"))
    return sorted(filter(None, heartbeats), key=lambda heartbeat: heartbeat["updated"])


def _is_live(heartbeat: dict[str, Any]) -> bool:
    return heartbeat["state"] == "running" and time.time() - heartbeat["updated"] < _HEARTBEAT_TIMEOUT_SECONDS


def _sum_usage(heartbeats: list[dict[str, Any]]) -> dict[str, float]:
    return {name: sum(heartbeat[name] for heartbeat in heartbeats) for name in USAGE_FIELDS}


def get_status(directory: SweepDirectory) -> dict[str, Any]:
    """Returns the latest heartbeat of the sweep in `directory`, with the total usage of all its runs.

    The state is `running`, `complete`, `stopped` (with a reason), or `dead` if the heartbeat has timed out.
    """
    heartbeats = _read_heartbeats(directory)
    live_heartbeats = [heartbeat for heartbeat in heartbeats if _is_live(heartbeat)]
    placeholder = {"state": "running", "updated": 0}
    latest: dict[str, Any] = (live_heartbeats or heartbeats or [placeholder])[-1]
    state = "dead" if latest["state"] == "running" and not _is_live(latest) else latest["state"]
    public_fields = {name: value for name, value in latest.items() if name != "id"}
    return {**public_fields, "state": state, **_sum_usage(heartbeats)}


def request_stop(directory: SweepDirectory) -> int:
    """Signals the running drivers of `directory` to stop, and returns their count. Later runs ignore it."""
    driver_ids = [heartbeat["id"] for heartbeat in _read_heartbeats(directory) if _is_live(heartbeat)]
    for driver_id in driver_ids:
        directory.write(f"stops/{driver_id}", {"reason": "stopped on request"})
    return len(driver_ids)


class Heartbeat:
    """Periodically writes a driver's `fields` to the store, and polls for a stop request.

    It runs in a separate thread, so that a busy or waiting driver is not reported as dead.
    """

    def __init__(self, directory: SweepDirectory) -> None:
        self._directory, self._id = directory, uuid.uuid4().hex
        self._previous_usage = _sum_usage(_read_heartbeats(directory))
        self._exit_event = threading.Event()
        self._thread = threading.Thread(target=self._run_heartbeat_loop, name="heartbeat", daemon=True)
        self.fields: dict[str, Any] = {"id": self._id, "state": "running", **dict.fromkeys(USAGE_FIELDS, 0.0)}
        self.stop_reason: str | None = None
        self.outcome: tuple[str, str | None] = "stopped", "interrupted"
        """The state and reason to end with."""
        self.stop_blob = directory.get_blob_name(f"stops/{self._id}")
        """The blob whose existence tells resumable jobs to stop."""

    def __enter__(self) -> "Heartbeat":
        self._write_heartbeat()
        self._directory.write("name.json", {"name": self._directory.name})
        self._thread.start()
        return self

    def get_total_usage(self, name: str) -> float:
        """Returns the `hours` or `gpu_hours` that this run and all earlier ones have used."""
        return self._previous_usage[name] + self.fields[name]

    def stop(self, reason: str) -> None:
        """Tells the driver and its jobs to stop. Only the first reason is kept."""
        if self.stop_reason is None:
            self.stop_reason = reason
            self._directory.write(f"stops/{self._id}", {"reason": reason})

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        state, reason = ("stopped", str(error)) if isinstance(error, InputError | OSError) else self.outcome
        self._exit_event.set()
        self._thread.join()
        self.fields.update(state=state, reason=reason, seconds_left=None, waiting=None)
        with suppress(OSError):  # the driver is then reported as dead, which is acceptable
            self._write_heartbeat()

    def _write_heartbeat(self) -> None:
        self._directory.write(f"drivers/{self._id}.json", json.dumps({**self.fields, "updated": time.time()}))

    def _run_heartbeat_loop(self) -> None:
        while not self._exit_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            try:
                self._write_heartbeat()
                if request := self._directory.read(f"stops/{self._id}"):
                    self.stop_reason = self.stop_reason or request["reason"]
            except FencedError as error:
                self.stop_reason = str(error)
                return
            except OSError:
                continue
