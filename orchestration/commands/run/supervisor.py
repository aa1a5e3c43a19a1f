"""Monitors a run while its executor works: displays progress, counts usage, and decides when to stop."""

import time
from collections.abc import Callable

from rich.console import Console

from orchestration.commands.run.progress import ProgressDisplay
from orchestration.planning.plan import Plan
from orchestration.search.workflows import SweepState
from orchestration.store.heartbeats import USAGE_FIELDS, Heartbeat


def enforce_limits(plan: Plan, heartbeat: Heartbeat) -> None:
    """Stops the run if its usage plus that of earlier runs has reached one of the limits in `plan`."""
    for name in USAGE_FIELDS:
        limit = getattr(plan.sweep.limits, name)
        if limit is not None and heartbeat.get_total_usage(name) >= limit:
            heartbeat.stop(f"limits.{name} of {limit:g} is used up; raise it to go on")


class RunSupervisor:
    """Performs the driver's periodic tasks while jobs run.

    Args:
        sweep: The running sweep.
        heartbeat: Publishes usage and progress, and holds any reason to stop.
        on_tick: Is called about once a second.
        console: Where to show progress.
    """

    def __init__(
        self,
        sweep: SweepState,
        heartbeat: Heartbeat,
        on_tick: Callable[[], None],
        console: Console,
    ) -> None:
        self._plan, self._heartbeat, self._on_tick = sweep.plan, heartbeat, on_tick
        self.progress = ProgressDisplay(sweep, console)
        self._reported_at = self._active_at = time.monotonic()

    def report_progress(self, gpus_in_use: float, wait_reason: str | None, is_working: bool) -> bool:
        """Records usage and progress, and returns whether to continue. It is the executor's callback."""
        now, fields = time.monotonic(), self._heartbeat.fields
        hours = (now - self._reported_at) / 3600
        fields["hours"] += hours
        fields["gpu_hours"] += gpus_in_use * hours
        self._reported_at = now
        if is_working:
            self._active_at = now
        enforce_limits(self._plan, self._heartbeat)
        if now - self._active_at > 60 * self._plan.sweep.resources.wait_minutes:
            self._heartbeat.stop(f"the cluster did not supply {wait_reason} within resources.wait_minutes")
        if self._heartbeat.stop_reason:
            wait_reason = "running work to reach a checkpoint, in order to stop"
        self.progress.update(wait_reason)
        fields.update(self.progress.get_summary())
        self._on_tick()
        return self._heartbeat.stop_reason is None
